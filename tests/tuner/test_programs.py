"""Tuning whole programs, in real processes. Their kernels run on the GPU, or else under Triton's interpreter."""

import json
import shutil
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
from helpers import TESTS, cli, cli_json, needs_interpreter, query, run

import tunedb

INTERPRET = {"TRITON_INTERPRET": 1}


@pytest.fixture(params=[pytest.param(INTERPRET, marks=needs_interpreter), pytest.param({}, marks=pytest.mark.gpu)])
def env(request):
    return request.param


def program(tmp_path, text, name="program.py"):
    header = "import json, os, sys, time, torch, triton\nfrom plain_kernels import *\n"
    (tmp_path / name).write_text(header + textwrap.dedent(text))
    return [sys.executable, tmp_path / name]


def test_the_example_kernel_is_tuned_once_and_shipped_in_a_package(env, db, tmp_path):
    example = TESTS.parent / "examples/row_sums.py"
    report = json.loads(cli("tune", "--db", db, "--json", "--", sys.executable, example, env=env).stdout)
    assert ([r["shape"]["columns"] for r in report["results"]], report["timed"]) == ([200, 3000], 8)
    assert "Tried 0 of 8" in cli("tune", "--db", db, "--", sys.executable, example, env=env).stdout

    for folder in ("tuned", "tuned-1.dist-info"):
        (tmp_path / folder).mkdir()
    (tmp_path / "tuned-1.dist-info/entry_points.txt").write_text("[tunedb.databases]\ntuned = tuned\n")
    db.rename(tmp_path / "tuned/any.db")
    moved = shutil.copy(example, tmp_path / "moved.py")
    assert "'exact': 2" in run(moved, env=env | {"TUNEDB_ON_MISS": "error"}).stdout


def test_a_configs_pre_hook_runs_in_a_new_process_of_a_patched_program(env, db, tmp_path):
    command = program(
        tmp_path,
        """
        kernel = triton.autotune(configs(16, 32, pre_hook=lambda named: named["y"].zero_()), ["n"])(accumulate)
        x, y = vectors(50, fill=9.0)
        kernel[blocks(50)](x, y, 50)
        assert torch.equal(x, y) and os.environ["THEIR_SITECUSTOMIZE"]
        """,
    )
    (tmp_path / "sitecustomize.py").write_text("import os; os.environ['THEIR_SITECUSTOMIZE'] = 'ran'")
    env = env | {"PYTHONPATH": tmp_path}
    cli("tune", "--patch-triton", "--db", db, "--", *command, env=env, cold=True)
    out = tmp_path / "w.jsonl"
    cli("record", "--patch-triton", "-o", out, "--", *command, env=env | {"TUNEDB_DB": db, "TUNEDB_ON_MISS": "error"})
    assert json.loads(out.read_text())["shape"] == {"n": 50, "dtype": "float32"}
    assert "tunedb tune -- COMMAND" in cli("tune", "--workload", out, expect=2).stderr


def test_candidates_that_kill_or_hang_the_program_are_recorded_and_passed(env, db, tmp_path):
    command = program(
        tmp_path,
        """
        import tunedb
        def test_it():
            hang = lambda named: named["y"] is not y and hang.calls.append(1) or len(hang.calls) > 1 and time.sleep(99)
            hang.calls = []
            deadly = [triton.Config({"BLOCK": 16, "FAULT": "illegal address"}), *configs(128, pre_hook=hang)]
            kernel = tunedb.autotune([*deadly, *configs(32, 64)], ["n"])(scale)
            x, y = vectors(50)
            kernel[blocks(50)](x, y, 50)
            assert torch.equal(y, 2 * x)
        """,
        "test_it.py",
    )
    words = ["--timeout", 4, "--retune", "--db", db, "--", sys.executable, "-m", "pytest", "-q", command[1]]
    assert cli("tune", *words, env=env, cwd=tmp_path).stderr.count("again, to carry on") == 2
    rows = query(db, "SELECT DISTINCT json_extract(config, '$.BLOCK') AS block, failure FROM timings")
    assert {row["block"]: row["failure"] for row in rows} == {16: "crash", 128: "timeout", 32: None, 64: None}


