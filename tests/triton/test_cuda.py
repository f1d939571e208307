"""Behaviour that needs a CUDA device: graphs, streams, assertions, memory and races."""

import subprocess
import sys

import pytest
import torch

from gmmhm_fast.diagnostics.kernel_parity import ALL_OPS, JOINT_OP, JOINT_SOFTMAX_OP, OPS, compute_value_and_gradients
from tests.ops.support import BackendRunner

pytestmark = pytest.mark.gpu
runner = BackendRunner("triton", "cuda")
for_each_op = pytest.mark.parametrize("op", [*OPS, JOINT_OP, JOINT_SOFTMAX_OP])
for_each_shape = pytest.mark.parametrize("shape", [(16, 3, 2), (64, 14, 4), (64, 100, 6), (16, 1000, 15)])


def run_step(op, inputs, **options):
    leaves = [tensor.detach().requires_grad_() for tensor in inputs[:3]]
    value = runner.bind_op(op, samples=2000)(*leaves, *inputs[3:], **options)
    return [value.detach(), *torch.autograd.grad(value.square().sum(), leaves)]


@for_each_op
@for_each_shape
def test_same_seed_is_bitwise_reproducible(op, shape):
    inputs = runner.make_inputs(op, *shape)
    first = run_step(op, inputs)
    for _ in range(20):
        torch.full((2**22,), torch.nan, device="cuda")  # fills the allocator's next block with NaN
        assert all(map(torch.equal, run_step(op, inputs), first))


@pytest.mark.parametrize("op", ALL_OPS)
@pytest.mark.parametrize(
    ("shape", "samples"), [((3, 22_000, 15), 101), ((2, 21_843, 150), 101), ((2, 1000, 64), 1001), ((5000, 3, 2), 301)]
)
def test_large_class_count_rank_and_batch_match_reference(op, shape, samples):
    runner.assert_parity(op, runner.make_inputs(op, *shape), samples=samples)


@for_each_op
@pytest.mark.parametrize("estimator", ["mc", "sobol"])
def test_graph_replay_draws_new_noise(op, estimator):
    inputs = runner.make_inputs(op, 16, 3, 2)
    expected = run_step(op, inputs, estimator=estimator)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        seeded, unseeded = (
            run_step(op, inputs, estimator=estimator),
            run_step(op, inputs, estimator=estimator, seed=None),
        )
    graph.replay()
    first = unseeded[1].clone()
    graph.replay()
    assert all(map(torch.equal, seeded, expected))
    assert not torch.equal(first, unseeded[1])


@for_each_op
def test_op_runs_on_the_current_stream_without_synchronizing(op):
    inputs = runner.make_inputs(op, 16, 131, 2)
    expected, delayed_loc = run_step(op, inputs), torch.zeros_like(inputs[0])
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(200_000_000)  # a launch on another stream would read `delayed_loc` before it is filled
            results = run_step(op, [delayed_loc.copy_(inputs[0]), *inputs[1:]])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    assert all(map(torch.equal, results, expected))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@for_each_op
def test_second_device_matches_reference(op):
    second_runner = BackendRunner("triton", "cuda:1")
    second_runner.assert_parity(op, second_runner.make_inputs(op, 4, 131, 2))


@for_each_op
def test_peak_memory_excludes_the_samples(op):
    inputs = runner.make_inputs(op, 64, 1000, 15)
    torch.cuda.reset_peak_memory_stats()
    baseline_bytes = torch.cuda.memory_allocated()
    compute_value_and_gradients(runner.bind_op(op, samples=200_000), inputs)
    assert torch.cuda.max_memory_allocated() - baseline_bytes < 128 * 2**20  # the samples would take 51 GB


def test_target_out_of_range_is_a_device_side_assertion():
    code = (
        "import torch; from gmmhm_fast import functional as GF; x = torch.ones(2, 3, device='cuda');"
        "print(GF.mc_cross_entropy(x, x, None, torch.tensor([0, 3], device='cuda')).item())"
    )
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert process.returncode != 0
    assert "a target is outside" in process.stdout + process.stderr
