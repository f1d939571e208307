"""Two real processes under DistributedDataParallel, with its default settings, against one process."""

import datetime
import os
import subprocess
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from gmmhm_fast import NoiseTracker
from gmmhm_fast.nn import GMMHMHead

IMAGE_COUNT, BATCH_SIZE = 91, 20


class Model(nn.Module):
    def __init__(self, labels):
        super().__init__()
        self.register_buffer("scale", torch.tensor(2.0))  # so that DDP broadcasts buffers before each step
        self.head, self.tracker = GMMHMHead(2, 2, samples=64), NoiseTracker(labels)

    def forward(self, features, index, seed):
        target = self.tracker.labels[index]
        return self.head.loss(features * self.scale, target, index, self.tracker, reduction="sum", seed=seed)


def train_model(rank, world_size):
    """Only even images have wrong labels, so the second of two ranks never sees one."""
    torch.manual_seed(0)
    true_labels = torch.randint(2, (IMAGE_COUNT,))
    features = F.one_hot(true_labels) + 0.05 * torch.randn(IMAGE_COUNT, 2)
    model = Model(true_labels ^ (torch.arange(IMAGE_COUNT) % 4 == 0))
    wrapped = nn.parallel.DistributedDataParallel(model) if world_size > 1 else model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    for epoch in range(4):
        for batch in F.pad(torch.arange(IMAGE_COUNT), (0, -IMAGE_COUNT % BATCH_SIZE), value=-1).split(BATCH_SIZE):
            index = batch[rank::world_size]
            optimizer.zero_grad()
            (wrapped(features[index], index, epoch) * world_size / (batch >= 0).sum()).backward()
            optimizer.step()
        model.tracker.update()
    return model


def test_ddp_matches_single_process_and_raises_on_all_ranks(tmp_path):
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    if sys.platform == "linux":
        environment["GLOO_SOCKET_IFNAME"] = "lo"
    processes = [subprocess.Popen([sys.executable, __file__, rank, tmp_path], env=environment) for rank in "01"]
    try:
        assert [process.wait(timeout=240) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()

    (first, first_error), (second, second_error) = (torch.load(tmp_path / f"{rank}.pt") for rank in "01")
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, train_model(0, 1).state_dict(), rtol=1e-4, atol=1e-5)
    assert torch.equal(first["tracker.flagged"], torch.arange(IMAGE_COUNT) % 4 == 0)
    assert (first["tracker.epochs_seen"] == 4).all()
    assert first_error == second_error == "the loss of image 7 is NaN or infinite"


def run_worker(rank, output_directory):
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{output_directory}/store", timeout, world_size=2, rank=rank)
    model = train_model(rank, 2)
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    model.tracker.record(torch.tensor([7]), torch.tensor([torch.nan if rank else 1.0]))
    try:
        model.tracker.update()
    except ValueError as error:
        torch.save((state, str(error)), f"{output_directory}/{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    run_worker(int(sys.argv[1]), sys.argv[2])
