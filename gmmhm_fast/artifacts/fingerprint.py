"""A run's fingerprint: a digest of each of its inputs, by name. Moving an input changes none."""

from collections.abc import Mapping

type Fingerprint = Mapping[str, str]

BACKBONE_KEY = "backbone weights"  # the digest of a frozen backbone, or of a repository's initial weights
FEATURES_KEY = "features"  # the digest of the content of the file that `--features` names
WEIGHTS_FILE_KEY = "initial weights"  # the digest of the file that `--weights` names
INT8_KEY = "int8 features"  # present if the run began with them, so that it resumes with them on any machine
GROUPS_KEY = "patients or copies"  # a run that began in format version 1 never has it


def check_fingerprint(stored: Fingerprint, current: Fingerprint, error_prefix: str) -> None:
    """Raise `ValueError` if a digest that both fingerprints have differs."""
    if changed := [name for name, digest in current.items() if stored.get(name, digest) != digest]:
        details = "; ".join(f"{name!r}: stored={stored[name]}, current={current[name]}" for name in changed)
        hint = ". If the files are unchanged, they are now read differently: see the changelog for the option"
        raise ValueError(
            f"{error_prefix}: the {' and '.join(changed)} have changed (fingerprint mismatch for {details})"
            + hint * ("labels" in changed or "splits" in changed)
        )
