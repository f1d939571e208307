"""The joint losses over many positions: `mc_joint_cross_entropy`, and the binary loss in two passes."""

import math

import pytest
import torch
import torch.nn.functional as F

from gmmhm_fast import functional as GF
from gmmhm_fast.diagnostics.kernel_parity import (
    JOINT_OP,
    JOINT_SOFTMAX_OP,
    TOLERANCE,
    compare_op,
    compute_value_and_gradients,
    make_random_inputs,
)
from tests.ops.support import on_all_backends, on_compiled_backends, on_kernel_backends


@on_all_backends
@pytest.mark.parametrize(("reduction", "is_soft"), [("mean", False), ("sum", True), ("none", False)])
def test_loss_without_noise_is_the_sum_of_torch_losses(runner, reduction, is_soft):
    loc, diag, _, target = runner.make_inputs(JOINT_SOFTMAX_OP, 2, 3, 0)
    target[0, 1] = -100
    target, options = diag.softmax(2) if is_soft else target, {"weight": diag[0, 0], "label_smoothing": 0.1}
    loc.requires_grad_()
    actual = runner.bind_op(JOINT_SOFTMAX_OP, samples=5)(loc, None, None, target, reduction=reduction, **options)
    row_losses = F.cross_entropy(loc.mT / 1.5, target.mT if is_soft else target, reduction="none", **options).sum(1)
    expected = row_losses if reduction == "none" else getattr(row_losses, reduction)()
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss.sum(), loc) for loss in (actual, expected)))


@on_compiled_backends
def test_one_position_equals_mc_cross_entropy(runner):
    inputs = runner.make_inputs("mc_cross_entropy", 3, 5, 2)
    options = {"samples": 700, "distribution": "gumbel", "row_ids": runner.make_tensor([7, 0, 2**40])}
    joint = runner.bind_op(JOINT_SOFTMAX_OP, **options)
    torch.testing.assert_close(
        compute_value_and_gradients(lambda *tensors: joint(*(tensor[:, None] for tensor in tensors)), inputs),
        compute_value_and_gradients(runner.bind_op("mc_cross_entropy", **options), inputs),
    )


@on_all_backends
def test_ignored_positions_are_not_read_and_nan_stays_in_its_row(runner):
    inputs = runner.make_inputs(JOINT_SOFTMAX_OP, 3, 2, 1)
    inputs[3][0] = runner.make_tensor([1, -100])
    inputs[3][1] = -100
    inputs[0][0, 0, 0] = -math.inf
    mask, options = inputs[3] == -100, {"samples": 5, "reduction": "none"}
    inputs[0][mask], inputs[1][mask], inputs[2][mask], inputs[2][2, 0, 0] = torch.nan, torch.nan, torch.inf, torch.nan
    for result in compute_value_and_gradients(runner.bind_op(JOINT_SOFTMAX_OP), inputs, **options):
        assert (result[:2].abs() < 1e-6).all()
        assert result[2].isnan().any()


@on_kernel_backends
@pytest.mark.parametrize(("logit_scale", "noise_scale"), [(1e4, 1), (100, 300)])
def test_extreme_values_match_reference(runner, logit_scale, noise_scale):
    loc, diag, factors, target = runner.make_inputs(JOINT_SOFTMAX_OP, 1, 3, 1, position_count=5)
    runner.assert_parity(JOINT_SOFTMAX_OP, [logit_scale * loc, diag, noise_scale * factors, target], samples=13)


@on_compiled_backends
@pytest.mark.parametrize("has_diag", [False, True])
@pytest.mark.parametrize("noise_scale", [0.01, 1])  # every sample has weight, or only a few
@pytest.mark.parametrize(("op", "classes", "samples"), [(JOINT_SOFTMAX_OP, 3, 270), (JOINT_OP, 16_401, 33)])
def test_several_splits_and_blocks_match_reference(runner, op, classes, samples, noise_scale, has_diag):
    loc, diag, factors, target = runner.make_inputs(op, 1, classes, 7, position_count=701)
    target[:, 5:300:3] = -1
    inputs = [loc, noise_scale * diag, noise_scale * factors, target]
    errors = compare_op(op, inputs, runner.backend, samples=samples, has_diag=has_diag, ignore_index=-1)
    assert max(parity.error for parity in errors) < TOLERANCE


@pytest.mark.parametrize(
    ("replacements", "message"),
    [
        ({0: torch.zeros(2, 3)}, r"loc must have shape \[B, P, C\]"),
        ({2: torch.zeros(2, 2, 3)}, r"factors must have shape \[B, P, C, R\]"),
        ({3: torch.zeros(2, dtype=torch.int64)}, r"a target of classes must have shape \[2, 2\]"),
        ({3: torch.full((2, 2), 3)}, "a target class must be from 0 to C - 1"),
        ({3: torch.zeros(2, 2, 3, requires_grad=True)}, "detach them, or pass backend='reference'"),
    ],
)
def test_invalid_arguments_raise(replacements, message):
    inputs = dict(enumerate(make_random_inputs(JOINT_SOFTMAX_OP, 2, 3, 1))) | replacements
    with pytest.raises((ValueError, RuntimeError), match=message):
        GF.mc_joint_cross_entropy(*inputs.values())
