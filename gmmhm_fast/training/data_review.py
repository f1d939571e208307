"""The consensus labels that a run trains on, and the tables that it writes about its data."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gmmhm_fast.artifacts import data_tables, files
from gmmhm_fast.audit import pipeline
from gmmhm_fast.audit.consensus import ConsensusFit, create_consensus_tables, fit_consensus
from gmmhm_fast.audit.data_issues import find_data_issues, summarize_data_issues
from gmmhm_fast.audit.labeled_dataset import LabeledDataset, uses_consensus
from gmmhm_fast.audit.table import create_audit_table
from gmmhm_fast.config import ResolvedConfig
from gmmhm_fast.data import UNCERTAIN
from gmmhm_fast.models.features import FeatureDataset
from gmmhm_fast.runtime.distributed import DistributedContext
from gmmhm_fast.runtime.progress import Progress
from gmmhm_fast.utils.messages import format_count

CONSENSUS_KEY = "consensus_labels"  # in a checkpoint


class RunConsensus(NamedTuple):
    """The consensus of a run's votes outside the test split."""

    rows: np.ndarray
    fit: ConsensusFit  # of `rows`
    voted_data: LabeledDataset  # with labels that depend on no features, so that an audit by features is not circular


def apply_consensus(
    config: ResolvedConfig,
    data: LabeledDataset,
    features: FeatureDataset | None,
    checkpoint_state: Mapping[str, Tensor],
    context: DistributedContext,
    progress: Progress,
) -> tuple[LabeledDataset, RunConsensus | None]:
    """Return `data` with the consensus as its training labels, if the run uses one.

    Only training rows are fitted. Validation labels remain votes: a model would agree with its own features' consensus.
    """
    manifest = data.manifest
    if manifest.votes is None or not uses_consensus(config, manifest):
        return data, None
    rows = pipeline.select_audit_rows(manifest).audited
    is_train, known = manifest.splits[rows] == "train", np.where(data.confirmed, data.labels, UNCERTAIN)[rows]
    values = features.values[rows] if features else None
    groups = torch.from_numpy(data.dataset.groups[rows])
    fit = fit_consensus(manifest.votes.select_rows(rows), len(manifest.classes), values, groups, known, is_train)
    labels = data.labels.copy()
    labels[rows[is_train]] = fit.labels[is_train]
    # Other hardware can round a near tie the other way, so the checkpoint or the first process decides.
    labels = context.all_gather_object(labels)[0]
    if CONSENSUS_KEY in checkpoint_state:
        labels = checkpoint_state[CONSENSUS_KEY].numpy()
    fit.labels[is_train] = labels[rows[is_train]]
    changed = format_count(int((labels != data.labels).sum()), "training label")
    progress.log_message(
        f"Consensus: changed {changed}, by the annotators' accuracy{' and the features' * bool(features)}"
    )
    consensus_data = data._replace(labels=labels, unreviewed=np.where(data.confirmed, data.unreviewed, labels))
    return consensus_data, RunConsensus(rows, fit, data)


def write_data_tables(
    directory: Path,
    data: LabeledDataset,
    consensus: RunConsensus | None,
    features: FeatureDataset | None,
    probabilities: np.ndarray,
    progress: Progress,
) -> None:
    """Write the files of `data_tables`, and log a line on each.

    `data` has the audited labels. `probabilities` [M, C] are the model's on the test split, if there is one.
    """
    manifest = data.manifest
    issues = find_data_issues(data.dataset, data.labels, features.values if features else None)
    files.write_dataframe(path := directory / data_tables.DATA_ISSUES, issues)
    progress.log_message(f"Data issues: {summarize_data_issues(issues)}" + f": {path}" * bool(len(issues)))
    if len(rows := manifest.rows("test")):
        # The model has seen no test label. The table has no digests, so no verdict in it can match a training image.
        inputs = pipeline.create_audit_inputs(data, rows)._replace(probabilities=torch.from_numpy(probabilities))
        result = pipeline.audit_rows(data, rows, inputs)._replace(random_sample=None)
        table = create_audit_table(data.labels[rows], result, manifest.images[rows].tolist(), manifest.classes)
        files.write_dataframe(path := directory / data_tables.TEST_AUDIT, table)
        progress.log_message(f"Test labels: {table['flagged'].sum():,} of {len(table):,} flagged: {path}")
    if consensus is not None and manifest.votes is not None:
        rows = consensus.rows
        votes, images = manifest.votes.select_rows(rows), manifest.images[rows].tolist()
        table, annotators = create_consensus_tables(votes, consensus.fit, images, manifest.classes, data.labels[rows])
        files.write_dataframe(directory / data_tables.ANNOTATORS, annotators)
        files.write_dataframe(path := directory / data_tables.CONSENSUS, table)
        progress.log_message(f"Consensus: {format_count(table['read_again'].sum(), 'label')} to read again: {path}")
