"""Reviewers' verdicts on labels: read from CSV files, matched to a dataset's images, and applied to its labels."""

from gmmhm_fast.audit.verdicts.resolution import ReviewResult, apply_verdicts

__all__ = ["ReviewResult", "apply_verdicts"]
