"""Export of a classifier to ONNX, with its classes, thresholds and preprocessing as metadata."""

import copy
import dataclasses
import json
import logging
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from gmmhm_fast.artifacts.files import write_atomically
from gmmhm_fast.artifacts.model_file import ModelFile
from gmmhm_fast.config.migration import FORMAT_VERSION
from gmmhm_fast.evaluation.calibration import calibrate_logits
from gmmhm_fast.labels.task import get_task
from gmmhm_fast.utils.onnx_runtime import import_onnxruntime

try:
    onnxruntime = import_onnxruntime()
    import onnxscript  # noqa: F401  (torch's exporter needs it)
except ImportError:
    raise ImportError(
        "export needs ONNX: run `pip install onnx onnxruntime onnxscript` on Python 3.14 "
        "(onnxruntime has no build for 3.15)"
    ) from None

TOLERANCE = 1e-3  # in probability: far above float32 rounding error, far below that of a wrongly converted layer


class ExportedClassifier(nn.Module):
    """Maps images [B, 3, S, S] in 0..1 to probabilities [B, C]. It includes the normalization, so callers need none."""

    def __init__(self, network: nn.Module, stored: ModelFile) -> None:
        super().__init__()
        self.network, self.task, self.calibration = network, get_task(stored.multilabel), stored.calibration
        self.mean = nn.Buffer(torch.tensor(stored.preprocessing.mean)[:, None, None])
        self.std = nn.Buffer(torch.tensor(stored.preprocessing.std)[:, None, None])

    def forward(self, images: Tensor) -> Tensor:
        logits = self.network((images - self.mean) / self.std)
        return self.task.compute_probabilities(calibrate_logits(logits, self.calibration))


def export_onnx(network: nn.Module, stored: ModelFile, path: Path) -> None:
    """Write `network`, which `stored` describes, to `path`, unless onnxruntime differs from it by over TOLERANCE."""
    network = copy.deepcopy(network).to("cpu", memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    model, preprocessing = ExportedClassifier(network, stored).eval().requires_grad_(False), stored.preprocessing
    images = torch.rand(3, 3, preprocessing.size, preprocessing.size, generator=torch.Generator().manual_seed(0))
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):  # about torch's internals; the result is verified below
        try:
            program = torch.onnx.export(
                model,
                (images[:2],),
                input_names=["images"],
                output_names=["probabilities"],
                dynamic_shapes=({0: "batch"},),
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            raise ValueError(f"PyTorch cannot export this backbone: {str(error.__cause__)[:300]}") from error
    assert program is not None
    metadata = {
        "format_version": FORMAT_VERSION,
        "classes": stored.classes,
        "multilabel": stored.multilabel,
        "thresholds": stored.calibration and stored.calibration.thresholds,
        "notes": stored.calibration.notes if stored.calibration else [],
        "preprocessing": {
            **dataclasses.asdict(preprocessing),
            "input": "RGB in 0..1, the whole image resized bilinearly with antialiasing to size x size; "
            "the graph applies mean and std",
        },
    }
    program.model.metadata_props.update({name: json.dumps(value) for name, value in metadata.items()})
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, which contain local paths
    content = program.model_proto.SerializeToString()

    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    for batch in (images[:1], images):
        max_error = np.abs(session.run(None, {"images": batch.numpy()})[0] - model(batch).numpy()).max()
        if not max_error <= TOLERANCE:
            raise ValueError(
                f"onnxruntime's probabilities differ from PyTorch's by {max_error:.2g}; nothing was written"
            )
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)
