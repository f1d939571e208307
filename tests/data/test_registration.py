"""The registration kernel against the same algorithm in eager PyTorch."""

import pytest
import torch
import torch.nn.functional as F

from gmmhm_fast import _C
from gmmhm_fast.data.registration import estimate_warps, extract_details, refine_warps


def refine_eagerly(first, second, warps, iteration_count):
    side = first.shape[-1]
    axis = (2 * torch.arange(side) + 1) / side - 1
    coordinates = torch.stack([axis.repeat(side), axis.repeat_interleave(side), torch.ones(side**2)])
    gradients = torch.stack(torch.gradient(first, spacing=2 / side, dim=(2, 1)), dim=1).flatten(2)
    jacobians, template = (gradients[:, :, None] * coordinates).flatten(1, 2), first.flatten(1)[:, None]
    inverse_hessians = torch.linalg.inv(jacobians @ jacobians.mT + 1e-2 * side**2 * torch.eye(6))
    for iteration in range(iteration_count + 1):
        grid = (warps @ coordinates).mT[:, None]
        mask = grid.abs().amax(dim=3) < 1 - 0.5 / side
        warped = F.grid_sample(second[:, None], grid, "bilinear", "border", False)[:, 0]
        if iteration < iteration_count:
            steps = (((warped - template) * mask) @ jacobians.mT @ inverse_hessians).view(warps.shape)
            warps = warps - warps[..., :2] @ steps.clamp(-0.2, 0.2)
    return warps, F.cosine_similarity(warped * mask, template * mask, dim=2)[:, 0]


def create_pairs(side, warp):
    """Return (first, second): `first` is `warp` applied to `second`, the details of smooth images."""
    noise = 255 * torch.rand(6, 1, 7, 7, generator=torch.Generator().manual_seed(0))
    second = extract_details(F.interpolate(noise, side, mode="bicubic")[:, 0])[:, None]
    grid = F.affine_grid(torch.tensor(warp).expand(6, 2, 3), second.shape, align_corners=False)
    first = F.grid_sample(second, grid, "bicubic", "border", align_corners=False)
    return first[:, 0], second[:, 0]


@pytest.mark.parametrize("side", [12, 24, 64])
def test_kernel_matches_eager_algorithm(side, instruction_set):
    first, second = create_pairs(side, [[0.9, 0.02, 0.05], [-0.03, 0.93, -0.02]])
    starts = torch.tensor([[0.97, 0.01, 0.013], [0.02, 0.99, -0.011]]).expand(6, 2, 3)
    actual, expected = refine_warps(first, second, starts, 3), refine_eagerly(first, second, starts, 3)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


def test_mirrored_crop_is_recovered():
    warp = [[-0.85, 0.0, 0.05], [0.0, 0.85, -0.05]]
    warps, correlations = estimate_warps(*create_pairs(24, warp))
    torch.testing.assert_close(warps, torch.tensor(warp).expand(6, 2, 3), rtol=0, atol=0.03)
    assert correlations.min() > 0.95


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -1e30])
def test_invalid_warp_reads_inside_the_image(value, instruction_set):
    first, second = create_pairs(12, [[1.0, 0, 0], [0, 1, 0]])
    assert not (refine_warps(first, second, torch.full((6, 2, 3), value), 2)[1] > 0).any()


def test_side_must_be_a_multiple_of_four():
    images, outputs = torch.zeros(1, 6, 6), torch.zeros(1, 1)
    with pytest.raises(ValueError, match="multiple of 4"):
        _C.align_images(images, images, torch.zeros(1, 1, 2, 3), 1, 0.01, outputs, outputs, 1)
