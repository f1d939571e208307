"""The EM fit's peers. Each runs every iteration from a given `init` and returns the clean probabilities."""

import warnings

import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import GaussianMixture
from torch import Tensor

from gmmhm_fast.reference.gmm import REG_COVAR, LossGMM


def fit_eager_em(losses: Tensor, groups: Tensor | None, init: LossGMM, iterations: int) -> Tensor:
    """The fastest eager form found. The log-odds are a quadratic in the loss, so given (1, x, x²) an
    iteration of one group is two matrix-vector products and a sigmoid. It never synchronizes.
    """
    powers = torch.stack([torch.ones_like(losses), losses, losses * losses])
    weights, means, variances = init[:3]

    def compute_moments(posterior: Tensor) -> Tensor:
        if groups is None:
            return (powers @ posterior)[:, None]
        return powers.new_zeros(3, len(weights)).index_add_(1, groups, powers * posterior)

    def run_e_step() -> Tensor:
        linear_coefficient = means / variances
        terms = torch.stack(
            [
                (weights * variances.rsqrt()).log() - 0.5 * means * linear_coefficient,
                linear_coefficient,
                -0.5 / variances,
            ]
        )
        log_odds = terms[..., 0] - terms[..., 1]
        if groups is None:
            return (log_odds[:, 0] @ powers).sigmoid_()
        constant, linear, square = (term.index_select(0, groups) for term in log_odds)
        return constant.addcmul_(losses, linear.addcmul_(losses, square)).sigmoid_()

    totals = compute_moments(powers[0])
    for _ in range(iterations):
        clean_moments = compute_moments(run_e_step())
        weights, first_moment, second_moment = torch.stack([clean_moments, totals - clean_moments], dim=2)
        means = first_moment / weights
        variances = second_moment / weights - means * means + REG_COVAR
    return run_e_step()


def fit_sklearn_em(losses: Tensor, groups: Tensor | None, init: LossGMM, iterations: int) -> Tensor:
    """GaussianMixture with its fastest settings: diagonal covariances, float32 and no k-means."""
    clean_prob = torch.empty_like(losses)
    for group, (weights, means, variances) in enumerate(zip(*(part.numpy() for part in init[:3]), strict=True)):
        members = slice(None) if groups is None else groups == group
        column = losses[members].numpy()[:, None]
        model = GaussianMixture(
            2,
            covariance_type="diag",
            tol=0,
            max_iter=iterations,
            init_params="random_from_data",
            weights_init=weights,
            means_init=means[:, None],
            precisions_init=1 / variances[:, None],
        )
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            clean_prob[members] = torch.from_numpy(model.fit(column).predict_proba(column)[:, 0]).float()
    return clean_prob
