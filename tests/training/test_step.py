"""The step's requirements for CUDA graph capture, checked without a GPU."""

import sys
from unittest.mock import MagicMock

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

from gmmhm_fast import TrainConfig, Trainer
from gmmhm_fast.labels import get_task
from gmmhm_fast.training import compilation
from gmmhm_fast.training.builder import resolve_config
from tests.support import create_tiny_config, get_losses, run_training

CASES = pytest.mark.parametrize(
    ("data", "settings"),
    [
        ("class_directories", {"precision": "bf16", "teacher": True}),
        ("class_directories", {"method": "hm", "optimizer": "adamw"}),
        ("findings_csv", {"precision": "fp16", "image_size": 8}),
    ],
    ids=["gmm-hm", "hm", "multilabel"],
)


def synchronizes_with_host(operation, args):
    """Whether the host needs a tensor's value, as for `.item()`, `nonzero` or indexing by a mask."""
    if operation in (torch.ops.aten.index.Tensor, torch.ops.aten.index_put_.default):
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags))


class OperationRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert not synchronizes_with_host(operation, args), operation
        self.calls.append((operation, [arg.shape for arg in args if isinstance(arg, torch.Tensor)]))
        return operation(*args, **kwargs or {})


def create_stepped_trainer(config, out):
    """A trainer after one step, with half of its labels flagged, and its batches. The last is padded."""
    trainer = Trainer(config, out)
    trainer.tracker.flagged[::2] = True
    trainer.step.start_epoch(0)
    batches = list(trainer.loader.iterate_epoch())
    trainer.step(*batches[0], 0.01)
    assert (batches[-1][0].indices >= 0).sum() < (batches[0][0].indices >= 0).sum()
    return trainer, batches


@CASES
def test_step_has_static_operations_and_no_host_synchronization(request, tmp_path, data, settings):
    trainer, batches = create_stepped_trainer(create_tiny_config(request.getfixturevalue(data), **settings), tmp_path)
    traces = []
    for batch, image_count in batches[1], batches[-1]:
        with OperationRecorder() as operations:
            trainer.step(batch, image_count, 0.01)
        traces.append(operations.calls)
        trainer.tracker.flagged.zero_()
    assert traces[0] == traces[1]
    assert {"gmmhm", "aten"} <= {op.namespace for op, _ in traces[0]}


def test_traced_step_matches_eager_step_on_other_batches(class_directories, tmp_path):
    """Forward, backward and update are recorded once, as a capture does, and follow the eager step."""
    (eager, batches), (traced, _) = (
        create_stepped_trainer(create_tiny_config(class_directories, teacher=True), tmp_path) for _ in range(2)
    )
    before = {name: tensor.clone() for name, tensor in traced.step.state_dict().items()}
    graph = make_fx(lambda *batch: traced.step.run_eagerly(*batch))(*batches[0][0])
    traced.step.load_state_dict(before)
    traced.step._run_step = graph
    for trainer in eager, traced:
        trainer.step.start_epoch(1)
        for index, (batch, image_count) in enumerate(batches):
            with torch.set_grad_enabled(trainer is eager):
                trainer.step(batch, image_count, 0.01 / (1 + index))
    torch.testing.assert_close(traced.step.state_dict(), eager.step.state_dict(), equal_nan=True)
    assert not torch.equal(before["model.head.noise.linear.weight"], traced.session.model.head.noise.linear.weight)


def test_warm_up_before_capture_restores_state(class_directories, tmp_path, monkeypatch):
    """A GPU's path, with mocks for CUDA's streams and graphs."""
    config = create_tiny_config(class_directories, precision="fp16", image_size=8, epochs=1)
    plain, captured = Trainer(config, tmp_path), Trainer(config, tmp_path)
    batch, image_count = next(plain.loader.iterate_epoch())
    captured.step.use_cuda_graph = True
    for name in (
        "Stream",
        "stream",
        "current_stream",
        "graph",
        "CUDAGraph",
        "get_sync_debug_mode",
        "set_sync_debug_mode",
    ):
        monkeypatch.setattr(torch.cuda, name, MagicMock())
    for trainer in plain, captured:
        trainer.step.start_epoch(0)
        trainer.step(batch, image_count, 0.01)
    assert torch.cuda.CUDAGraph().replay.call_count == 1
    captured.step.run_eagerly(*batch)  # what that replay would have done
    torch.testing.assert_close(captured.step.state_dict(), plain.step.state_dict(), rtol=0, atol=0, equal_nan=True)
    assert captured.step.loss_sum == plain.step.loss_sum


@pytest.mark.parametrize(
    ("settings", "image_count", "device", "expected"),
    [
        ({}, 5000, "cpu", True),
        ({}, 1000, "cpu", False),
        ({"image_size": 64}, 5000, "cpu", False),
        ({"precision": "fp32"}, 5000, "cpu", False),
        ({"compile": False}, 5000, "cpu", False),
        ({}, 5000, "cuda", False),
        ({"compile": True}, 10, "cuda", True),
    ],
)
def test_long_cpu_runs_are_compiled(settings, image_count, device, expected, monkeypatch):
    config = resolve_config(TrainConfig(**settings), 3, get_task(False))
    arguments = config, image_count, torch.device(device), torch.float32 if "precision" in settings else torch.bfloat16
    monkeypatch.setenv("CXX", sys.executable)
    assert compilation.should_compile(*arguments) is expected
    monkeypatch.setenv("CXX", "missing-compiler")
    assert compilation.should_compile(*arguments) is bool(config.compile)


@pytest.mark.parametrize("fails", [False, True])
def test_automatic_compilation_does_not_change_the_run(finished_trainer, tmp_path, monkeypatch, fails):
    calls = []

    def compile_module(module, **_):
        def call(*arguments):
            calls.append(loss := module(*arguments))
            if fails:
                raise RuntimeError("no compiler")
            return loss

        return call

    monkeypatch.setattr("gmmhm_fast.training.step.should_compile", lambda *_: True)
    monkeypatch.setattr(torch, "compile", compile_module)
    trainer = run_training(finished_trainer.config, tmp_path)
    assert len(calls) == 1 + (not fails) * 3 * len(trainer.loader)
    assert get_losses(trainer) == get_losses(finished_trainer)


def test_objective_compiles_without_graph_break(class_directories, tmp_path):
    trainer, batches = create_stepped_trainer(create_tiny_config(class_directories, teacher=True), tmp_path)
    arguments = *batches[-1][0], torch.tensor(5)
    compiled = torch.compile(trainer.step.objective, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*arguments), trainer.step.objective(*arguments))
