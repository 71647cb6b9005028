"""Ops that double a vector on the CPU, with candidates that are slow or broken on purpose."""

import ctypes
import itertools
import os
import time
from pathlib import Path

import torch

import tunedb


def declare(name, **options):
    @tunedb.op(
        f"toy::{name}",
        sizes={"n": "pow2"},
        traits={"dtype": ["float32", "float64"]},
        trait_defaults={"dtype": "float32"},
        problem=lambda x: {"n": x.numel(), "dtype": str(x.dtype).removeprefix("torch.")},
        inputs=lambda problem, device: [
            torch.randn(problem["n"], dtype=getattr(torch, problem["dtype"]), device=device)
        ],
        **options,
    )
    def double(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    return double


launches = itertools.count(1)


def work(x, y, ms=0, fault=None):
    if log := os.environ.get("TOY_LOG"):
        with Path(log).open("a") as file:
            print(ms, file=file)
    time.sleep(ms / 1000)
    torch.mul(x, 2, out=y)
    if fault == "past the end":
        y.as_strided((1,), (1,), y.storage_offset() + y.numel()).zero_()
    elif fault == "before the start":
        y.as_strided((1,), (1,), y.storage_offset() - 1).zero_()
    elif fault == "into the input":
        x[0] += 1
    elif fault == "slightly off":
        y *= 1.001
    elif fault == "one in ten" and next(launches) % 10 == 0:
        y[3] += 1
    elif fault == "raises":
        raise ValueError("no such file: /home/someone/secret/weights.bin")
    elif fault == "illegal address":
        ctypes.string_at(0)
    elif fault == "hangs":
        time.sleep(600)
    elif fault == "dies in the final" and next(launches) > 40:
        os.abort()


def build(plan, config, x):
    y = plan.empty(x.shape, x.dtype)
    if config.get("fault") == "half":
        plan.call(work, x[: len(x) // 2], y[: len(x) // 2])
    else:
        plan.call(work, x, y, **config)
    return y


def with_candidates(name, default_ms, configs, **options):
    op = declare(name)
    op.backend("stock", configs=[{"ms": default_ms}], devices=["cpu"], default=True, vendor=True)(build)
    op.backend("tuned", configs=configs, devices=["cpu"], **options)(build)
    return op


WRONG = ["half", "past the end", "before the start", "into the input", "slightly off", "one in ten", "raises"]
faulty = with_candidates("faulty", 6, [*({"fault": fault} for fault in WRONG), {"ms": 2}])
fatal = with_candidates("fatal", 6, [{"fault": "illegal address"}, {"fault": "hangs"}, {"ms": 2}])
treacherous = with_candidates("treacherous", 6, [{"fault": "dies in the final"}, {"ms": 2}])
growing = with_candidates("growing", 9, [{"ms": int(ms)} for ms in os.environ.get("TOY_SPACE", "4,20").split(",")])
lengthy = with_candidates("lengthy", 2, [{"ms": ms} for ms in [3, *range(31, 50)]])
wide = with_candidates("wide", 1, [{"ms": 3 + step / 100} for step in range(30)])
limited = with_candidates(
    "limited", 0, [{"ms": 0.01}, {"ms": 0.02}], constraint=lambda p, config, _: config["ms"] > 0.01 or p["n"] % 2 == 0
)
hopeless = declare("hopeless")
hopeless.backend("tuned", configs=[{"fault": "slightly off"}], devices=["cpu"])(build)
