"""Synthetic features whose class separation is set by `distance`."""

import torch

from gmmhm_fast.labels import add_noise


def make_multiclass_data(sizes, noise="symmetric:0", distance=4.0, feature_count=24, seed=0):
    """Return features, given labels and true labels for Gaussian clusters with `sizes` images."""
    generator = torch.Generator().manual_seed(seed)
    true_labels = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    true_labels = true_labels[torch.randperm(len(true_labels), generator=generator)]
    centers = distance * torch.eye(feature_count)[true_labels]
    features = torch.randn(centers.shape, generator=generator) + centers
    return features, add_noise(true_labels, noise, [str(c) for c in range(len(sizes))], seed).labels, true_labels


def make_multilabel_data(image_count, noise="symmetric:0", distance=5.0, prevalence=(0.5, 0.3, 0.1, 0.03)):
    """Return features, given labels and true labels for independent findings."""
    generator = torch.Generator().manual_seed(0)
    uniform = torch.rand(image_count, len(prevalence), generator=generator)
    true_labels = (uniform < torch.tensor(prevalence)).to(torch.int8)
    features = torch.randn(image_count, 24, generator=generator)
    features[:, : len(prevalence)] += distance * true_labels
    return features, add_noise(true_labels, noise, [str(c) for c in range(len(prevalence))], 0).labels, true_labels
