"""Giving a row op its Triton back ends."""

from collections.abc import Callable
from functools import partial
from math import gcd
from typing import Any, NamedTuple

import torch
from torch import Tensor

import tunedb
from tunedb import Config, Plan, Problem, Target

from ..targets import is_sm90, overlapped
from ..tensors import MAX_SIZE, cdiv, copied, dense, power_of_two, row_stride
from . import sweeps

SIZES: dict[str, Any] = {"M": "pow2", "N": [size for power in range(6, 21) for size in (1 << power, 3 << power - 1)]}
PATIENCE = 256  # looks for the other pieces of a row, of about a microsecond each
_LAGS = [0, 1 << 19, 1 << 20, 1 << 21]  # in values, of which a few million stay in the L2


class Rows(NamedTuple):
    """A call, in the words of `sweeps`. With `keeps`, it returns what MEASURE kept as well."""

    measure: Any
    finish: Any
    a: Tensor
    b: Tensor | None = None
    weight: Tensor | None = None
    eps: float = 0.0
    keeps: bool = False


def add_backends(op: Any, describe: Callable[..., Rows], takes: Callable[[Problem], bool] = lambda _: True) -> None:
    """`describe(*args)` gives a call of `op`, and `takes(problem)` says whether the kernels can run it at all."""
    for name, (configs, legal, launch) in _BACKENDS.items():

        def constraint(problem: Problem, config: Config, target: Target, legal: Callable[..., bool] = legal) -> bool:
            indexable = problem.work > 0 and max(problem["M"], problem["N"]) <= MAX_SIZE
            too_many = config["num_warps"] > 16 and (target.arch or "").startswith("gfx")
            return indexable and not too_many and takes(problem) and legal(problem["M"], problem["N"], config)

        op.backend(name, configs=configs, constraint=constraint)(partial(_build, launch, describe))


def _in_rows(plan: Plan, tensor: Tensor | None) -> tuple[Tensor | None, int]:
    if tensor is None:
        return None, 0
    n = plan.problem["N"]
    stride = (
        n
        if tensor.is_contiguous()
        else row_stride(tensor)
        if tensor.stride(-1) == 1 and tensor.shape[-1] == n
        else None
    )
    return (copied(plan, tensor), n) if stride is None else (tensor, stride)


def _build(launch: Callable[..., None], describe: Callable[..., Rows], plan: Plan, config: Config, *args: Any) -> Any:
    rows, n = describe(*args), plan.problem["N"]
    (a, a_row), (b, b_row) = _in_rows(plan, rows.a), _in_rows(plan, rows.b)
    y = plan.empty(rows.a.shape, rows.a.dtype)
    kept = plan.empty(y.shape, y.dtype) if rows.keeps else None
    align = gcd(n, a_row, b_row, 16)
    named = {
        "a": a,
        "b": b,
        "weight": dense(plan, rows.weight),
        "y": y,
        "kept_out": kept,
        "N": n,
        "a_row": a_row,
        "b_row": b_row,
        "eps": float(rows.eps),
        "MEASURE": rows.measure,
        "FINISH": rows.finish,
        "ALIGN": align if align < 16 else 1,  # Triton finds multiples of 16 by itself
        "num_warps": config["num_warps"],
        "num_stages": 1,
        **overlapped(is_sm90(plan.target)),
    }
    launch(plan, config, named)
    return y if kept is None else (y, kept)


def _fits_one_pass(m: int, n: int, config: Config) -> bool:
    width, tile = power_of_two(n), config["BLOCK"]
    return bool(width <= tile <= max(width, 4096))


def _one_pass(plan: Plan, config: Config, named: dict[str, Any]) -> None:
    m, width = plan.problem["M"], power_of_two(plan.problem["N"])
    rows = config["BLOCK"] // width
    plan.launch(sweeps.rows_in_one_pass, (cdiv(m, rows),), M=m, ROWS=rows, BLOCK=width, **named)


def _two_passes(plan: Plan, config: Config, named: dict[str, Any]) -> None:
    plan.launch(sweeps.rows_in_two_passes, (plan.problem["M"],), BLOCK=config["BLOCK"], **named)


def _fits_pieces(m: int, n: int, config: Config) -> bool:
    pieces = cdiv(n, config["BLOCK"])
    return (
        1 < pieces <= min(128, 32 * config["num_warps"]) and m * pieces <= MAX_SIZE // 2 and 4 * config["LAG"] <= m * n
    )


def _pieces(plan: Plan, config: Config, named: dict[str, Any]) -> None:
    count = plan.problem["M"] * cdiv(plan.problem["N"], config["BLOCK"])
    notes = plan.empty((count,), torch.int64)
    plan.launch(sweeps.clear_notes, (cdiv(count, 1024),), notes, count, 1024, **overlapped(is_sm90(plan.target)))
    threads = config["num_warps"] * (64 if (plan.target.arch or "").startswith("gfx9") else 32)
    lag = config["LAG"] // config["BLOCK"] or None
    named |= {
        "BLOCK": config["BLOCK"],
        "THREADS": threads,
        "lag": lag,
        "patience": PATIENCE,
    }
    plan.launch(sweeps.rows_in_pieces, (count + (lag or 0),), notes=notes, **named)


def _space(blocks: list[int], fewest: int, most: int, **more: list[int]) -> list[dict[str, Any]]:
    """Those in which a thread holds from `fewest` to `most` values."""
    return tunedb.space(
        lambda c: fewest <= c["BLOCK"] // (32 * c["num_warps"]) <= most,
        BLOCK=blocks,
        num_warps=[1, 2, 4, 8, 16, 32],
        **more,
    )


_BACKENDS: dict[str, tuple[list[dict[str, Any]], Callable[..., bool], Callable[..., None]]] = {
    "triton": (_space([1 << power for power in range(8, 16)], 8, 64), _fits_one_pass, _one_pass),
    "triton_looped": (_space([4096, 8192, 16384], 16, 32), lambda m, n, config: n > config["BLOCK"], _two_passes),
    "triton_split": (_space([2048, 4096, 8192], 16, 64, LAG=_LAGS), _fits_pieces, _pieces),
}
