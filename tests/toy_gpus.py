"""Ops for machines with several make-believe GPUs, which are all the CPU under other names.

`TOY_GPUS` lists the models that a machine has. Each launch is logged to `TOY_LOG` with its problem and its process.
"""

import os
import time
from pathlib import Path

import torch

from tunedb import op, space
from tunedb.core.records import Target
from tunedb.runtime import devices

if models := [*filter(None, os.environ.get("TOY_GPUS", "").split(","))]:
    chosen = []
    torch.set_num_threads(1)  # they all share the cores

    def pick(name):
        chosen.append(model := models[int(name.partition(":")[2] or 0) if name else 0])
        if model == "broken":
            raise RuntimeError("this GPU has fallen off the bus")
        return torch.device("cpu")

    devices.gpus = lambda: ["cpu", *(f"toy:{index}" for index in range(1, len(models)))]
    devices.pick, devices.target_of = pick, lambda device: Target(f"CPU {chosen[-1]}")


def work(x, y, ms):
    if log := os.environ.get("TOY_LOG"):
        with Path(log).open("a") as file:
            print(len(x), os.getpid(), file=file)
    time.sleep(ms / 1000)
    torch.mul(x, 2, out=y)


def build(plan, config, x):
    y = plan.empty(x.shape, x.dtype)
    plan.call(work, x, y, config["ms"])
    return y


def build_bowl(plan, config, x):
    """Fastest at A=16, B=4."""
    steps = abs(config["A"].bit_length() - 5) + abs(config["B"].bit_length() - 3)
    return build(plan, {"ms": 1.0 * 1.25**steps}, x)


def declare(name):
    @op(
        f"toy::{name}",
        sizes={"n": "pow2"},
        problem=lambda x: {"n": x.numel()},
        inputs=lambda problem, device: [torch.randn(problem["n"], device=device)],
    )
    def double(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    return double


few, bowl = declare("few"), declare("bowl")
few.backend("stock", configs=[{"ms": 0.4}], devices=["cpu"], default=True, vendor=True)(build)
few.backend("tuned", configs=space(ms=[0, 0.6, 0.8]), devices=["cpu"])(build)
bowl.backend("stock", configs=[{"ms": 3}], devices=["cpu"], default=True, vendor=True)(build)
bowl.backend("tuned", configs=space(A=[1, 2, 4, 8, 16, 32], B=[1, 2, 4, 8, 16]), devices=["cpu"])(build_bowl)
