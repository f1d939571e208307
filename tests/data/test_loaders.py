import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy.stats import ks_2samp
from torchvision import transforms

from gmmhm_fast.data import Augmentation, Preprocessing, load_file_batches, open_dataset, read_manifest
from gmmhm_fast.data import dataset as dataset_module
from gmmhm_fast.data.loaders.sampler import SamplerConfig, plan_epoch
from gmmhm_fast.diagnostics.loader_parity import compare_loader, write_synthetic_images
from tests.data.support import write_class_directories

PREPROCESSING = Preprocessing(32)
needs_dali = pytest.mark.skipif(not dataset_module.has_dali(), reason="needs DALI, which has no Python 3.15 build")


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    root = tmp_path_factory.mktemp("inputs")
    for name in "ab":
        (root / name).mkdir()
    for index, path in enumerate(write_synthetic_images(root, 26, side_range=(20, 200))):
        shutil.move(path, root / "ab"[index % 2])
    return read_manifest(root)


def make_plan(rows, batch_size, epoch=0, max_side=48, image_count=100, **options):
    sampler_config = SamplerConfig(rows=np.asarray(rows), batch_size=batch_size, augmentation=Augmentation(), **options)
    return plan_epoch(sampler_config, np.full((image_count, 2), max_side), epoch)


def list_crops(*plans):
    """Return each image's index, step, box and flip."""
    return sorted(
        (plan.indices[step, slot], step, *plan.boxes[step, slot], plan.flips[step, slot])
        for plan in plans
        for step, slot in np.argwhere(plan.indices >= 0)
    )


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.sets(st.integers(0, 99), min_size=1), st.integers(1, 20), st.integers(1, 5))
def test_plan_epoch_ranks_partition_same_global_batches(rows, batch_size, world_size):
    rows = sorted(rows)
    ranks = [make_plan(rows, batch_size, rank=rank, world_size=world_size) for rank in range(world_size)]
    assert list_crops(*ranks) == list_crops(make_plan(rows, batch_size))
    assert [crop[0] for crop in list_crops(*ranks)] == rows
    assert np.sum([plan.counts for plan in ranks], axis=0).tolist() == ranks[0].totals
    for plan in ranks:
        assert plan.rows.shape == ranks[0].rows.shape
        assert set(plan.rows.flat) <= set(rows)
        assert ((plan.indices >= 0) == (np.arange(plan.rows.shape[1]) < np.c_[plan.counts])).all()


def test_plan_epoch_crop_depends_only_on_seed_epoch_and_index():
    def get_crop_of_image_7(*arguments, **options):
        return next(crop[2:] for crop in list_crops(make_plan(*arguments, **options)) if crop[0] == 7)

    assert get_crop_of_image_7(range(50), 4) == get_crop_of_image_7([7, 9], 16, image_count=10)
    assert (
        get_crop_of_image_7(range(50), 4, epoch=1)
        != get_crop_of_image_7(range(50), 4)
        != get_crop_of_image_7(range(50), 4, seed=1)
    )
    assert make_plan(range(50), 50).rows.tolist() != make_plan(range(50), 50, epoch=1).rows.tolist()


