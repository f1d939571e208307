"""The multi-class and multi-label `Task`."""

import numpy as np
import pytest
import torch

from gmmhm_fast.labels import get_task, infer_task

LOGITS = torch.tensor([[2.0, -1.0, 0.0], [-0.5, 0.5, 3.0], [1.0, 4.0, -2.0]])
CLASS_LABELS = torch.tensor([2, -100, 0])
FINDING_LABELS = torch.tensor([[1, 0, -1], [-1, -1, 1], [0, 1, 0]], dtype=torch.int8)
parametrize_labels = pytest.mark.parametrize("labels", [CLASS_LABELS, FINDING_LABELS], ids=["classes", "findings"])


@pytest.mark.parametrize(("labels", "multilabel"), [(CLASS_LABELS, False), (FINDING_LABELS, True)])
def test_infer_task_matches_get_task(labels, multilabel):
    task = get_task(multilabel)
    assert infer_task(labels) is infer_task(labels.numpy()) is task
    assert task.multilabel is multilabel
    assert task.get_label_shape(len(labels), task.count_classes(labels)) == labels.shape


@pytest.mark.parametrize("shape", [(), (2, 0), (2, 3, 4)])
def test_infer_task_rejects_other_shapes(shape):
    with pytest.raises(ValueError, match=r"labels must have shape \[N\] or \[N, C\]"):
        infer_task(np.zeros(shape))


@parametrize_labels
def test_label_losses_are_negative_log_probabilities_and_zero_if_invalid(labels):
    task = infer_task(labels)
    losses = task.compute_label_losses(LOGITS, labels)
    probabilities = task.select_label_probabilities(task.compute_probabilities(LOGITS).numpy(), labels.numpy())
    np.testing.assert_allclose(losses[labels >= 0], -np.log(probabilities), rtol=1e-5)
    assert not losses[labels < 0].any()


@parametrize_labels
def test_row_mask_invalidates_hard_and_soft_targets(labels):
    task, expected_mask = infer_task(labels), labels >= 0
    expected_mask[0] = False
    targets, valid_mask = task.encode_targets(labels, torch.tensor([False, True, True]))
    assert torch.equal(valid_mask, expected_mask)
    for values in targets, task.compute_probabilities(-LOGITS):
        assert torch.equal(task.compute_losses(LOGITS, values, valid_mask) > 0, expected_mask)


@parametrize_labels
def test_expanded_logits_give_predicted_labels_and_collapse_to_input(labels):
    task = infer_task(labels)
    value_logits = task.expand_logits(LOGITS)
    assert value_logits.shape == (*labels.shape, task.count_label_values(3))
    assert torch.equal(task.collapse_logits(value_logits), LOGITS)
    predicted = task.predict_labels(task.compute_probabilities(LOGITS + 0.1).numpy())
    assert predicted.tolist() == task.expand_logits(LOGITS + 0.1).argmax(dim=-1).tolist()


@pytest.mark.parametrize(
    ("labels", "groups", "group_shape", "one_hot"),
    [
        (CLASS_LABELS, [2, 0], (3,), [[0, 0, 1], [0, 0, 0], [1, 0, 0]]),
        (FINDING_LABELS, [1, 2, 5, 0, 3, 4], (3, 2), FINDING_LABELS.tolist()),
    ],
)
def test_groups_and_one_hot_encoding_match_expected_values(labels, groups, group_shape, one_hot):
    task = infer_task(labels)
    assert task.assign_groups(labels)[labels >= 0].tolist() == groups
    assert (task.get_group_shape(3), task.count_groups(3)) == (group_shape, max(groups) + 1)
    assert task.encode_one_hot(labels.numpy(), 3).tolist() == one_hot
