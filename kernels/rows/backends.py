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
MAX_THREADS = 1024
SHORT = 256  # values of a row
PROGRAMS = 1536  # of one warp, which an H100 launches in about 2 µs
SMALL = 1 << 20  # values of a call that waits for memory once, where a long row's fringe would make that twice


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
            return indexable and takes(problem) and legal(problem["M"], problem["N"], config, target)

        op.backend(name, configs=configs, constraint=constraint)(partial(_build, launch, describe))


def _in_rows(plan: Plan, tensor: Tensor | None) -> tuple[Tensor | None, int]:
    if tensor is None:
        return None, 0
    n = plan.problem["N"]
    if tensor.is_contiguous():
        return tensor, n
    stride = row_stride(tensor) if tensor.stride(-1) == 1 and tensor.shape[-1] == n else None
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
        "num_stages": 1,
        **overlapped(is_sm90(plan.target)),
    }
    launch(plan, config, named)
    return y if kept is None else (y, kept)


def _lanes(target: Target) -> int:
    return 64 if (target.arch or "").startswith("gfx9") else 32


def _ragged(plan: Plan, named: dict[str, Any]) -> dict[str, Any]:
    """It pays where rows would start at odd addresses, and works where they do so alike in every tensor."""
    n, weight, strides = named["N"], named["weight"], [named[f"{name}_row"] for name in "ab" if named[name] is not None]
    is_small = n > 2 * SHORT and power_of_two(plan.problem["M"]) * power_of_two(n) <= SMALL
    ragged = bool(n > 16 and n % 4 and not is_small and all((stride - n) % 8 == 0 for stride in strides))
    return {"RAGGED": ragged, "weight": _shifted(plan, weight) if ragged and weight is not None else weight}


def _shifted(plan: Plan, weight: Tensor) -> Tensor:
    copies = plan.empty((8, cdiv(len(weight), 8) * 8), weight.dtype)
    padded = plan.call(torch.constant_pad_nd, weight, (0, 16))
    plan.call(Tensor.copy_, copies, plan.call(torch.as_strided, padded, copies.shape, (1, 1)))
    return copies


def _fits_one_pass(m: int, n: int, config: Config, target: Target) -> bool:
    """Warps that share several short, ragged rows each read every fringe, which nearly doubles their instructions.

    Such rows also make a thread's values costly. So it takes the fewest with which the programs are soon launched.
    """
    if 16 < n <= SHORT and n % 4:
        fewest = power_of_two(cdiv(m * power_of_two(n), PROGRAMS * _lanes(target)))
        return bool(config["num_warps"] == 1 and config["VALUES"] == min(max(fewest, 8), 32))
    shared = config["num_warps"] > max(1, power_of_two(n) // (config["VALUES"] * _lanes(target)))
    return bool(n <= MAX_THREADS * config["VALUES"] and n <= 32768 and not (shared and SHORT < n < 1024 and n % 4))


def _one_pass(plan: Plan, config: Config, named: dict[str, Any]) -> None:
    """So that a config suits any width, a program has more warps than it says if a row needs them."""
    m, width, warp = plan.problem["M"], power_of_two(plan.problem["N"]), config["VALUES"] * _lanes(plan.target)
    warps = max(config["num_warps"], width // warp)
    rows = warps * warp // width
    named |= {"M": m, "ROWS": rows, "BLOCK": width, "num_warps": warps} | _ragged(plan, named)
    plan.launch(sweeps.rows_in_one_pass, (cdiv(m, rows),), **named)


def _fits_two_passes(m: int, n: int, config: Config, target: Target) -> bool:
    """On ragged rows its loads are narrow, so its win on the other rows of their bucket would be a loss."""
    return bool(n > config["BLOCK"] and n % 4 == 0 and config["num_warps"] * _lanes(target) <= MAX_THREADS)


def _two_passes(plan: Plan, config: Config, named: dict[str, Any]) -> None:
    plan.launch(sweeps.rows_in_two_passes, (plan.problem["M"],), **config, **named)


def _fits_pieces(m: int, n: int, config: Config, target: Target) -> bool:
    pieces = cdiv(n, config["BLOCK"])
    return bool(1 < pieces <= config["num_warps"] * _lanes(target) and m * pieces <= MAX_SIZE // 2)


def _pieces(plan: Plan, config: Config, named: dict[str, Any]) -> None:
    """LAG counts values, of which a few million stay in the L2. A tensor of not many more needs no lag."""
    m, n, block, warps = plan.problem["M"], plan.problem["N"], config["BLOCK"], config["num_warps"]
    count, lag = (
        m * cdiv(n, block),
        config["LAG"] // block if power_of_two(m) * power_of_two(n) > 4 * config["LAG"] else 0,
    )
    notes = plan.empty((count,), torch.int64)
    plan.launch(sweeps.clear_notes, (cdiv(count, 1024),), notes, count, 1024, **overlapped(is_sm90(plan.target)))
    named |= {"BLOCK": block, "THREADS": warps * _lanes(plan.target), "num_warps": warps} | _ragged(plan, named)
    plan.launch(sweeps.rows_in_pieces, (count + lag,), notes=notes, lag=lag or None, patience=PATIENCE, **named)


def _pieces_of(fewest: int, most: int, **knobs: list[int]) -> list[dict[str, Any]]:
    """Those in which a thread holds from `fewest` to `most` values."""
    return tunedb.space(lambda config: fewest <= config["BLOCK"] // (32 * config["num_warps"]) <= most, **knobs)


_ONE_PASS = tunedb.space(VALUES=[8, 16, 32, 64], num_warps=[1, 4, 8])
_LOOPED = _pieces_of(16, 32, BLOCK=[4096, 8192, 16384], num_warps=[4, 8, 16, 32])
_SPLIT = _pieces_of(16, 64, BLOCK=[2048, 4096, 8192], num_warps=[2, 4, 8], LAG=[1 << 19, 1 << 20, 1 << 21])
_BACKENDS: dict[str, tuple[list[dict[str, Any]], Callable[..., bool], Callable[..., None]]] = {
    "triton": (_ONE_PASS, _fits_one_pass, _one_pass),
    "triton_looped": (_LOOPED, _fits_two_passes, _two_passes),
    "triton_split": (_SPLIT, _fits_pieces, _pieces),
}
