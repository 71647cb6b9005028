"""Ops that write into an argument, with candidates that are broken on purpose."""

import torch
from torch import Tensor

import tunedb

BOTH = ["cpu", "cuda"]


def adding(name, **options):
    return tunedb.op(
        f"toy::{name}",
        sizes={"n": "pow2"},
        problem=lambda total, x: {"n": len(x)},
        inputs=lambda problem, device: [torch.full((problem["n"],), v, device=device) for v in (7.0, 1.0)],
        **options,
    )


@adding("add_into", mutates=["total"], autocast=True)
def add_into(total: Tensor, x: Tensor) -> None:
    total += x


def add(total, x, fault=None):
    if fault == "is not restored" and not total.is_cuda:
        assert total[0] == 7
    total.add_(x, alpha={"twice": 2, "nothing": 0}.get(fault, 1))
    if fault == "into x":
        x += 1
    if fault == "past the end":
        total.as_strided((1,), (1,), total.storage_offset() + len(total)).zero_()


FAULTS = [None, "twice", "nothing", "into x", "past the end", "is not restored"]


@add_into.backend("torch", configs=tunedb.space(fault=FAULTS), devices=BOTH, default=True)
def build_add(plan, config, total, x):
    plan.call(add, total, x, **config)


@tunedb.op(
    "toy::append",
    sizes={"n": "pow2"},
    problem=lambda cache, rows, places: {"n": rows.shape[1]},
    inputs=lambda problem, device: [
        *(torch.randn(count, problem["n"], device=device) for count in (16, 2)),
        torch.tensor([5, 3], device=device),
    ],
    reduction="n",
    mutates=["cache"],
)
def append(cache: Tensor, rows: Tensor, places: Tensor) -> Tensor:
    cache[places] = rows
    return rows.sum(1)


@append.backend("torch", configs=tunedb.space(sign=[1, -1]), devices=BOTH, default=True)
def build_append(plan, config, cache, rows, places):
    plan.call(Tensor.index_copy_, cache, 0, places, rows)
    return plan.call(lambda rows: config["sign"] * rows.sum(1), rows)


def add_and_copy(total: Tensor, x: Tensor) -> Tensor:
    total[:] += x
    return x.clone()


sneaky = adding("sneaky")(add_and_copy)
sneaky_with_a_fake = adding("sneaky_with_a_fake", fake=lambda total, x: torch.empty_like(x))(add_and_copy)
for op in (sneaky, sneaky_with_a_fake):
    op.backend("torch", devices=BOTH, default=True)(lambda plan, config, *args: plan.call(add_and_copy, *args))
