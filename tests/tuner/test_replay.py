"""Recording kernels' calls, and tuning them without their program: on the GPU, or else under Triton's interpreter."""

import json
import shutil
import sys

import pytest
import torch
import triton
import triton.language as tl
from helpers import TESTS, cli, cli_json, on_loopback, query, run
from plain_kernels import DEVICE, blocks, configs, scale, vectors

import tunedb
from tunedb.core import settings
from tunedb.dropin.replay import loader, values
from tunedb.tuner.measure.replay_case import cases_of
from tunedb.workloads import replay_folder

pytestmark = [pytest.mark.gpu, pytest.mark.interpretable]

# It has no guard around its own work, and leaves a mark each time that it runs.
TRAINING = """
import sys, torch, triton, triton.language as tl
from pathlib import Path
from plain_kernels import *
from triton.tools.tensor_descriptor import TensorDescriptor
import tunedb

with Path(sys.argv[1]).open("a") as marks:
    marks.write("ran ")
FACTOR = tl.constexpr(3)

@triton.jit
def tripled(x):
    return x * FACTOR

@triton.heuristics({"SHIFT": lambda named: named["n"] % 7})
@triton.autotune(configs(16, 32, 64), ["n"])
@triton.heuristics({"EVEN": lambda named: named["n"] % named["BLOCK"] == 0})
@triton.jit
def own(x, y, n, absent, STEP: tl.constexpr, KIND: tl.constexpr,
        SHIFT: tl.constexpr, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = places >= 0 if EVEN else places < n
    tl.store(y + places, STEP(tl.load(x + places, inside).to(KIND)) + SHIFT, inside)

losing = [{"BLOCK": b, "LOST": lost} for b, lost in ((16, 1), (32, 1), (64, 0))]

@tunedb.autotune(losing, ["n"], reference=lambda a: {"y": a["x"]})
@triton.jit
def copied(x, y, n, BLOCK: tl.constexpr, LOST: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + places, tl.load(x + places, places < n), places < n - LOST)

def shaped(named):
    named["source"].block_shape = [named["BLOCK"]]

faults = [(16, "half"), (32, ""), (64, ""), (16, "illegal address"), (128, ""), (16, "past the end")]
faulty = triton.autotune([triton.Config({"BLOCK": b, "FAULT": fault}) for b, fault in faults], ["n"])(scale)
summed = triton.autotune(configs(16, 32, pre_hook=lambda named: named["y"].zero_()), ["n"])(accumulate)

x, y = vectors(96)
own[blocks(96)](x, y, 96, None, STEP=tripled, KIND=tl.float32)
assert torch.equal(y, 3 * x + 5)
copied[blocks(96)](*vectors(96), 96)
faulty[blocks(50)](*vectors(50), 50)
summed[blocks(96)](x, y, 96)
assert torch.equal(y, x)
x, y = vectors(64)
kernel = triton.autotune(configs(16, 32, pre_hook=shaped), ["n"])(described)
kernel[blocks(64)](TensorDescriptor.from_tensor(x, [8]), y, 64)
assert torch.equal(y, 2 * x)
"""
KERNELS = ["accumulate", "copied", "described", "own", "scale"]


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    home = tmp_path_factory.mktemp("recording")
    (home / "train.py").write_text(TRAINING)
    command = [sys.executable, home / "train.py", home / "marks"]
    said = cli(
        "record", "--patch-triton", "--replay", home / "first", "--", *command, env={"XDG_DATA_HOME": home}
    ).stderr
    assert "5 calls of kernels can be replayed" in said
    return (home / "first").rename(home / "moved"), command


@pytest.fixture
def record(tmp_path, monkeypatch):
    """Gives the calls that a function of this process makes, as they are saved."""

    def recorded(function):
        with replay_folder.drafting(folder := tmp_path / "replay", force=False) as draft:
            monkeypatch.setenv(settings.REPLAY, str(draft))
            tunedb.configure()
            function()
            monkeypatch.delenv(settings.REPLAY)
            tunedb.configure()
            (draft / "workload.jsonl").touch()
        return [replay_folder.Recorded(folder, json.loads(file.read_text())) for file in folder.glob("calls/*")]

    return recorded


def failures(db):
    rows = query(db, "SELECT DISTINCT op, config, failure FROM timings WHERE failure NOT NULL")
    return sorted((row["op"].partition(".")[0], *json.loads(row["config"]).values(), row["failure"]) for row in rows)


