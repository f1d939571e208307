"""Results that every backend of the EM fit must produce."""

import math

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from sklearn.mixture import GaussianMixture

from gmmhm_fast import reference
from gmmhm_fast.diagnostics.kernel_parity import make_random_losses
from gmmhm_fast.functional import GMMStatus


def draw_normal(count, seed=0):
    return torch.randn(count, generator=torch.Generator().manual_seed(seed))


def make_init(weights, means, variances):
    return [torch.tensor([pair]) for pair in (weights, means, variances)]


def make_uneven_groups(sizes):
    groups = torch.repeat_interleave(torch.tensor(sizes))
    return groups[draw_normal(len(groups), seed=1).argsort()]


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("init", [None, make_init([0.2, 0.8], [3.0, 0.5], [2.0, 0.1])], ids=["default", "given"])
@pytest.mark.parametrize(
    "options",
    [{}, {"max_iter": 1}, {"max_iter": 40, "tol": 0}, {"max_iter": 10, "tol": 1e-2, "reg_covar": 5e-4}],
    ids=str,
)
def test_fit_matches_scikit_learn_from_the_same_init(backend, init, options):
    losses, _ = make_random_losses(3001)
    init_options = {} if init is None else {"init": init}
    initial = backend.fit(losses, **init_options, **options | {"max_iter": 0})
    fit = backend.fit(losses, **init_options, **options)

    weights, means, variances = (part[0].double().numpy() for part in initial[:3])
    column = losses.double().numpy()[:, None]
    sklearn_fit = GaussianMixture(
        2,
        weights_init=weights / weights.sum(),
        means_init=means[:, None],
        precisions_init=1 / variances[:, None, None],
        init_params="random_from_data",
        **options,
    ).fit(column)
    order = sklearn_fit.means_[:, 0].argsort()
    for actual, expected in zip(
        fit[:3], (sklearn_fit.weights_, sklearn_fit.means_, sklearn_fit.covariances_), strict=True
    ):
        assert actual[0].tolist() == pytest.approx(expected.ravel()[order], rel=2e-5)
    assert fit.clean_prob.numpy() == pytest.approx(sklearn_fit.predict_proba(column)[:, order[0]], abs=2e-5)
    assert fit.n_iter == sklearn_fit.n_iter_
    assert fit.status == (GMMStatus.CONVERGED if sklearn_fit.converged_ else GMMStatus.MAX_ITER)


def test_tolerance_below_float32_precision_does_not_stop_early(kernel):
    losses = torch.cat(
        [draw_normal(600), 2.5 + draw_normal(400, seed=1)]
    )  # EM converges slowly where the components overlap
    options = {"tol": 1e-11, "max_iter": 1000}
    fit, exact = kernel.fit(losses, **options), reference.fit_loss_gmm(losses, **options)
    assert fit.status == GMMStatus.CONVERGED
    torch.testing.assert_close(fit.means, exact.means, rtol=0, atol=1e-4)


def test_default_init_matches_the_moments_of_the_losses(backend):
    losses, _ = make_random_losses(500)
    weights, means, variances, *_ = backend.fit(losses, max_iter=0, reg_covar=0)
    assert float((weights * means).sum()) == pytest.approx(float(losses.mean()), rel=1e-5)
    assert float((weights * (means**2 + variances)).sum()) == pytest.approx(float((losses**2).mean()), rel=1e-5)


def test_fit_recovers_a_known_mixture(backend):
    parts = 0.3 + 0.1 * draw_normal(18_000), 2 + 0.3 * draw_normal(2_000, seed=1)
    fit = backend.fit(torch.cat(parts))
    assert fit.weights[0].tolist() == pytest.approx([0.9, 0.1], rel=0.01)
    assert fit.means[0].tolist() == pytest.approx([part.mean().item() for part in parts], rel=0.01)
    assert fit.variances[0].tolist() == pytest.approx([part.var().item() for part in parts], rel=0.01)


@pytest.mark.parametrize("count", [4, 5, 17, 512, 513, 2048, 2049, 8192, 8193, 86_524])
def test_single_group_matches_reference(kernel, count):
    kernel.check(*make_random_losses(count), max_iter=5, tol=0)


@pytest.mark.parametrize(("count", "n_groups"), [(5232, 3), (40_000, 28), (30_000, 256), (40_000, 3000)])
def test_interleaved_groups_match_reference(kernel, count, n_groups):
    kernel.check(*make_random_losses(count, n_groups), n_groups, max_iter=5, tol=0, reg_covar=5e-4)


def test_groups_of_different_sizes_converge_independently(kernel):
    sizes = [0, 700, 9000, 3, 513, 600, 512, 0, 0, 40, 2048, 1, 21_000, 1500, 0]
    groups = make_uneven_groups(sizes)
    losses, _ = make_random_losses(len(groups))
    kernel.check(losses, groups, len(sizes))
    assert len(kernel.fit(losses, groups, len(sizes)).n_iter.unique()) > 2


def test_group_ids_above_two_radix_digits_match_reference(kernel):
    losses, groups = make_random_losses(3000, 10)
    kernel.check(losses, groups * 7001, 70_000, max_iter=3, tol=0)


def test_per_group_init_matches_reference(kernel):
    losses, groups = make_random_losses(3000, 3)
    init = [part.flip(1) for part in kernel.fit(losses, groups, 3, max_iter=2)[:3]]
    kernel.check(losses, groups, 3, max_iter=2, tol=0, init=init)


