"""Kernel ridge regression on a Nyström basis, with exact leave-one-group-out predictions for any penalty.

With the basis Φ [N, M] rotated so that ΦᵀΦ = diag(λ), the weights for the penalty α are w = D Φᵀy, where
D = diag(1 / (λ + α)). Removing a group F changes its predictions by −H (I − H)⁻¹ (y − Φw)_F, where H = Φ_F D Φ_Fᵀ.
Time is linear in N. Φ is stored up to MAX_CACHED_ELEMENTS, and otherwise recomputed in blocks.
"""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gmmhm_fast.labels.probe import compute_standardization

MAX_LANDMARKS = 2048
# A landmark is the mean of this many similar rows. That is more accurate than one row, and a model that is shared
# then holds no single image's features.
LANDMARK_NEIGHBOR_COUNT = 5
MAX_SAMPLE_ROWS = 20_000  # for the standardization and the landmarks
MAX_CACHED_ELEMENTS = 2**28
BLOCK_ROWS = 2048
PREDICTION_BLOCK_ROWS, SYMMETRIC_BLOCK_COLUMNS = 256, 256
# Arbitrary, but not a common seed: rows that were sorted by class and shuffled with the same seed would be unshuffled,
# and each random sample would hold few classes.
SEED = 1_870_364_219
JITTER = 1e-2  # on the landmarks' kernel matrix: it bounds the amplification of float32 rounding errors
# Appended to each standardized row before normalization, so that a row of few features retains its norm.
CONSTANT_COORDINATE = 2.0

type TargetReader = Callable[[Tensor], Tensor]  # from row indices [B] to centered targets [B, C]


class KernelMap(nn.Module):
    """Maps features [B, F] to exp(cos − 1) [B, M], for the cosine of the standardized row with each landmark."""

    mean: Tensor
    scale: Tensor
    landmarks: Tensor
    offset: Tensor

    def __init__(self, feature_count: int, landmark_count: int) -> None:
        super().__init__()
        self.mean, self.scale = nn.Buffer(torch.zeros(feature_count)), nn.Buffer(torch.ones(feature_count))
        self.landmarks = nn.Buffer(torch.zeros(landmark_count, feature_count + 1))
        self.offset = nn.Buffer(torch.zeros(landmark_count))  # the mean output on the training rows

    def normalize_features(self, features: Tensor) -> Tensor:
        """Return unit vectors [B, F + 1]."""
        return F.normalize(F.pad((features - self.mean).mul_(self.scale), (0, 1), value=CONSTANT_COORDINATE), dim=1)

    def forward(self, features: Tensor) -> Tensor:
        return (self.normalize_features(features) @ self.landmarks.T).sub_(1).exp_() - self.offset


