"""A kernel's config that was seen to be wrong is never launched, and its other configs are not taken on trust."""

import gc
import sqlite3
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from threading import Timer

import pytest
import torch
import triton
import triton.language as tl
from dropin_helpers import GPU, counts, faulty, marks, on_a_gpu, preferring
from helpers import cli, query
from plain_kernels import configs, scale, vectors

import tunedb
from tunedb.runtime import serving
from tunedb.store.writer import Writer
from tunedb.workloads import tally

pytestmark = marks


@triton.jit
def doubled(x, y, n, BLOCK: tl.constexpr):
    """Right only where BLOCK >= n."""
    places = tl.arange(0, BLOCK)
    tl.store(y + places, 2 * tl.load(x + places, places < n), places < n)


@triton.jit
def total(x, y, n, BLOCK: tl.constexpr):
    """So is this, but every config writes the same element."""
    places = tl.arange(0, BLOCK)
    tl.store(y, tl.sum(tl.load(x + places, places < n, 0.0)))


REFERENCE = {"reference": lambda named: {"y": 2 * named["x"]}}


def kernel_of(sizes=(64, 128, 256), function=doubled, **options):
    """Its times favour the smallest block."""
    grid, do_bench = preferring(lambda meta: meta["BLOCK"])
    kernel = tunedb.autotune(configs(*sizes), ["n"], do_bench=do_bench, **options)(function)
    kernel.one_program = lambda meta: grid(meta) and (1,)
    return kernel


def block_at(kernel, n, dtype=torch.float32):
    x, y = (tensor.to(dtype) for tensor in vectors(n))
    kernel[kernel.one_program](x, y, n)
    assert torch.equal(y, 2 * x)
    return kernel.best_config.kwargs["BLOCK"]


def new_process(**settings):
    tunedb.configure(**{"on_miss": None} | settings)
    tally.reset()
    serving._tried_tuning.clear()


@pytest.fixture
def tuned_at(db):
    def tune(n, **options):
        new_process(db=db, on_miss="tune")
        try:
            return block_at(kernel_of(**options), n)
        finally:
            new_process()

    return tune


@contextmanager
def locked(path):
    with closing(sqlite3.connect(path, isolation_level=None, check_same_thread=False)) as other:
        other.execute("BEGIN EXCLUSIVE")
        yield other


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr("tunedb.lookup.layers.SERVING_LOCK_WAIT_S", 0.01)


def test_where_every_config_failed_each_mode_raises_the_reasons_and_launches_nothing(tuned_at, db, monkeypatch):
    with pytest.raises(tunedb.TunedbError, match="has no config that is right"):
        tuned_at(300, **REFERENCE)
    for on_miss, disabled in [(None, "1"), *((mode, "") for mode in (None, "nearest", "default", "error", "tune"))]:
        monkeypatch.setenv("TUNEDB_DISABLE", disabled)
        new_process(on_miss=on_miss)
        kernel, (x, y) = kernel_of(**REFERENCE), vectors(300)
        for _ in range(2):
            with pytest.raises(tunedb.TunedbError, match=r"BLOCK=64.*BLOCK=128.*BLOCK=256.*y: error"):
                kernel[(1,)](x, y, 300)
        assert not y.any()


def test_tritons_autotuner_does_not_take_over_a_patched_kernel_whose_configs_are_all_wrong(db):
    new_process(db=db)
    grid, do_bench = preferring()
    with tunedb.patch_triton():
        kernel = triton.autotune(faulty("past the end", "past the end"), ["n"], do_bench=do_bench)(scale)
    x, y = vectors(50)
    with pytest.raises(tunedb.TunedbError, match="wrote outside its arguments"):
        kernel[grid](x, y, 50)
    assert not y.any()


