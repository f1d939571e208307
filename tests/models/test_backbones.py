"""A backbone source that is registered from outside the package."""

import pytest
from torch import nn

from gmmhm_fast import load_run
from gmmhm_fast.models import backbones
from gmmhm_fast.models.backbones.source import Backbone, BackboneSource
from tests.support import create_tiny_config, run_training

pytestmark = pytest.mark.usefixtures("short_audit_fit")


def load_pooling_backbone(config):
    size = int(config.backbone.removeprefix("pool:"))
    module = nn.Sequential(nn.AdaptiveAvgPool2d(size), nn.Flatten(), nn.Linear(3 * size**2, 16))
    return Backbone(module, mean=(0.5, 0.5, 0.5), std=(0.25, 0.25, 0.25))


@pytest.mark.parametrize("frozen", [False, True])
def test_registered_backbone_source_trains_and_reloads(class_directories, tmp_path, monkeypatch, frozen):
    source = BackboneSource(lambda name: name.startswith("pool:"), load_pooling_backbone)
    monkeypatch.setattr(backbones, "BACKBONE_SOURCES", [source, *backbones.BACKBONE_SOURCES])
    config = create_tiny_config(class_directories, backbone="pool:2", freeze_backbone=frozen)
    metrics = run_training(config, tmp_path).metrics
    run = load_run(tmp_path, "cpu")
    assert list(run.preprocessing.std) == [0.25] * 3
    assert run.evaluate(resamples=0)["accuracy"] == metrics["test"]["accuracy"] > 0.9
