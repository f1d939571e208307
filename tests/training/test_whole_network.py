"""The averaged weights, the epoch selection and the adaptive teacher."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from gmmhm_fast import Trainer
from gmmhm_fast.artifacts.files import read_tensors, select_prefix
from gmmhm_fast.labels.adaptive_teacher import AdaptiveTeacher
from gmmhm_fast.labels.transition_matrix import LabelPosterior
from gmmhm_fast.training.epoch_selection import select_latest_comparable_epoch
from gmmhm_fast.training.weight_average import WeightAverage
from tests.support import assert_same_run, create_tiny_config, interrupt_before_epoch, read_checkpoint, run_training

pytestmark = pytest.mark.usefixtures("short_audit_fit")


def create_curves(accuracies):
    return [{"epoch": epoch, "val_accuracy": value, "val_auc": None} for epoch, value in enumerate(accuracies, 1)]


def create_teacher(labels, probe_probabilities, confirmed=None):
    """A teacher whose transition matrix has 1% of noise."""
    class_count = probe_probabilities.shape[1]
    log_likelihood = torch.nn.functional.one_hot(labels, class_count).mul(0.99).add(0.01 / class_count).log()
    posterior = LabelPosterior(probe_probabilities.log(), log_likelihood, True)
    confirmed = torch.zeros_like(labels, dtype=torch.bool) if confirmed is None else confirmed
    return AdaptiveTeacher.create(posterior, torch.arange(len(labels)), labels, confirmed)


def test_weight_average_is_the_exponentially_weighted_mean_of_the_steps():
    model = torch.nn.BatchNorm1d(1)
    average = WeightAverage(model, horizon_steps=4)
    for step_index, value in enumerate([8.0, 4.0, 2.0]):
        model.weight.data.fill_(value)
        model.running_mean.fill_(-value)
        average.update(step_index)
    expected = np.average([8, 4, 2], weights=[0.75**2, 0.75, 1])
    assert (average.model.weight.item(), average.model.running_mean.item()) == pytest.approx((expected, -expected))
    assert model.weight.item() == 2


def test_model_file_holds_the_averaged_weights(finished_trainer):
    path = finished_trainer.session.directory.path
    assert finished_trainer.metrics["selected_epoch"] == 3
    stored, state = read_tensors(path / "model.safetensors")[0], read_checkpoint(path)[0]
    name = "head.classifier.weight"
    assert stored[name].equal(select_prefix("average", state)[name])
    assert not stored[name].equal(select_prefix("model", state)[name])


@pytest.mark.parametrize(
    ("accuracies", "margin", "expected"),
    [
        ([0.56, 0.53, 0.54, 0.53], 2, 4),  # one standard error is 0.025
        ([0.56, 0.53, 0.54, 0.53], 1, 3),
        ([0.56, 0.53, 0.54, 0.53], 0, 1),
        ([0.56, 0.55, 0.45, 0.40], 2, 2),
        ([None, None], 2, 2),
    ],
)
def test_epoch_selection_ignores_differences_within_the_sampling_error(accuracies, margin, expected):
    assert select_latest_comparable_epoch(create_curves(accuracies), np.zeros(400), margin) == expected


def test_selected_epoch_was_selected_when_it_ended():
    for accuracies in np.random.default_rng(0).uniform(0.4, 0.6, (50, 8)):
        curves = create_curves(accuracies)
        selections = [select_latest_comparable_epoch(curves[:count], np.zeros(400), 2) for count in range(1, 9)]
        assert selections[-1] == max(epoch for epoch, selected in enumerate(selections, 1) if selected == epoch)


def test_adaptive_teacher_follows_the_more_accurate_of_probe_and_network():
    labels = torch.arange(300) % 3
    predicted = labels.where(torch.arange(300) >= 120, (labels + 1) % 3)  # the probe's accuracy is 60%
    teacher = create_teacher(labels, torch.eye(3)[predicted] * 0.94 + 0.02)
    network_logits, storage = 4.0 * torch.eye(3)[labels[:1]], teacher.base_logits.data_ptr()
    teacher.adapt(0.4)
    assert teacher.compute_targets(torch.tensor([0]), network_logits).argmax() == predicted[0]
    teacher.adapt(0.9)
    assert teacher.compute_targets(torch.tensor([0]), network_logits)[0, labels[0]] > 0.99
    assert teacher.base_logits.data_ptr() == storage


def test_adaptive_teacher_keeps_confirmed_labels_and_a_rare_class():
    labels = (torch.arange(1000) < 10).long()
    frequencies = torch.tensor([0.99, 0.01]).expand(1000, 2)  # neither the probe nor the network knows more
    teacher = create_teacher(labels, frequencies, confirmed=torch.arange(1000) == 0)
    teacher.adapt(0.5)
    targets = teacher.compute_targets(torch.arange(1000), frequencies.log())
    assert targets[0].tolist() == [0, 1]
    assert targets[:, 1].mean() == pytest.approx(0.01, rel=0.35)


def test_run_with_adaptive_teacher_resumes_with_the_same_bits(class_directories, tmp_path):
    config = create_tiny_config(class_directories, teacher=True)
    trainer = run_training(config, tmp_path / "first")
    assert isinstance(trainer.tracker.teacher, AdaptiveTeacher)
    with pytest.raises(KeyboardInterrupt):
        interrupt_before_epoch(Trainer(config, tmp_path / "second"), 3).fit()
    run_training(replace(config, epochs=None), tmp_path / "second", resume=True)
    assert_same_run(tmp_path / "first", tmp_path / "second")
