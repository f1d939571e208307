"""Sequences [B, T, F] in every head, and `SegmentationHead`."""

import math
import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from gmmhm_fast.nn import (
    BatchEnsembleHead,
    BatchEnsembleHetXLHead,
    GMMHMHead,
    HeteroscedasticHead,
    HetXLHead,
    SegmentationHead,
)
from tests.nn.support import HEAD_CLASSES, MaxTensorSizeMode, compute_loss_and_gradients, make_head_and_data

parametrize_task = pytest.mark.parametrize("multilabel", [False, True])


@parametrize_task
@pytest.mark.parametrize("head_class", HEAD_CLASSES)
def test_sequences_match_their_flattened_rows(head_class, multilabel):
    head, features, labels, tracker = make_head_and_data(head_class, multilabel)
    results = []
    for shape in ((24,), (4, 6)):
        inputs, target, index = (values.unflatten(0, shape) for values in (features, labels, torch.arange(24)))
        losses = head.train().loss(inputs, target, index, tracker, weight=torch.arange(3), reduction="none", seed=1)
        assert losses.shape == target.shape
        outputs = head.eval()(inputs), head.predictive_variance(inputs)
        assert outputs[0].shape == outputs[1].shape == (*shape, 3)
        results.append([values.flatten() for values in (losses, *outputs, tracker.history.recorded.clone())])
    torch.testing.assert_close(*results)


def test_one_index_per_sequence_selects_noise_streams_and_is_refused_with_a_tracker():
    head, features, labels, tracker = make_head_and_data(HeteroscedasticHead)
    loss = head.loss(features.view(4, 6, 6), labels.view(4, 6), torch.tensor([0, 1, 2, -1]), seed=1)
    torch.testing.assert_close(loss, head.loss(features[:18], labels[:18], seed=1))
    with pytest.raises(ValueError, match="a tracker has one row per sequence element"):
        GMMHMHead(6, 3).loss(features.view(4, 6, 6), labels.view(4, 6), torch.arange(4), tracker)


@pytest.mark.parametrize(
    ("head_class", "member_class"), [(BatchEnsembleHead, HeteroscedasticHead), (BatchEnsembleHetXLHead, HetXLHead)]
)
def test_batch_ensemble_member_matches_a_head_with_rescaled_weights(head_class, member_class):
    member, features, *_ = make_head_and_data(member_class)
    head, features = head_class(6, 3, ensemble_size=4, samples=64).eval(), features.view(6, 4, 6)
    for layer, dense in ((head.classifier, member.classifier), (head.noise.linear, member.noise.linear)):
        for parameter in layer.parameters():
            parameter.data.normal_(std=0.5)
        dense.weight.data = layer.output_scale[2, :, None] * layer.shared.weight * layer.input_scale[2]
        dense.bias.data = layer.output_scale[2] * layer.shared.bias + layer.bias[2]
    if head.noise.has_loadings:
        member.noise.loadings.data = head.noise.loadings * head.noise.member_scales.data.normal_()[2]
    torch.testing.assert_close(head(features)[:, 2], member.eval()(features[:, 2]))
    target = torch.arange(24).view(6, 4) % 3
    sequence_loss = head.train().loss(features.view(2, 3, 4, 6), target.view(2, 3, 4), torch.arange(2), seed=1)
    torch.testing.assert_close(sequence_loss, head.loss(features, target, seed=1))
    with pytest.raises(ValueError, match=r"features must have shape \[B, 4, 6\]"):
        head(features.flatten(0, 1))


