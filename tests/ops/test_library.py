"""The ops under torch.library and torch.compile."""

import subprocess
import sys

import pytest
import torch

from gmmhm_fast import functional as GF
from gmmhm_fast.backends.interface import Backend
from gmmhm_fast.diagnostics.kernel_parity import JOINT_OP, OPS, compute_value_and_gradients, make_random_inputs
from tests.ops.support import on_compiled_backends


@on_compiled_backends
@pytest.mark.parametrize("name", [name for name in vars(Backend) if name[0] != "_" and name != "apply_jacobian"])
def test_opcheck(runner, name):
    *gaussians, target = runner.make_inputs("mc_cross_entropy", 3, 4, 2)
    probabilities = gaussians[1].softmax(1)
    op_arguments = {
        "log_softmax": (target > 0,),
        "log_softmax_backward": (None, probabilities.log(), 0 * probabilities, probabilities),
        "cross_entropy": (target, probabilities[0], -100, "none", True),
        "binary_cross_entropy": (probabilities, None, "mean", True),
        "joint_binary_cross_entropy": (probabilities, probabilities, "none", True),
        "joint_cross_entropy": (probabilities.view(3, 2, 2), "none", True),
        "softmax_variance": (),
        "sigmoid_variance": (),
    }.get(name.removeprefix("quadrature_"), (True,))
    leaves = [tensor.requires_grad_(not name.endswith(("_backward", "_variance"))) for tensor in gaussians]
    arguments = (*leaves, runner.make_tensor(5), None, 1.5, 20, False, False, "normal", runner.backend, *op_arguments)
    results = torch.library.opcheck(getattr(torch.ops.gmmhm, name), arguments)
    assert set(results.values()) == {"SUCCESS"}


@on_compiled_backends
@pytest.mark.parametrize(("op", "estimator"), [*((op, "mc") for op in OPS), (OPS[1], "quadrature"), (OPS[2], "sobol")])
def test_compile_reuses_one_graph_across_batch_sizes(runner, op, estimator):
    def function(*inputs):
        return getattr(GF, op)(*inputs, samples=50, seed=3, estimator=estimator)

    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    for batch, stance in [(4, "default"), (6, "default"), (9, "fail_on_recompile")]:
        inputs = runner.make_inputs(op, batch, 3, 2)
        if op == "mc_cross_entropy":
            inputs[3][1] = -100
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(
                compute_value_and_gradients(compiled, inputs), compute_value_and_gradients(function, inputs)
            )


@pytest.mark.parametrize(("batch_size", "dtype"), [(0, torch.float32), (2, torch.float64)])
def test_compile_traces_the_reference_with_sobol_points(batch_size, dtype):
    def function(*inputs):
        return GF.mc_log_softmax(*inputs, samples=5, seed=3, estimator="sobol")

    torch.compiler.reset()
    inputs = [tensor.to(dtype) for tensor in make_random_inputs("mc_log_softmax", batch_size, 3, 2)]
    compiled = torch.compile(function, fullgraph=True, backend="eager")
    torch.testing.assert_close(*(compute_value_and_gradients(f, inputs) for f in (compiled, function)))


@on_compiled_backends
def test_compile_traces_joint_loss_and_variance_without_diag(runner):
    def function(loc, diag, factors, target):
        variance = GF.mc_softmax_variance(loc, diag, factors, samples=50, seed=3).detach()
        return GF.mc_joint_binary_cross_entropy(loc, diag, factors, target, weight=variance, samples=50, seed=3)

    torch.compiler.reset()
    compiled, inputs = (
        torch.compile(function, fullgraph=True, backend="aot_eager"),
        runner.make_inputs(JOINT_OP, 4, 3, 2),
    )
    torch.testing.assert_close(*(compute_value_and_gradients(f, inputs, has_diag=False) for f in (compiled, function)))


@on_compiled_backends
def test_inductor_preserves_values_and_draws_new_noise(runner):
    def compute_losses(loc, diag, factors, target):
        inputs = (loc, diag.exp(), factors.mT.contiguous().mT, target)
        unseeded = [GF.mc_cross_entropy(*inputs, samples=50).detach() for _ in range(2)]
        return GF.mc_cross_entropy(*inputs, samples=50, seed=3, label_smoothing=0.1), *unseeded

    torch.compiler.reset()
    compiled, inputs = torch.compile(compute_losses, fullgraph=True), runner.make_inputs("mc_cross_entropy", 4, 3, 2)
    results = [compute_value_and_gradients(lambda *x, f=f: f(*x)[0], inputs) for f in (compiled, compute_losses)]
    torch.testing.assert_close(*results)
    leaves = [tensor.requires_grad_() for tensor in inputs[:3]]
    assert len({float(loss) for _ in range(2) for loss in compiled(*leaves, inputs[3])[1:]}) == 4


def test_import_loads_only_torch_and_the_standard_library():
    code = "import sys, torch; old = set(sys.modules); import gmmhm_fast.functional; print(*set(sys.modules) - old)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert {name.split(".")[0] for name in loaded} - sys.stdlib_module_names <= {"gmmhm_fast", "torch"}
    assert "torch._dynamo" not in loaded
