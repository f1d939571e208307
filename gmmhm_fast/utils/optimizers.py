"""torch's optimizers for eager code, and minimization with its L-BFGS."""

import inspect
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, cast

import torch
from torch import Tensor


@cache
def create_eager_class[Optimizer: torch.optim.Optimizer](base: type[Optimizer]) -> type[Optimizer]:
    """Return a subclass without the decorators for `torch.compile`, which import the compiler: a second or more."""
    methods = {name: inspect.unwrap(getattr(base, name)) for name in ("add_param_group", "zero_grad", "step")}
    return cast(type[Optimizer], type(base.__name__, (base,), methods | {"step": torch.no_grad()(methods["step"])}))


def minimize_objective(compute_objective: Callable[[], Tensor], parameters: Sequence[Tensor], **options: Any) -> None:
    """Update `parameters` in place. `options` are those of `torch.optim.LBFGS`."""
    optimizer = create_eager_class(torch.optim.LBFGS)(parameters, line_search_fn="strong_wolfe", **options)

    def evaluate_objective() -> Tensor:
        optimizer.zero_grad()
        objective = compute_objective()
        objective.backward()
        return objective.detach()

    optimizer.step(evaluate_objective)
