"""Combines the verdicts of all files into one decision per label, and applies the decisions."""

import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from gmmhm_fast.audit.verdicts.csv_file import VERDICTS, Verdict, read_verdicts
from gmmhm_fast.audit.verdicts.matching import ImageMatch, ImageMatcher
from gmmhm_fast.data import Manifest
from gmmhm_fast.data.manifest import normalize_name
from gmmhm_fast.data.readers.label_file import parse_finding_value
from gmmhm_fast.utils.messages import format_count, format_list
from gmmhm_fast.utils.storage import compute_digest

_UNUSABLE, _UNSURE = -2, -3  # sentinel labels

type LabelIndex = tuple[int, int]  # an image's row, and a finding's column: 0 for classes, -1 for all findings


class ReviewResult(NamedTuple):
    """A dataset's labels after the verdicts."""

    labels: np.ndarray
    unreviewed: np.ndarray  # before the verdicts, including those that have been carried out in the dataset
    confirmed: np.ndarray  # bool, per label: confirmed or corrected
    unusable: np.ndarray  # bool [N]
    rows: list[dict[str, str]]  # under COLUMNS, in the dataset's spelling: one per label, then the ignored verdicts
    digest: str  # of the decisions
    notes: list[str]


class _Candidate(NamedTuple):
    """One of the verdicts on a label."""

    verdict: Verdict
    decision: int  # a label or a sentinel
    is_relocated: bool  # the dataset has the image's content, but not under the verdict's name


def apply_verdicts(
    paths: Sequence[str],
    full_manifest: Manifest,
    manifest: Manifest,
    labels: np.ndarray,
    content_ids: np.ndarray,
    digests: Sequence[str],
    earlier_verdicts: Sequence[Verdict] = (),
) -> ReviewResult:
    """Apply `earlier_verdicts` and the verdicts in the files `paths` to a copy of `labels`.

    Args:
        paths: CSV files. Their order does not affect the decisions.
        full_manifest: The rows of `manifest` and the skipped images.
        manifest: The N images that `labels`, `content_ids` and `digests` describe.
        labels: Classes [N] or findings [N, C].
        content_ids: int [N], equal for identical files.
        digests: The result of `format_digests` for each image, or "" if it is unknown.
        earlier_verdicts: Verdicts that are already parsed.

    Raises:
        ValueError: Verdicts are invalid or contradict each other. The message lists each with its file and line.
    """
    verdicts, errors = read_verdicts(paths)
    resolver = _VerdictResolver(full_manifest, manifest, labels, digests)
    resolver.resolve_verdicts([*earlier_verdicts, *verdicts])
    if errors := errors + resolver.errors:
        heading = [f"the verdicts have {len(errors):,} errors:"] if len(errors) > 1 else []
        raise ValueError("\n- ".join(heading + errors))
    inherited = _propagate_to_duplicates(resolver.decisions, content_ids, manifest.splits != "test")
    unreviewed = labels.copy()
    for (row, column), given in resolver.original_labels.items():
        unreviewed[(row, column)[: labels.ndim]] = given
    labels, confirmed, unusable = labels.copy(), np.zeros(labels.shape, bool), np.zeros(len(labels), bool)
    for (row, column), decision in (inherited | resolver.decisions).items():
        label_index = (row, column)[: labels.ndim]
        if decision == _UNUSABLE:
            unusable[row] = True
        else:
            labels[label_index], confirmed[label_index] = decision, True

    rows, notes = resolver.list_rows(), []
    if rows:
        counts = Counter(row["verdict"] for row in rows)
        notes.append(f"Verdicts: {', '.join(f'{counts[verdict]:,} {verdict}' for verdict in VERDICTS)}")
    if inherited:
        notes.append(f"Applied verdicts to {format_count(len({row for row, _ in inherited}), 'identical file')} too")
    if names := list(resolver.suffix_matches):
        notes.append(f"Matched {format_count(len(names), 'name')} by path suffix: {format_list(names, 3)}")
    for reason, ignored in resolver.ignored.items():
        names = [verdict.image for verdict in ignored]
        notes.append(f"Ignored {format_count(len(names), 'verdict')} on {reason}: {format_list(names, 3)}")
    digest = compute_digest(json.dumps(sorted(resolver.decisions.items())).encode())
    return ReviewResult(labels, unreviewed, confirmed, unusable, rows, digest, notes)