def test_a_programs_ops_are_tuned_too_and_its_failure_is_reported(db, tmp_path):
    command = program(
        tmp_path,
        """
        import toy_ops, tunedb_kernels
        toy_ops.limited(torch.ones(8))
        tunedb_kernels.linear(torch.ones(2, 8), torch.ones(4, 8))
        sys.exit(3)
        """,
    )
    words = ["--db", db, "--", *command]
    done = cli("tune", *words, env={"TUNEDB_ON_MISS": "error", "CUDA_VISIBLE_DEVICES": ""}, expect=1)
    assert "ended with status 3" in done.stderr
    assert [row["op"] for row in cli_json("list", "--db", db)] == ["limited", "linear"]


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["--", sys.executable, "-c", "pass"], 1, "add --patch-triton"),
        (["--", sys.executable, "-c", "exit(3)"], 1, "status 3 and called nothing to tune\n"),
        (["--", "no-such-program"], 2, "cannot run no-such-program"),
        (["--"], 2, "give a program"),
        (["linear", "--", "true"], 2, "give it no op"),
        (["--patch-triton"], 2, "is for a program"),
    ],
)
def test_a_wrong_call_is_explained(words, status, message):
    assert message in cli("tune", *words, expect=status).stderr


@pytest.mark.triton
def test_a_program_that_patches_by_itself_can_be_run_patched():
    code = "import tunedb; tunedb.patch_triton().undo(); from triton.runtime import Autotuner as A; "
    code += "print(A.__init__.__wrapped__)"
    assert "Autotuner.__init__" in cli("tune", "--patch-triton", "--", sys.executable, "-c", code, expect=1).stdout


def test_importing_tunedb_patches_nothing():
    assert tunedb.autotune and tunedb.patch_triton
    assert triton.runtime.Autotuner.__init__.__code__.co_filename.endswith("autotuner.py")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"key": "n"}, "must be a list"),
        ({"buckets": {"m": "pow2"}}, "give a key"),
        ({"buckets": {"n": [8, 4]}}, "rising list"),
        ({"default": {"BLOCK": 3}}, "not one of the configs"),
        ({"configs": [16]}, "triton.Config or a dict"),
        ({"tolerance": torch.nan}, "0 or more"),
        ({"name": "a/b"}, "only letters"),
        ({}, "goes above @triton.jit"),
    ],
)
def test_a_wrong_decorator_is_explained(options, message):
    with pytest.raises(tunedb.UsageError, match=message):
        tunedb.autotune(**{"configs": [{"BLOCK": 16}], "key": ["n"]} | options)(lambda: None)


LIBRARY = """
seen = {}
def do_bench(call, quantiles):
    call()
    time.sleep(float(os.environ.get("DAWDLE", 0)))
    return [COST * (1 if seen["BLOCK"] == int(os.environ.get("FASTEST", 32)) else 2)] * 3

COST = 1.0
@triton.autotune([*configs(16, 64), triton.Config({"BLOCK": 32, "FAULT": "slightly off"})], ["n"], do_bench=do_bench)
@triton.jit
def kernel(x, y, n, BLOCK: tl.constexpr, FAULT: tl.constexpr = ""):
    scale(x, y, n, 2.0, BLOCK, FAULT)

def chosen(n):
    kernel[lambda meta: seen.update(meta) or (triton.cdiv(n, meta["BLOCK"]),)](*vectors(n), n)
    return kernel.best_config.kwargs["BLOCK"]
"""