@pytest.mark.parametrize("target_kind", ["classes", "probabilities", "findings"])
def test_segmentation_loss_is_the_joint_likelihood_of_the_sampled_maps(target_kind):
    torch.manual_seed(0)
    head = SegmentationHead(6, 3, multilabel=target_kind == "findings", estimator="mc", temperature_bounds=(1, 2))
    features = torch.randn(2, 6, 4, 5)
    maps = head.sample_logits(features, 64, seed=1).unbind(-1)
    if target_kind == "findings":
        target, options = torch.randint(-1, 2, (2, 3, 4, 5)), {"pos_weight": torch.rand(3, 1, 1)}
        losses = [
            F.binary_cross_entropy_with_logits(u, target.float(), target >= 0, reduction="none", **options)
            for u in maps
        ]
    else:
        target = torch.rand(2, 3, 4, 5).softmax(1)
        if target_kind == "classes":
            target = target.argmax(1).index_fill(1, torch.tensor(1), -100)
        options = {"weight": torch.rand(3), "label_smoothing": 0.1}
        losses = [F.cross_entropy(u, target, reduction="none", **options) for u in maps]
    expected = math.log(64) - (-torch.stack(losses).flatten(2).sum(2)).logsumexp(0)
    actual = head.loss(features, target, reduction="none", seed=1, **options)
    assert actual.shape == losses[0].shape
    torch.testing.assert_close(
        compute_loss_and_gradients(actual.flatten(1).sum(1), head),
        compute_loss_and_gradients(expected, head),
        rtol=1e-3,
        atol=1e-4,
    )


@parametrize_task
@pytest.mark.parametrize("spatial_shape", [(5,), (2, 3), (2, 1, 3)])
def test_segmentation_output_and_variance_are_the_moments_of_the_sampled_maps(multilabel, spatial_shape):
    torch.manual_seed(0)
    head = SegmentationHead(6, 3, multilabel=multilabel, eval_samples=1024).eval()
    features = torch.randn(2, 6, *spatial_shape)
    probs = head.task.compute_probabilities(head.sample_logits(features, 5000))
    torch.testing.assert_close(head.task.compute_probabilities(head(features)), probs.mean(-1), rtol=0, atol=0.025)
    torch.testing.assert_close(head.predictive_variance(features), probs.var(-1), rtol=0, atol=0.01)


@parametrize_task
def test_segmentation_loss_handles_padding_empty_batches_autocast_and_fullgraph(multilabel):
    head, features = SegmentationHead(6, 3, multilabel=multilabel), torch.randn(2, 6, 4, 5)
    target = torch.randint(2, (2, 3, 4, 5) if multilabel else (2, 4, 5))
    expected = head.loss(features[:1], target[:1], torch.tensor([7]), seed=1)
    compiled = torch.compile(torch.autocast("cpu")(head.loss), fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(features, target, torch.tensor([7, -1]), seed=1), expected)
    assert head.loss(features[:0], target[:0]) == 0


@parametrize_task
def test_segmentation_loss_holds_no_tensor_of_all_samples(multilabel):
    head = SegmentationHead(2, 2, multilabel=multilabel, rank=2, samples=256, estimator="mc")
    with MaxTensorSizeMode() as mode:
        head.loss(torch.randn(1, 2, 16, 16), torch.zeros(1, 2, 16, 16)).backward()
    assert mode.max_size <= 2**11  # the Jacobian: 512 logits by 2 + R


@pytest.mark.parametrize(
    ("features", "target", "message"),
    [
        (torch.zeros(2, 4, 4, 6), torch.zeros(2, 4, 4).long(), r"features must have shape \[B, 6, H, W\]"),
        (torch.zeros(2, 6, 4, 5), torch.zeros(2, 5, 4).long(), r"target must have shape \[2, 4, 5\]"),
        (torch.zeros(2, 6, 4, 5), torch.full((2, 4, 5), 255), "target class must be from 0 to C - 1, or ignore_index"),
    ],
)
def test_segmentation_loss_rejects_invalid_arguments(features, target, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        SegmentationHead(6, 3).loss(features, target)


@pytest.mark.filterwarnings("ignore:Module globals:DeprecationWarning")  # linecache, on the globals of runpy.run_path
def test_segmentation_example_samples_coherent_masks():
    result = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "segmentation.py"))
    assert result["joint_coherence"] > 0.7
    assert result["independent_coherence"] < 0.1
