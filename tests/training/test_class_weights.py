"""The `class_weights` setting."""

import numpy as np
import pytest

from gmmhm_fast import Trainer, load_run
from gmmhm_fast.labels.class_weights import compute_class_weights
from tests.support import CLASSES, create_tiny_config, run_training

pytestmark = pytest.mark.usefixtures("short_audit_fit")


@pytest.mark.parametrize(
    ("entries", "labels", "expected"),
    [
        (["Balanced"], [0, 0, 0, 1, -100], [2 / 3, 2, 1]),
        (["balanced"], [[1, 0, 1], [0, 0, 1], [0, 0, -1], [0, 0, 0]], [3, 1, 0.5]),
        (["RED = 4", "blue=0.5"], [0], [0.5, 1, 4]),
    ],
)
def test_compute_class_weights(entries, labels, expected):
    assert compute_class_weights(entries, CLASSES, np.array(labels)).tolist() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"class_weights": "red=0"}, "weights above 0: 'red=0'"),
        ({"class_weights": "red=1,5"}, "look like cat=2"),
        ({"class_weights": "rde=2"}, "class_weights names 'rde', but the classes are blue, green, red"),
        ({"class_weights": "red=2,Red=3"}, "two weights for 'red'"),
        ({"class_weights": "balanced", "calibrate": False}, "they need calibrate"),
    ],
)
def test_invalid_class_weights_are_rejected(class_directories, tmp_path, settings, message):
    with pytest.raises(ValueError, match=message):
        Trainer(create_tiny_config(class_directories, **settings), tmp_path / "run")


def test_class_weight_multiplies_the_odds_of_its_class(finished_trainer, class_directories, tmp_path):
    run_training(create_tiny_config(class_directories, class_weights="red=4"), tmp_path)
    paths = finished_trainer.session.directory.path, tmp_path
    plain, weighted = (load_run(path).predict(class_directories / "test") for path in paths)
    np.testing.assert_allclose(weighted["red"] / weighted["blue"], 4 * plain["red"] / plain["blue"], rtol=1e-5)


def test_finding_weight_raises_the_logits_of_its_finding(findings_csv, tmp_path):
    config = create_tiny_config(findings_csv, class_weights="red=8", calibrate=False, noise="none", epochs=1)
    run_training(config, tmp_path)
    means = load_run(tmp_path).predict(*findings_csv.parent.glob("1?.png")).mean()
    assert means["red"] > 0.1 + max(means["blue"], means["green"])  # each has a prevalence of a half
