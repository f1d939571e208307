"""Uncertain labels, from the label file through the loss and the mixture to the metrics."""

import numpy as np
import pytest
import torch

from gmmhm_fast import load_run
from gmmhm_fast.artifacts.files import read_tensors
from gmmhm_fast.report import write_report
from tests.support import create_tiny_config, read_audit, run_training, write_image

pytestmark = pytest.mark.usefixtures("short_audit_fit")


def test_training_always_uncertain_finding_is_not_learned_flagged_or_scored(tmp_path):
    generator = np.random.default_rng(0)
    for split, patients in ("train", range(48)), ("valid", range(48, 60)):
        lines = ["Path,Sex,Age,Frontal/Lateral,AP/PA,Edema,Fracture"]
        for patient in patients:
            path, edema = f"{split}/patient{patient}/study1/view1_frontal.png", patient % 2
            write_image(tmp_path / "data" / path, [edema, 0, 0], generator)
            lines.append(f"CheXpert-v1.0/{path},Male,50,Frontal,AP,{edema * '1.0'},-1.0")
        (tmp_path / "data" / f"{split}.csv").write_text("\n".join(lines))

    run = run_training(create_tiny_config(tmp_path / "data", noise="none"), tmp_path / "run")
    assert [record["flagged/Fracture"] for record in run.curves] == [0, 0, 0]
    assert run.metrics["val"]["per_class"]["Fracture"]["auc"] is None
    assert run.metrics["val"]["auc_classes"] == "1 of 2"

    # The noisy branch mixes the logits, so a finding's weights stay constant only with method="ce".
    weights = []
    for learning_rate in 0.01, 0.03:
        config = create_tiny_config(
            tmp_path / "data", noise="none", method="ce", weight_decay=0, epochs=1, learning_rate=learning_rate
        )
        run_training(config, tmp_path / str(learning_rate))
        weights.append(read_tensors(tmp_path / str(learning_rate) / "model.safetensors")[0])
    (name,) = (name for name, value in weights[0].items() if value.dim() == 2 and value.shape[0] == 2 < value.shape[1])
    assert torch.isclose(weights[0][name], weights[1][name]).all(dim=1).tolist() == [False, True]


def test_training_tied_class_vote_is_not_trained_on_scored_or_audited(tmp_path):
    generator, lines, classes = np.random.default_rng(0), ["image,split,reader_1,reader_2"], ("image", "predicted")
    for index in range(48):  # every third image is tied
        write_image(tmp_path / f"images/{index}.png", [index % 2, 0, 0], generator)
        votes = classes[index % 2], classes[(index + (index % 3 == 0)) % 2]
        lines.append(f"/server/{index}.png,{'test' if index < 12 else 'train'},{','.join(votes)}")
    (tmp_path / "tables").mkdir()
    (tmp_path / "tables/labels.csv").write_text("\n".join(lines))

    config = create_tiny_config(tmp_path / "tables/labels.csv", epochs=2, image_directory=tmp_path / "images")
    metrics = run_training(config, tmp_path / "run").metrics
    assert set(read_audit(tmp_path / "run").image) == {f"/server/{index}.png" for index in range(12, 48) if index % 3}
    run = load_run(tmp_path / "run")
    assert metrics["test"]["images"] == run.evaluate(resamples=0)["images"] == 8
    page = write_report(tmp_path / "run").read_text()
    assert ("/server/13.png" in page, "/server/15.png" in page) == (True, False)
    run.write_predictions(tmp_path / "predictions.csv", tmp_path / "images/1.png")
    assert (tmp_path / "predictions.csv").read_text().startswith("image,image (class),predicted (class),uncertainty,")
