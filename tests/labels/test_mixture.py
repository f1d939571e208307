"""The mixture rules, on losses with known clean and noisy subsets."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.mixture import GaussianMixture

from gmmhm_fast import NoiseTracker
from gmmhm_fast.labels import MixtureFitStatus


def sample_normal(count, mean, std, seed=0):
    return mean + std * torch.randn(count, generator=torch.Generator().manual_seed(seed))


def sample_losses(count, margin, seed=0):
    """Return the cross-entropies of normally distributed logit margins with mean `margin`."""
    return torch.nn.functional.softplus(-sample_normal(count, margin, 1, seed))


def sample_bimodal(clean_count=600, noisy_count=400):
    return torch.cat([sample_normal(clean_count, 0.3, 0.05), sample_normal(noisy_count, 3, 0.4, seed=1)])


def fit_tracker(losses, labels=None, **options):
    tracker = NoiseTracker(torch.zeros(losses.shape) if labels is None else labels, **options)
    tracker.record(torch.arange(len(losses)), losses)
    return tracker, tracker.update()


@pytest.mark.parametrize("rule", ["guarded", "paper"])
@pytest.mark.parametrize("noisy_count", [5, 100, 600, 900])
def test_rule_separates_bimodal_losses(rule, noisy_count):
    tracker, fit = fit_tracker(sample_bimodal(1000 - noisy_count, noisy_count), rule=rule)
    assert torch.equal(tracker.flagged, torch.arange(1000) >= 1000 - noisy_count)
    assert fit.verdicts == [MixtureFitStatus.SPLIT]
    means = fit.means[0] if rule == "paper" else torch.nn.functional.softplus(fit.means[0])
    assert means.tolist() == pytest.approx([0.3, 3], rel=0.15)
    assert fit.weights[0, 1].item() == pytest.approx(noisy_count / 1000, abs=0.01)


@pytest.mark.parametrize("rule", ["guarded", "paper"])
@pytest.mark.parametrize(
    ("losses", "status"),
    [
        ([], MixtureFitStatus.TOO_FEW),
        ([2.0], MixtureFitStatus.TOO_FEW),
        ([0.1, 1e6], MixtureFitStatus.TOO_FEW),
        ([0.1, 0.1, 9.0], MixtureFitStatus.TOO_FEW),
        ([0.0] * 50, MixtureFitStatus.CONSTANT),
        ([1e6] * 50, MixtureFitStatus.CONSTANT),
        ([0.7] * 25 + [0.7000001] * 25, MixtureFitStatus.CONSTANT),
    ],
)
def test_rule_with_too_few_or_constant_losses_flags_nothing(rule, losses, status):
    tracker, fit = fit_tracker(torch.tensor(losses), rule=rule)
    assert tracker.clean_prob.tolist() == [1] * len(losses)
    assert not tracker.flagged.any()
    assert fit.verdicts == [status]
    assert all(parameter.isfinite().all() for parameter in fit[:3])


def test_guarded_rule_skips_tiny_class_and_splits_large_class():
    losses = torch.cat([sample_bimodal(), torch.tensor([0.1, 3.0, 9.0])])
    tracker, fit = fit_tracker(losses, [0] * 1000 + [2] * 3)
    assert fit.verdicts == [MixtureFitStatus.SPLIT, MixtureFitStatus.TOO_FEW, MixtureFitStatus.TOO_FEW]
    assert tracker.flagged_share().tolist() == pytest.approx([0.4, 0, 0])


def test_guarded_rule_shares_one_mixture_among_common_classes():
    tracker, fit = fit_tracker(4 * sample_bimodal(), torch.arange(1000) % 200)
    assert torch.equal(tracker.flagged, torch.arange(1000) >= 600)
    assert fit.verdicts == [MixtureFitStatus.SPLIT] * 200
    assert torch.equal(fit.means, fit.means[:1].expand(200, 2))


@pytest.mark.parametrize(("class_count", "min_clean_probability"), [(2, 1 / 2), (3, 1 / 2), (50, 1 / 49)])
def test_guarded_rule_keeps_labels_predicted_above_chance(class_count, min_clean_probability):
    log_odds = torch.tensor(1 / min_clean_probability - 1).log() + sample_normal(2000, -2, 1.5)
    losses = torch.nn.functional.softplus(log_odds)
    tracker, _ = fit_tracker(losses, torch.arange(2000) % class_count)
    assert torch.equal(tracker.flagged, (-losses).exp() < min_clean_probability)


def test_guarded_rule_rejects_close_means_in_small_sample():
    tracker, fit = fit_tracker(torch.nn.functional.softplus(sample_normal(40, 0, 0.6)), torch.arange(40) % 2)
    assert fit.verdicts == [MixtureFitStatus.MEANS_TOO_CLOSE] * 2
    assert not tracker.flagged.any()


def test_guarded_rule_flags_overlapping_losses_at_high_noise_rate():
    tracker, _ = fit_tracker(
        torch.cat([sample_losses(400, 1.5), sample_losses(600, -2.5, seed=1)]), torch.arange(1000) % 3
    )
    assert tracker.flagged[600:].float().mean() > 0.95
    assert tracker.flagged[:400].float().mean() < 0.1


@pytest.mark.parametrize(
    ("rare_losses", "status"),
    [
        (sample_normal(100, 3, 0.5), MixtureFitStatus.RARE_UNIMODAL),
        (sample_bimodal(20, 80), MixtureFitStatus.RARE_MAJORITY_FLAGGED),
    ],
)
def test_guarded_rule_keeps_unimodal_or_mostly_high_loss_rare_class(rare_losses, status):
    tracker, fit = fit_tracker(torch.cat([sample_bimodal(), rare_losses]), [0] * 1000 + [1] * 100)
    assert fit.verdicts == [MixtureFitStatus.SPLIT, status]
    assert not tracker.flagged[1000:].any()


@pytest.mark.parametrize("outlier", [1e3, 1e6, 3e38])
@pytest.mark.parametrize(
    "inliers",
    [sample_bimodal(), sample_bimodal(12, 8), sample_losses(500, 1), sample_normal(99, 1, 0.1), torch.ones(20)],
)
def test_guarded_rule_excludes_outlier_from_fit(inliers, outlier):
    baseline, _ = fit_tracker(inliers)
    tracker, _ = fit_tracker(torch.cat([inliers, torch.tensor([outlier])]))
    assert torch.equal(tracker.clean_prob[:-1], baseline.clean_prob)
    assert tracker.flagged[-1]


def test_guarded_rule_keeps_loss_below_narrow_clean_component():
    losses = torch.cat([torch.zeros(1), sample_normal(700, 1, 0.02), sample_normal(300, 3, 0.8).clamp_min(1.5)])
    assert fit_tracker(losses, rule="paper")[0].flagged[0]
    assert torch.equal(fit_tracker(losses)[0].flagged, torch.arange(1001) > 700)


def test_guarded_rule_flags_loss_above_narrow_noisy_component():
    losses = torch.cat([sample_normal(700, 2, 0.6).clamp(0, 3.5), sample_normal(300, 5, 0.02), torch.tensor([7.0])])
    assert not fit_tracker(losses, rule="paper")[0].flagged[-1]
    assert torch.equal(fit_tracker(losses)[0].flagged, torch.arange(1001) >= 700)


COMPONENT_STRATEGY = st.tuples(st.integers(0, 200), st.floats(0, 50), st.floats(0, 10))


@settings(derandomize=True, deadline=None, max_examples=100, database=None)
@given(st.lists(COMPONENT_STRATEGY, min_size=1, max_size=3), st.sampled_from([1e-4, 1, 1e4]))
def test_guarded_rule_clean_prob_is_non_increasing_in_loss(components, scale):
    losses = (
        scale * torch.cat([sample_normal(*component, seed=seed) for seed, component in enumerate(components)]).abs()
    )
    clean_prob = fit_tracker(losses.sort().values)[0].clean_prob
    assert ((clean_prob >= 0) & (clean_prob <= 1)).all()
    assert (clean_prob.diff() <= 0).all()


RARE_LOSSES = [sample_losses(20, -3), sample_losses(20, 0), torch.cat([sample_losses(4, 3), sample_normal(16, 4, 0.2)])]


@pytest.mark.parametrize("rare_losses", RARE_LOSSES)
def test_guarded_rule_flags_minority_of_rare_class(rare_losses):
    losses, labels = torch.cat([sample_losses(1000, 4), rare_losses]), [0] * 1000 + [1] * 20
    assert fit_tracker(losses, labels, rule="paper")[0].flagged_share()[1] >= 0.8
    assert fit_tracker(losses, labels)[0].flagged_share()[1] <= 0.25


@pytest.mark.parametrize("rare_losses", RARE_LOSSES)
def test_guarded_rule_flags_minority_of_rare_finding(rare_losses):
    losses = torch.stack([torch.cat([sample_losses(1000, 4), rare_losses]), sample_losses(1020, 4, seed=1)], dim=1)
    labels = torch.zeros(1020, 2)
    labels[1000:, 0] = 1
    assert fit_tracker(losses, labels, rule="paper")[0].flagged_share()[0, 1] >= 0.75
    assert fit_tracker(losses, labels)[0].flagged_share()[0, 1] <= 0.25


def test_guarded_rule_flags_wrong_labels_in_rare_class():
    tracker, _ = fit_tracker(torch.cat([sample_bimodal(), 2 + sample_bimodal(16, 4)]), [0] * 1000 + [1] * 20)
    assert tracker.flagged[1000:].tolist() == [False] * 16 + [True] * 4


def test_guarded_rule_fits_each_finding_and_value_without_uncertain_labels():
    labels = torch.tensor([[0, 1]] * 100 + [[1, 0]] * 100 + [[-1, -1]] * 10)
    first = torch.cat([sample_bimodal(90, 10), 5 + sample_bimodal(80, 20), torch.full((10,), torch.nan)])
    second = torch.cat([5 + sample_bimodal(70, 30), sample_bimodal(60, 40), torch.full((10,), 20.0)])
    tracker, fit = fit_tracker(torch.stack([first, second], dim=1), labels)
    torch.testing.assert_close(tracker.flagged_share(), torch.tensor([[0.1, 0.2], [0.4, 0.3]]))
    assert fit.means[:, 0].tolist() == pytest.approx([0.3, 5.3, 0.3, 5.3], abs=0.05)
    assert not tracker.flagged[200:].any()
    assert tracker.losses[200:].isnan().all()


def test_paper_rule_matches_scikit_learn_on_summed_losses():
    losses = torch.cat([sample_losses(1800, 2), sample_losses(1200, -1, seed=1)]).view(1000, 3)
    labels = torch.zeros(1000, 3)
    labels[::7, 1] = -1
    tracker, _ = fit_tracker(losses, labels, rule="paper", threshold=0.7)

    sums = (losses * (labels >= 0)).sum(1, keepdim=True).double()
    scaled = ((sums - sums.min()) / (sums.max() - sums.min())).numpy()
    mixture = GaussianMixture(2, max_iter=10, tol=1e-2, reg_covar=5e-4, random_state=0).fit(scaled)
    expected = torch.tensor(mixture.predict_proba(scaled)[:, mixture.means_.argmin()]).float()
    assert (tracker.clean_prob[:, 0] - expected).abs().max() < 0.02
    assert torch.equal(tracker.flagged, (tracker.clean_prob[:, :1] < 0.7) & (labels >= 0))


@pytest.mark.parametrize("status", MixtureFitStatus)
def test_status_round_trips_through_description(status):
    assert MixtureFitStatus.from_description(status.description) is status
    assert f"{status}" == status.description


def test_status_from_unknown_description_raises():
    with pytest.raises(ValueError, match="unknown mixture status 'SPLIT'"):
        MixtureFitStatus.from_description("SPLIT")
