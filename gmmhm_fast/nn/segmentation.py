"""A stochastic segmentation head (Monteiro et al., NeurIPS 2020): one low-rank noise sample for all pixels."""

from typing import Any

import torch
from torch import Tensor

from gmmhm_fast import functional as GF
from gmmhm_fast import reference
from gmmhm_fast.functional import checks
from gmmhm_fast.labels.tracker import NoiseTracker
from gmmhm_fast.nn.criterion import broadcast_weight
from gmmhm_fast.nn.head import to_count
from gmmhm_fast.nn.heteroscedastic import HeteroscedasticHead
from gmmhm_fast.nn.loss_inputs import LossInputs
from gmmhm_fast.nn.noise import LogitNoise
from gmmhm_fast.nn.sampler import distribute_row_losses


class SegmentationHead(HeteroscedasticHead):
    """Replaces a last 1×1 convolution: maps features [B, F, H, W] to each pixel's marginal logits [B, C, H, W].

    `loss` is the joint likelihood of an image's pixels, so the noise learns which pixels change together, and
    `sample_logits` draws spatially coherent maps. Features may have one to three spatial axes. There is no diagonal
    noise: the link function already models independent pixel noise, and sampling it would only add variance.

    Args:
        in_features: F, the number of input features.
        num_classes: C, the number of classes or findings.
        multilabel: Use one sigmoid per class. Binary segmentation is `num_classes=1, multilabel=True`.
        **options: As for `HeteroscedasticHead`, with the defaults `rank=10`, `samples=64` and `estimator="sobol"`.

    Example:
        >>> head, features = SegmentationHead(8, 3), torch.randn(2, 8, 4, 5)
        >>> head.loss(features, torch.zeros(2, 4, 5, dtype=torch.int64)).backward()
        >>> head(features).shape
        torch.Size([2, 3, 4, 5])
    """

    def loss(
        self,
        features: Tensor,
        target: Tensor,
        index: Tensor | None = None,
        tracker: NoiseTracker | None = None,
        *,
        reduction: str = "mean",
        **options: Any,
    ) -> Tensor:
        """Compute −log mean over samples of the product of the pixels' probabilities, per valid label by default.

        Args:
            features: [B, F, H, W], with one to three spatial axes.
            target: Classes [B, H, W], where -100 is ignored, or probabilities [B, C, H, W]. Multi-label:
                [B, C, H, W] in [0, 1], where -1 is ignored.
            index: Each image's index in the training set, [B], which selects its noise stream; -1 marks padding.
            tracker: Must be None.
            reduction: "mean", "sum", or "none", which divides each image's loss equally among its valid labels.
            **options: `weight`, `pos_weight`, `label_smoothing` and `seed`, as for `Head.loss`. Multi-label weights
                broadcast to [B, C, H, W].

        Returns:
            A scalar, or with `reduction="none"` one loss per label: [B, H, W], or multi-label [B, C, H, W].
        """
        if tracker is not None:
            raise ValueError("SegmentationHead.loss takes no tracker: a pixel has no loss of its own")
        sequences = self._to_sequences(features)
        class_shape = (features.shape[0], *features.shape[2:])
        logits_shape = (features.shape[0], self.num_classes, *features.shape[2:])
        checks.check_dtype("target", target, (*checks.INTEGERS, *checks.FLOATS, torch.bool))
        has_class_axis = self.multilabel or target.is_floating_point()
        expected_shape = logits_shape if has_class_axis else class_shape
        if target.shape != expected_shape:
            raise ValueError(
                f"a {target.dtype} target must have shape {list(expected_shape)}, not {list(target.shape)}"
            )
        target = target.flatten(2).transpose(1, 2) if has_class_axis else target.flatten(1)
        for name in ("weight", "pos_weight") if self.multilabel else ():
            if isinstance(options.get(name), Tensor):
                options[name] = broadcast_weight(name, options[name], logits_shape).flatten(2).transpose(1, 2)
        losses = super().loss(sequences, target, index, reduction=reduction, **options)
        if reduction != "none":
            return losses
        return losses.transpose(1, 2).reshape(logits_shape) if self.multilabel else losses.reshape(class_shape)

    def _create_noise(self, rank: int = 10, **options: Any) -> LogitNoise:
        if "joint_likelihood" in options:
            raise ValueError("joint_likelihood must be omitted: SegmentationHead's loss is always joint")
        options = {"samples": 64, "estimator": "sobol"} | options
        return super()._create_noise(diagonal=False, rank=to_count("rank", rank), **options)

    def _to_sequences(self, features: Tensor) -> Tensor:
        """Validate features [B, F, H, W], and return them as [B, H·W, F]."""
        checks.check_dtype("features", features, checks.FLOATS)
        if not 3 <= features.dim() <= 5 or features.shape[1] != self.in_features or 0 in features.shape[2:]:
            raise ValueError(f"features must have shape [B, {self.in_features}, H, W], not {list(features.shape)}")
        return features.flatten(2).transpose(1, 2)

    def _flatten_features(self, features: Tensor) -> Tensor:
        return self._to_sequences(features).flatten(0, 1)

    def _unflatten_rows(self, rows: Tensor, features: Tensor) -> Tensor:
        return rows.unflatten(0, (features.shape[0], *features.shape[2:])).movedim(features.dim() - 1, 1)

    def _draw_logits(self, features: Tensor, **options: Any) -> Tensor:
        loc, _, factors = self._compute_gaussian(self._to_sequences(features))
        logits = reference.sample_logits(loc.flatten(1), None, factors.flatten(1, 2), **options)
        return self._unflatten_rows(logits.unflatten(1, loc.shape[1:]).flatten(0, 1), features)

    def _compute_losses(self, inputs: LossInputs) -> tuple[Tensor, Tensor]:
        """The ops take one row per image, so that its pixels share a noise sample."""
        criterion, (_, pixel_count) = inputs.criterion, inputs.batch_shape
        loc, _, factors = self._compute_gaussian(inputs.batched_features)  # [B, P, C] and [B, P, C, R]
        row_ids = None if inputs.row_ids is None else inputs.row_ids[::pixel_count]
        options = self.noise.get_op_options(inputs.seed, row_ids, allow_quadrature=False)
        options["reduction"] = "none"
        if self.multilabel:
            loc, factors = loc.flatten(1), factors.flatten(1, 2)
            target, weight = criterion.reweight_binary_targets(inputs.target, inputs.valid_mask)
            options["weight"] = weight.reshape(loc.shape)
            image_losses = GF.mc_joint_binary_cross_entropy(loc, None, factors, target.reshape(loc.shape), **options)
        else:
            options |= {"weight": criterion.weight, "label_smoothing": criterion.label_smoothing}
            target = inputs.target.unflatten(0, inputs.batch_shape)
            image_losses = GF.mc_joint_cross_entropy(loc, None, factors, target, **options)
        valid_mask = inputs.valid_mask.unflatten(0, inputs.batch_shape).flatten(1)
        losses = distribute_row_losses(image_losses, valid_mask).reshape(inputs.valid_mask.shape)
        return losses, losses
