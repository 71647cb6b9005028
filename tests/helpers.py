"""Databases with made-up times, and real subprocesses."""

import itertools
import json
import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
import warm
from packaging.version import Version

import tunedb
from tunedb.core.hardware import installed
from tunedb.core.records import BackendSpec, Candidate, Measurement, OpSpec, Run, Target
from tunedb.core.shapes import problem_of
from tunedb.store.writer import Writer

TESTS = Path(__file__).parent
H100 = Target("H100 SXM", "sm_90", 132, 232448, "580.1.4", "CUDA 13.0", "3.6.0", "2.11.0")
VENDOR = Candidate("vendor")
GEMM = OpSpec(
    "gemm",
    {"M": "pow2", "N": "exact", "K": "exact"},
    {"dtype": ["bfloat16", "float16"], "bias": [False, True]},
    {"bias": False},
    {"vendor": BackendSpec(vendor=True), "tiled": BackendSpec(tiles={"M": "BLOCK"})},
    {"cuda": VENDOR, "cpu": VENDOR},
)
needs_interpreter = pytest.mark.skipif(
    installed("triton").startswith("3.6") and Version(installed("numpy")) >= Version("2.4"),
    reason="Triton 3.6's interpreter fails on NumPy 2.4",
)
_runs = itertools.count()


def tiled(block):
    return Candidate.of("tiled", {"BLOCK": block})


def shape(m, n=64, k=64, dtype="bfloat16", **traits):
    return {"M": m, "N": n, "K": k, "dtype": dtype, **traits}


def new_run():
    number = next(_runs)
    return Run(f"{os.getpid()}-{number}", f"2026-01-01T00:00:00.{number:06}+00:00", "0", "made up")


def store(path, where, times, *, spec=GEMM, target=H100, sources=None, run=None, **flags):
    """One finished tuning. Each value of `times` is a time, or a dict of a measurement's columns."""
    run = run or new_run()
    rows = [
        Measurement(
            candidate,
            (sources or {}).get(candidate.backend, "source"),
            run,
            **{"stage": "final", "samples": 16} | (time if isinstance(time, dict) else {"time_us": time}),
        )
        for candidate, time in times.items()
    ]
    with Writer(path) as writer:
        writer.declare(spec)
        default = spec.defaults.get(target.device)
        writer.add(problem_of(spec, where), target, run, rows, finished=True, default=default, **flags)


def query(path, sql, *parameters):
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.row_factory = sqlite3.Row
        return [dict(row) for row in connection.execute(sql, parameters)]


def environment(**extra):
    """A PYTHONPATH among the extras goes before the tests' folder and this process's own, which may hold tunedb."""
    paths = filter(None, [extra.pop("PYTHONPATH", None), TESTS, os.environ.get("PYTHONPATH")])
    extra["PYTHONPATH"] = os.pathsep.join(map(str, paths))
    return os.environ | {name: str(value) for name, value in extra.items()}


def run(*words, expect=0, env=None, cwd=None, cold=False, **options):
    """A `cold` process starts from nothing, for the tests of which that is the point."""
    words, env = [*map(str, words)], environment(**dict(env or {}))
    if "preexec_fn" in options:  # under a limit on the size of files, Python would leave bytecode that is cut short
        env["PYTHONDONTWRITEBYTECODE"] = "1"
    if cold or options:
        done = subprocess.run([sys.executable, *words], capture_output=True, text=True, env=env, cwd=cwd, **options)
    else:
        done = warm.run(words, env, cwd)
    assert done.returncode == expect, done.stdout + done.stderr
    return done


def cli(*words, **options):
    done = run("-m", "tunedb", *words, **options)
    assert "Traceback" not in done.stderr
    return done


def cli_json(*words, **options):
    return json.loads(cli(*words, "--json", **options).stdout)


def store_for(op, path, where, times, device="cpu", **changes):
    """A tuning of a real op on this machine, or on one that differs from it by `changes`."""
    from tunedb.runtime import devices

    target = replace(devices.target_of(devices.pick(device)), **changes)
    store(path, where, times, spec=op.spec, target=target, sources={name: op.source(name) for name in op.backends})


def served(op):
    """The op's counters that are not zero."""
    return {name: count for name, count in tunedb.stats()[op].items() if count and name != "compiles"}


def on_loopback(folder):
    """Ray asks cloud metadata services where it runs, unless the home folder holds a cluster's config.

    It also lowers its workers' priority, so far that the tests beside these would starve them.
    """
    (folder / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    quiet = {"HOME": folder, "RAY_USAGE_STATS_ENABLED": 0, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 0}
    return quiet | {"RAY_worker_niceness": 0}
