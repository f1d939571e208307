"""`ce`: a linear head with cross-entropy, the paper's baseline."""

import gmmhm_fast
from gmmhm_fast.methods.spec import FrozenDefaults, MethodSpec

SPEC = MethodSpec(
    name="ce",
    create_head=lambda *args, **kwargs: gmmhm_fast.nn.LinearHead(*args, **kwargs),
    frozen_defaults={"multiclass": FrozenDefaults(0.9, 0.003), "multilabel": FrozenDefaults(0.9, 0.01)},
)