class KernelRidge:
    """The part of the regression that depends on no label's value. One instance serves any number of targets.

    Args:
        features: float32 [N, F].
        labeled_mask: bool [N]. The other rows get predictions, and have no effect on the fit.
        groups: Integers [N]. Rows with equal values are held out together.
        landmark_count: The maximum of M.
    """

    def __init__(
        self, features: Tensor, labeled_mask: Tensor, groups: Tensor | None = None, landmark_count: int = MAX_LANDMARKS
    ) -> None:
        generator = torch.Generator().manual_seed(SEED)
        self.features, self.labeled_mask, self.groups = features, labeled_mask, groups
        self._group_blocks = _create_group_blocks(torch.arange(len(features)) if groups is None else groups, generator)
        rows = labeled_mask.nonzero()[:, 0]
        sample = features[rows[torch.randperm(len(rows), generator=generator)[:MAX_SAMPLE_ROWS]]]
        self.kernel = _fit_kernel_map(sample, min(len(sample), landmark_count, MAX_LANDMARKS))
        landmarks = self.kernel.landmarks
        blocks = torch.arange(len(features)).split(BLOCK_ROWS)
        is_cached = len(features) * len(landmarks) <= MAX_CACHED_ELEMENTS
        cache = torch.empty(len(features), len(landmarks)) if is_cached else None

        # The provisional offset keeps the float32 products small. The remaining mean is subtracted in float64.
        gram, sums = torch.zeros(len(landmarks), len(landmarks), dtype=torch.float64), torch.zeros(len(landmarks))
        for block in blocks:
            values = self.kernel(features[block])
            if cache is not None:
                cache[block] = values
            values = values[labeled_mask[block]]
            _add_lower_gram(gram, values)
            sums += values.sum(dim=0)
        means = sums / max(1, len(rows))
        self.kernel.offset += means
        gram = gram.addr_(means.double(), sums.double(), alpha=-1).float().tril_()
        landmark_gram = _add_lower_gram(torch.zeros_like(gram), landmarks.T).sub_(1).exp_()
        landmark_gram.diagonal().add_(JITTER)
        factor = torch.linalg.cholesky(landmark_gram)  # it reads the lower triangle only
        whitened = torch.linalg.solve_triangular(factor, gram + gram.tril(-1).T, upper=False)
        eigenvalues, eigenvectors = torch.linalg.eigh(torch.linalg.solve_triangular(factor, whitened.T, upper=False))
        self.eigenvalues = eigenvalues.clamp_min(0)
        self.rotation = torch.linalg.solve_triangular(factor.T, eigenvectors, upper=True)
        if cache is not None:
            for block in blocks:
                cache[block] = (cache[block] - means) @ self.rotation
        self._cache = cache

    def compute_moments(self, read_targets: TargetReader) -> Tensor:
        """Return Φᵀy [M, C] over the labeled rows."""
        return self._sum_moments(self.labeled_mask.nonzero()[:, 0], read_targets)

    def compute_sparse_moments(self, classes: Tensor, values: Tensor, class_count: int) -> Tensor:
        """Return Φᵀy [M, C] for targets that are `values` [N, K] at `classes` [N, K], and 0 elsewhere.

        Φ sums to 0 over the labeled rows, so the targets need no centering.
        """
        moments = torch.zeros(class_count, len(self.eigenvalues))
        for block in self.labeled_mask.nonzero()[:, 0].split(BLOCK_ROWS):
            indices = torch.stack(
                [classes[block].flatten(), torch.arange(len(block)).repeat_interleave(classes.shape[1])]
            )
            entries = values[block].flatten().float().clamp_min(0)
            targets = torch.sparse_coo_tensor(indices, entries, (class_count, len(block)), check_invariants=False)
            moments.addmm_(targets, self.kernel(self.features[block]) if self._cache is None else self._cache[block])
        return (moments @ self.rotation if self._cache is None else moments).T.contiguous()

    def compute_weights(self, moments: Tensor, penalties: Tensor) -> Tensor:
        """Return the weights [M, C] of `self.kernel`'s outputs, for one penalty per column [C]."""
        return self.rotation @ (moments / (self.eigenvalues[:, None] + penalties))

    def predict_out_of_fold(
        self, read_targets: TargetReader, moments: Tensor, penalties: Tensor
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield row indices [B] and their predictions [B, C], for one penalty per column [C]. The order is random."""
        values, value_indices = penalties.unique(return_inverse=True)
        columns = [(value_indices == index).nonzero()[:, 0] for index in range(len(values))]
        inverses, weights = 1 / (self.eigenvalues + values[:, None]), moments / (self.eigenvalues[:, None] + penalties)
        for group_rows in self._group_blocks:
            (group_count, size), rows = group_rows.shape, group_rows.flatten()
            if size > len(self.eigenvalues) + PREDICTION_BLOCK_ROWS:
                yield from self._predict_large_group(read_targets, moments, values, columns, rows)
                continue
            basis, mask = self._read_basis(rows), self.labeled_mask[group_rows][..., None]
            predictions = (basis @ weights).view(group_count, size, -1)
            residuals = (read_targets(rows).view_as(predictions) - predictions).mul_(mask)
            hats = _compute_hat_matrices(basis.view(group_count, size, -1), inverses)
            corrections = torch.linalg.solve(torch.eye(size) - hats * mask, hats, left=False)
            if len(columns) == 1:
                predictions -= corrections[0] @ residuals
            else:
                for correction, indices in zip(corrections, columns, strict=True):
                    predictions.index_add_(2, indices, correction @ residuals[..., indices], alpha=-1)
            yield rows, predictions.flatten(0, 1)

    def _predict_large_group(
        self, read_targets: TargetReader, moments: Tensor, penalties: Tensor, columns: list[Tensor], rows: Tensor
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Solve the M × M system without the group, which is smaller than the group's hat matrix."""
        labeled_rows, gram = rows[self.labeled_mask[rows]], self.eigenvalues.diag()
        for basis in map(self._read_basis, labeled_rows.split(BLOCK_ROWS)):
            gram -= basis.T @ basis
        weights = moments - self._sum_moments(labeled_rows, read_targets)
        for penalty, indices in zip(penalties, columns, strict=True):
            weights[:, indices] = torch.linalg.solve(gram + penalty * torch.eye(len(gram)), weights[:, indices])
        for block in rows.split(PREDICTION_BLOCK_ROWS):
            yield block, self._read_basis(block) @ weights

    def _sum_moments(self, rows: Tensor, read_targets: TargetReader) -> Tensor:
        moments = self._read_basis(rows[:0]).T @ read_targets(rows[:0])
        for block in rows.split(BLOCK_ROWS):
            basis = self.kernel(self.features[block]) if self._cache is None else self._cache[block]
            moments.addmm_(basis.T, read_targets(block))
        return self.rotation.T @ moments if self._cache is None else moments

    def _read_basis(self, rows: Tensor) -> Tensor:
        return self.kernel(self.features[rows]) @ self.rotation if self._cache is None else self._cache[rows]


def _create_group_blocks(groups: Tensor, generator: torch.Generator) -> list[Tensor]:
    """Return blocks of row indices [G, S] in random order. Each has G random groups of one size S."""
    _, group_indices, sizes = groups.unique(return_inverse=True, return_counts=True)
    keys = sizes * len(sizes) + torch.randperm(len(sizes), generator=generator)
    distinct_sizes, counts = sizes.unique(return_counts=True)
    parts = keys[group_indices].argsort(stable=True).split((distinct_sizes * counts).tolist())
    blocks = [
        block
        for rows, size in zip(parts, distinct_sizes.tolist(), strict=True)
        for block in rows.view(-1, size).split(max(1, PREDICTION_BLOCK_ROWS // size))
    ]
    return [blocks[index] for index in torch.randperm(len(blocks), generator=generator)]


def _compute_hat_matrices(basis: Tensor, inverses: Tensor) -> Tensor:
    """Return Φ D Φᵀ [P, G, S, S] for `basis` [G, S, M] and diagonals `inverses` [P, M], by the smaller temporary."""
    if basis.shape[1] <= len(inverses):
        return ((basis[:, :, None] * basis[:, None]) @ inverses.T).permute(3, 0, 1, 2)
    return torch.stack([(basis * inverse) @ basis.mT for inverse in inverses])


def _add_lower_gram(gram: Tensor, values: Tensor) -> Tensor:
    """Add valuesᵀ · values to the lower triangle of `gram`, in about half the time of the whole product."""
    for start in range(0, len(gram), SYMMETRIC_BLOCK_COLUMNS):
        stop = start + SYMMETRIC_BLOCK_COLUMNS
        gram[start:stop, :stop] += values[:, start:stop].T @ values[:, :stop]
    return gram


def _fit_kernel_map(sample: Tensor, landmark_count: int) -> KernelMap:
    """`sample` [S, F] is in random order. The offset is provisional: the mean of its first rows."""
    kernel = KernelMap(sample.shape[1], landmark_count)
    kernel.mean, kernel.scale = compute_standardization(sample)
    vectors = kernel.normalize_features(sample)
    blocks, neighbor_count = vectors[:landmark_count].split(256), min(len(sample), LANDMARK_NEIGHBOR_COUNT)
    neighbors = torch.cat([(block @ vectors.T).topk(neighbor_count).indices for block in blocks])
    kernel.landmarks = F.normalize(F.embedding_bag(neighbors, vectors), dim=1)
    kernel.offset = kernel(sample[:PREDICTION_BLOCK_ROWS]).mean(dim=0)
    return kernel
