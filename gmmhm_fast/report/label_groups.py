"""The grouping of a scatter plot's points by label."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gmmhm_fast.labels.task import infer_task
from gmmhm_fast.report.plot import COLORS, GRAY


class LabelGroup(NamedTuple):
    """The points that share one legend entry."""

    name: str
    color: str
    mask: np.ndarray  # bool [N]


def group_by_label(labels: np.ndarray, classes: Sequence[str]) -> list[LabelGroup]:
    """Return one colored group for each of the most frequent labels, then a gray group of any remaining images.

    Args:
        labels: Class indices [N], or findings [N, C] in {-1, 0, 1}. Images with several findings or an uncertain one
            go to the gray group.
        classes: Class or finding names.
    """
    multilabel = infer_task(labels).multilabel
    names = [_get_finding_name(label, classes) if multilabel else classes[label] for label in labels]
    frequent = [name for name, _ in Counter(name for name in names if name is not None).most_common(len(COLORS))]
    if not multilabel:
        frequent.sort(key=classes.index)  # class order gives the same colors as in the other charts
    groups = [
        LabelGroup(group_name, color, np.array([name == group_name for name in names]))
        for group_name, color in zip(frequent, COLORS, strict=False)
    ]
    remaining = np.array([name not in frequent for name in names])
    return [*groups, LabelGroup("other", GRAY, remaining)] if remaining.any() else groups


def _get_finding_name(findings: np.ndarray, classes: Sequence[str]) -> str | None:
    """Return the name of an image's only finding, or None if it has several or an uncertain one."""
    if findings.min() < 0 or findings.sum() > 1:
        return None
    return classes[int(findings.argmax())] if findings.any() else "no finding"
