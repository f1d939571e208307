"""Recording, history, state and errors of the tracker."""

import copy

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from gmmhm_fast import NoiseTracker

LOSSES = torch.cat([torch.linspace(0.1, 0.2, 30), torch.linspace(3, 4, 10)])


def make_updated_tracker():
    tracker = NoiseTracker([0] * 40)
    order = torch.randperm(40, generator=torch.Generator().manual_seed(0))
    for index in order.split(7):
        tracker.record(index, LOSSES[index])
    tracker.update()
    return tracker


def test_tracker_flags_only_after_update_and_writes_in_place():
    tracker = NoiseTracker([0] * 40)
    addresses = [tensor.data_ptr() for tensor in tracker.state_dict().values()]
    tracker.record(torch.arange(40), LOSSES)
    assert not tracker.flagged.any()
    tracker.update()
    assert torch.equal(tracker.flagged, LOSSES > 1)
    tracker.load_state_dict(make_updated_tracker().state_dict())
    assert addresses == [tensor.data_ptr() for tensor in tracker.state_dict().values()]


def test_tracker_respects_warm_up_and_averages_scores():
    tracker, flagged = NoiseTracker([0] * 40, warm_up=3), []
    for losses in (LOSSES, LOSSES, LOSSES, LOSSES.flip(0)):
        tracker.record(torch.arange(40), losses)
        tracker.update()
        flagged.append(tracker.flagged.nonzero()[:, 0].tolist())
    assert flagged == [[], [], [*range(30, 40)], [*range(30, 40)]]
    log_odds = LOSSES.expm1().log()
    torch.testing.assert_close(tracker.scores, 0.7 * log_odds + 0.3 * log_odds.flip(0))


def test_tracker_keeps_loss_of_skipped_image():
    tracker = NoiseTracker([0, 1, 1, -100])
    for index, losses in [([0, 1, 3], [1.0, 2.0, 7.0]), ([0, -1, -1], [4.0, torch.nan, 9.0]), ([0], [1.0])]:
        tracker.record(torch.tensor(index), torch.tensor(losses))
        tracker.update()
    assert tracker.epochs_seen.tolist() == [3, 1, 0, 0]
    assert tracker.losses.tolist() == pytest.approx([1, 2, torch.nan, torch.nan], nan_ok=True)
    assert tracker.mean_losses.tolist() == pytest.approx([2, 2, torch.nan, torch.nan], nan_ok=True)


@pytest.mark.parametrize("non_finite", [torch.nan, torch.inf])
def test_update_with_non_finite_loss_names_image_and_preserves_state(non_finite):
    tracker = make_updated_tracker()
    tracker.record(torch.tensor([9, 5, 30]), torch.tensor([1.0, non_finite, non_finite]))
    with pytest.raises(ValueError, match="loss of image 5 and of 1 more is NaN"):
        tracker.update()
    assert torch.equal(tracker.losses, LOSSES)

    tracker = NoiseTracker([[0, 1], [1, 0]], names=["a.png", "b.png"])
    tracker.record(torch.tensor([1]), torch.tensor([[non_finite, non_finite]]))
    with pytest.raises(ValueError, match=r"loss of b\.png is NaN"):
        tracker.update()


def test_mid_epoch_state_round_trips_through_safetensors():
    model = nn.ModuleDict({"tracker": make_updated_tracker()})
    model.tracker.record(torch.arange(20), LOSSES.flip(0)[:20])
    restored = nn.ModuleDict({"tracker": NoiseTracker([0] * 40)})
    restored.load_state_dict(safetensors.torch.load(safetensors.torch.save(model.state_dict())))
    for instance in (model, restored):
        instance.tracker.update()
        assert (instance.tracker.losses > 1).sum() == 20
    torch.testing.assert_close(restored.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert not list(restored.buffers())


def test_load_state_dict_rejects_wrong_shape_or_missing_key():
    state = make_updated_tracker().state_dict()
    with pytest.raises(RuntimeError, match="size mismatch for losses"):
        NoiseTracker([0] * 41).load_state_dict(state)
    del state["flagged"]
    with pytest.raises(RuntimeError, match=r"Missing key.*flagged"):
        NoiseTracker([0] * 40).load_state_dict(state)


def test_tracker_moves_with_parent_module_and_keeps_dtype():
    model = nn.Sequential(make_updated_tracker())
    assert torch.equal(copy.deepcopy(model).bfloat16()[0].losses, LOSSES)
    model.to("meta")
    assert all(tensor.is_meta for tensor in (model[0].labels, *model.state_dict().values()))


@pytest.mark.parametrize(
    "labels", [[1, 0], (True, False), np.array([0, 1], np.uint16)[::-1], torch.tensor([1.0, 0.0]), range(1, -1, -1)]
)
def test_tracker_accepts_any_label_container(labels):
    assert NoiseTracker(labels).labels.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (5000, {}, r"shape \[N\] or \[N, C\]"),
        (["cat", "dog"], {}, "must be numbers"),
        ([0, -1], {}, r"labels\[1\] must be a class"),
        ([0, 0.5], {}, r"labels\[1\] must be a class"),
        ([[0, 2]], {}, r"labels\[0, 1\] must be 0, 1 or -1"),
        ([[0, torch.nan]], {}, "not nan"),
        ([0], {"rule": "best"}, "rule must be one of"),
        ([0], {"threshold": 50}, "threshold must be"),
        ([0], {"warm_up": 0}, "warm_up must be"),
        ([0], {"backend": "triton"}, "backend must be one of"),
        ([0], {"names": ["a", "b"]}, "2 names for 1 images"),
    ],
)
def test_tracker_rejects_invalid_arguments(labels, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        NoiseTracker(labels, **options)


@pytest.mark.parametrize(
    ("index", "losses", "message"),
    [
        ([3], [1.0], "index must be from 0 to 2"),
        ([-2], [1.0], "index must be from 0 to 2"),
        ([0, 1], 1.0, r"losses of shape \[\]"),
        ([0.0], [1.0], "index must have one of the dtypes"),
    ],
)
def test_record_rejects_invalid_arguments(index, losses, message):
    with pytest.raises((ValueError, TypeError), match=message):
        NoiseTracker([0, 1, 0]).record(torch.tensor(index), torch.tensor(losses))


@pytest.mark.parametrize("assign", [False, True])
def test_load_state_dict_restores_every_stored_key(assign):
    state, tracker = make_updated_tracker().state_dict(), NoiseTracker([0] * 40)
    assert list(state) == ["recorded", "losses", "mean_losses", "scores", "epochs_seen", "clean_prob", "flagged"]
    tracker.load_state_dict(state, assign=assign)
    torch.testing.assert_close(tracker.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(tracker.losses, LOSSES)
    assert not list(tracker.buffers())
