import numpy as np
import pytest
import torch
from PIL import Image

from gmmhm_fast.data import Augmentation, Preprocessing, open_dataset, read_manifest
from gmmhm_fast.diagnostics.loader_parity import DALI_TOLERANCE, compare_loader
from tests.data.support import make_pixels, write_class_directories

dali = pytest.importorskip(
    "gmmhm_fast.data.loaders.dali", reason="needs DALI, which has no Python 3.15 build", exc_type=ImportError
)


@pytest.mark.parametrize("name", ["DALI on the CPU", pytest.param("DALI on the GPU", marks=pytest.mark.gpu)])
def test_dali_loader_batches_match_cache(name):
    parity_errors = compare_loader(name)
    assert [error.ok for error in parity_errors] == [True, True], parity_errors


def test_compare_loader_one_pixel_crop_offset_fails(monkeypatch):
    read_inputs = dali.DaliProducer._read_inputs

    def read_shifted_inputs(self, plan, step):
        return read_inputs(self, plan._replace(boxes=np.maximum(plan.boxes - [0, 1, 0, 0], 0)), step)

    monkeypatch.setattr(dali.DaliProducer, "_read_inputs", read_shifted_inputs)
    assert [error.ok for error in compare_loader("DALI on the CPU")] == [True, False]


def test_dali_loader_real_radiographs_match_cache(shared):
    manifest, preprocessing = read_manifest(shared / "data/full-size"), Preprocessing()
    datasets = [open_dataset(manifest, preprocessing, loader=name) for name in ("cache", "dali")]
    epochs = [dataset.loader(np.arange(69), 23, Augmentation()).epoch() for dataset in datasets]
    for actual, expected in zip(*epochs, strict=True):
        assert torch.equal(actual.indices, expected.indices)
        errors = (actual.images - expected.images).abs().mean((1, 2, 3)) / min(preprocessing.gain)
        assert errors.max() < 2 * DALI_TOLERANCE  # DALI's small crops keep noise that the cache's downsampling removes


def test_build_pipeline_gpu_graph_serializes():
    graph = dali.build_pipeline(iter([]), 16, Preprocessing(), torch.device("cuda")).serialize()
    assert all(word in graph for word in (b"decoders__Image", b"mixed", b"Resize", b"CropMirrorNormalize", b"gpu"))


def test_dali_loader_does_not_export_through_dlpack(monkeypatch):
    """On a GPU, freeing an exported batch synchronises the device from another thread, even during a capture."""
    exported_batches = []
    monkeypatch.setattr(torch, "from_dlpack", exported_batches.append)
    assert all(error.ok for error in compare_loader("DALI on the CPU"))
    assert not exported_batches


def test_dali_loader_trains_model_to_full_accuracy(tmp_path):
    for index in range(32):
        (tmp_path / str(index % 2)).mkdir(exist_ok=True)
        Image.fromarray(make_pixels(index) // 3 + 150 * (index % 2)).save(tmp_path / f"{index % 2}/{index}.jpg")
    dataset = open_dataset(read_manifest(tmp_path), Preprocessing(8), loader="dali")
    targets, loader = torch.tensor(dataset.manifest.targets), dataset.loader(np.arange(32), 8, Augmentation())
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 2))
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    next(loader.epoch(0))  # an abandoned epoch must not affect the next
    for epoch in range(3):
        for batch in loader.epoch(epoch):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(batch.images), targets[batch.indices]).backward()
            optimizer.step()
    (batch,) = dataset.loader(np.arange(32), 32).epoch()
    assert torch.equal(model(batch.images).argmax(1), targets)


def test_dali_loader_file_modified_during_run_is_named(tmp_path):
    dataset = open_dataset(read_manifest(write_class_directories(tmp_path, 8, "jpg")), Preprocessing(8), loader="dali")
    loader = dataset.loader(np.arange(8), 4, Augmentation())
    (tmp_path / "a/002.jpg").touch()
    assert len(list(loader.epoch(0))) == 2
    (tmp_path / "a/002.jpg").write_bytes(b"")
    with pytest.raises(ValueError, match=r"002\.jpg: the file has changed"):
        list(loader.epoch(1))
