"""`add_noise` and `NoiseSpec`."""

import pytest
import torch
from sklearn.metrics import confusion_matrix

from gmmhm_fast.labels import NoiseSpec, add_noise

CLASSES = ["bacterial", "normal", "viral"]
LABELS = torch.arange(30_000) % 3


@pytest.mark.parametrize(
    ("noise", "classes", "expected_matrix"),
    [
        ("symmetric:0.6", CLASSES, [[0.4, 0.3, 0.3], [0.3, 0.4, 0.3], [0.3, 0.3, 0.4]]),
        ("uniform:0.6", CLASSES, [[0.6, 0.2, 0.2], [0.2, 0.6, 0.2], [0.2, 0.2, 0.6]]),
        ("asymmetric:0.4", CLASSES, [[0.6, 0, 0.4], [0, 1, 0], [0.4, 0, 0.6]]),
        ("asymmetric:0.4", ["NORMAL", "VIRUS", "BACTERIA"], [[1, 0, 0], [0, 0.6, 0.4], [0, 0.4, 0.6]]),
        ("asymmetric:0.4", ["a", "b", "c"], [[0.6, 0.4, 0], [0, 0.6, 0.4], [0.4, 0, 0.6]]),
        ("asymmetric:1:0=2", range(3), [[0, 0, 1.0], [0, 1, 0], [0, 0, 1]]),
        (" Asymmetric: 20% : Viral = normal,", CLASSES, [[1, 0, 0], [0, 1, 0], [0, 0.2, 0.8]]),
    ],
)
def test_add_noise_reports_actual_matrix_and_changed_fraction(noise, classes, expected_matrix):
    result = add_noise(LABELS, noise, classes, seed=0)
    assert result.matrix.tolist() == confusion_matrix(LABELS, result.labels).tolist()
    torch.testing.assert_close(result.matrix / 10_000, torch.tensor(expected_matrix), rtol=0, atol=0.015)
    assert torch.equal(result.changed, result.labels != LABELS)
    assert result.share_changed == pytest.approx(1 - result.matrix.trace().item() / 30_000)


@pytest.mark.parametrize("rate", [0, 0.6, 1])
def test_symmetric_noise_changes_exact_fraction_of_valid_labels(rate):
    labels = torch.tensor([0, 1, 2, 2, 1, -100] * 4)
    result = add_noise(labels, NoiseSpec("symmetric", rate), CLASSES, seed=0)
    assert result.share_changed == rate
    assert (result.labels[5::6] == -100).all()


@pytest.mark.parametrize(
    ("noise", "false_positive_rate", "false_negative_rate"),
    [("symmetric:0.2", 0.2, 0.2), ("uniform:0.2", 0.1, 0.1), ("asymmetric:0.2", 0, 0.2)],
)
def test_multilabel_noise_has_expected_error_rates_and_keeps_uncertain_labels(
    noise, false_positive_rate, false_negative_rate
):
    labels = torch.stack([LABELS - 1, LABELS % 2], dim=1)
    result = add_noise(labels, noise, ["mass", "nodule"], seed=0)
    assert torch.equal(result.labels < 0, labels < 0)
    for finding, matrix in enumerate(result.matrix):
        counts = confusion_matrix(labels[:, finding], result.labels[:, finding], labels=[0, 1])
        assert matrix.tolist() == counts.tolist()
        assert (matrix.fliplr().diag() / matrix.sum(1)).tolist() == pytest.approx(
            [false_positive_rate, false_negative_rate], abs=0.015
        )
    assert result.share_changed == result.changed.sum().item() / 50_000


def test_add_noise_depends_only_on_seed_and_preserves_input():
    labels, state = LABELS.clone(), torch.get_rng_state()
    first, same_seed, other_seed = (add_noise(labels, "symmetric:0.2", CLASSES, seed).labels for seed in (1, 1, 2))
    assert torch.equal(first, same_seed)
    assert not torch.equal(first, other_seed)
    assert torch.equal(labels, LABELS)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("noise", "labels", "classes", "message"),
    [
        ("symmetric", [0], CLASSES, "must look like"),
        ("symmetric:0,4", [0], CLASSES, "must look like"),
        ("asymmetric:0.2:viral", [0], CLASSES, "must look like"),
        ("pair:0.2", [0], CLASSES, "symmetric, uniform, asymmetric"),
        ("symmetric:40", [0], CLASSES, "from 0 to 1"),
        ("symmetric:nan", [0], CLASSES, "from 0 to 1"),
        ("symmetric:0.2:viral=normal", [0], CLASSES, "only asymmetric"),
        ("asymmetric:0.2:viral=covid", [0], CLASSES, "'covid', but the classes are bacterial, normal, viral"),
        ("asymmetric:0.2:viral=normal,viral=bacterial", [0], CLASSES, "one class to two"),
        ("asymmetric:0.2:viral=normal", [[0, 1, 0]], CLASSES, "one class per image"),
        ("symmetric:0.2", [[0, 1]], CLASSES, "2 findings"),
        ("symmetric:0.2", [3], CLASSES, "the class 3"),
        ("symmetric:0.2", [0], ["only"], "at least two classes"),
    ],
)
def test_add_noise_rejects_invalid_arguments(noise, labels, classes, message):
    with pytest.raises(ValueError, match=message):
        add_noise(labels, noise, classes, seed=0)


def test_instance_noise_is_predictable_from_the_features():
    features = torch.randn(len(LABELS), 8, generator=torch.Generator().manual_seed(0))
    result = add_noise(LABELS, "instance:0.3", CLASSES, seed=0, features=features)
    assert result.share_changed == 0.3
    assert result.labels.equal(add_noise(LABELS, "instance:0.3", CLASSES, seed=0, features=features).labels)
    for label in range(3):
        changed_mask = result.changed & (label == LABELS)
        assert changed_mask.sum() / 10_000 == pytest.approx(0.3, abs=0.02)
        # For independent noise both norms would be about 0.1.
        assert features[changed_mask].mean(dim=0).norm() > 0.6
        first, second = (features[changed_mask & (result.labels == (label + offset) % 3)] for offset in (1, 2))
        assert (first.mean(dim=0) - second.mean(dim=0)).norm() > 1


def test_instance_noise_inverts_findings_and_needs_features():
    labels = torch.tensor([[0, 1], [1, -1]]).repeat(50, 1)
    result = add_noise(labels, "instance:0.2", ["a", "b"], seed=0, features=torch.arange(100.0)[:, None])
    assert result.changed.sum() == 30
    assert result.labels[result.changed].equal(1 - labels[result.changed].to(torch.int8))
    with pytest.raises(ValueError, match="instance noise needs features"):
        add_noise(labels, "instance:0.2", ["a", "b"], seed=0)


def test_matrix_of_many_classes_is_sparse():
    result = add_noise([0, 0, 19_999], "asymmetric:1", list(map(str, range(20_000))), 0)
    assert result.matrix.shape == (20_000, 20_000)
    assert result.to_metrics() == {"share_changed": 1, "matrix": None, "matrix_entries": [[0, 1, 2], [19_999, 0, 1]]}
