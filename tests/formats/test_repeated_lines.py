"""A measurement's line is checked in full, even where it begins as an earlier one did."""

import pytest
from helpers import TESTS

from tunedb import UsageError
from tunedb.sharing.importing import merge

LINES = (TESTS / "format-1.jsonl").read_text().splitlines(keepends=True)


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("16}\n", "16} x\n", f"column {len(LINES[5]) + 1}: Extra data"),
        ("16}\n", "16,}\n", "column"),
        ("16}\n", f"{2**63}}}\n", "too large"),
        ("2.0", str(2**63), "too large"),
        ("2.0", '"2"', "wrong type"),
        ("final", "first", "not a stage"),
        ("samples", "simples", "has no 'simples'"),
    ],
)
def test_a_fault_after_a_known_start_is_found(db, tmp_path, old, new, complaint):
    (tmp_path / "rows.jsonl").write_text("".join([*LINES[:6], LINES[5].replace(old, new), *LINES[6:]]))
    with pytest.raises(UsageError, match=f"line 7.*{complaint}"):
        merge(db, [tmp_path / "rows.jsonl"])
