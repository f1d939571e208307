"""Label noise: the loss tracker and its mixtures, the probe and its transition matrix, and synthetic noise."""

from gmmhm_fast.labels.mixture import MixtureFit, MixtureFitStatus
from gmmhm_fast.labels.synthetic_noise import NoiseSpec, NoisyLabels, add_noise
from gmmhm_fast.labels.task import Task, get_task, infer_task
from gmmhm_fast.labels.tracker import NoiseTracker

__all__ = [
    "MixtureFit",
    "MixtureFitStatus",
    "NoiseSpec",
    "NoiseTracker",
    "NoisyLabels",
    "Task",
    "add_noise",
    "get_task",
    "infer_task",
]
