"""What a serving process launches, and what it survives."""

import gc
import logging
import os
import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest
import torch
import toy_ops
from helpers import H100, query, run, served, store_for
from linear_cases import assert_right

import tunedb
from tunedb import MissError, UsageError
from tunedb.core.records import Candidate
from tunedb.lookup import overrides
from tunedb.runtime import hot_path, serving
from tunedb_kernels import linear
from tunedb_kernels.gemm.linear import op as linear_op

pytestmark = pytest.mark.torch

op = toy_ops.limited
FIRST, SECOND = Candidate.of("tuned", {"ms": 0.01}), Candidate.of("tuned", {"ms": 0.02})


@pytest.fixture
def launched(tmp_path, monkeypatch):
    """Calls the op on a vector of a given length, and gives the `ms` knob of the candidate that ran."""
    log = tmp_path / "launches"
    monkeypatch.setenv("TOY_LOG", str(log))

    def call(n, dtype=torch.float32):
        assert op(torch.ones(n, dtype=dtype)).tolist() == [2] * n
        return float(log.read_text().split()[-1])

    return call


@pytest.fixture
def tuned(db):
    store_for(op, db, "n=64", {FIRST: 1, SECOND: 2})
    tunedb.configure(db=db)
    return db


def test_each_rung_is_launched_counted_and_logged(tuned, launched, caplog):
    caplog.set_level(logging.INFO, "tunedb")
    assert [launched(64), launched(64), launched(40), launched(1000), launched(64, torch.float64)] == [0.01] * 4 + [0]
    assert served("limited") == {"exact": 1, "bucket": 1, "nearest": 1, "default": 1}
    assert caplog.messages == [
        "limited n=1000: tuned ms=0.01 (nearest)",
        "limited n=64,dtype=float64: stock ms=0 (default)",
    ]


def test_a_stored_config_that_breaks_the_constraint_or_left_the_space_is_never_launched(db, launched):
    strangers = {Candidate.of("tuned", {"ms": 0.03}): 0.1, Candidate.of("gone", {}): 0.2}
    store_for(op, db, "n=63", strangers | {FIRST: 1, SECOND: 2})
    tunedb.configure(db=db)
    assert [launched(63), launched(62), launched(1001)] == [0.02, 0.01, 0.02]


def test_odd_sizes_with_only_neighbours_tuned_are_right(db):
    winner = Candidate.of("torch_blocked", {"BLOCK_N": 256, "swap": True, "upcast": True})
    for m in (16, 64):
        store_for(linear_op, db, f"M={m},N=300,K=4099,dtype=bf16", {winner: 1})
    tunedb.configure(db=db)
    for m in (17, 24):
        x, w = torch.randn(m, 4100).bfloat16(), torch.randn(300, 4100).bfloat16() / 64
        assert_right(linear(x, w), x, w)
    assert served("linear") == {"nearest": 2}


def test_rows_from_another_torch_or_older_source_are_used_and_counted_as_stale(db, launched):
    store_for(op, db, "n=64", {SECOND: 1}, torch="2.0.0")
    query(db, "UPDATE candidates SET source = 'before the edit'")
    tunedb.configure(db=db)
    assert launched(64) == 0.02
    assert served("limited") == {"exact": 1, "stale": 1}
    assert tunedb.Database(db).lookup("limited", {"n": 64}).stale == ["torch", "source"]


def test_pins_and_bans_are_served(tuned, launched):
    overrides.pin("limited", "n=33..40", "stock", db=tuned)
    overrides.ban("limited", "n=64", db=tuned)
    assert [launched(40), launched(64), launched(62)] == [0, 0.02, 0.02]
    assert served("limited") == {"pinned": 1, "exact": 1, "bucket": 1}


def test_on_miss_default_skips_interpolation(tuned, launched):
    tunedb.configure(on_miss="default")
    assert [launched(40), launched(1000)] == [0.01, 0]