def test_the_command_line_overrules_a_check_and_tries_its_rejects_again(env, db, tmp_path):
    words = ["--patch-triton", "--db", db, "--", *program(tmp_path, LIBRARY + "chosen(50)")]
    assert "Failed candidates: 1" in cli("tune", *words, env=env).stdout
    for tried in (3, 0):
        done = cli("tune", "--tolerance", "kernel=2%", "--no-check", "kernal", *words, env=env)
        assert f"Tried {tried} of 3" in done.stdout and "Failed" not in done.stdout
        assert "cannot overrule the check of kernal: the kernels are kernel" in done.stderr
    assert "Tried 0 of 3" in cli("tune", *words, env=env).stdout
    assert cli_json("list", "--db", db)[0]["config"]["BLOCK"] == 32


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--tolerance", "0.02"], "a kernel and a number"),
        (["--tolerance", "k=-1"], "a number from 0"),
        (["--ignore", "k"], "a kernel and its arguments"),
        (["linear", "--no-check", "linear"], "only a kernel's check"),
    ],
)
def test_a_wrong_overrule_is_explained(words, message):
    assert message in cli("tune", *words, expect=2).stderr


@pytest.mark.parametrize("policy", [{}, {"TUNEDB_ON_MISS": "tune"}])
def test_ranks_that_tune_at_once_end_on_one_config(env, db, tmp_path, policy):
    meet = f"""
from pathlib import Path
Path({str(tmp_path)!r}, os.environ["FASTEST"] + ".ready").touch()
while len([*Path({str(tmp_path)!r}).glob("*.ready")]) < 2: time.sleep(0.01)
print(chosen(50), chosen(70))
"""
    _, script = program(tmp_path, "import tunedb; tunedb.patch_triton(); tunedb.autotune\n" + LIBRARY + meet)
    env = env | policy | {"TUNEDB_DB": db, "DAWDLE": 0.05}
    with ThreadPoolExecutor() as ranks:
        first, second = ranks.map(lambda fastest: run(script, env=env | {"FASTEST": fastest}).stdout, (16, 64))
    assert first == second


def test_an_edited_kernel_is_compared_with_its_earlier_self_which_can_then_be_dropped(env, db, tmp_path):
    def tuned(factor, name="program.py"):
        text = LIBRARY.replace("2.0, BLOCK", f"{factor}, BLOCK") + "chosen(50)"
        cli("tune", "--patch-triton", "--db", db, "--", *program(tmp_path, text, name), env=env)

    def ops():
        return {row["op"] for row in cli_json("list", "--db", db)}

    tuned(2.0)
    original, before = ops(), shutil.copy(db, tmp_path / "before.db")
    tuned(3.0)
    [edited] = ops() - original
    for path, time_us in ((before, 10), (db, 20)):
        query(path, "UPDATE measurements SET time_us = ?, spread_us = 0, samples = 16 WHERE failure IS NULL", time_us)
    [change] = cli_json("diff", before, db, "--op", "kernel", "--fail-on-regression", expect=1)
    assert (change["change"], change["op"], change["ratio"]) == ("slower", edited, 2)
    assert cli_json("list", "kernel", "--db", db)[0]["op"] == edited
    assert "prune --stale" in cli("doctor", "--db", db).stdout

    tuned(2.0)  # the edit is undone
    tuned(4.0, "namesake.py")
    kept = ops() - {edited}
    assert cli_json("prune", "--stale", "--db", db)["stale"]
    assert ops() == kept and len(kept) == 2
    assert "prune --stale" not in cli("doctor", "--db", db).stdout


def test_a_program_that_is_stopped_while_it_tunes_says_so_and_blames_no_candidate(env, db, tmp_path):
    command = program(
        tmp_path,
        """
        import signal, tunedb
        def stop(call, quantiles):
            os.kill(os.getppid(), signal.SIGTERM)
            time.sleep(30)
        tunedb.autotune(configs(16, 32), ["n"], do_bench=stop)(scale)[blocks(50)](*vectors(50), 50)
        """,
    )
    done = cli("tune", "--db", db, "--", *command, env=env, expect=1, cold=True)
    assert "interrupted; what was finished is saved" in done.stderr
    assert not query(db, "SELECT * FROM measurements")
