import numpy as np
import pytest

from gmmhm_fast.audit.orientation import compute_orientation_scores

ROWS = np.arange(200)


def create_thumbnails(layout_contrast):
    """Noise over a layout that no rotation preserves: a bright band near the top."""
    thumbnails = np.random.default_rng(0).integers(60, size=(len(ROWS), 24, 24), dtype=np.uint8)
    thumbnails[:, 2:8] += layout_contrast
    return thumbnails


@pytest.mark.parametrize(("layout_contrast", "expected"), [(120, [0, 1, 2, 3]), (0, [])])
def test_inverted_and_rotated_images_are_marked_if_there_is_a_layout(layout_contrast, expected):
    thumbnails = create_thumbnails(layout_contrast)
    thumbnails[0], thumbnails[4] = 255 - thumbnails[0], thumbnails[4, :, ::-1]
    for turns in 1, 2, 3:
        thumbnails[turns] = np.rot90(thumbnails[turns], turns)
    assert np.flatnonzero(compute_orientation_scores(thumbnails, ROWS, ROWS % 2) > 1).tolist() == expected


def test_class_that_is_a_rotation_is_not_marked():
    thumbnails, labels = create_thumbnails(120), (ROWS < 8).astype(int)
    thumbnails[:8] = np.rot90(thumbnails[:8], axes=(1, 2))
    assert (compute_orientation_scores(thumbnails, ROWS, ROWS % 4) > 1).sum() == 8
    assert not compute_orientation_scores(thumbnails, ROWS, labels).any()
