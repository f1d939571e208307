"""Fusion of batch normalization into convolutions, for inference."""

import copy
import itertools
from typing import Any

from torch import nn
from torch.nn.utils import fuse_conv_bn_weights


def fuse_batch_norm(network: nn.Module) -> nn.Module:
    """Return a copy of `network` for inference, with each ResNet's batch normalizations fused into its convolutions.

    Only in a ResNet is a normalization that is declared after a convolution known to be its only consumer.
    """
    tensors = itertools.chain(network.parameters(), network.buffers())
    network = copy.deepcopy(network, {id(tensor): tensor for tensor in tensors})  # the copy shares the tensors
    resnets = [module for module in network.modules() if _is_timm_resnet(module)]
    for parent in [module for resnet in resnets for module in resnet.modules()]:
        for (_, conv), (name, norm) in itertools.pairwise(list(parent.named_children())):
            if type(conv) is nn.Conv2d and type(norm) is nn.BatchNorm2d:
                statistics: Any = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
                conv.weight, conv.bias = fuse_conv_bn_weights(conv.weight, conv.bias, *statistics)
                setattr(parent, name, nn.Identity())
    return network


def _is_timm_resnet(module: nn.Module) -> bool:
    """Compare by name, since timm takes two seconds to import and a quantized backbone does not need it."""
    return (type(module).__module__, type(module).__name__) == ("timm.models.resnet", "ResNet")
