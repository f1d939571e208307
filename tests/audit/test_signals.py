"""Audit signals that are registered from outside the package."""

import numpy as np
import pytest
import torch

from gmmhm_fast import audit_labels
from gmmhm_fast.audit import scoring
from gmmhm_fast.audit.signals import SIGNALS
from gmmhm_fast.audit.signals.base import AuditSignal, SignalScores
from tests.support import create_tiny_config, read_audit, run_training


@pytest.mark.parametrize("data", ["class_directories", "findings_csv"])
def test_registered_per_image_signal_adds_column_to_audit_csv(request, tmp_path, monkeypatch, data):
    signal = AuditSignal("feature_norm", ("features",), lambda inputs: SignalScores(inputs.features.norm(dim=1)))
    monkeypatch.setattr(scoring, "SIGNALS", [*SIGNALS, signal])
    session = run_training(create_tiny_config(request.getfixturevalue(data), epochs=1), tmp_path).session
    expected = dict(zip(session.manifest.images, session.features.values.norm(dim=1).tolist(), strict=True))
    table = read_audit(tmp_path)
    assert table.feature_norm.tolist() == pytest.approx([expected[image] for image in table.image])


@pytest.mark.parametrize(("is_informative", "expected_order"), [(True, [0, 1, 2]), (False, [2, 1, 0])])
def test_registered_ranking_signal_ranks_if_informative(monkeypatch, is_informative, expected_order):
    def compute_scores(inputs):
        return SignalScores(-inputs.losses, torch.tensor([True, False, False]), 1 - inputs.labels, is_informative)

    signal = AuditSignal("lowest_loss", ("losses",), compute_scores, ranks_labels=True)
    monkeypatch.setattr(scoring, "SIGNALS", [signal, *SIGNALS])
    table = audit_labels([0, 1, 0], losses=np.array([0.1, 0.2, 0.3]))
    assert table.image.tolist() == expected_order
    assert table.query("flagged == 1").suggested.tolist() == [1] * is_informative
