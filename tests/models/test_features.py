"""Dropout on frozen features, and inference with a batch on each thread."""

import numpy as np
import pytest
import torch

from gmmhm_fast.data import Augmentation
from gmmhm_fast.evaluation.outlier_features import FeatureRecorder
from gmmhm_fast.models.features import FeatureDataset
from gmmhm_fast.runtime.distributed import DistributedContext
from gmmhm_fast.runtime.inference import gather_outputs

CPU = torch.device("cpu")
VALUES = torch.tensor([1.0, -1.0]).repeat(32)[:, None].expand(-1, 200)  # the mean is 0


def load_epoch(reuses_draws, epoch, **options):
    dataset = FeatureDataset(VALUES, "", 0.75, CPU, reuses_draws)
    loader = dataset.loader(np.arange(len(VALUES)), 16, torch.float32, augmentation=Augmentation(), **options)
    result = torch.zeros(VALUES.shape)
    for batch in loader.epoch(epoch):
        result[batch.indices] = batch.images
    return result


@pytest.mark.parametrize("reuses_draws", [False, True])
def test_dropout_masks_are_unbiased_and_uncorrelated(reuses_draws):
    factors = torch.cat([load_epoch(reuses_draws, epoch) / VALUES for epoch in range(3)])
    assert factors.unique().tolist() == [0, 4]
    assert factors.mean().item() == pytest.approx(1, abs=0.05)
    assert factors.corrcoef().fill_diagonal_(0).abs().max() < 0.4


@pytest.mark.parametrize("reuses_draws", [False, True])
def test_dropout_does_not_depend_on_the_process_count(reuses_draws):
    shards = [load_epoch(reuses_draws, 1, rank=rank, world_size=2) for rank in range(2)]
    assert sum(shards).equal(load_epoch(reuses_draws, 1))


@pytest.fixture
def _two_threads():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(thread_count)


@pytest.mark.usefixtures("_two_threads")
def test_concurrent_batches_give_the_same_features(int8_trainer):
    dataset, recorder = int8_trainer.session.data.dataset, FeatureRecorder(int8_trainer.network.eval())
    rows, context = np.arange(1, 40, 2), DistributedContext(CPU)
    outputs = gather_outputs(lambda images: recorder(images)[1], dataset.loader(rows, 3).epoch(), rows, context, True)
    torch.testing.assert_close(outputs, int8_trainer.session.features.values[rows], rtol=1e-6, atol=0)
    assert not outputs.requires_grad
    assert torch.get_num_threads() == 2


@pytest.mark.usefixtures("_two_threads")
def test_thread_count_is_restored_after_an_error():
    rows = np.arange(len(VALUES))
    batches = FeatureDataset(VALUES, "", 0, CPU).loader(rows, 4, torch.float32).epoch()
    with pytest.raises(ZeroDivisionError):
        gather_outputs(lambda _: 1 / 0, batches, rows, DistributedContext(CPU), concurrent=True)
    assert torch.get_num_threads() == 2
