"""The kernel that normalises and rotates a layer's heads, and puts them where attention will read them."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

import tunedb
from tunedb import Config, Plan, Problem, Target

from ..targets import is_sm90, overlapped
from ..tensors import MAX_SIZE, cdiv, copied, dense, power_of_two, row_stride
from .call import strides_of

CONFIGS = tunedb.space(PAIRS=[4, 8, 16], num_warps=[1, 4, 8])  # PAIRS counts the pairs of values that a thread rotates
UNIT = tl.constexpr(8)  # strides are counted in so many values, which tells the compiler how wide its loads may be


@triton.jit
def _move(
    x: tl.tensor,
    y: tl.tensor,
    weight: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    rows: tl.tensor,
    heads: tl.tensor,
    pitch: tl.tensor,
    steps: tl.tensor,
    sizes: tl.tensor,
    eps: tl.tensor,
    D: tl.constexpr,
    HALF: tl.constexpr,
) -> None:
    """A row is one head of one token. Without `steps`, y is contiguous; with them it is a cache."""
    tokens, length, period, first, room, pages = sizes
    token, head, columns = rows // heads, (rows % heads).to(tl.int64), tl.arange(0, HALF)[None, :]
    live, target = token < tokens, rows.to(tl.int64) * D
    if steps is not None:
        if slots is None:
            outer, place = token // length, first + token % length
            kept = (place >= 0) & (place < room)
        else:
            slot = tl.load(slots + token, live & (token < length), -1)
            outer, place = slot // room, slot % room
            kept = (slot >= 0) & (outer < pages)
        target = (outer.to(tl.int64) * steps[0] + head * steps[1] + place.to(tl.int64) * steps[2]) * UNIT
    inside = live[:, None] & (columns < D // 2)
    x += (token.to(tl.int64) * pitch * UNIT + head * D)[:, None] + columns
    low, high = tl.load(x, inside, 0.0).to(tl.float32), tl.load(x + D // 2, inside, 0.0).to(tl.float32)
    if weight is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / D + eps)
        low *= scale * tl.load(weight + columns, columns < D // 2)
        high *= scale * tl.load(weight + D // 2 + columns, columns < D // 2)
    if cos is not None:
        if positions is None:
            angles = (token % period).to(tl.int64)[:, None] * D + columns
            upper = angles + D // 2
        else:
            position = tl.minimum(tl.maximum(tl.load(positions + token, live, 0), 0), period - 1)
            angles = position.to(tl.int64)[:, None] * D + columns
            upper = angles
        turned = low * tl.load(cos + angles, inside) - high * tl.load(sin + angles, inside)
        high = high * tl.load(cos + upper, inside) + low * tl.load(sin + upper, inside)
        low = turned
    if steps is not None:
        inside &= kept[:, None]
    tl.store(y + target[:, None] + columns, low.to(y.dtype.element_ty), inside)
    tl.store(y + target[:, None] + columns + D // 2, high.to(y.dtype.element_ty), inside)


_NUMBERS = ["placed", "tokens", "length", "period", "room", "pages", "q_heads", "k_heads"]


@triton.jit(do_not_specialize=[*_NUMBERS, "q_pitch", "k_pitch", "v_pitch", "by_batch", "by_head", "by_place"])
def rotate_heads(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    q_weight: tl.tensor,
    k_weight: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    place: tl.tensor,
    placed: tl.tensor,
    tokens: tl.tensor,
    length: tl.tensor,
    period: tl.tensor,
    room: tl.tensor,
    pages: tl.tensor,
    q_heads: tl.tensor,
    k_heads: tl.tensor,
    q_pitch: tl.tensor,
    k_pitch: tl.tensor,
    v_pitch: tl.tensor,
    by_batch: tl.tensor,
    by_head: tl.tensor,
    by_place: tl.tensor,
    eps: tl.tensor,
    D: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    SM90: tl.constexpr,
) -> None:
    """y = x cos + (-x_high, x_low) sin, in fp32.

    A program takes ROWS heads of q, of k or of v, so one launch serves them all. A token's heads lie side by side, and
    find its angles in the L1. The tables repeat after `period` tokens, and a sequence has `length` of them.

    With `positions` and `slots` the cache has `pages` of `room` tokens. The tables then have `period` positions, with
    the same angles for both halves of a head, and only the first `length` tokens have a slot.
    """
    program, of_q, of_k = tl.program_id(0), tl.cdiv(tokens * q_heads, ROWS), tl.cdiv(tokens * k_heads, ROWS)
    if SM90:
        gdc_launch_dependents()  # attention still waits for this kernel, but can fetch its keys meanwhile
        gdc_wait()
    sizes = tokens, length, period, 0 if place is None else tl.load(place, placed != 0, 0), room, pages
    rows, steps = program * ROWS + tl.arange(0, ROWS), (by_batch, by_head, by_place)
    if program < of_q:
        _move(q, out, q_weight, cos, sin, positions, slots, rows, q_heads, q_pitch, None, sizes, eps, D, HALF)
    elif program < of_q + of_k:
        rows -= of_q * ROWS
        _move(k, keys, k_weight, cos, sin, positions, slots, rows, k_heads, k_pitch, steps, sizes, eps, D, HALF)
    elif v is not None:
        rows -= (of_q + of_k) * ROWS
        _move(v, values, None, None, None, positions, slots, rows, k_heads, v_pitch, steps, sizes, eps, D, HALF)


def legal(problem: Problem, config: Config, target: Target) -> bool:
    return bool(problem.work and problem["M"] * (problem["Hq"] + 2 * problem["Hkv"]) <= MAX_SIZE)


def _by_token(plan: Plan, x: Tensor) -> tuple[Tensor, int]:
    """With the distance between its tokens. Their heads may be a slice of a wider product."""
    x = x[None] if x.ndim == 2 else x
    is_dense = x[0, 0].is_contiguous()
    pitch = row_stride(x.flatten(2)) if is_dense else None
    if pitch is None or pitch % UNIT.value:
        x, pitch = copied(plan, x), x[0, 0].numel()
    return x, pitch // UNIT.value


def launch(plan: Plan, config: Config, keys: Tensor, eps: float = 0.0, **given: Any) -> Tensor:
    """Gives the queries. `given` has the kernel's other tensors, and `keys` and `values` are laid out alike."""
    tokens, size, q_heads, k_heads = (plan.problem[name] for name in ("M", "D", "Hq", "Hkv"))
    (batch, _, room, _), half = keys.shape, power_of_two(size // 2)
    small = "q_weight", "k_weight", "place", "positions", "slots"
    named: dict[str, Any] = {name: dense(plan, given.get(name)) for name in small}
    if "slots" in given:
        angles = dense(plan, given["angles"])
        named |= {"cos": angles, "sin": angles[:, size // 2 :], "period": len(angles), "length": len(given["slots"])}
    else:
        named |= {name: dense(plan, given[name]) for name in ("cos", "sin")}
        named |= {"period": len(given["cos"]) * tokens // batch, "length": tokens // batch}
        if "v" in given and named["place"] is None:  # which is not read, and lets one binary serve
            named["place"] = plan.empty((1,), torch.int64)
    for name in "qkv":
        named[name], named[f"{name}_pitch"] = _by_token(plan, given[name]) if name in given else (None, 0)
    steps = (stride // UNIT.value for stride in strides_of(keys))
    out, rows = plan.empty(given["q"].shape, keys.dtype), config["PAIRS"] * 32 * config["num_warps"] // half
    plan.launch(
        rotate_heads,
        (cdiv(tokens * q_heads, rows) + cdiv(tokens * k_heads, rows) * (1 + ("v" in given)),),
        **named,
        **dict(zip(("by_batch", "by_head", "by_place"), steps, strict=False)),
        out=out,
        keys=keys,
        values=given.get("values"),
        placed=int(given.get("place") is not None),
        tokens=tokens,
        room=room,
        pages=batch,
        q_heads=q_heads,
        k_heads=k_heads,
        eps=float(eps),
        D=size,
        HALF=half,
        ROWS=rows,
        num_warps=config["num_warps"],
        **overlapped(is_sm90(plan.target)),
    )
    return out