ILL_CONDITIONED_LOSSES = {
    "tight and far from 0": torch.cat([1000 + 1e-3 * draw_normal(3000), 1000.004 + 1e-3 * draw_normal(2000, seed=1)]),
    "tight and far apart": torch.cat([1e-3 * draw_normal(3000), 1e4 + 1e-2 * draw_normal(2000, seed=1)]),
    "outlier last": torch.cat([make_random_losses(9000)[0], torch.tensor([1e6])]),
    "outlier first": torch.cat([torch.tensor([1e6]), make_random_losses(9000)[0]]),
    "two values": torch.tensor([0.25, 7.1]).repeat(300),
    "one differs": torch.tensor([0.7] * 99 + [0.9]),
    "tiny": 1e-9 * make_random_losses(999)[0],
    "huge and negative": -1e10 * make_random_losses(999)[0],
    "evenly spaced": torch.linspace(0.1, 0.9, 101),
}


@pytest.mark.parametrize("max_iter", [1, 2, 3, 12])
@pytest.mark.parametrize("name", ILL_CONDITIONED_LOSSES)
def test_ill_conditioned_losses_keep_relative_precision(kernel, name, max_iter):
    options = {"max_iter": max_iter, "tol": 0, "reg_covar": 1e-20 if name == "tiny" else 1e-8}
    fit, exact = (
        kernel.fit(ILL_CONDITIONED_LOSSES[name], **options),
        reference.fit_loss_gmm(ILL_CONDITIONED_LOSSES[name], **options),
    )
    for actual, expected in zip(fit[:3], exact[:3], strict=True):
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=0)
    torch.testing.assert_close(fit.clean_prob, exact.clean_prob, rtol=0, atol=1e-4)


def test_collapsed_components_stay_finite_without_reg_covar(backend):
    fit = backend.fit(ILL_CONDITIONED_LOSSES["two values"], reg_covar=0)
    assert fit.means[0].tolist() == pytest.approx([0.25, 7.1])
    assert fit.clean_prob.tolist() == [1, 0] * 300


@pytest.mark.parametrize("init", [make_init([1.0, 0], [1.0, 2], [1.0, 1]), make_init([0.5, 0.5], [1.0, 1e3], [1.0, 1])])
def test_component_with_zero_responsibility_matches_reference(kernel, init):
    kernel.check(*make_random_losses(300), init=init)


@pytest.mark.parametrize(
    ("losses", "status"),
    [
        ([], GMMStatus.TOO_FEW),
        ([0.5], GMMStatus.TOO_FEW),
        ([0.1, 5, 9], GMMStatus.TOO_FEW),
        ([0.0] * 4, GMMStatus.CONSTANT),
        ([1234.567] * 9001, GMMStatus.CONSTANT),
    ],
    ids=["none", "one", "three", "zeros", "equal"],
)
def test_unfittable_group_is_clean(backend, losses, status):
    fit = backend.fit(torch.tensor(losses))
    assert (fit.status, fit.n_iter) == (status, 0)
    assert fit.weights.tolist() == [[1, 0]]
    assert fit.means[0].tolist() == pytest.approx([sum(losses) / max(len(losses), 1)] * 2)
    assert fit.variances[0].tolist() == pytest.approx([1e-6] * 2)
    assert fit.clean_prob.tolist() == [1] * len(losses)


def test_empty_groups_have_status_too_few(backend):
    empty_fit = backend.fit(torch.zeros(0), torch.zeros(0, dtype=torch.int64), 3)
    assert empty_fit.status.tolist() == [GMMStatus.TOO_FEW] * 3
    all_in_first = backend.fit(make_random_losses(900)[0], None, 3)
    assert all_in_first.status.tolist() == [GMMStatus.CONVERGED, GMMStatus.TOO_FEW, GMMStatus.TOO_FEW]


@pytest.mark.parametrize("invalid_loss", [math.nan, math.inf, -math.inf, 1e30])
@pytest.mark.parametrize("index", [0, 9998])
def test_non_finite_loss_affects_only_its_group(backend, invalid_loss, index):
    losses, groups = make_random_losses(9999, 2)
    before = backend.fit(losses, groups, 2)
    losses[index] = invalid_loss
    fit, affected_group = backend.fit(losses, groups, 2), int(groups[index])
    assert fit.status[affected_group] == GMMStatus.NOT_FINITE
    assert fit.means[affected_group].isnan().all()
    assert torch.equal(fit.clean_prob.isnan(), groups == affected_group)
    assert torch.equal(fit.clean_prob[groups != affected_group], before.clean_prob[groups != affected_group])


@pytest.mark.parametrize(("count", "n_groups"), [(70_001, 1), (70_001, 2), (50_000, 28), (9000, 700)])
def test_result_is_independent_of_thread_count(kernel, count, n_groups, monkeypatch):
    losses, groups = make_random_losses(count, n_groups)
    fits = []
    for threads in (1, 2, 3, 7):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        fits.append(kernel.fit(losses, groups, n_groups, max_iter=4))
    for fit in fits[1:]:
        assert all(map(torch.equal, fit, fits[0]))


@settings(max_examples=15, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(
    sizes=st.lists(st.sampled_from([0, 1, 3, 31, 100, 512, 513, 1100, 2047, 4500]), min_size=1, max_size=8),
    power=st.integers(-4, 6),
    shift=st.sampled_from([0, -3, 500]),
    stride=st.integers(1, 3),
)
def test_random_sizes_magnitudes_and_strides_match_reference(kernel, sizes, power, shift, stride):
    groups = make_uneven_groups(sizes).repeat_interleave(stride)[::stride]
    losses = ((make_random_losses(len(groups) * stride)[0] + shift) * 10.0**power)[::stride]
    kernel.check(losses, groups, len(sizes), max_iter=4, tol=0)
