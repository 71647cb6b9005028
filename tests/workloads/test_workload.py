"""Workloads: written by hand, recorded, tuned, replayed and compiled."""

import json
import signal
import subprocess
import sys

import pytest
from helpers import GEMM, cli, cli_json, environment, query, run

import tunedb
from tunedb import UsageError
from tunedb.workloads import workload

LINE = '{"op": "gemm", "shape": {"M": [1, "20..70"], "N": 64, "K": 64, "dtype": "bf16"}, "count": 2}'


def to_tune(source):
    return [p["M"] for p in workload.to_tune(workload.entry_of(line, lambda _: GEMM) for line in workload.read(source))]


@pytest.mark.parametrize(
    "text",
    [
        LINE,
        f"\ufeff# decode and prefill\r\n\r\n  {LINE}  \r\n\r\n",
        LINE.replace("[1,", "[1.0,"),
        LINE.replace('"N": 64', '"n": " 64 "').replace("bf16", "torch.bfloat16"),
        '{"op": "gemm", "shape": "M=20..70, N=64, K=64, dtype=BF16"}\n'
        '{"op": "gemm", "shape": "M=1,N=64,K=64,dtype=bf16"}',
    ],
)
def test_a_range_is_tuned_once_in_each_bucket_however_the_file_was_saved(tmp_path, text):
    (tmp_path / "w.jsonl").write_bytes(text.encode())
    assert to_tune(tmp_path / "w.jsonl") == [70, 64, 32, 1]


def test_the_costliest_come_first_and_a_crowded_bucket_keeps_its_most_called():
    counts = {1: 10**6, 2000: 1} | {m: m for m in range(33, 64)}
    lines = [{"op": "gemm", "shape": f"M={m},N=64,K=64,dtype=bf16", "count": count} for m, count in counts.items()]
    assert to_tune(lines) == [1, 63, 62, 61, 60, 2000]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (LINE[:-1], "line 2: Expecting"),
        ("[1, 2]", "line 2: expected an object"),
        (LINE.replace("count", "calls"), "line 2: unknown key 'calls'"),
        (LINE.replace(": 2}", ": NaN}"), "line 2: count=nan"),
        (LINE.replace('"K": 64', '"N": 32'), "line 2: 'N' is given twice"),
        (LINE.replace("20..70", "70..20"), "line 2: M=70..20 is an empty range"),
        (LINE.replace("[1,", "[1.5,"), "line 2: M=1.5 is not a size"),
        (LINE.replace('"N": 64', '"N": []'), "line 2: N is an empty list"),
        (LINE.replace("bf16", "int3"), "line 2: gemm does not take dtype=int3"),
        (LINE.replace('"N": 64', '"N": "1..9999999999"'), "stands for over 1,000,000 problems"),
        ("[" * 100_000, "line 2"),
    ],
)
def test_a_wrong_line_is_named(tmp_path, text, message):
    (tmp_path / "w.jsonl").write_text(f"{LINE}\n{text}\n")
    with pytest.raises(UsageError, match=message):
        to_tune(tmp_path / "w.jsonl")


def test_a_file_in_another_encoding_is_named(tmp_path):
    (tmp_path / "w.jsonl").write_text(LINE, encoding="utf-16")
    with pytest.raises(UsageError, match="not UTF-8"):
        to_tune(tmp_path / "w.jsonl")


SERVER = """
import os, signal, subprocess, sys, torch, toy_ops

def call(n, times):
    for _ in range(times):
        toy_ops.limited(torch.ones(n))

if sys.argv[1:] == ["child"]:
    call(8, 2), call(300, 1)
else:
    call(8, 5)
    if os.fork() == 0:
        call(8, 3), call(50, 4)
        os.kill(os.getpid(), signal.SIGKILL)
    assert os.wait()[1] == signal.SIGKILL
    subprocess.run([sys.executable, __file__, "child"], check=True)
"""


def test_record_counts_every_process_and_the_replay_after_tuning_has_no_miss(tmp_path, db):
    server, recorded = tmp_path / "server.py", tmp_path / "w.jsonl"
    server.write_text(SERVER)
    cli("record", "-o", recorded, "--", sys.executable, server)
    lines = [json.loads(line) for line in recorded.read_text().splitlines()]
    assert [(line["shape"]["n"], line["count"]) for line in lines] == [(8, 10), (50, 4), (300, 1)]
    report = cli_json("tune", "--workload", recorded, "--import", "toy_ops", "--device", "cpu", "--db", db)
    assert [result["shape"]["n"] for result in report["results"]] == [300, 50, 8]
    assert len(query(db, "SELECT * FROM winners WHERE NOT is_bottom")) == 3
    run(server, env={"TUNEDB_DB": db, "TUNEDB_ON_MISS": "error"})


