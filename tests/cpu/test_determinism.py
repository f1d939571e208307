"""For a fixed seed, results are bit-identical for every partition of the work."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from gmmhm_fast import functional as GF
from gmmhm_fast.diagnostics.kernel_parity import ALL_OPS, OPS, VARIANCE_OPS, make_random_inputs

parametrize_op = pytest.mark.parametrize("op", ALL_OPS)
parametrize_shared_noise = pytest.mark.parametrize("shared_noise", [False, True])


def compute_outputs(op, inputs, **options):
    """Return the unreduced value and the gradients of loc, diag and factors."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs[:3]]
    if len(inputs) > 3:
        options["reduction"] = "none"
    value = getattr(GF, op)(*leaves, *inputs[3:], seed=5, backend="cpu", **options)
    if op in VARIANCE_OPS:
        return [value.detach()]
    return [value.detach(), *torch.autograd.grad(value.square().sum(), leaves)]


def assert_bit_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@parametrize_op
@parametrize_shared_noise
@pytest.mark.parametrize("estimator", ["mc", "sobol"])
@pytest.mark.parametrize(("batch_size", "samples"), [(1, 40_000), (7, 3000), (70, 100)])
def test_mc_op_any_thread_count_is_bit_identical(
    instruction_set, set_thread_count, op, shared_noise, estimator, batch_size, samples
):
    inputs = make_random_inputs(op, batch_size, 5, 2)
    inputs[0][:, 0] -= 90  # gives the splits different log-space shifts
    options = {"samples": samples, "estimator": estimator, "shared_noise": shared_noise}
    set_thread_count(1)
    expected = compute_outputs(op, inputs, **options)
    for thread_count in (3, 5):
        set_thread_count(thread_count)
        assert_bit_identical(compute_outputs(op, inputs, **options), expected)


def test_cross_entropy_splits_in_several_waves_is_bit_identical(set_thread_count):
    inputs = make_random_inputs("mc_cross_entropy", 1, 9000, 30)  # five splits with 2.3 MB of accumulators each
    set_thread_count(1)
    expected = compute_outputs("mc_cross_entropy", inputs, samples=2100)
    set_thread_count(3)
    assert_bit_identical(compute_outputs("mc_cross_entropy", inputs, samples=2100), expected)


@parametrize_op
@parametrize_shared_noise
def test_mc_op_row_subset_matches_full_batch(instruction_set, op, shared_noise):
    inputs = make_random_inputs(op, 40, 6, 3)
    inputs[2][::3] *= 50  # these rows take the max-subtraction path
    rows = torch.tensor([38, 1, 3])
    full_outputs = compute_outputs(op, inputs, samples=1200, shared_noise=shared_noise)
    subset_outputs = compute_outputs(
        op, [tensor[rows] for tensor in inputs], samples=1200, shared_noise=shared_noise, row_ids=rows
    )
    assert_bit_identical(subset_outputs, [tensor[rows] for tensor in full_outputs])


@parametrize_shared_noise
def test_binary_cross_entropy_with_mask_leaves_active_entries_unchanged(instruction_set, shared_noise):
    op = "mc_binary_cross_entropy"
    inputs = make_random_inputs(op, 6, 14, 4)
    active_mask = torch.rand(6, 14, generator=torch.Generator().manual_seed(0)) < 0.6
    full_outputs = compute_outputs(op, inputs, samples=1200, shared_noise=shared_noise)
    masked_outputs = compute_outputs(op, inputs, samples=1200, shared_noise=shared_noise, weight=active_mask)
    assert_bit_identical(
        [tensor[active_mask] for tensor in masked_outputs], [tensor[active_mask] for tensor in full_outputs]
    )


def test_mc_op_concurrent_calls_match_sequential_calls():
    jobs = [(op, make_random_inputs(op, 4, 9, 2)) for op in OPS] * 3
    with ThreadPoolExecutor(3) as pool:
        concurrent_outputs = list(pool.map(lambda job: compute_outputs(*job), jobs))
    assert_bit_identical(concurrent_outputs, [compute_outputs(*job) for job in jobs])


def test_joint_cross_entropy_in_several_splits_is_bit_identical(set_thread_count):
    inputs = make_random_inputs("mc_joint_cross_entropy", 2, 3, 2, position_count=1000)
    set_thread_count(1)
    expected = compute_outputs("mc_joint_cross_entropy", inputs, samples=40)
    set_thread_count(4)
    assert_bit_identical(compute_outputs("mc_joint_cross_entropy", inputs, samples=40), expected)
