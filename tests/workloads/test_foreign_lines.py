"""A recorded folder may hold lines that this machine cannot tune."""

import pytest
import toy_ops

from tunedb import UsageError
from tunedb.tuner.selection import Scope, select
from tunedb.workloads import workload


def test_a_folder_loses_only_the_lines_that_fit_no_op_and_a_file_is_refused(tmp_path, caplog):
    op = toy_ops.faulty
    good = {"op": op.spec.name, "shape": {"n": 8}}
    lines = [{"op": "elsewhere", "shape": {"M": 1}}, good, good | {"shape": {"no_such_size": 1}}]
    (tmp_path / "calls-0.jsonl").write_text(workload.as_text(lines))
    assert [line.shape for line in select(Scope(workload=tmp_path)).lines] == [good["shape"]]
    assert "line 1: unknown op 'elsewhere'" in caplog.text and "line 3" in caplog.text
    with pytest.raises(UsageError, match="unknown op 'elsewhere'"):
        select(Scope(workload=tmp_path / "calls-0.jsonl"))


def test_a_broken_line_is_told_in_a_whole_sentence(tmp_path):
    (tmp_path / "cut.jsonl").write_text('{"op": "lin')
    with pytest.raises(UsageError, match=r"line 1: Unterminated string starting at column 8\. Write one"):
        workload.read(tmp_path / "cut.jsonl")