def _propagate_to_duplicates(
    decisions: dict[LabelIndex, int], content_ids: np.ndarray, reviewable: np.ndarray
) -> dict[LabelIndex, int]:
    """Return the decisions that unreviewed files inherit from identical files whose verdicts agree."""
    decisions_by_content: dict[int, dict[int, set[int]]] = defaultdict(lambda: defaultdict(set))
    for (row, column), decision in decisions.items():
        decisions_by_content[int(content_ids[row])][column].add(decision)
    return {
        (row, column): min(values)
        for row in np.flatnonzero(np.isin(content_ids, list(decisions_by_content)) & reviewable).tolist()
        for column, values in decisions_by_content[int(content_ids[row])].items()
        if len(values) == 1 and (row, column) not in decisions
    }


class _VerdictResolver:
    """Resolves each verdict to the label that it refers to, and the verdicts on each label to one decision."""

    def __init__(self, full_manifest: Manifest, manifest: Manifest, labels: np.ndarray, digests: Sequence[str]) -> None:
        self.decisions: dict[LabelIndex, int] = {}  # the label, or _UNUSABLE
        self.original_labels: dict[LabelIndex, int] = {}  # the label that the reviewer saw
        self.errors: list[str] = []
        self.ignored: dict[str, list[Verdict]] = defaultdict(list)  # by the reason
        self.suffix_matches: dict[str, None] = {}  # an ordered set of descriptions
        self._full_manifest, self._manifest, self._labels = full_manifest, manifest, labels
        self._rows_by_path = {path: row for row, path in enumerate(manifest.paths)}
        digests_by_path = dict(zip(manifest.paths, digests, strict=True))
        self._digests = [digests_by_path.get(path, "") for path in full_manifest.paths]
        self._candidates: dict[LabelIndex, list[_Candidate]] = defaultdict(list)
        self._selected: list[Verdict] = []
        self._normalize_name = cache(normalize_name)
        self._class_indices = {normalize_name(name): index for index, name in enumerate(manifest.classes)}

    def resolve_verdicts(self, verdicts: Sequence[Verdict]) -> None:
        matcher = ImageMatcher(self._full_manifest, self._digests)
        unusable_images = {verdict.image for verdict in verdicts if verdict.verdict == "unusable"}
        for verdict in verdicts:
            try:
                match = matcher.match_verdict(verdict)
                if match.row is None:
                    self._add_unmatched_verdict(verdict, match, verdict.image in unusable_images)
                else:
                    self._add_matched_verdict(verdict, match, match.row)
            except ValueError as error:
                self.errors.append(f"{verdict.location}: {error}")
        for label_index, candidates in self._candidates.items():
            self._select_decision(label_index, candidates)

    def list_rows(self) -> list[dict[str, str]]:
        """Return rows that resolve to the same decisions. Ignored verdicts are kept: their images may return."""
        verdicts = [*self._selected, *(verdict for ignored in self.ignored.values() for verdict in ignored)]
        return list({tuple(row.values()): row for row in map(Verdict.to_row, verdicts)}.values())

    def _add_unmatched_verdict(self, verdict: Verdict, match: ImageMatch, is_unusable: bool) -> None:
        if match.kind == "moved":
            self.ignored["files that were moved to their corrected class"].append(verdict)
        elif match.kind != "unknown" and (is_unusable or verdict.verdict == "unsure"):
            self.ignored["images that were removed or replaced"].append(verdict)
        elif match.kind == "replaced":
            raise ValueError(
                f"the content of {verdict.image} has changed since its review: "
                "delete this row, or clear its digest if the verdict still holds"
            )
        else:
            raise ValueError(f"{self._full_manifest.source} has no image {verdict.image!r}: correct or delete this row")

    def _add_matched_verdict(self, verdict: Verdict, match: ImageMatch, full_row: int) -> None:
        image, row = self._full_manifest.images[full_row], self._rows_by_path.get(self._full_manifest.paths[full_row])
        if match.kind == "suffix":
            self.suffix_matches[f"{verdict.image} as {image}"] = None
        column = self._find_column(verdict)
        finding = self._manifest.classes[column] if self._manifest.multilabel and column >= 0 else ""
        verdict = verdict._replace(image=image, finding=finding, digest=self._digests[full_row] or verdict.digest)
        if column < 0:
            verdict = verdict._replace(given="")
        if row is None or self._manifest.splits[row] == "test":
            reason = "skipped images" if row is None else "test images, which only the dataset itself can change"
            self.ignored[reason].append(verdict)
            return
        decision = {"unusable": _UNUSABLE, "unsure": _UNSURE}.get(verdict.verdict)
        if decision is None:
            current = self._get_label((row, column))
            verdict = verdict._replace(given=verdict.given or self._format_label(current))
            decision = self._parse_decision(verdict, current)
        self._candidates[row, column].append(_Candidate(verdict, decision, match.kind == "content"))

    def _parse_decision(self, verdict: Verdict, current: int) -> int:
        """Return the label that a confirm or relabel verdict asks for."""
        image, label = verdict.image, verdict.label
        if verdict.verdict == "relabel":
            decision = self._parse_label(label)
            if decision is None or decision < 0:
                classes = self._manifest.classes
                expected = "0 or 1" if self._manifest.multilabel else f"one of {format_list(classes, 20)}"
                raise ValueError(f"to relabel {image}, the label must be {expected}, not {label!r}")
            return decision
        decision = self._parse_label(verdict.given)
        if decision is None:
            raise ValueError(self._describe_changed_label(verdict, current))
        if decision < 0:
            raise ValueError(f"the label of {image} is uncertain, so relabel it as 0 or 1 instead")
        if label and self._parse_label(label) != decision:
            raise ValueError(f"confirm keeps {image} as {self._format_label(decision)!r}: write relabel for {label!r}")
        return decision

    def _select_decision(self, label_index: LabelIndex, candidates: list[_Candidate]) -> None:
        """The highest revision decides. Within it, "unsure" yields to the other verdicts, which must agree."""
        if any(not other.is_relocated and other.decision >= 0 for other in candidates):
            # The unusable one of two identical files was deleted, and the other has a verdict of its own.
            candidates = [other for other in candidates if not (other.is_relocated and other.decision == _UNUSABLE)]
        revision = max(other.verdict.revision for other in candidates)
        latest = [other for other in candidates if other.verdict.revision == revision]
        (verdict, decision, _), *others = [other for other in latest if other.decision != _UNSURE] or latest
        self.errors += [
            f"{other.verdict.location} ({self._describe_decision(other.decision)}) contradicts {verdict.location} "
            f"({self._describe_decision(decision)}) on {verdict.image}: delete one of the rows, "
            f"or write {revision + 1} in the column revision of the row that holds"
            for other in others
            if other.decision != decision
        ]
        if decision >= 0:
            verdict = self._rebase_verdict(verdict, decision, self._get_label(label_index), candidates)
            if (given := self._parse_label(verdict.given)) is not None and given >= 0:
                self.original_labels[label_index] = given
        if decision != _UNSURE:
            self.decisions[label_index] = decision
        self._selected.append(verdict)

    def _rebase_verdict(self, verdict: Verdict, decision: int, current: int, candidates: list[_Candidate]) -> Verdict:
        """Return `verdict` as one that is valid without the other `candidates`.

        The `given` of a later round may be an earlier round's correction. So it suffices that one of the verdicts
        was given on the `current` label, or asks for it.
        """
        for other in candidates:
            given = self._parse_label(other.verdict.given)
            if other.decision >= 0 and current in (given, other.decision):
                if other.decision != decision:
                    given = current
                if given == decision and verdict.verdict == "confirm":
                    return verdict._replace(label="")
                given_name = other.verdict.given if given is None else self._format_label(given)
                return verdict._replace(given=given_name, verdict="relabel", label=self._format_label(decision))
        self.errors.append(f"{verdict.location}: {self._describe_changed_label(verdict, current)}")
        return verdict

    def _describe_changed_label(self, verdict: Verdict, current: int) -> str:
        return (
            f"the verdict is on {verdict.image} as {verdict.given!r}, but its label is now "
            f"{self._format_label(current)!r}. If the dataset has changed, correct or delete this row; "
            "with synthetic noise, use the reviewed run's noise and seed"
        )

    def _describe_decision(self, decision: int) -> str:
        return "unusable" if decision == _UNUSABLE else f"label {self._format_label(decision)}"

    def _find_column(self, verdict: Verdict) -> int:
        finding, classes = verdict.finding, self._manifest.classes
        if not self._manifest.multilabel:
            if finding:
                raise ValueError(
                    f"each image of this dataset has one class, so the finding must be empty, not {finding!r}"
                )
            return 0
        if verdict.verdict == "unusable" or (verdict.verdict == "unsure" and not finding):
            return -1
        if self._normalize_name(finding) not in self._class_indices:
            raise ValueError(f"the finding must be one of {format_list(classes, 20)}, not {finding!r}")
        return self._class_indices[self._normalize_name(finding)]

    def _get_label(self, label_index: LabelIndex) -> int:
        return int(self._labels[label_index[: self._labels.ndim]])

    def _parse_label(self, label: str) -> int | None:
        if self._manifest.multilabel:
            return parse_finding_value(label) if label else None
        return self._class_indices.get(self._normalize_name(label))

    def _format_label(self, label: int) -> str:
        return str(label) if self._manifest.multilabel else self._manifest.classes[label]
