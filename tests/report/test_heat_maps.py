"""Heat maps: they locate the evidence for each kind of backbone, and their number is bounded."""

import pytest
import timm
import torch
from torch import nn

from gmmhm_fast.models.classifier import Classifier
from gmmhm_fast.models.extractor import PooledStages
from gmmhm_fast.report import heat_maps, write_report
from tests.report.support import read_script_data
from tests.support import create_tiny_config, run_training, write_class_directories

pytestmark = pytest.mark.usefixtures("short_audit_fit")

SIZE = 128
BACKBONES = {
    "test_resnet": {},
    "test_vit": {"img_size": SIZE, "class_token": True, "global_pool": "token", "reg_tokens": 2, "depth": 3},
    "swin_tiny_patch4_window7_224": {"img_size": SIZE, "embed_dim": 6, "depths": (1, 1, 1), "window_size": 4},
}


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("name", BACKBONES)
def test_heat_map_peaks_on_region_that_determines_logit(name, is_frozen):
    torch.manual_seed(0)
    backbone = timm.create_model(name, num_classes=0, **BACKBONES[name]).eval()
    backbone = PooledStages(backbone) if is_frozen else backbone
    images = torch.zeros(3, 3, SIZE, SIZE)
    images[0, :, 16:48, 80:112] = images[1, :, 80:112, 16:48] = 3 * torch.randn(3, 1, 1)
    with torch.no_grad():
        features = backbone(images)
        head = nn.Linear(features.shape[1], 1)
        head.weight.copy_(features[:2].mean(dim=0) - features[2])
    mapper = heat_maps.HeatMapper(Classifier(backbone, nn.Identity(), head), SIZE, multilabel=True)
    maps = mapper.compute_maps(images[:2], torch.zeros(2, dtype=torch.long))
    quadrants = [[index // 8 for index in divmod(values.argmax(), heat_maps.MAP_SIDE)] for values in maps]
    assert quadrants == [[0, 1], [1, 0]]


def test_report_limits_heat_maps_by_cost_or_request_and_needs_no_model(tmp_path, monkeypatch):
    def count_maps(**options):
        return len(read_script_data(write_report(run, budget=10, **options))["heatMaps"])

    run, data = tmp_path / "run", write_class_directories(tmp_path / "data", 24, 0)
    network = run_training(create_tiny_config(data, epochs=1, freeze_backbone=True), run).session.network
    multiply_adds = heat_maps.HeatMapper(network, 32, multilabel=False).multiply_adds
    monkeypatch.setattr(heat_maps, "DEFAULT_MULTIPLY_ADDS", 3.5 * multiply_adds)
    assert [count_maps(heat_maps=None), count_maps(), count_maps(heat_maps=1000)] == [3, 0, 10]
    (run / "model.safetensors").write_text("damaged")
    assert count_maps(heat_maps=None) == 0
    with pytest.raises(ValueError, match="cannot compute heat maps"):
        count_maps(heat_maps=1)
