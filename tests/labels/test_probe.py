"""The cross-validated linear probe."""

import pytest
import torch

from gmmhm_fast.labels import probe
from tests.labels.support import make_multiclass_data, make_multilabel_data


def test_probe_predictions_do_not_depend_on_labels_of_same_group(monkeypatch):
    monkeypatch.setattr(probe, "RIDGE_PENALTIES", probe.RIDGE_PENALTIES[[5] * 5])
    monkeypatch.setattr(probe, "MAX_SMOOTHED_IMAGES", 0)
    features, given, _ = make_multilabel_data(400)
    groups, swapped = torch.arange(400) // 10, given.clone()
    swapped[:10] = given[:10].flip(0)  # a permutation, which preserves the mean
    before, after = (probe.cross_validate_probe(features, labels, 4, groups).predictions for labels in (given, swapped))
    torch.testing.assert_close(before[:10], after[:10])
    assert (before[10:20] - after[10:20]).abs().max() > 1e-3


@pytest.mark.parametrize("image_count", [40, 120])
@pytest.mark.parametrize("constant", [0.0, 0.7])
@pytest.mark.parametrize("varying_columns", [slice(0, 24), slice(312, 336), slice(5, 336, 14)], ids=str)
def test_probe_with_mostly_constant_features_matches_probe_without_them(image_count, constant, varying_columns):
    varying, labels, _ = make_multiclass_data([image_count // 2] * 2)
    features = torch.full((image_count, 336), constant)
    features[:, varying_columns] = varying
    actual, expected = (probe.cross_validate_probe(values, labels, 2) for values in (features, varying))
    torch.testing.assert_close(
        *(result.predictions @ result.axes.T for result in (actual, expected)), rtol=0, atol=1e-3
    )
