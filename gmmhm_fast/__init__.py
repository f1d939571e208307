"""GMM-HM: image classification on noisy labels, on fused kernels."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gmmhm_fast.utils.lazy_names import import_name

if TYPE_CHECKING:
    from gmmhm_fast import functional, nn, reference
    from gmmhm_fast.audit.consensus import estimate_consensus
    from gmmhm_fast.audit.scoring import audit_labels
    from gmmhm_fast.config import TrainConfig
    from gmmhm_fast.data import read_image
    from gmmhm_fast.evaluation.run import load_run
    from gmmhm_fast.labels import NoiseTracker
    from gmmhm_fast.training.trainer import Trainer

__version__ = "0.2.0"
__all__ = [
    "NoiseTracker",
    "TrainConfig",
    "Trainer",
    "audit_labels",
    "estimate_consensus",
    "functional",
    "load_run",
    "nn",
    "read_image",
    "reference",
]

# Names load on first use, so that `gmmhm --help` imports no torch and the ops import no pandas or timm.
_MODULE_BY_NAME = {
    "NoiseTracker": "labels",
    "TrainConfig": "config",
    "Trainer": "training.trainer",
    "audit_labels": "audit.scoring",
    "estimate_consensus": "audit.consensus",
    "load_run": "evaluation.run",
    "read_image": "data",
}


def __getattr__(name: str) -> Any:
    if name in __all__ and name not in _MODULE_BY_NAME:
        return import_module(f"{__name__}.{name}")
    return import_name(__name__, _MODULE_BY_NAME, name)