def test_turning_the_check_off_is_a_way_out_that_lasts(tuned_at):
    options = {"reference": lambda named: {"y": 3 * named["x"]}}
    with pytest.raises(tunedb.TunedbError, match="add --no-check doubled"):
        tuned_at(50, **options)
    new_process(on_miss="tune")
    with tunedb.patch_triton(check={"doubled": False}):
        kernel = triton.autotune(configs(64, 128, 256), ["n"])(doubled)
    kernel[(1,)](*vectors(50), 50)
    new_process()
    assert [block_at(kernel_of(**options), n) >= n for n in (50, 60)] == [True, True]


def test_a_rejection_that_could_not_be_stored_holds_in_its_process(db, monkeypatch):
    def full(*_):
        raise tunedb.DatabaseError("the disk is full")

    monkeypatch.setattr(Writer, "add_all", full)
    new_process(db=db)
    grid, do_bench = preferring()
    with tunedb.patch_triton():
        kernel = triton.autotune(faulty("", "", "half"), ["n"], do_bench=do_bench)(scale)
    x, y = vectors(50)
    kernel[grid](x, y, 50)
    assert torch.equal(y, 2 * x)


def test_where_nothing_can_be_stored_triton_tunes_only_among_the_configs_that_pass(tmp_path):
    (tmp_path / "data").write_text("not a folder")
    new_process()
    grid, do_bench = preferring()
    with tunedb.patch_triton():
        kernel = triton.autotune(listing := faulty("", "", "half"), ["n"], do_bench=do_bench)(scale)
    for n in (50, 50, 70):
        x, y = vectors(n)
        kernel[grid](x, y, n)
        assert torch.equal(y, 2 * x)
        assert (kernel.best_config, kernel.configs) == (listing[1], listing)


@pytest.mark.parametrize("options", [{}, REFERENCE, {"interpolate": False}, {"buckets": {"n": [1000]}}])
def test_a_kernel_with_a_wrong_config_is_checked_at_each_new_key(tuned_at, db, options):
    assert tuned_at(100, **options) == 128
    before = db.read_bytes()
    for on_miss in ("nearest", "default", *(["error"] if "buckets" in options else [])):
        new_process(on_miss=on_miss)
        kernel = kernel_of(**options)
        assert [block_at(kernel, n) for n in (200, 100, 120)] == [256, 128, 128]
        assert "benchmarks" not in counts()
    assert db.read_bytes() == before


def test_a_key_is_checked_once_and_a_tuned_one_or_a_sound_kernel_never(tuned_at):
    def launches(n, sizes):
        seen, kernel = [], kernel_of(sizes)
        for _ in range(2):
            seen.append([])
            kernel[lambda meta: seen[-1].append(meta["BLOCK"]) or (1,)](*vectors(n), n)
        return seen

    tuned_at(50)
    assert launches(60, (64, 128, 256)) == [[64], [64]]
    tuned_at(100)
    assert launches(100, (64, 128, 256)) == [[128], [128]]
    first, second = launches(200, (64, 128, 256))
    assert (set(first), second) == ({64, 128, 256}, [256])


def test_another_dtype_is_a_new_key_and_so_is_each_threads(tuned_at):
    tuned_at(100)
    kernel = kernel_of()
    assert block_at(kernel, 200, torch.float64) == 256
    with ThreadPoolExecutor(3) as threads:
        pairs = [vectors(n) for n in (130, 140, 140)]
        [*threads.map(lambda pair: kernel[(1,)](*pair, len(pair[0])), pairs)]
    assert all(torch.equal(y, 2 * x) for x, y in pairs)


def test_a_warm_up_on_zeros_does_not_clear_a_config(tuned_at):
    tuned_at(100)
    for options, zeros_from in (({}, 0), ({}, 30), (REFERENCE, 0), (REFERENCE, 30)):
        kernel, (x, y) = kernel_of(**options), vectors(200)
        x[zeros_from:] = 0
        kernel[(1,)](x, y, 200)
        assert block_at(kernel, 200) == 256


def test_a_new_key_that_no_config_gets_right_raises(tuned_at):
    tuned_at(100, **REFERENCE)
    with pytest.raises(tunedb.TunedbError, match=r"n=300.* has no config that is right"):
        block_at(kernel_of(**REFERENCE), 300)


