"""`tunedb diff` shows what a change does to what is served, and `tunedb verify` can fail on drift."""

import shutil
from dataclasses import replace

import pytest
import toy_ops
from helpers import GEMM, VENDOR, cli, cli_json, new_run, shape, store, store_for, tiled

import tunedb
from tunedb.core.records import Candidate
from tunedb.lookup import overrides
from tunedb.lookup.catalog import Catalog
from tunedb.report import change_text
from tunedb.report.changes import between


@pytest.fixture
def pair(tmp_path):
    a = tmp_path / "a.db"
    for m in (4, 16, 64, 256):
        store(a, shape(m), {VENDOR: 20, tiled(1): 10, tiled(2): 15})
    store(a, shape(64), {VENDOR: 20, tiled(3): 5}, run=replace(new_run(), uid="nightly"))
    b = shutil.copy(a, tmp_path / "b.db")
    overrides.ban("gemm", shape(3), "tiled", "BLOCK=1", db=b)
    overrides.pin("gemm", shape(9), "vendor", gpu="H100", db=b)
    overrides.ban("gemm", None, "tiled", "BLOCK=3", db=b)
    overrides.lift("ban", "gemm", None, "tiled", "BLOCK=3", None, b)
    overrides.pin("gemm", shape(4096), "vendor", gpu="H100", db=b)
    tunedb.revert("nightly", b)
    return a, b


def test_pins_bans_and_reverts_change_what_is_served_and_are_named_as_the_cause(pair):
    rows = [(r["shape"]["M"], r["change"], r["ratio"], r["causes"][0].split()[0]) for r in cli_json("diff", *pair)]
    assert rows == [
        (4, "slower", 1.5, "banned"),
        (16, "slower", 2, "pinned"),
        (64, "slower", 2, "reverted"),
        (4096, "pinned", None, "pinned"),
    ]
    back = cli("diff", *reversed(pair), "--fail-on-regression").stdout
    assert "unreverted run nightly" in back
    assert "tiled BLOCK=2 -> tiled BLOCK=1 (unbanned)" in back


def test_markdown_is_printed_whole_before_a_regression_fails_the_check(pair):
    lines = cli("diff", *pair, "--markdown", "--fail-on-regression", expect=1).stdout.splitlines()
    assert lines[2] == "Problems: 3 slower, 1 unchanged."
    assert "- banned gemm M=3,N=64,K=64,dtype=bfloat16 on any GPU: tiled BLOCK=1" in lines
    assert lines[-1].endswith("| 10.00 | 15.00 | 1.50x | 1.00x | tiled BLOCK=1 -&gt; tiled BLOCK=2 (banned) |")


def test_markdown_keeps_names_as_text_and_regressions_when_it_must_be_cut(tmp_path, monkeypatch):
    a, b, spec = tmp_path / "a.db", tmp_path / "b.db", replace(GEMM, name="a|b <img> @all")
    store(a, shape(9), {VENDOR: 1}, spec=spec)
    for m in range(1, 10):
        store(b, shape(m), {VENDOR: 2}, spec=spec)
    monkeypatch.setattr(change_text, "MOST_BYTES", 400)
    lines = change_text.markdown(between(Catalog(a), Catalog(b), 0.05, [], None), "a", "b").splitlines()
    assert lines[6].startswith(r"| slower | a\|b &lt;img&gt; \@all |")
    assert lines[-1].startswith("And 7 more")


def test_verify_fails_on_drift_if_asked(db):
    store_for(toy_ops.limited, db, {"n": 8}, {Candidate.of("stock", {"ms": 0}): 1e9})
    done = cli("verify", "--db", db, "--import", "toy_ops", "--device", "cpu", "--fail-on-drift", expect=1)
    assert "1 drifted" in done.stdout
    assert "1 of 1 winners have drifted by over 10%" in done.stderr
