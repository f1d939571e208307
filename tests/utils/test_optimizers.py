"""The eager subclasses of torch's optimizers."""

import pytest
import torch

from gmmhm_fast.utils.optimizers import create_eager_class, minimize_objective


@pytest.mark.parametrize("base", [torch.optim.SGD, torch.optim.AdamW])
def test_eager_class_takes_the_same_steps(base):
    results = []
    for optimizer_class in (base, create_eager_class(base)):
        parameter = torch.arange(4.0).requires_grad_()
        optimizer = optimizer_class([parameter], 0.1, weight_decay=0.1, fused=True)
        for _ in range(3):
            optimizer.zero_grad()
            (parameter - 1).square().sum().backward()
            optimizer.step()
        results.append(parameter)
    assert results[0].equal(results[1])
    assert not results[0].equal(torch.arange(4.0))


def test_minimize_objective_finds_the_minimum():
    parameter = torch.zeros(2, requires_grad=True)
    minimize_objective(lambda: (parameter - torch.tensor([1.0, -2.0])).square().sum(), [parameter])
    assert parameter.tolist() == pytest.approx([1, -2], abs=1e-4)
