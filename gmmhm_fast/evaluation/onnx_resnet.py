"""A stored plain ResNet, float or quantized, as a graph for ONNX Runtime. It needs no torch."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from gmmhm_fast.data.parallel import get_cpu_count
from gmmhm_fast.models.resnet_layers import (
    BATCH_NORM_EPSILON,
    IMAGES,
    MAX_LEVEL,
    PADDING_LEVEL,
    STEM,
    Layer,
    is_int8,
    list_layers,
    list_stage_outputs,
)
from gmmhm_fast.utils.onnx_runtime import import_onnxruntime

_OPSET, _IR_VERSION = 18, 9
_BATCH_NORM_TENSORS = ("weight", "bias", "running_mean", "running_var")


class OnnxResNet:
    """Computes the spatial mean of each stage.

    The weights are inputs of the graph: as constants, they would take longer to serialize than a few images take.

    Args:
        weights: The state dict of a timm ResNet, or of an `Int8ResNet`.
        architecture: That of an `Int8ResNet`, or None.
    """

    def __init__(self, weights: Mapping[str, np.ndarray], architecture: Mapping[str, Any] | None) -> None:
        self._weights, self._nodes, self._inputs = weights, list[Any](), dict[str, np.ndarray]()
        self._is_int8 = is_int8(architecture)
        layers = list_layers(architecture["shapes"] if architecture else {name.rpartition(".")[0] for name in weights})
        outputs, means = {IMAGES: self._add_input_levels() if self._is_int8 else IMAGES}, []
        for index, layer in enumerate(layers):
            prefix = f"convolutions.{index}"
            inputs = outputs[layer.input], outputs.get(layer.residual or "")
            values = self._add_int8_layer(layer, prefix, *inputs) if self._is_int8 else self._add_layer(layer, *inputs)
            if layer.name == STEM:
                values = self._add_node("MaxPool", values, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
            outputs[layer.name] = values
            if layer.name in list_stage_outputs(layers):
                mean = self._add_node("Flatten", self._add_node("GlobalAveragePool", values))
                means.append(self._add_node("Mul", mean, weights[f"{prefix}.step"]) if self._is_int8 else mean)
        self._session = self._create_session(means)

    def compute_stage_means(self, images: np.ndarray) -> list[np.ndarray]:
        """Return float32 [B, C] for each stage, from normalized images [B, 3, S, S]."""
        return self._session.run(None, {IMAGES: np.ascontiguousarray(images), **self._inputs})

    def _add_layer(self, layer: Layer, values: str, residual: str | None) -> str:
        values = self._add_convolution(layer, values, self._weights[f"{layer.name}.weight"])
        statistics = (self._weights[f"{layer.norm_name}.{name}"] for name in _BATCH_NORM_TENSORS)
        values = self._add_node("BatchNormalization", values, *statistics, epsilon=BATCH_NORM_EPSILON)
        values = self._add_node("Add", values, residual) if residual else values
        return values if layer.is_shortcut else self._add_node("Relu", values)

    def _add_int8_layer(self, layer: Layer, prefix: str, values: str, residual: str | None) -> str:
        weight, multiplier, bias = (self._weights[f"{prefix}.{name}"] for name in ("weight", "multiplier", "bias"))
        values = self._add_convolution(layer, values, weight * multiplier[:, None, None, None], bias)
        if residual:
            values = self._add_node("Add", values, self._add_node("Mul", residual, layer.residual_gain))
        return self._add_rounding(values)

    def _add_input_levels(self) -> str:
        scale, offset = (self._weights[name][:, None, None] for name in ("pixel_scale", "pixel_offset"))
        levels = self._add_rounding(self._add_node("Add", self._add_node("Mul", IMAGES, scale), offset))
        return self._add_node("Pad", levels, self._add_node("Constant", value_ints=[0, 0, 3, 3] * 2), PADDING_LEVEL)

    def _add_rounding(self, values: str) -> str:
        return self._add_node("Round", self._add_node("Clip", values, 0, MAX_LEVEL))

    def _add_convolution(self, layer: Layer, values: str, weight: np.ndarray, *bias: np.ndarray) -> str:
        padding = 0 if self._is_int8 and layer.name == STEM else weight.shape[-1] // 2
        return self._add_node("Conv", values, weight, *bias, strides=[layer.stride] * 2, pads=[padding] * 4)

    def _add_node(self, op_type: str, *operands: str | float | np.ndarray, **attributes: Any) -> str:
        """Return the name of the new node's output. An operand that is not a name becomes a float32 input."""
        names = []
        for operand in operands:
            names.append(operand if isinstance(operand, str) else f"input{len(self._inputs)}")
            if not isinstance(operand, str):
                self._inputs[names[-1]] = np.asarray(operand, np.float32, order="C")
        self._nodes.append(helper.make_node(op_type, names, [f"node{len(self._nodes)}"], **attributes))
        return self._nodes[-1].output[0]

    def _create_session(self, output_names: list[str]) -> Any:
        inputs, outputs = (
            [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in names]
            for names in ((IMAGES, *self._inputs), output_names)
        )
        graph = helper.make_graph(self._nodes, "resnet", inputs, outputs)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", _OPSET)], ir_version=_IR_VERSION)
        onnxruntime = import_onnxruntime()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = get_cpu_count(), 4  # errors are raised instead
        return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
