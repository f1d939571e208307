"""Affine registration of pairs of small grayscale images, by inverse compositional Lucas-Kanade.

See Baker and Matthews, "Lucas-Kanade 20 Years On", 2004. A warp [2, 3] maps the first image's coordinates, which span
[-1, 1], to the second's.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from gmmhm_fast import _C

_NOISE_LEVEL = 1.0  # gray levels: weaker detail is not amplified
_DAMPING = 1e-2
_INITIAL_SCALES = (0.82, 1, 1.22)
_MIN_OVERLAP, _MAX_AREA_RATIO = 0.4, 2.5


def estimate_warps(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """As `refine_warps`, from the best of several starts: mirrored or not, at each of _INITIAL_SCALES."""
    starts = torch.tensor([[[sign * scale, 0, 0], [0, scale, 0]] for sign in (1, -1) for scale in _INITIAL_SCALES])
    warps, correlations = _refine_starts(first, second, starts.expand(len(first), -1, -1, -1), 3)
    return refine_warps(first, second, warps[torch.arange(len(first)), correlations.argmax(dim=1)], 4)


def extract_details(images: Tensor) -> Tensor:
    """Return the band-passed `images` [P, S, S], of levels 0 to 255, divided by their local contrast.

    The result is nearly invariant to a monotonic change of the levels, and no strong edge dominates it.
    """
    side = images.shape[-1]
    details = _blur_images(images, 0.6) - _blur_images(images, max(1.5, side / 24))
    return details * (_blur_images(details.square(), side / 8) + _NOISE_LEVEL**2).rsqrt()


def refine_warps(first: Tensor, second: Tensor, warps: Tensor, iteration_count: int) -> tuple[Tensor, Tensor]:
    """Align the details `second` [P, S, S] to `first`, starting from `warps` [P, 2, 3].

    Returns:
        The warps, and the correlations [P] where the images overlap: 0 if a warp is implausible for a copy.
    """
    warps, correlations = _refine_starts(first, second, warps[:, None], iteration_count)
    return warps[:, 0], correlations[:, 0]


def _refine_starts(first: Tensor, second: Tensor, warps: Tensor, iteration_count: int) -> tuple[Tensor, Tensor]:
    """As `refine_warps`, for K warps of each pair [P, K, 2, 3]."""
    warps = warps.clone(memory_format=torch.contiguous_format)
    correlations, overlaps = torch.empty(2, *warps.shape[:2])
    images = first.contiguous(), second.contiguous()
    _C.align_images(*images, warps, iteration_count, _DAMPING, correlations, overlaps, torch.get_num_threads())
    area_ratios = (warps[..., 0, 0] * warps[..., 1, 1] - warps[..., 0, 1] * warps[..., 1, 0]).abs()
    is_plausible = (overlaps > _MIN_OVERLAP) & (area_ratios.maximum(1 / area_ratios) < _MAX_AREA_RATIO)
    return warps, correlations * is_plausible


def _blur_images(images: Tensor, sigma: float) -> Tensor:
    """Apply a Gaussian filter, renormalized at the borders, to `images` [P, S, S]."""
    positions = torch.arange(images.shape[-1])
    distances = (positions[:, None] - positions).abs() / sigma
    weights = F.normalize((-0.5 * distances.square()).exp() * (distances < 4), p=1, dim=1)
    return weights @ (images @ weights.T)
