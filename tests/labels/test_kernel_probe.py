"""The kernel probe, its regression, and the classifier that is fitted to its posterior."""

import pytest
import torch
import torch.nn.functional as F

from gmmhm_fast.labels import kernel_probe, kernel_ridge
from gmmhm_fast.labels.kernel_probe import MAX_CANDIDATES, fit_kernel_probe
from gmmhm_fast.labels.kernel_regression import Targets
from gmmhm_fast.labels.kernel_teacher import fit_kernel_classifier, fit_kernel_posterior
from gmmhm_fast.labels.transition_matrix import fit_label_posterior
from tests.labels.support import make_multiclass_data, make_multilabel_data


@pytest.fixture(autouse=True)
def use_few_landmarks(monkeypatch):
    monkeypatch.setattr(kernel_ridge, "MAX_LANDMARKS", 96)


def compute_accuracy(logits, labels):
    return (logits.argmax(dim=1) == labels).float().mean().item()


@pytest.mark.parametrize("max_cached_elements", [0, 2**28])
@pytest.mark.parametrize("group_size", [1, 2, 7, 400])
def test_out_of_fold_predictions_equal_refit_without_fold(group_size, max_cached_elements, monkeypatch):
    monkeypatch.setattr(kernel_ridge, "MAX_CACHED_ELEMENTS", max_cached_elements)
    features, labels, _ = make_multiclass_data([400] * 2)
    targets, penalties, indices = F.one_hot(labels) - 0.5, torch.tensor([0.1, 3.0]), torch.arange(800)
    groups, labeled_mask = indices // group_size, indices % 9 > 0
    ridge = kernel_ridge.KernelRidge(features, labeled_mask, groups)
    rows, actual = next(
        ridge.predict_out_of_fold(targets.__getitem__, ridge.compute_moments(targets.__getitem__), penalties)
    )
    is_first_group = groups[rows] == groups[rows[0]]
    rows, actual = rows[is_first_group], actual[is_first_group]
    basis, fit_mask = (
        (ridge.kernel(features) @ ridge.rotation).double(),
        labeled_mask & ~torch.isin(groups, groups[rows]),
    )
    for column, penalty in enumerate(penalties):
        gram = basis[fit_mask].T @ basis[fit_mask] + penalty * torch.eye(96)
        weights = torch.linalg.solve(gram, basis[fit_mask].T @ targets[fit_mask, column].double())
        torch.testing.assert_close(actual[:, column], (basis[rows] @ weights).float(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("max_cached_elements", [0, 2**28])
def test_sparse_moments_equal_dense_moments(max_cached_elements, monkeypatch):
    monkeypatch.setattr(kernel_ridge, "MAX_CACHED_ELEMENTS", max_cached_elements)
    features, labels, _ = make_multiclass_data([30] * 20)
    labels[::7] = -1
    targets = Targets.from_labels(labels, 20, False)
    ridge = kernel_ridge.KernelRidge(features, targets.labeled_mask)
    actual = ridge.compute_sparse_moments(targets.classes, targets.values, 20)
    torch.testing.assert_close(actual, ridge.compute_moments(targets.read_centered), atol=1e-3, rtol=0)


@pytest.mark.parametrize(("is_linear", "landmark_count"), [(True, 32), (False, 96)])
def test_probe_keeps_small_basis_only_if_labels_need_no_capacity(is_linear, landmark_count, monkeypatch):
    monkeypatch.setattr(kernel_probe, "SMALL_LANDMARK_COUNTS", (32, 64))
    monkeypatch.setattr(kernel_probe, "ROWS_PER_SMALL_LANDMARK", 100)
    features = torch.randn(1000, 4, generator=torch.Generator().manual_seed(0))
    labels = (features[:, 0] * (1 if is_linear else features[:, 1]) > 0).long()
    assert len(fit_kernel_probe(features, labels, 2, relabel=False).predictor.weight) == landmark_count


def test_probe_learns_nonlinear_boundary_with_calibrated_probabilities():
    generator = torch.Generator().manual_seed(0)
    features = torch.randn(3000, 3, generator=generator)
    probabilities = (3 * features[:, 0] * features[:, 1]).sigmoid()
    probe = fit_kernel_probe(
        features[:2000], probabilities.bernoulli(generator=generator)[:2000].long(), 2, relabel=False
    )
    assert (probe.predictor(features[2000:]).softmax(dim=1)[:, 1] - probabilities[2000:]).abs().mean() < 0.06
    assert (probe.predictions.logits[:, 1].exp() - probabilities[:2000]).abs().mean() < 0.06


def test_posterior_uses_kernel_where_linear_probe_fails():
    features = torch.randn(1500, 12, generator=torch.Generator().manual_seed(0))
    labels = (features[:, 0] * features[:, 1] > 0).long()
    posterior = fit_kernel_posterior(fit_kernel_probe(features, labels, 2, relabel=False), labels)
    linear_accuracy = compute_accuracy(fit_label_posterior(features, labels, 2).log_prior, labels)
    assert compute_accuracy(posterior.log_prior, labels) > linear_accuracy + 0.05


def test_probe_selects_larger_penalty_for_noisier_labels():
    datasets = [make_multiclass_data([200] * 3, noise)[:2] for noise in ("symmetric:0", "symmetric:0.5")]
    clean, noisy = (fit_kernel_probe(*data, 3, relabel=False) for data in datasets)
    assert clean.penalty < noisy.penalty


def test_probe_with_soft_targets_equals_probe_with_class_indices():
    features, labels, _ = make_multiclass_data([50] * 3)
    targets = F.one_hot(labels).float()
    labels[::10], targets[::10] = -100, -1
    expected = fit_kernel_probe(features, labels, 3, relabel=False).predictions.logits
    torch.testing.assert_close(fit_kernel_probe(features, targets, 3, multilabel=False).predictions.logits, expected)


def test_probe_ignores_uncertain_findings():
    features, labels, true_labels = make_multilabel_data(600)
    labels[::3, 0] = -1
    logits = fit_kernel_probe(features, labels, 4).predictions.logits
    assert ((logits[::3, 0] > 0) == true_labels[::3, 0]).float().mean() > 0.95


@pytest.mark.parametrize("row_count", [1, 2, 60])
def test_probe_with_constant_features_is_finite_and_uninformative(row_count):
    probe = fit_kernel_probe(torch.ones(row_count, 4), torch.arange(row_count) % 2, 2)
    assert not probe.is_informative
    assert probe.predictions.logits.isfinite().all()


def test_predictor_stores_no_single_row():
    features, labels, _ = make_multiclass_data([20] * 2)
    kernel = fit_kernel_probe(features, labels, 2, relabel=False).predictor.kernel
    assert (kernel.normalize_features(features) @ kernel.landmarks.T).max() < 0.95


@pytest.mark.parametrize(
    ("class_count", "noise"), [(3, "asymmetric:0.35:0=1"), (40, "symmetric:0.4"), (40, "asymmetric:0.3")]
)
def test_classifier_predicts_true_classes(class_count, noise):
    features, given, true_labels = make_multiclass_data([1600 // class_count] * class_count, noise, 7, 40)
    labels = given[:1400]
    probe = fit_kernel_probe(features[:1400], labels, class_count, relabel=False)
    assert probe.predictions.logits.shape == (1400, min(class_count, MAX_CANDIDATES))
    assert (probe.predictions.classes == labels[:, None]).any(dim=1).all()
    classifier = fit_kernel_classifier(probe, fit_kernel_posterior(probe, labels), labels, labels < 0)
    assert classifier(features[1400:]).softmax(dim=1).gather(1, true_labels[1400:, None]).mean() > 0.9


def test_classifier_follows_confirmed_labels():
    features, labels, _ = make_multiclass_data([100] * 3, distance=6)
    probe = fit_kernel_probe(features, labels, 3, relabel=False)
    reviewed = torch.tensor([1, 0, 2])[labels]
    classifier = fit_kernel_classifier(probe, fit_kernel_posterior(probe, labels), reviewed, reviewed != labels)
    assert compute_accuracy(classifier(features), reviewed) > 0.95
