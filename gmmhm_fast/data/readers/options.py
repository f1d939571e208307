"""The options that settle what a reader cannot detect."""

from dataclasses import dataclass

from gmmhm_fast.data.manifest import UNCERTAIN
from gmmhm_fast.utils.validation import check_choice

NO_COLUMN = "none"  # as a column name: disables the detection of that column
TASKS = ("auto", "multiclass", "multilabel")
UNCERTAIN_VALUES = {"mask": UNCERTAIN, "positive": 1, "negative": 0}


@dataclass(frozen=True, kw_only=True)
class TableOptions:
    """Options for reading a label file. A column that is not specified is detected by its name or content.

    Attributes:
        image_column: The column of image names or paths.
        label_column: The column of class names or lists of findings. "none" reads a directory as class directories.
        finding_columns: The columns of 1, 0, -1, NA or empty cells, one per finding.
        vote_columns: The columns of labels, one per annotator.
        annotator_column: The column of annotator IDs, in a file with one row per image and annotator, or "none".
        split_column: The column of train, val and test, or a flag such as `is_test`. "none" reads no splits from
            columns or paths.
        patient_column: The column of patient IDs, or "none".
        image_directory: The directory that contains the images, at any depth.
        task: "multiclass" for one class per image, "multilabel" for findings, or "auto".
        uncertain: How an uncertain finding is read: "mask", "positive" or "negative".

    Example:
        >>> options = TableOptions(finding_columns=("Edema", "Mass"), uncertain="negative")
    """

    image_column: str | None = None
    label_column: str | None = None
    finding_columns: tuple[str, ...] = ()
    vote_columns: tuple[str, ...] = ()
    annotator_column: str | None = None
    split_column: str | None = None
    patient_column: str | None = None
    image_directory: str | None = None
    task: str = "auto"
    uncertain: str = "mask"

    def __post_init__(self) -> None:
        check_choice("uncertain", self.uncertain, UNCERTAIN_VALUES)
        check_choice("task", self.task, TASKS)
        for names in ("label_column", "finding_columns", "vote_columns"), ("vote_columns", "annotator_column"):
            if len(specified_names := [name for name in names if getattr(self, name)]) > 1:
                raise ValueError(f"{' and '.join(specified_names)} are mutually exclusive")

    @property
    def has_label_columns(self) -> bool:
        """Whether the columns of labels are specified."""
        return bool(self.label_column or self.finding_columns or self.vote_columns)

    @property
    def requires_label_file(self) -> bool:
        """Whether a column or `image_directory` is specified."""
        columns = [value for name, value in vars(self).items() if "column" in name]
        return bool(self.image_directory) or any(value and value != NO_COLUMN for value in columns)
