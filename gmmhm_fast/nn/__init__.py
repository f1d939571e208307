"""Classifier heads. All have the same `loss` signature."""

from gmmhm_fast.nn.batch_ensemble import BatchEnsembleHead, BatchEnsembleHetXLHead
from gmmhm_fast.nn.ensemble import EnsembleHead
from gmmhm_fast.nn.exact_sigmoid import ExactSigmoidHead
from gmmhm_fast.nn.gmm_hm import GMMHMHead
from gmmhm_fast.nn.head import Head, LinearHead
from gmmhm_fast.nn.het_sngp import HetSNGPHead
from gmmhm_fast.nn.het_xl import HetXLHead
from gmmhm_fast.nn.heteroscedastic import HeteroscedasticHead
from gmmhm_fast.nn.segmentation import SegmentationHead

__all__ = [
    "BatchEnsembleHead",
    "BatchEnsembleHetXLHead",
    "EnsembleHead",
    "ExactSigmoidHead",
    "GMMHMHead",
    "Head",
    "HetSNGPHead",
    "HetXLHead",
    "HeteroscedasticHead",
    "LinearHead",
    "SegmentationHead",
]