def test_a_recording_is_tuned_checked_and_served_without_its_program(recording, db):
    folder, command = recording
    report = cli_json("tune", "--replay", folder, "--db", db)
    assert sorted(result["op"].partition(".")[0] for result in report["results"]) == KERNELS
    assert report["timed"] == report["candidates"] == 16
    assert [(row[0], row[2], row[-1]) for row in failures(db)] == [
        ("copied", 1, "wrong"),  # a majority, which its reference overrules
        ("copied", 1, "wrong"),
        ("scale", "half", "wrong"),  # the default, which the others outvote
        ("scale", "illegal address", "crash"),
        ("scale", "past the end", "overrun"),
    ]
    assert cli_json("tune", "--replay", folder, "--db", db)["timed"] == 0
    verified = cli_json("verify", "--replay", folder, "--db", db, "--threshold", 1000)
    assert [row["status"] for row in verified] == ["ok"] * 5
    warm = f"import tunedb; print(tunedb.warmup({str(folder)!r})['binaries'])"
    strict = {"TUNEDB_DB": db, "TUNEDB_ON_MISS": "error"}
    assert int(run("-c", warm, env=strict).stdout) == (0 if DEVICE == "cpu" else 5)
    assert "is not tuned" in run("-c", warm, env={"TUNEDB_ON_MISS": "error"}, expect=1).stderr
    assert command[-1].read_text() == "ran "
    assert (
        "Tried 0 of 16" in cli("tune", "--patch-triton", "--db", db, "--", *command[:-1], db.with_name("marks")).stdout
    )


def test_shards_and_a_budget_split_a_recording_and_a_name_narrows_it(recording, db):
    options = {"replay": recording[0], "db": db}
    counts = [tunedb.tune(**options, shard=(part, 2), dry_run=True).problems for part in (0, 1)]
    assert sorted(counts) == [2, 3]
    [result] = tunedb.tune("own", **options).results
    assert result.op.startswith("own.")
    assert len(tunedb.tune(["copied", "described"], **options, budget=1e-3).results) == 1
    assert tunedb.tune(["copied", "described"], **options, budget="1h").timed in (2, 3)


@pytest.mark.release
def test_a_cluster_of_its_own_is_sent_the_calls_their_code_and_a_budget(recording, db, tmp_path):
    pytest.importorskip("ray")
    words = "tune", "own", "copied", "--replay", recording[0], "--db", db, "--ray", "local", "--budget", "1h"
    assert cli_json(*words, env=on_loopback(tmp_path))["timed"] == 6
    assert [row[-1] for row in failures(db)] == ["wrong", "wrong"]


def test_a_call_travels_with_its_own_files_and_none_of_the_users(recording, tmp_path):
    folder = shutil.copytree(recording[0], tmp_path / "copy")
    (folder / "code/private.py").touch()
    [case] = cases_of(replay_folder.read(folder, ["own"])[1])
    (node := tmp_path / "node").mkdir()
    assert case.packed()(node).problem == case.problem
    assert [file.name[:6] for file in sorted(node.glob("code/*"))] == ["plain_", "script"]


def test_a_kernel_that_was_edited_since_is_reported_and_not_tuned(recording, db, tmp_path, caplog):
    folder = shutil.copytree(recording[0], tmp_path / "edited")
    [script] = folder.glob("code/script_*.py")
    script.write_text(script.read_text().replace("+ SHIFT", "- SHIFT"))
    with pytest.raises(tunedb.TunedbError, match="none of the folder's calls"):
        tunedb.tune("own", replay=folder, db=db)
    assert "its code has changed since it was recorded" in caplog.text


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: data[:-1] + bytes([data[-1] ^ 1])])
def test_damaged_data_is_named(recording, db, tmp_path, caplog, damage):
    folder = shutil.copytree(recording[0], tmp_path / "damaged")
    for file in folder.glob("data/*"):
        file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(tunedb.TunedbError, match="none of the folder's calls"):
        tunedb.tune("own", replay=folder, db=db)
    assert "is damaged" in caplog.text


def launch(kernel=scale, hook=None, x=None, n=50, **options):
    ours, y = vectors(n)
    tunedb.autotune(configs(16, 32, pre_hook=hook), ["n"], **options)(kernel)[blocks(n)](ours if x is None else x, y, n)
    return y


def local_kernel():
    import triton

    return triton.jit(scale.fn)


def added_to(named):
    named["y"] += 1


def launch_on_a_table():
    pointee = torch.empty(2**26, device=DEVICE)  # so large that it is mapped apart from the heap
    return launch(x=torch.full((50,), pointee.data_ptr(), device=DEVICE))


@triton.jit
def fills_through_a_table(table, BLOCK: tl.constexpr):
    pointee = tl.load(table.to(tl.pointer_type(tl.int64))).to(tl.pointer_type(tl.float32))
    tl.store(pointee + tl.arange(0, BLOCK), 1.0)


