"""The ops' integration with torch: strides, dtypes, seeds and autograd."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from gmmhm_fast import functional as GF
from gmmhm_fast import reference
from gmmhm_fast.diagnostics.kernel_parity import OPS, compute_value_and_gradients, make_random_inputs
from tests.ops.support import on_all_backends, on_compiled_backends

for_each_op = pytest.mark.parametrize("op", OPS)


def get_unreduced_options(op):
    return {"reduction": "none"} if "entropy" in op else {}


def make_transposed(tensor):
    return tensor.transpose(0, -1).contiguous().transpose(0, -1)


def make_sliced(tensor):
    return torch.stack([tensor + 1, tensor], dim=-1)[..., 1]


def make_expanded(tensor):
    return tensor[:1].expand_as(tensor)


LAYOUTS = [torch.clone, make_transposed, make_sliced, make_expanded]


@on_compiled_backends
@for_each_op
@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(
    shape=st.tuples(st.integers(1, 5), st.integers(1, 150), st.integers(0, 20)),
    samples=st.integers(1, 300),
    scales=st.tuples(*[st.sampled_from([0, 0.01, 1, 8])] * 3),
    layouts=st.tuples(*[st.sampled_from(LAYOUTS)] * 4),
    options=st.fixed_dictionaries(
        {
            "temperature": st.sampled_from([0.4, 1.5, 20]),
            "estimator": st.sampled_from(["mc", "sobol"]),
            "shared_noise": st.booleans(),
            "seed": st.integers(-(2**63), 2**64 - 1),
        }
    ),
)
def test_random_shapes_strides_and_magnitudes_match_reference(runner, op, shape, samples, scales, layouts, options):
    inputs = runner.make_inputs(op, *shape)
    inputs[:3] = [scale * tensor for scale, tensor in zip(scales, inputs, strict=False)]
    inputs = [layout(tensor) for layout, tensor in zip(layouts, inputs, strict=False)]
    runner.assert_parity(op, inputs, samples=samples, **options)


@on_all_backends
@for_each_op
@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_strided_upstream_gradient_equals_contiguous(runner, op, layout):
    inputs = runner.make_inputs(op, 3, 3, 2)
    leaves = [tensor.requires_grad_() for tensor in inputs[:3]]
    value = runner.bind_op(op, samples=9)(*inputs, **get_unreduced_options(op))
    upstream = layout(value.detach().cos())
    strided = torch.autograd.grad(value, leaves, upstream, retain_graph=True)
    torch.testing.assert_close(strided, torch.autograd.grad(value, leaves, upstream.contiguous()), rtol=0, atol=0)


@on_all_backends
def test_upstream_gradient_scales_each_row(runner):
    inputs = runner.make_inputs("mc_cross_entropy", 3, 3, 2)
    factors, weights = inputs[2].requires_grad_(), runner.make_tensor([0.0, 1, 5])
    losses = runner.bind_op("mc_cross_entropy")(*inputs, reduction="none")
    (baseline,) = torch.autograd.grad(losses.sum(), factors, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(losses, factors, weights)[0], baseline * weights[:, None, None])


@on_compiled_backends
@for_each_op
@pytest.mark.parametrize("autocast", [False, True])
def test_half_and_mixed_dtypes_equal_float32(runner, op, autocast):
    loc, diag, factors, *target = runner.make_inputs(op, 3, 5, 2)
    mixed = [loc.bfloat16(), diag, factors.half()]
    with torch.autocast(runner.device, torch.bfloat16, enabled=autocast):
        value, *gradients = compute_value_and_gradients(runner.bind_op(op), mixed + target)
    exact, *expected = compute_value_and_gradients(runner.bind_op(op), [tensor.float() for tensor in mixed] + target)
    assert torch.equal(value, exact)
    torch.testing.assert_close(
        gradients, [gradient.to(template.dtype) for gradient, template in zip(expected, mixed, strict=True)]
    )


@on_compiled_backends
def test_float64_inputs_use_the_reference(runner):
    inputs = [tensor.double() for tensor in runner.make_inputs("mc_log_softmax", 2, 3, 2)]
    value = runner.bind_op("mc_log_softmax")(*inputs, backend="auto")
    assert torch.equal(value, reference.mc_log_softmax(*inputs, samples=37, seed=0))


@on_compiled_backends
@for_each_op
def test_manual_seed_determines_the_noise(runner, op):
    inputs, function = runner.make_inputs(op, 3, 5, 2), runner.bind_op(op, seed=None, samples=3000)
    runs = []
    for backend in (runner.backend, runner.backend, "reference"):
        torch.manual_seed(7)
        runs.append(compute_value_and_gradients(function, inputs, backend=backend))
    torch.testing.assert_close(runs[0], runs[1], rtol=0, atol=0)
    torch.testing.assert_close(runs[0], runs[2], rtol=1e-4, atol=1e-5)
    assert not torch.equal(function(*inputs), runs[0][0])


@on_all_backends
@for_each_op
@pytest.mark.parametrize("options", [{"shared_noise": True}, {"row_ids": [2**40 + 3, -1]}], ids=["shared", "ids"])
def test_shared_noise_and_row_ids_match_reference(runner, op, options):
    options = {name: runner.make_tensor(value) if name == "row_ids" else value for name, value in options.items()}
    runner.assert_parity(op, runner.make_inputs(op, 2, 3, 2), seed=2**63 + 2**32 + 5, **options)


@on_compiled_backends
@for_each_op
def test_checkpointing_and_second_backward_repeat_the_gradients(runner, op):
    inputs, function = runner.make_inputs(op, 3, 5, 2), runner.bind_op(op, seed=None)
    leaves = [tensor.requires_grad_() for tensor in inputs[:3]]
    torch.manual_seed(0)
    value = function(*inputs).square().sum()
    first = torch.autograd.grad(value, leaves, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(value, leaves), first, rtol=0, atol=0)
    torch.manual_seed(0)
    value = checkpoint(function, *inputs, use_reentrant=False).square().sum()
    torch.testing.assert_close(torch.autograd.grad(value, leaves), first, rtol=0, atol=0)


@on_compiled_backends
@for_each_op
def test_second_derivative_raises(runner, op):
    inputs = runner.make_inputs(op, 2, 3, 2)
    loc = inputs[0].requires_grad_()
    with pytest.raises(RuntimeError, match="second derivative"):
        torch.autograd.grad(runner.bind_op(op)(*inputs).sum(), loc, create_graph=True)


@on_all_backends
@for_each_op
@pytest.mark.parametrize("classes", [3, 37, 131])
def test_forward_only_gives_the_same_value(runner, op, classes):
    inputs = runner.make_inputs(op, 2, classes, 2)
    torch.testing.assert_close(runner.bind_op(op)(*inputs), compute_value_and_gradients(runner.bind_op(op), inputs)[0])


def test_numpy_scalars_and_int32_row_ids_are_accepted():
    inputs, ids = make_random_inputs("mc_log_softmax", 2, 3, 2), torch.tensor([7, -2])
    baseline = GF.mc_log_softmax(*inputs, temperature=2, samples=9, seed=4, row_ids=ids)
    options = {"temperature": np.float32(2), "samples": np.int64(9), "seed": np.int32(4), "row_ids": ids.int()}
    for backend in ("cpu", "reference"):
        torch.testing.assert_close(GF.mc_log_softmax(*inputs, **options, backend=backend), baseline)


@pytest.mark.filterwarnings("ignore:`torch.jit.script`:FutureWarning")  # called by torch's own JVP decompositions
def test_forward_mode_and_torch_func_raise():
    loc, diag, _ = make_random_inputs("mc_log_softmax", 2, 3, 0)
    with pytest.raises(RuntimeError, match="backend='reference'"), forward_ad.dual_level():
        GF.mc_log_softmax(forward_ad.make_dual(loc, diag), diag)
    with pytest.raises(RuntimeError, match="backend='reference'"):
        torch.func.grad(lambda x: GF.mc_log_softmax(x, diag).sum())(loc)


def test_torch_export_records_the_op():
    class Loss(torch.nn.Module):
        def forward(self, *inputs):
            return GF.mc_cross_entropy(*inputs, samples=9, seed=0)

    first, second = (tuple(make_random_inputs("mc_cross_entropy", 2, 3, 2, seed=seed)) for seed in (0, 1))
    program = torch.export.export(Loss(), first)
    assert torch.ops.gmmhm.cross_entropy.default in {node.target for node in program.graph.nodes}
    assert program.module()(*second) == Loss()(*second)
