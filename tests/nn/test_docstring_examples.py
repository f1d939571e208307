"""The examples in the docstrings of `gmmhm_fast.labels` and `gmmhm_fast.nn`."""

import doctest

import pytest

from gmmhm_fast.labels import synthetic_noise, task, tracker
from gmmhm_fast.nn import (
    batch_ensemble,
    ensemble,
    exact_sigmoid,
    gmm_hm,
    head,
    het_sngp,
    het_xl,
    heteroscedastic,
    segmentation,
)


@pytest.mark.parametrize(
    "module",
    [
        synthetic_noise,
        task,
        tracker,
        gmm_hm,
        head,
        heteroscedastic,
        het_sngp,
        het_xl,
        segmentation,
        ensemble,
        batch_ensemble,
        exact_sigmoid,
    ],
)
def test_docstring_examples_pass(module):
    result = doctest.testmod(module)
    assert result.attempted > 0
    assert result.failed == 0
