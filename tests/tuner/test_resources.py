"""What tuning stores for a kernel's author: registers, spills and the bytes that a launch moves."""

import sys

import pytest
import torch
from helpers import TESTS, cli, cli_json, query

from tunedb.tuner.measure.traffic import distinct_bytes


def test_a_tensor_that_is_passed_twice_or_expanded_counts_once():
    x = torch.ones(4, 8)
    assert distinct_bytes([x, x.view(4, 8), torch.ones(1, 3, dtype=torch.int8).expand(100, 3)]) == 128 + 3
    assert distinct_bytes(x.chunk(2, 1)) == 128


@pytest.mark.gpu
def test_a_tuned_program_has_registers_spills_bytes_and_its_time_before_and_after(db):
    printed = cli("tune", "--widen", "--db", db, "--", sys.executable, TESTS / "author_program.py", cold=True).stdout
    print(printed)
    rows = query(db, "SELECT * FROM timings WHERE failure IS NULL")
    assert all(0 < row["registers"] <= 255 and row["spills"] >= 0 for row in rows)
    assert any(row["spills"] for row in rows if row["config"] == '{"num_warps":1}')
    moved = {(row["op"].partition(".")[0], row["moved_bytes"]) for row in rows if row["stage"] == "final"}
    assert moved == {("softmax_rows", 8 * 1024 * 8192), ("scale_halves", (8 << 23) + 4)}
    assert "13 launches" in printed
    assert "softmax_rows[grid](..., " in printed
    (kernel,) = cli_json("report", "softmax_rows", "--db", db)["kernels"]
    assert 0.2 < kernel["problems"][0]["memory"]["share"] <= 1