def test_plan_epoch_crops_match_torchvision_distribution():
    actual = make_plan(range(3000), 3000, max_side=336, image_count=3000)
    torch.manual_seed(0)
    image = Image.new("L", (336, 336))
    expected = [transforms.RandomResizedCrop.get_params(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(3000)]
    assert ks_2samp(actual.boxes[0], expected).pvalue.min() > 0.01
    assert (actual.boxes[..., :2] + actual.boxes[..., 2:]).max() == 336
    assert actual.flips.mean() == pytest.approx(0.5, abs=0.03)


def test_cpu_producer_matches_reference():
    parity_errors = compare_loader("cache on the CPU")
    assert [error.ok for error in parity_errors] == [True, True], parity_errors


@pytest.mark.parametrize("loader", ["cache", pytest.param("dali", marks=needs_dali)])
def test_loader_each_slot_contains_image_of_its_index(manifest, loader):
    dataset = open_dataset(manifest, PREPROCESSING, loader=loader)
    (uncropped,) = load_file_batches(list(manifest.paths), PREPROCESSING, 26)
    seen_indices = []
    for rank in range(4):
        batches = dataset.loader(np.arange(26), 8, Augmentation(1, False), 0, rank, 4, torch.bfloat16)
        assert len(batches) == 4
        for images, indices, count, _ in batches.epoch(3):
            assert (images.shape, images.dtype) == ((2, 3, 32, 32), torch.bfloat16)
            assert images.is_contiguous(memory_format=torch.channels_last)
            assert ((images - uncropped.images[indices])[:count].abs().mean((1, 2, 3)) < 0.05).all()
            seen_indices += indices.tolist()
    assert sorted(seen_indices) == [-1] * 6 + list(range(26))


@pytest.mark.parametrize("loader", ["cache", pytest.param("dali", marks=needs_dali)])
def test_loader_without_augmentation_matches_load_file_batches(manifest, loader):
    rows = np.arange(25, 15, -1)
    cached = list(open_dataset(manifest, PREPROCESSING, loader=loader).loader(rows, 4).epoch())
    file_batches = list(load_file_batches(list(manifest.paths[rows]), PREPROCESSING, 4))
    assert torch.cat([batch.indices for batch in cached]).tolist() == [*rows, -1, -1]
    assert torch.cat([batch.indices for batch in file_batches]).tolist() == list(range(10))
    for actual, expected in zip(cached, file_batches, strict=True):
        assert torch.equal(actual.images[: actual.count], expected.images)


def test_load_file_batches_radiographs_match_torchvision(shared):
    files = sorted(map(str, (shared / "data/full-size").glob("*/*")))[::8]
    preprocessing = Preprocessing()
    normalize = transforms.Normalize(preprocessing.mean, preprocessing.std)
    standard_transform = transforms.Compose([transforms.Resize((224, 224)), transforms.ToTensor(), normalize])
    (batch,) = load_file_batches(files, preprocessing, len(files))
    errors = batch.images - torch.stack([standard_transform(Image.open(file).convert("RGB")) for file in files])
    assert errors.abs().mean((1, 2, 3)).max() < max(preprocessing.gain)  # one level


def test_fingerprint_depends_on_content_and_not_on_path(tmp_path):
    def compute_fingerprint(name, **options):
        return open_dataset(read_manifest(tmp_path / name), PREPROCESSING, **options).fingerprint

    def find_changed_keys(name, **options):
        return {key for key, value in compute_fingerprint(name, **options).items() if value != original[key]}

    shutil.copytree(write_class_directories(tmp_path / "data", 20), tmp_path / "copy")
    original = compute_fingerprint("data")
    assert find_changed_keys("copy") == set()
    assert find_changed_keys("copy", seed=1) == {"splits"}
    Image.new("L", (9, 9)).save(tmp_path / "copy/a/000.png")
    assert find_changed_keys("copy") == {"images"}
    (tmp_path / "data/b").rename(tmp_path / "data/c")
    assert find_changed_keys("data") == {"labels"}


@pytest.mark.parametrize(
    ("suffix", "device", "installed", "expected"),
    [
        ("jpg", "cuda", True, "dali: the images are JPEG"),
        ("png", "cuda", True, "cache: DALI decodes only JPEG"),
        ("jpg", "cuda", False, "cache: DALI is not installed"),
        ("jpg", "cpu", True, "cache: there is no CUDA device"),
    ],
)
def test_select_loader_auto_returns_name_and_reason(tmp_path, monkeypatch, suffix, device, installed, expected):
    monkeypatch.setattr(dataset_module, "has_dali", lambda: installed)
    manifest = read_manifest(write_class_directories(tmp_path, 2, suffix))
    assert ": ".join(dataset_module.select_loader("auto", manifest, torch.device(device))).startswith(expected)


def test_select_loader_auto_on_rocm_never_selects_dali(tmp_path, monkeypatch):
    monkeypatch.setattr(dataset_module, "has_dali", lambda: True)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    manifest = read_manifest(write_class_directories(tmp_path, 2, "jpg"))
    assert dataset_module.select_loader("auto", manifest, torch.device("cuda"))[0] == "cache"


def test_open_dataset_cpu_loader_on_cuda_bypasses_gpu_producers(manifest):
    dataset = open_dataset(manifest, PREPROCESSING, "cuda", loader="cpu")  # allocates nothing on the device
    assert dataset.loader_name == "cpu"
    assert dataset.loader_reason.endswith("with batches made on the CPU")


def test_open_dataset_unavailable_or_unknown_loader_raises(manifest, monkeypatch):
    monkeypatch.setattr(dataset_module, "has_dali", lambda: False)
    for name, message in ("dali", "nvidia-dali-cuda130"), ("fast", "auto, cache, cpu, dali"):
        with pytest.raises(ValueError, match=message):
            open_dataset(manifest, PREPROCESSING, loader=name)


def test_import_data_package_loads_neither_pandas_nor_scipy():
    code = "import sys; from gmmhm_fast.data import *; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "gmmhm_fast.data.holdout" in loaded
    assert not {"pandas", "scipy"} & set(loaded)