def test_configs_that_were_wrong_do_not_settle_a_vote_at_a_new_key(db):
    def summed(n):
        x, y = vectors(n)[0], vectors(1)[1]
        kernel = kernel_of((32, 64, 128, 256), total)
        kernel[kernel.one_program](x, y, n)
        return y.item()

    new_process(db=db, on_miss="tune")
    assert summed(50) == 50 * 51 / 2
    new_process()
    assert summed(100) == 100 * 101 / 2
    with pytest.raises(tunedb.TunedbError, match="cannot be checked, since its configs disagree"):
        summed(200)
    new_process(on_miss="tune")
    with pytest.raises(tunedb.TunedbError, match="it only tied here, and was wrong for another key"):
        summed(200)


def test_a_bucket_that_was_served_on_trust_is_checked_once_a_config_proves_wrong(db):
    new_process(db=db, on_miss="tune")
    kernel = kernel_of((32, 64, 128), buckets={"n": [60, 200]})
    assert block_at(kernel, 20) == 32
    kernel[(1,)](*vectors(50), 50)
    assert block_at(kernel, 100) == 128
    assert block_at(kernel, 50) in (64, 128)


@pytest.mark.parametrize("change", ["UPDATE candidates SET source = 'edited'", "UPDATE targets SET gpu = 'CPU other'"])
def test_stale_rows_and_another_gpus_are_checked_again(tuned_at, db, change):
    tuned_at(100)
    query(db, """UPDATE problems SET sizes = '{"n":200}'""")
    query(db, change)
    assert block_at(kernel_of(), 200) == 256


def test_rejections_of_code_that_has_been_mended_stop_nothing(tuned_at, db):
    tuned_at(50)
    query(db, "UPDATE measurements SET failure = 'wrong', reason = 'y: off'")
    with pytest.raises(tunedb.TunedbError, match="y: off"):
        block_at(kernel_of(), 50)
    query(db, "UPDATE candidates SET source = 'edited'")
    new_process()
    assert block_at(kernel_of(), 50) == 64


def test_an_imported_winner_is_checked_and_lifts_no_rejection(tuned_at, db, tmp_path):
    tuned_at(100)
    imported = tmp_path / "imported.db"
    imported.write_bytes(db.read_bytes())
    query(imported, "UPDATE runs SET method = 'imported from table'")
    query(imported, "DELETE FROM measurements WHERE failure NOT NULL")
    query(
        imported, "UPDATE candidates SET config = replace(config, '128', '64'), source = '' WHERE config LIKE '%128%'"
    )
    new_process(db=[imported, db])
    assert block_at(kernel_of(), 100) == 128
    query(imported, """UPDATE problems SET sizes = '{"n":200}'""")
    new_process()
    assert block_at(kernel_of(), 200) == 256


def test_a_pin_a_filled_cache_and_a_lone_config_cannot_launch_it_either(tuned_at, db, caplog):
    tuned_at(100, **REFERENCE)
    for n in (100, 200):
        cli("pin", "doubled", "--shape", f"n={n},dtype=float32", "--config", "BLOCK=128", "--db", db, *GPU)
    query(db, "UPDATE overrides SET config = replace(config, '128', '64')")
    new_process()
    assert [block_at(kernel_of(), n) for n in (100, 200)] == [128, 256]
    assert caplog.text.count("the pinned triton BLOCK=64") == 2
    kernel = kernel_of()
    kernel.cache[100, "torch.float32", "torch.float32"] = kernel.configs[0]
    assert block_at(kernel, 100) == 128
    with pytest.raises(tunedb.TunedbError, match="has no config that is right"):
        block_at(kernel_of([64]), 100)


def test_the_overrule_that_a_kernel_was_tuned_with_holds_at_a_new_key(db):
    def fault_at(n, check):
        grid, do_bench = preferring()
        with tunedb.patch_triton(check=check):
            kernel = triton.autotune(faulty("", "", "slightly off", "half"), ["n"], do_bench=do_bench)(scale)
        kernel[grid](*vectors(n), n)
        return kernel.best_config.kwargs["FAULT"]

    new_process(db=db, on_miss="tune")
    assert fault_at(50, {"scale": {"tolerance": 0.02}}) == "slightly off"
    new_process(on_miss="nearest")
    assert fault_at(70, None) == "slightly off"


