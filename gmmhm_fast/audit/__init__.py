"""The label audit: signals, scoring, the files of a run's audit, and the reviewers' verdicts."""
