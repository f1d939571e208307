"""`HetSNGPHead`: its Gaussian process against the exact one."""

import pytest
import torch

from gmmhm_fast.nn import HetSNGPHead


def test_process_variance_matches_the_exact_gaussian_process():
    torch.manual_seed(0)
    options = {"kernel_scale": 2.0, "normalize_input": False, "ridge_penalty": 0.5, "het_var_weight": 0}
    head = HetSNGPHead(2, 3, num_inducing=512, samples=16, **options)
    training, queries = torch.randn(30, 2), torch.tensor([[0.0, 0.0], [2.0, -2.0], [30.0, 30.0]])
    head.fit_covariance(training.split(7))
    kernel = (-torch.cdist(torch.cat([training, queries]), training).square() / 4).exp()
    expected = 1 - (kernel[30:] @ (kernel[:30] + 0.5 * torch.eye(30)).inverse() * kernel[30:]).sum(dim=1)
    assert expected[0] < 0.1 < 0.99 < expected[2]
    variances = head.eval().gaussian(queries).diag.square()
    torch.testing.assert_close(variances, expected[:, None].expand(3, 3), rtol=0.15, atol=0)


def test_only_evaluation_adds_the_weighted_process_variance():
    head, features = (
        HetSNGPHead(6, 3, num_inducing=16, samples=16, het_var_weight=2, sngp_var_weight=3),
        torch.randn(5, 6),
    )
    learned, training_variance = head.gaussian(features).diag, head.predictive_variance(features)
    prior = head.random_features(features).square().sum(dim=1, keepdim=True) * 2 / 16
    torch.testing.assert_close(head.eval().gaussian(features).diag.square(), 2 * learned.square() + 3 * prior)
    torch.testing.assert_close(head.predictive_variance(features), training_variance)


@pytest.mark.parametrize("batches", [[], [torch.full((2, 6), torch.nan)]])
def test_fit_covariance_rejects_empty_or_nan_features_and_keeps_the_covariance(batches):
    head = HetSNGPHead(6, 3, num_inducing=4)
    with pytest.raises(ValueError, match="at least one row of features, and only finite values"):
        head.fit_covariance(batches)
    assert torch.equal(head.random_features.covariance_factor, torch.eye(4))