def test_on_miss_error_allows_only_what_was_tuned_and_gives_the_command(tuned, launched):
    tunedb.configure(on_miss="error")
    assert [launched(64), launched(40)] == [0.01, 0.01]
    assert op(torch.ones(0)).numel() == 0
    with pytest.raises(MissError, match="tunedb tune limited --shape n=1000"):
        launched(1000)
    with pytest.raises(MissError):
        tunedb.warmup([{"op": "limited", "shape": {"n": "33..65"}}], "cpu")


def test_on_miss_tune_tunes_a_bucket_once_and_stores_it(db):
    tunedb.configure(db=db, on_miss="tune")
    for n in (64, 64, 40):
        assert op(torch.ones(n)).sum() == 2 * n
    assert served("limited") == {"exact": 1, "bucket": 1, "benchmarks": 3}
    assert len(query(db, "SELECT * FROM winners WHERE NOT is_bottom")) == 1


def test_disable_sends_everything_to_the_default(tuned, launched, monkeypatch):
    monkeypatch.setenv("TUNEDB_DISABLE", "1")
    tunedb.configure(on_miss="error")
    assert launched(64) == 0


def test_a_wrong_setting_is_named_and_changes_nothing(tuned, launched, monkeypatch):
    with pytest.raises(UsageError, match="on_miss=closest is not a miss policy"):
        tunedb.configure(db=[], on_miss="closest")
    assert launched(64) == 0.01
    monkeypatch.setenv("TUNEDB_ON_MISS", "strict")
    tunedb.configure()
    with pytest.raises(UsageError, match="TUNEDB_ON_MISS=strict"):
        launched(64)


def test_named_databases_outrank_the_users_in_the_order_given(tmp_path, launched, monkeypatch):
    first, second, user = tmp_path / "first.db", tmp_path / "second.db", tmp_path / "data/tunedb/tunedb.db"
    store_for(op, first, "n=8", {FIRST: 9})
    for n in (8, 16):
        store_for(op, second, {"n": n}, {SECOND: 5})
    for n in (8, 16, 32):
        store_for(op, user, {"n": n}, {Candidate.of("stock", {"ms": 0}): 1})
    monkeypatch.setenv("TUNEDB_DB", f"{first}{os.pathsep}{second}")
    assert [launched(8), launched(16), launched(32)] == [0.01, 0.02, 0]
    assert served("limited") == {"exact": 3}


def test_a_thousand_lengths_benchmark_nothing_and_memory_stays_bounded(tuned, monkeypatch):
    monkeypatch.setattr(serving, "MAX_PLANS", 50)
    monkeypatch.setattr(hot_path, "MAX_HINTS", 50)

    def objects_after(lengths):
        for n in lengths:
            for _ in range(2):
                op(torch.ones(n))
        gc.collect()
        return len(gc.get_objects())

    before = objects_after(range(1025, 1325))
    assert objects_after(range(1325, 2025)) - before < 700  # a plan that stayed would be several objects
    assert served("limited") == {"nearest": 1000}


def test_serving_goes_on_while_a_tuner_holds_the_write_lock(tuned, launched, caplog):
    with closing(sqlite3.connect(tuned, isolation_level=None)) as tuner:
        tuner.execute("BEGIN IMMEDIATE")
        tuner.execute("DELETE FROM tunings")
        assert launched(64) == 0.01
    assert not caplog.messages


def test_serving_goes_on_while_even_readers_are_locked_out(tuned, launched, caplog, monkeypatch):
    monkeypatch.setattr("tunedb.lookup.layers.SERVING_LOCK_WAIT_S", 0.05)
    with closing(sqlite3.connect(tuned, isolation_level=None)) as other:
        other.execute("BEGIN EXCLUSIVE")
        assert [launched(64), launched(32)] == [0, 0]
    assert [f"{tuned} is locked" in message for message in caplog.messages] == [True]