def launch_through_a_table(dtype):
    pointee = torch.zeros(32, device=DEVICE)  # on a CPU it is in the heap, which some builds of Python have low
    table = torch.tensor([pointee.data_ptr()], device=DEVICE).view(dtype)
    tunedb.autotune(configs(16, 32), [])(fills_through_a_table)[(1,)](table)
    assert pointee[:16].eq(1).all()


@triton.jit
def fills_at_an_address(addresses, BLOCK: tl.constexpr):
    tl.store(addresses[0][0].to(tl.int64).to(tl.pointer_type(tl.float32)) + tl.arange(0, BLOCK), 1.0)


def launch_at_an_address():
    pointee = torch.zeros(32, device=DEVICE)
    tunedb.autotune(configs(16, 32), [])(fills_at_an_address)[(1,)](((pointee.data_ptr(),),))
    assert pointee[:16].eq(1).all()


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda: launch(local_kernel()), "not defined at the top level"),
        (lambda: launch(hook=added_to), "a `pre_hook` writes to a tensor"),
        (lambda: launch(reference=lambda named: {}), "`reference` is not defined at the top level"),
        (launch_on_a_table, "table of pointers"),
        (lambda: launch_through_a_table(torch.int64), "table of pointers"),
        (lambda: launch_through_a_table(torch.uint8), "table of pointers"),
        (launch_at_an_address, "an address as a number"),
    ],
)
def test_what_cannot_be_replayed_says_why_and_the_program_goes_on(record, caplog, call, reason):
    [recorded] = record(call)
    assert replay_folder.read(recorded.folder) == ([], [])
    assert reason in caplog.text
    assert "tunedb tune -- COMMAND" in caplog.text


def test_a_kernel_with_a_do_bench_of_its_own_is_replayed_on_our_clock_and_says_so(record, db, caplog):
    [recorded] = record(lambda: launch(do_bench=pytest.fail, reset_to_zero=["y"], restore_value=["x"]))
    report = tunedb.tune(replay=recorded.folder, db=db)
    assert (report.timed, report.results[0].failed) == (2, 0)
    assert "1 of the calls have a `do_bench` of their own" in caplog.text


def test_one_call_stands_for_its_bucket_and_recording_changes_no_result(record):
    results = []
    recorded = record(lambda: results.extend(launch(n=n, buckets={"n": "pow2"}) for n in (50, 60, 70)))
    assert sorted(call.entry["shape"]["n"] for call in recorded) == [50, 70]
    assert all(torch.equal(y, 2 * vectors(len(y))[0]) for y in results)


def test_views_keep_their_layout_and_a_large_storage_is_sampled(record, monkeypatch):
    monkeypatch.setattr(values, "WHOLE_BYTES", 1 << 10)
    monkeypatch.setattr(values, "SAMPLE_BYTES", 1 << 8)
    pool = torch.randn(10_001, device=DEVICE)
    kernel = tunedb.autotune(configs(16, 32), ["n"])(scale)
    kept = pool.clone()
    [recorded] = record(lambda: kernel[blocks(50)](pool[1:51], pool[9000::2], 50, factor=float("inf")))
    assert sum(file.stat().st_size for file in recorded.folder.glob("data/*")) == 1 << 8
    call = loader.load(recorded, torch.device(DEVICE))
    x, y, n = call.args
    assert (y.data_ptr() - x.data_ptr(), y.stride(), y.shape, x.data_ptr() % 16) == (4 * 8999, (2,), (501,), 4)
    assert torch.equal(x, kept[1:51])
    assert (n, call.keywords) == (50, {"factor": float("inf")})


def test_indices_are_never_sampled_and_the_folder_has_a_limit(record, monkeypatch):
    monkeypatch.setattr(values, "WHOLE_BYTES", 0)
    monkeypatch.setattr(values, "SAMPLE_BYTES", 16)
    monkeypatch.setattr(values, "MAX_BYTES", 6000)
    indices = [torch.randperm(n, dtype=torch.int32, device=DEVICE) for n in (1000, 1001)]
    first, second = sorted(
        record(lambda: [launch(x=x, n=len(x)) for x in indices]), key=lambda c: c.entry["shape"]["n"]
    )
    assert torch.equal(loader.load(first, torch.device(DEVICE)).args[0], indices[0])
    assert "do not fit in the folder" in second.entry["reason"]


def test_a_folder_of_the_first_version_still_tunes(db):
    [result] = tunedb.tune(replay=TESTS / "replay-1", db=db).results
    assert (result.shape, result.failed) == ({"n": 50, "dtype": "float32"}, 0)
