"""Error probabilities, the noise estimate, and the verdicts on the random sample."""

import json

import numpy as np
import pytest
import torch

from gmmhm_fast import audit_labels
from gmmhm_fast.artifacts.noise_estimate import NoiseEstimate
from gmmhm_fast.audit.noise_models.base import NoiseFit
from gmmhm_fast.audit.noise_rate import estimate_noise
from gmmhm_fast.audit.random_sample import find_sample_verdicts, order_strata, select_random_sample
from gmmhm_fast.audit.signals.base import AuditInputs, SampleVerdicts
from gmmhm_fast.labels import add_noise
from tests.labels.support import make_multiclass_data, make_multilabel_data


def make_probabilities(sizes, noise, distance):
    features, labels, true = make_multiclass_data(sizes, noise, distance, feature_count=len(sizes))
    return (distance * features).softmax(dim=1), labels, true


def make_digests(count):
    return np.random.default_rng(0).integers(2**64, size=count, dtype=np.uint64)


def make_fit(probability, is_identified=True):
    """A fit of binary labels that are all 0."""
    ones = torch.ones(len(probability), 1)
    bounds = probability * 0.7, probability * 1.3
    return NoiseFit(probability.logit(), *bounds, probability, torch.tensor(is_identified), ones.long(), ones)


def test_one_way_flips_give_calibrated_probabilities_and_their_transition_matrix():
    probabilities, labels, true = make_probabilities([500] * 3, "asymmetric:0.3:0=1", 3.5)
    table = audit_labels(labels, probabilities=probabilities, classes=["a", "b", "c"]).sort_values("image")
    audit, is_wrong = table.attrs["audit"], (labels != true).numpy()
    assert audit["estimated_noise_rate"] == pytest.approx(0.1, rel=0.15)
    assert audit["interval"][0] < 0.1 < audit["interval"][1]
    rates = [entry["estimated_noise_rate"] for entry in audit["per_class"].values()]
    assert rates == pytest.approx([0, 150 / 650, 0], abs=0.03)
    assert [audit["transition_matrix"]["a"][name] for name in "ab"] == pytest.approx([0.7, 0.3], abs=0.04)
    excess = np.bincount((table.error_probability * 5).astype(int), table.error_probability - is_wrong)
    assert np.abs(excess).sum() / len(labels) < 0.02
    assert table.error_probability[table.flagged == 1].min() > table.error_probability[table.flagged == 0].max()


@pytest.mark.parametrize("source", ["probabilities", "losses"])
@pytest.mark.parametrize(("distance", "is_identified"), [(1, False), (3, True)])
def test_correct_labels_give_cannot_tell_or_an_interval_from_zero(source, distance, is_identified):
    probabilities, labels, _ = make_probabilities([100] * 10, "symmetric:0", distance)
    values = probabilities if source == "probabilities" else -probabilities[range(1000), labels].log()
    table = audit_labels(labels, **{source: values})
    audit = table.attrs["audit"]
    if is_identified:
        assert audit["interval"][0] == 0
        assert table.flagged.mean() < 0.02
    else:
        assert (audit["estimated_noise_rate"], audit["interval"], audit["transition_matrix"]) == (None, None, {})
        assert "stronger backbone" in audit["advice"]
        assert not table.flagged.any()
        assert table.error_probability.isna().all()


def test_many_classes_give_a_sparse_transition_matrix_with_frequent_confusions():
    probabilities, labels, true = make_probabilities([25] * 40, "symmetric:0.1", 5)
    labels[(true == 0).nonzero()[:10]] = 1
    table = audit_labels(labels, probabilities=probabilities).sort_values("image")
    assert ((table.flagged == 1) == (labels != true).numpy()).mean() > 0.99
    matrix = table.attrs["audit"]["transition_matrix"]
    assert matrix[0][1] == pytest.approx(0.4, abs=0.05)
    assert sum(map(len, matrix.values())) < 40 * 8


def test_missed_and_false_findings_both_lead_the_ranking():
    features, labels, true = make_multilabel_data(1500, "symmetric:0.05", 3, prevalence=(0.4, 0.3, 0.2))
    table = audit_labels(labels, probabilities=(3 * (features[:, :3] - 1.5)).sigmoid())
    first = table.head(40)
    is_wrong = (labels != true).numpy()[first.image, first.finding]
    assert min((is_wrong & (first.given == value)).sum() for value in (0, 1)) >= 8
    assert table.flagged.is_monotonic_decreasing
    for value in (0, 1):
        low, high = table.attrs["audit"]["per_class"][0][f"given_{value}"]["interval"]
        assert low < (labels != true)[labels[:, 0] == value, 0].float().mean() < high


def test_missed_and_false_findings_alternate_if_the_audit_cannot_tell():
    features, labels, _ = make_multilabel_data(500, distance=0.7, prevalence=(0.1, 0.05))
    table = audit_labels(labels, probabilities=(0.7 * features[:, :2] - 2.5).sigmoid())
    assert table.attrs["audit"]["estimated_noise_rate"] is None
    assert table.given[:40].sum() == 20