def test_rejections_hold_while_the_database_is_locked_and_it_is_read_again(tuned_at, db, impatient, caplog):
    tuned_at(100)
    caplog.clear()
    kernel = kernel_of()
    with locked(db):
        assert [block_at(kernel, n) for n in (5, 100, 100)] == [64, 128, 128]
    assert [f"{db} is locked" in message for message in caplog.messages] == [True]
    assert (block_at(kernel, 100), counts()) == (128, {"default": 2, "exact": 1})


@pytest.mark.parametrize("name", [None, "mine"])
def test_so_they_do_if_the_lock_comes_after_the_file_was_opened(tuned_at, db, impatient, name):
    tuned_at(100, name=name)
    assert serving.databases().op_names()
    with tunedb.patch_triton():
        kernel = kernel_of(name=name) if name else triton.autotune(configs(64, 128, 256), ["n"])(doubled)
    kernel.one_program = (1,)
    with locked(db):
        assert block_at(kernel, 100) == 128
    assert (block_at(kernel, 100), counts()) == (128, {"default": 1, "exact": 1})


def test_and_while_the_file_is_half_copied(tuned_at, db):
    tuned_at(100)
    whole, kernel = db.read_bytes(), kernel_of()
    db.write_bytes(whole[:5000])
    assert block_at(kernel, 120) == 128
    db.write_bytes(whole)
    assert (block_at(kernel, 100), counts()) == (128, {"default": 1, "exact": 1})


@pytest.mark.parametrize("exists", [pytest.param(False, marks=pytest.mark.release), True])
def test_what_another_process_rejects_counts_from_the_next_new_key(db, tmp_path, exists):
    (program := tmp_path / "program.py").write_text(
        "from runtime.test_dropin_wrong import block_at, kernel_of\nblock_at(kernel_of(), 100)"
    )
    if exists:
        with Writer(db):
            pass
    new_process(db=db)
    kernel = kernel_of()
    kernel[(1,)](*vectors(110), 110)
    cli("tune", "--db", db, "--", sys.executable, program)
    assert [block_at(kernel, 100), block_at(kernel, 110)] == [128, 128]


def test_a_key_that_cannot_be_checked_gets_the_default_unless_that_was_wrong(tuned_at, monkeypatch, caplog):
    def no_memory(*_, **__):
        raise torch.OutOfMemoryError

    tuned_at(100)
    monkeypatch.setattr("tunedb.tuner.measure.kernel_case.Arena", no_memory)
    assert block_at(kernel_of(default={"BLOCK": 256}), 200) == 256
    assert "cannot be checked, since there is no memory" in caplog.text
    with pytest.raises(tunedb.TunedbError, match=r"Nor can it fall back on its default.*BLOCK=64"):
        block_at(kernel_of(), 200)


@on_a_gpu
def test_a_check_gives_its_memory_back_at_once(tuned_at):
    tuned_at(100)
    kernel, (x, y) = kernel_of(), vectors(200)
    gc.collect()
    gc.disable()
    try:
        before = torch.cuda.memory_allocated()
        kernel[(1,)](x, y, 200)
        assert torch.cuda.memory_allocated() == before
    finally:
        gc.enable()


@on_a_gpu
def test_a_first_call_inside_a_capture_waits_for_a_lock_and_keeps_to_a_sound_default(tuned_at, db, impatient):
    tuned_at(100)
    kernel, (x, y), graph = kernel_of(default={"BLOCK": 256}), vectors(200), torch.cuda.CUDAGraph()
    with locked(db) as other, torch.cuda.graph(graph):
        assert serving.databases().is_locked
        Timer(0.5, other.rollback).start()
        kernel[(1,)](x, y, 200)
    graph.replay()
    assert torch.equal(y, 2 * x)
    assert not serving.databases().is_locked
