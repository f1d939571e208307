"""Calibration and thresholds, on logits whose true probabilities are known."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_curve

from gmmhm_fast import TrainConfig
from gmmhm_fast.data import read_manifest
from gmmhm_fast.evaluation.calibration import compute_calibrated_probabilities, fit_class_calibration
from gmmhm_fast.evaluation.operating_point import fit_calibration
from gmmhm_fast.evaluation.predictions import predict_labels
from gmmhm_fast.evaluation.thresholds import check_threshold_settings, find_positive_class, fit_threshold
from gmmhm_fast.labels.task import MULTI_CLASS, MULTI_LABEL


def draw_classes(class_count, margin, noise_rate, count=2000):
    """Return calibrated logits, the true classes, and labels of which `noise_rate` are redrawn uniformly."""
    rng = np.random.default_rng(0)
    truth, redrawn = rng.integers(class_count, size=(2, count))
    logits = margin * (rng.normal(size=(count, class_count)) + margin * np.eye(class_count)[truth])
    return torch.tensor(logits), truth, np.where(rng.random(count) < noise_rate, redrawn, truth)


def draw_findings(prevalence, count, seed):
    """Return logits with an AUC of 0.86 and an arbitrary scale and offset, and the findings."""
    rng = np.random.default_rng(seed)
    labels = (rng.random((count, len(prevalence))) < prevalence).astype(np.int8)
    return torch.tensor(0.01 * (rng.normal(size=labels.shape) + 1.5 * labels) - 7), labels


@pytest.mark.parametrize(("margin", "noise_rate", "tolerance"), [(2.5, 0, 0.02), (2.5, 0.4, 0.03), (0.5, 0, 0.05)])
def test_class_calibration_recovers_true_confidence_at_any_logit_scale(margin, noise_rate, tolerance):
    logits, _, labels = draw_classes(5, margin, noise_rate)
    expected = logits.softmax(dim=1).amax(dim=1).mean().item()
    confidences = []
    for scaled in (1e-3 * logits, 50 * logits + 7):
        calibration = fit_class_calibration(scaled, torch.tensor(labels)).calibration
        confidences.append(compute_calibrated_probabilities(scaled, MULTI_CLASS, calibration).max(axis=1).mean())
    assert confidences[0] == pytest.approx(expected, abs=tolerance)
    assert confidences[1] == pytest.approx(confidences[0], abs=1e-4)


def test_near_calibrated_logits_resist_few_confused_labels_and_follow_many_clean_ones():
    logits, truth, _ = draw_classes(5, 1.5, 0, 20_000)
    # Annotators who choose the second most probable class look like a model with too much confidence.
    confused = torch.tensor(truth[:100]).where(torch.arange(100) % 3 > 0, logits[:100].topk(2).indices[:, 1])
    free, constrained = (fit_class_calibration(logits[:100], confused, flag).calibration for flag in (False, True))
    assert free.scales[0] < 0.8 < constrained.scales[0] < 1
    calibration = fit_class_calibration(2 * logits, torch.tensor(truth), True).calibration
    assert calibration.scales[0] == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("scale", [0, 10])
def test_uninformative_logits_get_no_confidence(scale):
    logits, _, labels = draw_classes(4, 2.5, 1, 400)
    calibration = fit_class_calibration(scale * logits, torch.tensor(labels)).calibration
    assert compute_calibrated_probabilities(scale * logits, MULTI_CLASS, calibration).max(axis=1).mean() < 0.32


@pytest.mark.parametrize("val_count", [300, 0])
def test_rare_finding_without_validation_positives_is_predicted(val_count):
    prevalence = [0.3, 0.2, 0.01, 0]
    train_logits, train_labels = draw_findings(prevalence, 3000, 0)
    val_logits, val_labels = draw_findings([0.3, 0.2, 0, 0], val_count, 1)
    calibration = fit_calibration(
        TrainConfig(), "abcd", train_labels, val_logits if val_count else train_logits, val_labels
    )
    logits, labels = draw_findings(prevalence, 20_000, 2)
    probabilities = compute_calibrated_probabilities(logits, MULTI_LABEL, calibration)
    predicted = predict_labels(probabilities, MULTI_LABEL.multilabel, calibration.get_thresholds())
    for column in range(3):
        youden_index = (
            predicted[labels[:, column] == 1, column].mean() - predicted[labels[:, column] == 0, column].mean()
        )
        assert youden_index > (0.45 if val_count else 0.4)  # the maximum is 0.55
    assert not predicted[:, 3].any()
    assert f"detects {'c, d' if val_count else 'a, b, c, d'}, so an empty" in calibration.notes[-1]
    if val_count:
        assert probabilities.mean(axis=0)[:3] == pytest.approx(prevalence[:3], rel=0.4)


def test_threshold_with_many_positives_is_the_empirical_youden_maximum():
    logits, labels = draw_findings([0.3], 40_000, 0)
    miscalibrated = (100 * (logits[:, 0] + 7)).sigmoid().numpy()
    false_positive_rates, true_positive_rates, _ = roc_curve(labels[:, 0], miscalibrated)
    predicted = miscalibrated >= fit_threshold(miscalibrated, labels[:, 0], 1, None)
    actual = predicted[labels[:, 0] == 1].mean() - predicted[labels[:, 0] == 0].mean()
    assert actual == pytest.approx((true_positive_rates - false_positive_rates).max(), abs=0.003)


@pytest.mark.parametrize("noise_rate", [0, 0.3])
def test_target_sensitivity_of_two_classes_holds_for_true_labels(noise_rate):
    logits, truth, labels = draw_classes(2, 1.8, noise_rate)
    calibration = fit_calibration(TrainConfig(target_sensitivity=0.97), ["abnormal", "Normal"], labels, logits, labels)
    probabilities = compute_calibrated_probabilities(logits, MULTI_CLASS, calibration)
    predicted = predict_labels(probabilities, MULTI_CLASS.multilabel, calibration.get_thresholds())
    assert (predicted[truth == 0] == 0).mean() == pytest.approx(0.97, abs=0.015)


def test_positive_class_is_named_or_unambiguous():
    assert find_positive_class(TrainConfig(), ["0", "1"]) == 1
    assert find_positive_class(TrainConfig(positive_class="Cat"), ["cat", "dog"]) == 0
    for name in (None, "bird"):
        with pytest.raises(ValueError, match="--positive-class, which must be one of cat, dog"):
            find_positive_class(TrainConfig(positive_class=name), ["cat", "dog"])


def test_threshold_settings_that_cannot_apply_are_refused(class_directories, findings_csv):
    config = TrainConfig(calibrate=True, target_sensitivity=0.9)
    for data, settings, message in [
        (class_directories, {}, "findings or two classes, not 3"),
        (findings_csv, {}, "at least 10 validation images, not 0"),
        (findings_csv, {"calibrate": False}, "needs --calibrate true"),
        (findings_csv, {"positive_class": "red"}, "positive_class applies only"),
    ]:
        with pytest.raises(ValueError, match=message):
            check_threshold_settings(replace(config, **settings), read_manifest(data))