def test_stopping_a_recorded_server_writes_its_workload(tmp_path):
    program = "import time, torch, toy_ops; toy_ops.limited(torch.ones(8)); print(flush=True); time.sleep(60)"
    command = [
        sys.executable,
        "-m",
        "tunedb",
        "record",
        "-o",
        tmp_path / "w.jsonl",
        "--",
        sys.executable,
        "-c",
        program,
    ]
    with subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE) as recorder:
        recorder.stdout.readline()
        recorder.send_signal(signal.SIGTERM)
    assert recorder.returncode == 0
    assert json.loads((tmp_path / "w.jsonl").read_text()) == {"op": "limited", "shape": {"n": 8}, "count": 1}


def test_a_count_may_be_text_as_a_size_may():
    assert [line.count for line in workload.read([json.loads(LINE) | {"count": "32"}])] == [32]


def test_ranges_that_stand_for_weeks_of_tuning_are_refused_before_a_problem_is_made(monkeypatch):
    monkeypatch.setattr(type(GEMM), "problem", None)
    million = {"op": "gemm", "shape": {"M": 1, "N": "1..1000", "K": "1..1000", "dtype": "bfloat16"}}
    with pytest.raises(tunedb.UsageError, match=r"stands for 1,000,000 problems.* N and K"):
        to_tune([million])
    with pytest.raises(tunedb.UsageError, match="takes the job over 100,000"):
        to_tune([{"op": "gemm", "shape": million["shape"] | {"K": k}} for k in range(1, 102)])


def test_a_dry_run_of_many_problems_counts_from_a_sample(db, monkeypatch, caplog):
    from tunedb.tuner import session

    monkeypatch.setattr(session, "ESTIMATE_ALL", 20)
    monkeypatch.setattr(session, "ESTIMATE_SAMPLE", 5)
    shape = {"M": 16, "N": 4096, "K": 4096, "dtype": "bfloat16"}
    one, many = (
        tunedb.tune("linear", shape | {"N": sizes}, db=db, device="cpu", dry_run=True) for sizes in (4096, "4001..4100")
    )
    assert (many.problems, many.candidates, many.timed) == (100, 100 * one.candidates, 100 * one.timed)
    assert "a sample of 5 problems" in caplog.text
    with pytest.raises(tunedb.UsageError, match="takes the job over"):
        tunedb.tune("linear", shape | {"N": "1..1000", "K": "1..1000"}, db=db, dry_run=True)


def test_a_recording_of_nothing_leaves_the_old_workload(tmp_path):
    (tmp_path / "w.jsonl").write_text(LINE)
    assert "called no tunedb op" in cli("record", "-o", tmp_path / "w.jsonl", "--", "true", expect=1).stderr
    assert "cannot run no-such" in cli("record", "-o", tmp_path / "w.jsonl", "--", "no-such", expect=2).stderr
    assert (tmp_path / "w.jsonl").read_text() == LINE


@pytest.mark.triton
def test_compile_builds_with_no_gpu_every_binary_that_the_ranges_reach(tmp_path):
    (tmp_path / "w.jsonl").write_text('{"op": "linear", "shape": "M=1..200,N=1024,K=1536,dtype=bf16"}')
    words = ["compile", "--gpu", "H100", "--workload", tmp_path / "w.jsonl", "-o", tmp_path / "built"]
    built = cli_json(*words, env={"CUDA_VISIBLE_DEVICES": ""})
    assert built["compiled"] == built["binaries"] > 4
    (tmp_path / "built").rename(tmp_path / "image")
    program = """if True:
        import torch, tunedb
        from tunedb.core.shapes import problem_of
        from tunedb_kernels.gemm.linear import op
        from tunedb.lookup.catalog import Catalog
        database = Catalog()
        target, reached = database.target("H100"), set()
        for m in range(1, 201):
            problem = problem_of(op.spec, f"M={m},N=1024,K=1536,dtype=bf16")
            candidate = next(database.offers(problem, target)).candidate
            reached.update(op.plan(candidate, problem, target, op.inputs(problem, torch.device("meta"))).binaries)
        print(len(reached), all(binary.is_compiled() for binary in reached))
    """
    assert run("-c", program, env={"TRITON_CACHE_DIR": tmp_path / "image"}).stdout == f"{built['binaries']} True\n"


def test_a_workload_saved_as_one_json_array_is_read(tmp_path):
    lines = [{"op": "linear", "shape": "M=1,N=8,K=8,dtype=bf16", "count": count} for count in (1, 2)]
    (file := tmp_path / "w.json").write_text(json.dumps(lines, indent=2))
    assert [(line.op, line.count) for line in workload.read(file)] == [("linear", 1), ("linear", 2)]
    file.write_text(json.dumps(lines, indent=2)[:-9])
    with pytest.raises(UsageError, match="begins as a JSON array, but is not one"):
        workload.read(file)