def zero_the_end(path):
    data = path.read_bytes()
    path.write_bytes(data[:8192] + bytes(len(data) - 8192))


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(b"not a database" * 99),
        lambda path: path.write_bytes(path.read_bytes()[:9000]),
        zero_the_end,
        lambda path: path.unlink(),
        lambda path: query(path, "UPDATE candidates SET config = '{' || id"),
        lambda path: query(path, "UPDATE measurements SET time_us = 'fast'"),
        lambda path: query(path, """UPDATE problems SET sizes = '{"n": "big"}'"""),
        lambda path: query(path, "DELETE FROM runs"),
        lambda path: query(path, "UPDATE targets SET sm_count = 'many'"),
        lambda path: query(path, """UPDATE ops SET sizes = '{"n": 5}'"""),
        lambda path: query(path, "DROP TABLE measurements"),
        lambda path: query(path, "PRAGMA user_version = 99"),
    ],
)
def test_a_damaged_database_gets_one_warning_and_the_next_layer_serves(tuned, tmp_path, launched, caplog, damage):
    store_for(op, tmp_path / "data/tunedb/tunedb.db", "n=64", {SECOND: 1})
    damage(tuned)
    before = sorted(tmp_path.glob("*.db*"))
    assert [launched(64), launched(40), launched(1000)] == [0.02] * 3
    assert [str(tuned) in message for message in caplog.messages] == [True]
    assert sorted(tmp_path.glob("*.db*")) == before


def test_a_read_only_file_in_a_read_only_folder_serves_and_grows_no_side_files(tmp_path):
    folder = tmp_path / "shipped"
    store_for(op, folder / "tuned.db", "n=64", {FIRST: 1})
    (folder / "tuned.db").chmod(0o444)
    folder.chmod(0o555)
    # Root ignores permissions, so the program first gives up the capability that lets it.
    program = """if True:
        import ctypes, os, sys, torch, toy_ops, tunedb
        ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)())
        try:
            open(os.environ["TUNEDB_DB"], "ab")
        except PermissionError:
            toy_ops.limited(torch.ones(64))
            print(tunedb.stats()["limited"]["exact"], *os.listdir(sys.argv[1]))
    """
    done = run("-c", program, folder, env={"TUNEDB_DB": folder / "tuned.db"})
    assert (done.stdout.split(), done.stderr) == (["1", "tuned.db"], "")


def test_a_borrowed_choice_is_right_passes_the_constraint_and_is_a_miss(db, monkeypatch):
    fast, slower = (
        Candidate.of("torch_blocked", {"BLOCK_N": 256, "swap": swap, "upcast": True}) for swap in (True, False)
    )
    for m in (16, 32, 64):
        store_for(linear_op, db, f"M={m},N=512,K=256,dtype=bf16", {fast: 1, slower: 2})
    monkeypatch.setattr(linear_op, "accepts", lambda candidate, *_: candidate != fast)
    tunedb.configure(db=db)
    x, w = torch.randn(32, 256).half(), torch.randn(512, 256).half() / 16
    assert_right(linear(x, w), x, w)
    choice = tunedb.Database(db).lookup("linear", "M=32,N=512,K=256,dtype=fp16", "cpu")
    assert (choice.config, served("linear")) == (slower.config, {"nearest": 1, "stale": 1})
    tunedb.configure(on_miss="error")
    with pytest.raises(MissError, match="dtype=float16"):
        linear(x, w)


@pytest.mark.parametrize(("gpu", "warnings"), [("H100 SXM", 0), ("H100 PCIe", 1), ("L4", 1)])
def test_a_gpu_with_no_rows_is_told_once_how_to_tune(gpu, warnings, monkeypatch, caplog):
    monkeypatch.setattr(serving, "_greeted", set())
    monkeypatch.setattr(serving.devices, "target_of", lambda _: replace(H100, gpu=gpu))
    for n in (8, 16):
        assert linear(torch.ones(0, 8), torch.ones(n, 8)).shape == (0, n)
    assert caplog.text.count(f"{gpu} has not been tuned") == caplog.text.count("tunedb tune --budget 5m") == warnings
