"""`NoiseEstimate`: how many labels are wrong, as evidence.safetensors and metrics.json store it.

A label group is a class, or for findings `2 * finding + value`, as in `Task.assign_groups`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self


class RateEstimate(NamedTuple):
    """A fraction of labels, and its 95% interval."""

    value: float
    low: float
    high: float

    def format_percentages(self) -> str:
        return f"{self.value:.1%} (95% interval: {self.low:.1%} to {self.high:.1%})"


class Transition(NamedTuple):
    """One entry of the transition matrix: P(given | true). For findings, both groups are of one finding."""

    true_group: int
    given_group: int
    probability: float


class NoiseEstimate(NamedTuple):
    """The estimated label noise of a dataset, before any verdicts. The field names are stored keys.

    Attributes:
        rate: The fraction of all valid labels that is wrong. None means "cannot tell".
        group_rates: For each label group, the fraction of the labels *given* as that group that is wrong; None for
            "cannot tell" or an empty group. Index `2 * finding` is for missed findings, `2 * finding + 1` for false
            ones.
        transitions: The sparse transition matrix, with its diagonal. Negligible entries and the rows of groups
            without an estimate are omitted.
        advice: Why the model cannot tell, and what to try, as sentences; "" if it can. If it is set, no label is
            flagged, and only the verdicts on the random sample can supply `rate`.
        sample_count: The number of verdicts on the random sample that `rate` rests on.
        prior_rates: The model's own rate in each stratum, which later verdicts update; None for "cannot tell".
        max_rate: An upper bound on each stratum's rate.
    """

    rate: RateEstimate | None
    group_rates: Sequence[RateEstimate | None]
    transitions: Sequence[Transition] = ()
    advice: str = ""
    sample_count: int = 0
    prior_rates: Sequence[RateEstimate | None] = ()
    max_rate: float = 1

    @classmethod
    def from_json(cls, fields: Sequence[Any]) -> Self:
        """Invert `json.loads(json.dumps(estimate))`, which turns each tuple into a list."""
        stored = cls(*fields)

        def convert_rate(values: Sequence[float] | None) -> RateEstimate | None:
            return None if values is None else RateEstimate(*values)

        return stored._replace(
            rate=convert_rate(stored.rate),
            group_rates=list(map(convert_rate, stored.group_rates)),
            transitions=[Transition(*values) for values in stored.transitions],
            prior_rates=list(map(convert_rate, stored.prior_rates)),
        )

    def format_summary(self) -> str:
        """Return the sentences that the commands print."""
        if self.rate is None:
            return f"Cannot tell how many labels are wrong. {self.advice}"
        source = f", with {self.sample_count:,} verdicts on the random sample" if self.sample_count else ""
        return f"Estimated wrong labels{source}: {self.rate.format_percentages()}. {self.advice}".removesuffix(". ")

    def to_metrics(self, classes: Sequence[str], multilabel: bool) -> dict[str, Any]:
        """Return the `audit` entry of metrics.json, in which classes and findings go by name."""
        entries = [_format_rate(rate) for rate in self.group_rates]
        matrix: dict[str, Any] = {}
        for true_group, given_group, probability in self.transitions:
            if multilabel:
                row = matrix.setdefault(classes[true_group // 2], {}).setdefault(str(true_group % 2), {})
                row[str(given_group % 2)] = probability
            else:
                matrix.setdefault(classes[true_group], {})[classes[given_group]] = probability
        if multilabel:
            entries = [
                {"given_0": entries[index], "given_1": entries[index + 1]} for index in range(0, len(entries), 2)
            ]
        return {
            **_format_rate(self.rate),
            "advice": self.advice or None,
            "sample_verdicts": self.sample_count,
            "per_class": dict(zip(classes, entries, strict=True)),
            "transition_matrix": matrix,
        }


def _format_rate(rate: RateEstimate | None) -> dict[str, Any]:
    return {"estimated_noise_rate": rate and rate.value, "interval": rate and [rate.low, rate.high]}
