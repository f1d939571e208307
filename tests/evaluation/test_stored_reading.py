"""A run that 0.1 trained on data that is now read differently."""

import re
from dataclasses import replace

import numpy as np
import pytest

from gmmhm_fast import load_run
from tests.support import create_tiny_config, run_training, write_image

pytestmark = pytest.mark.usefixtures("short_audit_fit")


def test_run_trained_without_path_splits_is_scored_on_its_hold_out_and_refused_on_resume(tmp_path):
    generator, lines = np.random.default_rng(0), ["image,label"]
    for index in range(40):
        path = f"{'test' if index < 10 else 'train'}/{index}.png"
        write_image(tmp_path / path, [index % 2, 0, 0], generator)
        lines.append(f"{path},{'ab'[index % 2]}")
    (tmp_path / "labels.csv").write_text("\n".join(lines))
    config = create_tiny_config(tmp_path / "labels.csv", epochs=1)
    expected = run_training(replace(config, split_column="none"), tmp_path / "run").metrics["val"]
    config_path = tmp_path / "run/config.yaml"
    config_path.write_text(re.sub(r"(?m)^(task|split_column):.*\n", "", config_path.read_text()))

    run = load_run(tmp_path / "run")
    run.config = replace(run.config, split_column=None)
    actual = run.evaluate(resamples=0)
    assert (actual["split"], actual["images"], actual["accuracy"]) == ("val", expected["images"], expected["accuracy"])
    with pytest.raises(ValueError, match=r"cannot resume .*run: the splits and patients or copies have changed"):
        run_training(config, tmp_path / "run", resume=True)
    with pytest.raises(ValueError, match=r"trained as multiclass.*now read as multilabel. Pass --task multiclass"):
        run_training(replace(config, task="multilabel"), tmp_path / "run", resume=True)
