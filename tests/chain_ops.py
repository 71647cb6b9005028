"""Ops on the CPU whose candidates take a time that depends on the kernel before them."""

import os
import time

import torch

import tunedb

UNIT_S = 0.002
last = [("", "")]  # the op and the back end of the last launch


def work(x, y, op, backend, own_units, beside):
    """`beside` gives what it takes more after each back end of another op."""
    last_op, last_backend = last[0]
    more = beside.get(last_backend, 0) if last_op != op else 0
    if more is None:
        os.abort()
    time.sleep((own_units + more) * UNIT_S)
    torch.neg(x, out=y)
    last[0] = op, backend


def declare(name, **backends):
    """The first back end is the default."""

    @tunedb.op(
        f"chains::{name}",
        sizes={"n": "exact"},
        problem=lambda x: {"n": len(x)},
        inputs=lambda problem, device: [torch.randn(problem["n"], device=device)],
    )
    def negate(x: torch.Tensor) -> torch.Tensor:
        return -x

    for place, (backend, costs) in enumerate(backends.items()):

        def build(plan, config, x, backend=backend, costs=costs):
            y = plan.empty(x.shape, x.dtype)
            plan.call(work, x, y, name, backend, *costs)
            return y

        negate.backend(backend, devices=["cpu"], default=not place)(build)


declare("chain_lead", plain=(0, {}))
declare("chain_crowded", steady=(4, {}), greedy=(0, {"plain": 12}))
declare("chain_fatal", steady=(4, {}), greedy=(0, {"plain": None}))
# Each `wide` wins alone, and loses after the other op's. Changing only one of them loses even more.
for name in ("chain_left", "chain_right"):
    declare(name, narrow=(3, {"wide": 8}), wide=(0, {"wide": 6, "narrow": 8}))
