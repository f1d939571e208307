"""A method that is registered from outside the package."""

import pytest
import torch.nn.functional as F

from gmmhm_fast import TrainConfig, load_run
from gmmhm_fast.config.settings import get_choices
from gmmhm_fast.methods import METHODS
from gmmhm_fast.methods.spec import FrozenDefaults, MethodSpec
from gmmhm_fast.nn import LinearHead
from tests.support import create_tiny_config, run_training

pytestmark = pytest.mark.usefixtures("short_audit_fit")


class NormalizedHead(LinearHead):
    def __init__(self, in_features, class_count, *, multilabel, temperature):
        super().__init__(in_features, class_count, multilabel=multilabel)
        self.temperature = temperature
        self.classifier.register_forward_pre_hook(lambda _, inputs: F.normalize(inputs[0]) / temperature)


def test_registered_method_trains_and_reloads(class_directories, tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="method must be one of"):
        TrainConfig(method="normalized")
    spec = MethodSpec("normalized", NormalizedHead, {"multiclass": FrozenDefaults(0.25, 0.01)}, ("temperature",))
    monkeypatch.setitem(METHODS, spec.name, spec)
    assert "normalized" in get_choices("method")

    config = create_tiny_config(class_directories, method="normalized", temperature=0.2, freeze_backbone=True)
    trainer = run_training(config, tmp_path)
    assert (trainer.config.dropout, trainer.config.teacher) == (0.25, False)
    run = load_run(tmp_path, "cpu")
    assert (type(run.network.head), run.network.head.temperature) == (NormalizedHead, 0.2)
    assert run.evaluate(resamples=0)["accuracy"] == trainer.metrics["test"]["accuracy"] > 0.9
