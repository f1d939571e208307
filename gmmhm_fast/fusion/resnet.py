"""Rewrites the training pass of a timm ResNet onto the fused operations, with `torch.fx`."""

import operator
from collections import defaultdict
from typing import Any

import torch
from timm.models.resnet import BasicBlock, Bottleneck, ResNet
from torch import fx, nn

from gmmhm_fast.fusion import batch_norm, convolution

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


class _ResNetTracer(fx.Tracer):
    """Traces only the containers, whose forward methods have no data-dependent control flow."""

    def is_leaf_module(self, module: nn.Module, qualified_name: str) -> bool:
        return type(module) not in (nn.Sequential, nn.Identity, BasicBlock, Bottleneck)


def can_fuse(backbone: Any) -> bool:
    """Whether `fuse_resnet` applies. It would bypass hooks, gradient checkpointing and layers in evaluation mode."""
    return (
        type(backbone) is ResNet
        and not backbone.grad_checkpointing
        and all(module.training and not any(getattr(module, name) for name in _HOOKS) for module in backbone.modules())
    )


def fuse_resnet(backbone: nn.Module, dtype: torch.dtype) -> fx.GraphModule:
    """A module that computes what `backbone` computes in training mode under autocast to `dtype`.

    It shares the parameters and buffers of `backbone`, which is not modified. Layers without a fused form are called
    as they are.
    """
    fused = fx.GraphModule(backbone, _ResNetTracer().trace(backbone))
    _fuse_batch_norms(fused)
    _group_convolutions(fused, dtype)
    fused.recompile()
    return fused


def _get_module(root: fx.GraphModule, node: fx.Node | None) -> Any:
    return root.get_submodule(str(node.target)) if node is not None and node.op == "call_module" else None


def _get_only_user(node: fx.Node | None) -> fx.Node | None:
    return next(iter(node.users)) if node is not None and len(node.users) == 1 else None


def _fuse_batch_norms(root: fx.GraphModule) -> None:
    """Replace each `norm`, `norm → relu` and `norm → add → relu` by one `FusedBatchNorm`."""
    graph = root.graph
    for node in list(graph.nodes):
        norm = _get_module(root, node)
        if not batch_norm.is_supported(norm):
            continue
        matched, inputs, user = [node], node.args, _get_only_user(node)
        if user is not None and type(_get_module(root, user)) is nn.ReLU:
            matched = [node, user]
        elif user is not None and user.target is operator.add and user.args[0] is node:
            activation = _get_only_user(user)
            if type(_get_module(root, activation)) is nn.ReLU:
                matched, inputs = [node, user, activation], (*inputs, user.args[1])

        name, consumers = f"fused_{node.name}", list(matched[-1].users)
        root.add_submodule(name, batch_norm.FusedBatchNorm(norm, relu=len(matched) > 1))
        with graph.inserting_before(matched[-1]):
            outputs = graph.call_module(name, inputs)
            for index, consumer in enumerate(consumers):
                consumer.replace_input_with(matched[-1], graph.call_function(operator.getitem, (outputs, index % 2)))
        for replaced in reversed(matched):
            graph.erase_node(replaced)


def _group_convolutions(root: fx.GraphModule, dtype: torch.dtype) -> None:
    """One `ConvolutionGroup` per stage, so that DDP can reduce a stage's gradients during the next one's backward."""
    graph, device = root.graph, next(root.parameters()).device
    stream = torch.cuda.Stream(device) if device.type == "cuda" else None
    stages: dict[str, list[fx.Node]] = defaultdict(list)
    for node in graph.nodes:
        if convolution.is_supported(_get_module(root, node)):
            stages[str(node.target).partition(".")[0]].append(node)
    for stage, nodes in stages.items():
        name = f"{stage}_convolutions"
        root.add_submodule(name, convolution.ConvolutionGroup([_get_module(root, n) for n in nodes], dtype, stream))
        with graph.inserting_before(nodes[0]):
            group, weights = graph.get_attr(name), graph.call_module(name)
        for index, node in enumerate(nodes):
            with graph.inserting_before(node):
                node.replace_all_uses_with(graph.call_method("convolve", (group, node.args[0], weights, index)))
            graph.erase_node(node)
