"""The settings of a run. Importing this package does not load torch, so that `gmmhm --help` is fast."""

from gmmhm_fast.config.settings import SETTINGS, ResolvedConfig, TrainConfig

__all__ = ["SETTINGS", "ResolvedConfig", "TrainConfig"]
