"""The values that each preset supplies for the settings left on auto."""

import math
from typing import Any

from gmmhm_fast.config.settings import ResolvedConfig, TrainConfig
from gmmhm_fast.labels.task import Task
from gmmhm_fast.methods import METHODS
from gmmhm_fast.nn.gmm_hm import get_default_bottleneck
from gmmhm_fast.nn.noise import resolve_rank

# (maximum class count, point count): the fewest Sobol points that match 10,000 plain samples in loss and gradient
# error, for logit noise with a standard deviation of up to 3.75.
SOBOL_POINT_COUNTS = ((3, 1024), (10, 2048), (math.inf, 8192))
FROZEN_BATCH_SIZE = 64  # at which `MethodSpec.frozen_defaults` were tuned
BATCH_SCALES, MIN_SCALED_STEP_COUNT = (4, 2), 300  # a step on frozen features costs nearly the same at each size

_PAPER: dict[str, Any] = {
    "consensus": "majority",
    "learning_rate": 0.01,
    "min_crop": 0.08,
    "dropout": 0,
    "weight_average": 0,
    "selection_margin": 0,
    "split_rule": "paper",
    "warm_up": 1,
    "teacher": False,
    "adapt_teacher": False,
    "probe": "linear",
    "estimator": "mc",
}
# The paper's recipes for ChestX-ray2017 and ChestX-ray14, by `Task.name`.
_PAPER_BY_TASK = {
    "multiclass": {"epochs": 50, "batch_size": 16, "schedule": "constant"},
    "multilabel": {"epochs": 90, "batch_size": 64, "schedule": "step"},
}
# No gain from a teacher has been measured for a fine-tuned multi-label network.
_DEFAULT_BY_TASK: dict[str, dict[str, Any]] = {
    "multiclass": {"batch_size": 16, "estimator": "sobol", "teacher": True},
    "multilabel": {"batch_size": 64, "estimator": "quadrature", "teacher": False},
}


def apply_preset(config: TrainConfig, class_count: int, task: Task, image_count: int = 0) -> ResolvedConfig:
    """Return `config` with a value for every setting that does not depend on the hardware."""
    if config.dropout and not config.freeze_backbone:
        raise ValueError("dropout applies to frozen features, so it needs freeze_backbone")
    if config.teacher and not config.method_spec.supports_teacher:
        supported = ", ".join(name for name, spec in METHODS.items() if spec.supports_teacher)
        raise ValueError(f"teacher applies to the method {supported}, not to {config.method}")
    if config.adapt_teacher and task.multilabel:
        raise ValueError("adapt_teacher applies to one class per image, not to findings")
    if config.class_weights and not task.multilabel and (config.calibrate is False or config.target_sensitivity):
        raise ValueError("class_weights shift the calibrated logits: they need calibrate, and no target_sensitivity")
    is_paper = config.preset == "paper"
    values: dict[str, Any] = _PAPER | _PAPER_BY_TASK[task.name] if is_paper else _get_default_values(config, task)
    if config.freeze_backbone and values["teacher"] and not task.multilabel:
        values |= _scale_frozen_batch(config, values, image_count)
    if values["estimator"] == "quadrature" and (config.joint_likelihood or config.distribution != "normal"):
        values["estimator"] = "sobol"
    values |= {"calibrate": True, "audit_model": "kernel"}
    uses_sobol = (config.estimator or values["estimator"]) == "sobol"
    point_count = next(count for maximum, count in SOBOL_POINT_COUNTS if class_count <= maximum)
    rank = resolve_rank(config.rank, class_count)
    values |= {"samples": point_count if uses_sobol else 10_000, "rank": rank}
    values["bottleneck"] = get_default_bottleneck(class_count, class_count, rank)
    values["learn_temperature"] = config.method_spec.learns_temperature
    return ResolvedConfig(**values | {name: value for name, value in config.to_dict().items() if value is not None})


def _scale_frozen_batch(config: TrainConfig, values: dict[str, Any], image_count: int) -> dict[str, Any]:
    """Return a larger batch size and a proportional learning rate, if both are on auto and enough steps remain."""
    if config.batch_size or config.learning_rate is not None or config.optimizer != "sgd":
        return {}
    step_count = values["epochs"] * image_count / values["batch_size"]
    scale = next((scale for scale in BATCH_SCALES if step_count / scale >= MIN_SCALED_STEP_COUNT), 1)
    return {name: scale * values[name] for name in ("batch_size", "learning_rate")}


def _get_default_values(config: TrainConfig, task: Task) -> dict[str, Any]:
    task_values, epochs = _DEFAULT_BY_TASK[task.name], config.epochs or 20
    dropout, learning_rate = 0.0, 0.01 if config.weights == "none" else 0.002
    if config.freeze_backbone:
        dropout, learning_rate = config.method_spec.frozen_defaults[task.name]
        # With this much dropout, a smaller batch would diverge at the full learning rate.
        learning_rate *= min(1, (config.batch_size or FROZEN_BATCH_SIZE) / FROZEN_BATCH_SIZE)
    # A teacher on randomly initialized features lowered the accuracy of a fine-tuned network.
    teacher_helps = config.freeze_backbone or (task_values["teacher"] and config.weights != "none")
    has_teacher = config.method_spec.supports_teacher and teacher_helps if config.teacher is None else config.teacher
    return {
        "consensus": "features",
        "epochs": epochs,
        "batch_size": FROZEN_BATCH_SIZE if config.freeze_backbone else task_values["batch_size"],
        "learning_rate": learning_rate if config.optimizer == "sgd" else learning_rate / 20,
        "schedule": "cosine",
        "min_crop": 0.5,
        "dropout": dropout,
        "weight_average": 0 if config.freeze_backbone else 0.2,
        "selection_margin": 0 if config.freeze_backbone else 2 if has_teacher else 1,
        "split_rule": "guarded",
        "warm_up": min(3, math.ceil(epochs / 7)),
        "teacher": has_teacher,
        "adapt_teacher": not (config.freeze_backbone or task.multilabel),
        "probe": "kernel",
        "estimator": task_values["estimator"],
    }
