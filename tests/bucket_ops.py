"""Ops on the CPU whose candidates behave otherwise at the bottom of a bucket than at its top."""

import os
import time

import torch

import tunedb

SLOW_MS = 6


def work(x, y, name):
    """`top` is fastest at a multiple of 64, and `bottom` at any other size. Each is a finalist at both."""
    at_the_top = x.shape[-1] % 64 == 0
    fastest = "top" if at_the_top else "bottom"
    if name == "stock" or (name != fastest and name in ("top", "bottom")):
        time.sleep(SLOW_MS / 1000)
    elif name == "spare":
        time.sleep(3 * SLOW_MS / 1000)
    torch.mul(x, 2, out=y)
    if name == "unmasked" and not at_the_top:
        y[..., -1] = 0
    if name == "fatal" and not at_the_top:
        os.abort()


def build(plan, config, x):
    y = plan.empty(x.shape, x.dtype)
    plan.call(work, x, y, config["name"])
    return y


def rows(problem, device):
    return [torch.randn(problem["m"], problem["n"], device=device)]


def declare(name, backends, inputs=rows, constraint=None, reference=lambda x: 2 * x):
    """Each back end is a list of its configs' names."""

    @tunedb.op(
        f"buckets::{name}",
        sizes={"m": [1, 4, 16], "n": "pow2"},
        problem=lambda x: {"m": x.shape[0], "n": x.shape[1]},
        inputs=inputs,
    )
    def double(x: torch.Tensor) -> torch.Tensor:
        return reference(x)

    double.backend("stock", configs=[{"name": "stock"}], devices=["cpu"], default=True, vendor=True)(build)
    for names in backends:
        configs = [{"name": name} for name in names]
        double.backend(names[0], configs=configs, devices=["cpu"], constraint=constraint)(build)
    return double


def whole_pages(problem, device):
    return [torch.randn(problem["m"], problem["n"] // 16 * 16, device=device)]


def top_needs_alignment(problem, config, target):
    return config["name"] != "top" or problem["n"] % 64 == 0


def only_for_even_data(x):
    if x.shape[1] % 2 and not x.is_meta:
        raise ValueError("odd")
    return 2 * x


crossing = declare("crossing", [["top", "spare"], ["bottom"]])
paged = declare("paged", [["top"], ["bottom"]], inputs=whole_pages)
aligned = declare("aligned", [["top", "bottom"]], constraint=top_needs_alignment)
ragged = declare("ragged", [["unmasked"], ["fatal"], ["bottom"]])
fussy = declare("fussy", [["top"]], reference=only_for_even_data)
