"""Ops that have nothing in common with `linear`, as they were tuned for the sweeps in `tools/sweeps/`."""

import torch
import triton
import triton.language as tl

import tunedb
from tunedb import Config, Plan, Problem


def _problem(x: torch.Tensor) -> dict[str, int]:
    return {"rows": x.shape[0], "columns": x.shape[1]}


def _inputs(problem: Problem, device: torch.device) -> list[torch.Tensor]:
    x = torch.empty(problem["rows"], problem["columns"], dtype=torch.bfloat16, device=device)
    return [x if x.is_meta else x.normal_()]


@triton.jit(do_not_specialize=["rows"])
def logsumexp_kernel(
    x: tl.tensor, y: tl.tensor, rows: tl.tensor, columns: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    """Each program takes ROWS rows, COLUMNS at a time, and keeps a running maximum."""
    mine = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    top, total = tl.full((ROWS,), -1e30, tl.float32), tl.zeros((ROWS,), tl.float32)
    for start in range(0, columns, COLUMNS):
        span = start + tl.arange(0, COLUMNS)
        inside = (mine[:, None] < rows) & (span[None, :] < columns)
        values = tl.load(x + mine.to(tl.int64)[:, None] * columns + span[None, :], inside, -1e30).to(tl.float32)
        higher = tl.maximum(top, tl.max(values, 1))
        total = total * tl.exp(top - higher) + tl.sum(tl.exp(values - higher[:, None]), 1)
        top = higher
    tl.store(y + mine, top + tl.log(total), mine < rows)


@tunedb.op("benchmark::logsumexp", sizes={"rows": "pow2", "columns": "exact"}, problem=_problem, inputs=_inputs)
def logsumexp(x: torch.Tensor) -> torch.Tensor:
    return torch.logsumexp(x, 1)


@logsumexp.backend("torch", default=True, vendor=True)
def _stock(plan: Plan, config: Config, x: torch.Tensor) -> torch.Tensor:
    return plan.call(torch.logsumexp, x, 1)


@logsumexp.backend(
    "triton",
    configs=tunedb.space(
        lambda config: 2 <= config["ROWS"] * config["COLUMNS"] // (32 * config["num_warps"]) <= 64,
        ROWS=[1, 2, 4, 8, 16],
        COLUMNS=[128, 256, 512, 1024, 2048, 4096, 8192, 16384],
        num_warps=[1, 2, 4, 8, 16],
    ),
    tiles={"rows": "ROWS"},
    steps={"columns": "COLUMNS"},
)
def _triton(plan: Plan, config: Config, x: torch.Tensor) -> torch.Tensor:
    y = plan.empty((len(x),), x.dtype)
    plan.launch(logsumexp_kernel, (triton.cdiv(len(x), config["ROWS"]),), x, y, *x.shape, **config)
    return y


@triton.jit
def transpose_kernel(
    x: tl.tensor, y: tl.tensor, rows: tl.tensor, columns: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    """Each program moves one tile."""
    down = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    across = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside = (down < rows) & (across < columns)
    tl.store(y + across * rows + down, tl.load(x + down * columns + across, inside), inside)


@tunedb.op("benchmark::transpose", sizes={"rows": "exact", "columns": "exact"}, problem=_problem, inputs=_inputs)
def transpose(x: torch.Tensor) -> torch.Tensor:
    return x.t().contiguous()


@transpose.backend("torch", default=True, vendor=True)
def _copied(plan: Plan, config: Config, x: torch.Tensor) -> torch.Tensor:
    return plan.call(torch.Tensor.contiguous, x.t())


@transpose.backend(
    "triton",
    configs=tunedb.space(
        lambda config: 4 <= config["ROWS"] * config["COLUMNS"] // (32 * config["num_warps"]) <= 64,
        ROWS=[16, 32, 64, 128, 256],
        COLUMNS=[16, 32, 64, 128, 256],
        num_warps=[2, 4, 8],
    ),
    tiles={"rows": "ROWS", "columns": "COLUMNS"},
)
def _tiled(plan: Plan, config: Config, x: torch.Tensor) -> torch.Tensor:
    y = plan.empty(x.shape[::-1], x.dtype)
    grid = (triton.cdiv(x.shape[0], config["ROWS"]), triton.cdiv(x.shape[1], config["COLUMNS"]))
    plan.launch(transpose_kernel, grid, x, y, *x.shape, **config)
    return y


@triton.jit
def column_sum_kernel(
    x: tl.tensor, y: tl.tensor, rows: tl.tensor, columns: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    """Each program sums a strip of columns, ROWS at a time."""
    strip = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, rows, ROWS):
        down = (start + tl.arange(0, ROWS))[:, None]
        total += tl.load(x + down * columns + strip[None, :], (down < rows) & (strip[None, :] < columns), 0.0)
    tl.store(y + strip, tl.sum(total, 0), strip < columns)


@tunedb.op("benchmark::column_sum", sizes={"rows": "exact", "columns": "exact"}, problem=_problem, inputs=_inputs)
def column_sum(x: torch.Tensor) -> torch.Tensor:
    return x.sum(0)


@column_sum.backend("torch", default=True, vendor=True)
def _summed(plan: Plan, config: Config, x: torch.Tensor) -> torch.Tensor:
    return plan.call(torch.sum, x, 0)


@column_sum.backend(
    "triton",
    configs=tunedb.space(
        lambda config: 8 <= config["ROWS"] * config["COLUMNS"] // (32 * config["num_warps"]) <= 64,
        ROWS=[32, 64, 128, 256, 512, 1024],
        COLUMNS=[8, 16, 32, 64, 128],
        num_warps=[4, 8, 16],
    ),
    tiles={"columns": "COLUMNS"},
    steps={"rows": "ROWS"},
)
def _strips(plan: Plan, config: Config, x: torch.Tensor) -> torch.Tensor:
    y = plan.empty(x.shape[1:], x.dtype)
    plan.launch(column_sum_kernel, (triton.cdiv(x.shape[1], config["COLUMNS"]),), x, y, *x.shape, **config)
    return y
