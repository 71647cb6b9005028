"""What the tests of `tunedb.autotune` share."""

import importlib.util
import sys

import pytest
import triton
from helpers import query
from plain_kernels import DEVICE

import tunedb
from tunedb.dropin.launcher import Launcher

marks = [pytest.mark.gpu, pytest.mark.interpretable, pytest.mark.triton]
on_a_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="the interpreter compiles nothing")
GPU = [] if DEVICE == "cuda" else ["--gpu", "interpreter"]


def preferring(cost=lambda meta: -meta["BLOCK"]):
    """A grid, and a `do_bench` whose times follow the config that the grid last saw."""
    seen = {}

    def grid(meta):
        seen.update(meta)
        return (triton.cdiv(meta["n"], meta["BLOCK"]),)

    def do_bench(call, quantiles):
        call()
        return [1.1 ** (cost(seen) / 16)] * len(quantiles)

    return grid, do_bench


def allow_tracing(monkeypatch):
    """Tracing needs no GPU, but Dynamo and the kernel each look for one."""
    if DEVICE == "cpu":
        monkeypatch.setattr("torch.utils._triton.has_triton", lambda **_: True)
        monkeypatch.setattr(Launcher, "current_device", lambda self: lambda: -1)


def counts():
    [found] = tunedb.stats().values()
    return {name: count for name, count in found.items() if count and name != "compiles"}


def failures(db):
    rows = query(db, "SELECT json_extract(config, '$.FAULT') AS fault, failure FROM timings WHERE failure NOT NULL")
    return {row["fault"]: row["failure"] for row in rows}


def faulty(*faults):
    return [triton.Config({"BLOCK": 16 << place % 3, "FAULT": fault}) for place, fault in enumerate(faults)]


SOURCE = """
import triton, triton.language as tl, tunedb
{padding}
@triton.jit
def helper(value):
    return value * {factor}

@tunedb.autotune(tunedb.space(BLOCK=[16, 32]), ["n"], name={name})
@triton.jit
def kernel(x, y, n, BLOCK: tl.constexpr):
    {local} = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + {local}, helper(tl.load(x + {local}, {local} < n)) + {term}, {local} < n)
"""


def load(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
