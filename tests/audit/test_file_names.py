"""File names that are not UTF-8, which pandas rejects by default if pyarrow is installed."""

import numpy as np

from gmmhm_fast.artifacts.files import write_dataframe
from gmmhm_fast.audit.table import AuditResult, create_audit_table


def test_audit_table_keeps_latin_1_file_name(tmp_path):
    labels = np.array([0, 1])
    result = AuditResult(np.array([1.0, 0.0]), labels, np.zeros(2, bool), {})
    write_dataframe(tmp_path / "audit.csv", create_audit_table(labels, result, ["caf\udce9.png", "b.png"], ["a", "b"]))
    assert (tmp_path / "audit.csv").read_bytes().splitlines()[1].startswith(b"caf\xe9.png,,a,a")
