"""Re-encoded and resized copies, and flat images."""

import numpy as np
import pytest
from PIL import Image

from gmmhm_fast.data import Preprocessing, check_dataset, find_images, open_dataset, read_manifest
from gmmhm_fast.data.cache import NO_PIXELS, open_cache
from gmmhm_fast.data.copies import compute_copy_ids, create_thumbnail
from tests.data.support import make_texture, save_image
from tests.data.test_checks import run_check_command

COPIERS = {
    "copy.bmp": lambda image: image,
    "copy.jpg": lambda image: image,
    "gray.png": lambda image: image.convert("L"),
    "small.jpg": lambda image: image.resize((64, 48), Image.Resampling.LANCZOS),
    "large.png": lambda image: image.resize((400, 400), Image.Resampling.NEAREST),
}


def count_groups(images):
    thumbnails = np.stack([create_thumbnail(np.atleast_3d(pixels), pixels.shape[:2]) for pixels in images])
    return len(set(compute_copy_ids(np.arange(1, len(images) + 1), thumbnails)))


@pytest.fixture
def data(tmp_path):
    for index in range(12):
        save_image(tmp_path / f"data/{'train' if index < 10 else 'test'}/{index % 2}/{index}.png", make_texture(index))
    return tmp_path / "data"


@pytest.mark.parametrize("name", COPIERS)
def test_check_command_copy_in_another_split_is_a_leak(data, capsys, name):
    COPIERS[name](make_texture(0)).save(data / "test/0" / name)
    status, output = run_check_command(capsys, data)
    assert status == 1
    assert "1 image in more than one split" in output
    assert f"test/0/{name} (test)" in output
    assert "train/0/0.png (train)" in output
    assert run_check_command(capsys, data, "--no-match-copies")[0] == 0


def test_open_dataset_skip_bad_images_keeps_test_copy(data):
    make_texture(0).save(data / "test/0/copy.jpg")
    with pytest.raises(ValueError, match="--skip-bad-images"):
        open_dataset(read_manifest(data), Preprocessing(16))
    manifest = open_dataset(read_manifest(data), Preprocessing(16), skip_bad_images=True).manifest
    assert set(read_manifest(data).images) - set(manifest.images) == {"train/0/0.png"}


def test_open_dataset_copies_share_group_and_hold_out(data):
    for path in list(data.glob("train/*/*.png")):
        Image.open(path).resize((80, 80)).save(path.with_suffix(".jpg"))
    dataset = open_dataset(read_manifest(data), Preprocessing(16), val_fraction=0.4)
    stems = [image.partition(".")[0] for image in dataset.manifest.images]
    assert len(set(zip(stems, dataset.groups, dataset.manifest.splits, strict=True))) == len(set(dataset.groups)) == 12
    assert len(dataset.manifest.rows("val")) == 8


def test_check_dataset_names_flat_images_and_matches_none(data):
    for name, color in {"train/0/a.png": 0, "test/0/b.bmp": 0, "test/0/c.jpg": 128, "test/0/d.png": "red"}.items():
        Image.new("RGB", (40, 40), color).save(data / name)
    result = check_dataset(read_manifest(data))
    assert not result.duplicates
    assert sorted(result.list_warnings()["4 flat images"]) == [
        "test/0/b.bmp",
        "test/0/c.jpg",
        "test/0/d.png",
        "train/0/a.png",
    ]


def test_compute_copy_ids_tiny_or_smooth_images_match_only_if_equal():
    tiny = np.random.default_rng(0).integers(200, size=(8, 8), dtype=np.uint8)
    ramp = np.tile(np.arange(100, dtype=np.uint8), (100, 1))
    assert count_groups([tiny, tiny.copy()]) == count_groups([ramp, ramp.copy()]) == 1
    assert count_groups([tiny, tiny + 3 * np.eye(8, dtype=np.uint8), ramp, ramp + 9]) == 4


def test_compute_copy_ids_distinct_images_with_shared_structure_do_not_match():
    textures = [np.asarray(make_texture(seed).convert("L")) for seed in range(100)]
    aperture = np.hypot(*np.mgrid[-48:48, -48:48]) < 44
    assert count_groups([(100 + texture // 10) * aperture for texture in textures]) == 100
    with_object = textures[0].copy()
    with_object[40:50, 40:50] = 255
    assert count_groups([textures[0], with_object]) == 2
    assert count_groups([textures[0][..., None] // np.uint8(divisors) for divisors in ([1, 2, 2], [2, 2, 1])]) == 2


def test_compute_copy_ids_many_copies_of_one_image_form_one_group():
    pixels = np.asarray(make_texture(0).convert("L").resize((24, 24))) // 2
    assert count_groups(pixels + np.random.default_rng(0).integers(2, size=(2000, 24, 24), dtype=np.uint8)) == 1


def test_compute_copy_ids_real_radiographs_match_only_their_originals(shared, tmp_path):
    originals = find_images([shared / "data/full-size/png"])[:8]
    directory = shared / "data/chestxray14-subset/images"
    copies = [str(directory / path.rpartition("/")[2].replace(".png", ".jpg")) for path in originals]
    others = sorted(set(find_images([directory])) - set(copies))[:300]
    entries = open_cache("", [*originals, *copies, *others], NO_PIXELS, tmp_path).entries
    assert compute_copy_ids(entries["digest"], entries["thumbnail"]).tolist() == [*range(8), *range(308)]
