"""The optimizer and the learning rate schedules."""

import math
import warnings

import torch
from torch import Tensor, nn

from gmmhm_fast.config import ResolvedConfig
from gmmhm_fast.utils.optimizers import create_eager_class

COSINE_WARM_UP_FRACTION = 0.05
STEP_DECAY_EPOCHS = 30


def create_optimizer(model: nn.Module, config: ResolvedConfig, learning_rate: Tensor) -> torch.optim.Optimizer:
    """Return a fused optimizer that reads the tensor `learning_rate`, now 0, and has its state allocated as zeros."""
    parameters = list(model.parameters())
    optimizer: torch.optim.Optimizer
    if config.optimizer == "sgd":
        optimizer = create_eager_class(torch.optim.SGD)(
            parameters, learning_rate, config.momentum, weight_decay=config.weight_decay, fused=True
        )
    else:
        betas, capturable = (config.momentum, 0.999), learning_rate.is_cuda
        optimizer = create_eager_class(torch.optim.AdamW)(
            parameters, learning_rate, betas, weight_decay=config.weight_decay, fused=True, capturable=capturable
        )
    for parameter in parameters:
        parameter.grad = torch.zeros_like(parameter)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*capturable=True")  # issued once, for a step outside a capture
        optimizer.step()
    optimizer.zero_grad()
    for state in optimizer.state.values():
        for tensor in state.values():
            tensor.zero_()
    return optimizer


def compute_learning_rate(config: ResolvedConfig, step: int, steps_per_epoch: int) -> float:
    """Return the learning rate of `step`, counted from 0 over the whole run. The schedules are stateless."""
    if config.schedule == "constant":
        return config.learning_rate
    if config.schedule == "step":
        return config.learning_rate / 10 ** (step // (STEP_DECAY_EPOCHS * steps_per_epoch))
    step_count = config.epochs * steps_per_epoch
    warm_up_factor = min(1, (step + 1) / (COSINE_WARM_UP_FRACTION * step_count))
    return config.learning_rate * warm_up_factor * (1 + math.cos(math.pi * step / step_count)) / 2
