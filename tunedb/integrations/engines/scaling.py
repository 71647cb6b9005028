"""fp8 operands. The trait `scales` is None, `tensor`, `channel`, or a block's shape such as `128x128`."""

import re
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from tunedb import Problem, UsageError

DTYPES = ["bfloat16", "float16"]
FP8_TOLERANCE = 0.04  # Hopper adds fp8 products with about 14 bits. A wrong scale is off by ten times this

_tables: WeakValueDictionary[object, Tensor] = WeakValueDictionary()


def block_of(scales: str | None) -> list[int] | None:
    if found := re.fullmatch(r"(32|64|128|256)x(32|64|128|256)", str(scales)):
        return [int(found[1]), int(found[2])]
    if scales not in (None, "tensor", "channel"):
        raise UsageError(
            f"scales={scales} must be tensor, channel or a block such as 128x128; leave it out for 16 bits"
        )
    return None


def tolerance(problem: Problem) -> float:
    return 4 * torch.finfo(getattr(torch, problem["dtype"])).eps if problem["scales"] is None else FP8_TOLERANCE


def activations(problem: Problem, m: int, k: int, device: torch.device) -> tuple[Tensor, Tensor | None]:
    block = block_of(scales := problem["scales"])
    shape = (m, -(-k // block[1])) if block else (m, 1) if scales == "channel" else (1,)
    return _normal(problem, (m, k), 1.0, device), None if scales is None else _scales(shape, 1.0, device)


def weights(
    problem: Problem, shape: tuple[int, ...], device: torch.device, shared: bool = False
) -> tuple[Tensor, Tensor | None]:
    """`shape` is [N, K] or [E, N, K]. If `shared`, they are the very tensor that other sets of inputs hold."""
    (*experts, n, k), block = shape, block_of(scales := problem["scales"])
    each = (-(-n // block[0]), -(-k // block[1])) if block else (n, 1) if scales == "channel" else ()
    if (values := _tables.get(key := (shape, problem.traits, device, shared))) is None:
        values = _normal(problem, shape, k**-0.5 if scales is None else 1.0, device)
        if shared:
            _tables[key] = values
    return values, None if scales is None else _scales((*experts, *each), k**-0.5, device)


def product(x: Tensor, w: Tensor, x_scale: Tensor | None, w_scale: Tensor | None, scales: str | None) -> Tensor:
    """`x @ w.T` in float32."""
    x, w = x.float(), w.float()
    if x_scale is None or w_scale is None:
        return x @ w.T
    if block := block_of(scales):
        x_scale = x_scale.repeat_interleave(block[1], 1)[:, : x.shape[1]]
        w_scale = w_scale.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[: len(w), : w.shape[1]]
    return (x * x_scale.float()) @ (w * w_scale.float()).T


def _normal(problem: Problem, shape: tuple[int, ...], deviation: float, device: torch.device) -> Tensor:
    values = torch.empty(shape, dtype=getattr(torch, problem["dtype"]), device=device)
    dtype = values.dtype if problem["scales"] is None else torch.float8_e4m3fn
    return torch.empty_like(values, dtype=dtype) if values.is_meta else values.normal_(0, deviation).to(dtype)


def _scales(shape: tuple[int, ...], around: float, device: torch.device) -> Tensor:
    """Unlike each other, so that a config which reads the wrong one fails."""
    scales = torch.empty(shape, dtype=torch.float32, device=device)
    return scales if scales.is_meta else scales.uniform_(0.5 * around, 1.5 * around)
