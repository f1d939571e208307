"""Callbacks in the training step."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from gmmhm_fast import Trainer, load_run
from gmmhm_fast.training.callbacks import Callback
from tests.support import assert_same_run, create_tiny_config, interrupt_before_epoch, read_checkpoint, run_training

pytestmark = pytest.mark.usefixtures("short_audit_fit")


class RotateTargets(Callback):
    def transform_batch(self, batch):
        return batch._replace(targets=(batch.targets + 1) % 3)


class JitterAndAverage(Callback):
    def initialize_state(self, model):
        self.average = model.head.classifier.bias.detach().clone()
        self.step_count = torch.zeros((), device=self.average.device)

    def transform_batch(self, batch):
        return batch._replace(inputs=batch.inputs + 0.1 * torch.randn_like(batch.inputs))

    def after_optimizer_step(self, model):
        self.average.lerp_(model.head.classifier.bias, 0.1)
        self.step_count += 1

    def state_dict(self):
        return {"average": self.average, "step_count": self.step_count}


def test_step_trains_on_targets_of_transformed_batch(class_directories, tmp_path):
    config = create_tiny_config(class_directories, method="ce", noise="none", val_fraction=0)
    run_training(config, tmp_path, callbacks={"rotate": RotateTargets()})
    predicted = load_run(tmp_path, "cpu").predict(class_directories / "test/blue").idxmax(axis=1)
    assert set(predicted) == {"green"}


def test_callback_state_is_stored_and_resumed(class_directories, tmp_path):
    config, callback = create_tiny_config(class_directories), JitterAndAverage()
    trainer = run_training(config, tmp_path / "whole", callbacks={"average": callback})
    assert callback.step_count == config.epochs * len(trainer.loader)
    assert read_checkpoint(tmp_path / "whole")[0]["callbacks.average.average"].equal(callback.average)

    with pytest.raises(KeyboardInterrupt):
        interrupt_before_epoch(Trainer(config, tmp_path / "run", callbacks={"average": JitterAndAverage()}), 2).fit()
    with pytest.raises(ValueError, match=r"no tensor 'callbacks\.other\.average'"):
        Trainer(config, tmp_path / "run", resume=True, callbacks={"other": JitterAndAverage()})
    with pytest.raises(ValueError, match="has the callback 'average'"):
        Trainer(config, tmp_path / "run", resume=True)
    run_training(config, tmp_path / "run", resume=True, callbacks={"average": JitterAndAverage()})
    assert_same_run(tmp_path / "run", tmp_path / "whole")


def test_callbacks_are_part_of_traced_step(class_directories, tmp_path):
    """The trace records operations once, as a CUDA graph capture does, and replays them without the Python hooks."""
    callback = JitterAndAverage()
    trainer = Trainer(create_tiny_config(class_directories), tmp_path, callbacks={"average": callback})
    batch, _ = next(trainer.loader.iterate_epoch())
    trainer.step.start_epoch(0)
    graph = make_fx(lambda *tensors: trainer.step.run_eagerly(*tensors))(*batch)
    losses = []
    with torch.no_grad():
        for _ in range(2):
            trainer.step.loss_sum.zero_()
            graph(*batch)
            losses.append(trainer.step.loss_sum.item())
    assert callback.step_count == 3
    assert losses[0] != losses[1]  # the learning rate is 0, so only the callback's random numbers differ


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:.*without a graph")
def test_captured_callback_runs_once_per_step(class_directories, tmp_path):
    config, callback = create_tiny_config(class_directories, device="cuda"), JitterAndAverage()
    trainer = run_training(config, tmp_path, callbacks={"average": callback})
    assert callback.step_count.item() == config.epochs * len(trainer.loader)