def make_patient_data(patient_noise, image_noise, coherence=1.0):
    """Return weak probabilities, given labels, true labels and groups, for 300 patients with four images each."""
    generator, groups = torch.Generator().manual_seed(1), torch.arange(1200) // 4
    patient_classes = torch.arange(300) % 3
    patient_labels = add_noise(patient_classes, f"symmetric:{patient_noise}", "abc", 0).labels
    is_coherent, others = (
        torch.rand(1200, generator=generator) < coherence,
        torch.randint(3, (1200,), generator=generator),
    )
    true, labels = (values[groups].where(is_coherent, others) for values in (patient_classes, patient_labels))
    features = torch.randn(1200, 3, generator=generator) + 2 * torch.eye(3)[true]
    return (2 * features).softmax(dim=1), add_noise(labels, f"symmetric:{image_noise}", "abc", 2).labels, true, groups


def test_labels_of_the_same_patient_reveal_independent_errors():
    probabilities, labels, true, groups = make_patient_data(0, 0.2)
    mistake_counts = [
        (
            audit_labels(labels, probabilities=probabilities, groups=values).sort_values("image").flagged
            != (labels != true).numpy()
        ).sum()
        for values in (None, groups)
    ]
    assert mistake_counts[1] < mistake_counts[0] / 2


@pytest.mark.parametrize("image_noise", [0, 0.05])
def test_agreement_within_patients_does_not_hide_errors_that_they_share(image_noise):
    probabilities, labels, true, groups = make_patient_data(0.2, image_noise)
    audit = audit_labels(labels, probabilities=probabilities, groups=groups).attrs["audit"]
    assert audit["estimated_noise_rate"] == pytest.approx((labels != true).float().mean().item(), rel=0.25)


def test_correct_labels_that_differ_within_patients_are_not_flagged():
    probabilities, labels, _, groups = make_patient_data(0, 0, coherence=0.7)
    assert audit_labels(labels, probabilities=probabilities, groups=groups).flagged.mean() < 0.02


def test_correct_findings_that_the_features_miss_give_few_flags_and_an_interval_from_zero():
    features, labels, _ = make_multilabel_data(1000, distance=0, prevalence=(0.5, 0.3))
    is_visible = torch.arange(1000)[:, None] % 4 > 0
    table = audit_labels(labels, probabilities=(1.5 * (features[:, :2] + 5 * is_visible * labels) - 2).sigmoid())
    assert table.attrs["audit"]["estimated_noise_rate"] > 0.03
    assert table.attrs["audit"]["interval"][0] == 0
    assert table.flagged.mean() < 0.03


def test_sample_verdicts_correct_a_model_that_underestimates_the_rate():
    probability = torch.linspace(0.01, 0.19, 2000)
    inputs, fit = AuditInputs(torch.zeros(2000, dtype=torch.int64)), make_fit(probability)
    before = estimate_noise(inputs, fit)[1].rate
    rng = np.random.default_rng(0)
    indices = rng.permutation(2000)[:400]
    sample = SampleVerdicts(indices, (rng.random(400) < 3 * probability[indices].numpy()).astype(float))
    updated, estimate = estimate_noise(inputs._replace(samples=[sample]), fit)
    assert before.high < 0.3
    assert estimate.rate.low < 0.3 < estimate.rate.high
    assert estimate.rate.high - estimate.rate.low < before.high - before.low
    assert updated.mean() == pytest.approx(estimate.rate.value, abs=0.005)
    assert estimate.sample_count == 400
    assert NoiseEstimate.from_json(json.loads(json.dumps(estimate))) == estimate


def test_validation_error_bounds_the_rate():
    inputs = AuditInputs(torch.zeros(2000, dtype=torch.int64), max_noise_rate=0.05)
    probability, estimate = estimate_noise(inputs, make_fit(torch.linspace(0.01, 0.19, 2000)))
    assert probability.mean() < estimate.rate.high <= 0.05


def test_sample_verdicts_alone_give_a_binomial_interval_if_the_model_cannot_tell():
    sample = SampleVerdicts(np.arange(100), np.arange(100) < 20.0)
    inputs = AuditInputs(torch.zeros(500, dtype=torch.int64), samples=[sample])
    probability, estimate = estimate_noise(inputs, make_fit(torch.full((500,), 0.5), is_identified=False))
    assert estimate.rate == pytest.approx((0.2, 0.1267, 0.2918), abs=1e-4)
    assert np.isnan(probability).all()


def test_only_the_reviewed_prefix_of_the_sample_counts():
    [order] = order_strata(np.zeros(1000, int), make_digests(1000), ["a"])
    is_wrong = np.arange(1000) < 300
    answered = is_wrong.copy()  # by the ranked queue
    assert find_sample_verdicts(order, answered, answered, is_wrong) is None
    positions = select_random_sample([order], np.zeros(1000, bool))
    answered |= (positions > 0) & (positions <= 43)
    sample = find_sample_verdicts(order, answered, answered, is_wrong)
    assert positions[sample.indices].tolist() == list(range(1, 41))
    assert sample.errors.tolist() == is_wrong[sample.indices].tolist()
    assert not select_random_sample([order], answered)[answered].any()


def test_sample_of_findings_alternates_directions_and_ignores_row_order():
    labels, digests = (np.arange(1200).reshape(400, 3) % 7 == 0).astype(np.int8), make_digests(400)
    positions, reversed_positions = (
        select_random_sample(order_strata(labels[::step].copy(), digests[::step], "abc"), labels < 0)
        for step in (1, -1)
    )
    assert (positions == reversed_positions[::-1]).all()
    assert labels[positions > 0][positions[positions > 0].argsort()].tolist() == [1, 0] * 50
