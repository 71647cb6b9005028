"""`attention`: the forward pass of `torch.nn.functional.scaled_dot_product_attention`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import tunedb
from tunedb import Config, Plan, Problem, Target, UsageError

from .. import adapter, stock
from ..checking import random, tolerance
from ..makers import tuned_over
from ..targets import has_matrix_unit, is_sm80
from ..tensors import DTYPES, HALVES
from . import blind_rows, flash
from .call import (
    HEAD_SIZES,
    LENGTHS,
    PADDED_TO_128,
    TENSOR_MASKS,
    Attention,
    aligned,
    require_heads,
    suits_grid_of_sdpa,
    with_positive_scale,
)

MASKS = [None, "causal", "lower_right", *TENSOR_MASKS]


def _problem(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    lower_right: bool,
) -> dict[str, Any]:
    if not q.ndim == k.ndim == 4 or k.shape != v.shape or q.shape[::3] != k.shape[::3]:
        got = ", ".join(str([*tensor.shape]) for tensor in (q, k, v))
        raise UsageError(f"attention needs q of shape [B, Hq, L, D], and k and v of shape [B, Hkv, S, D]; got {got}")
    require_heads("attention", q, k, v)
    (batch, heads, length, size), (_, kv_heads, keys, _) = q.shape, k.shape
    if kv_heads not in (1, heads) and not enable_gqa:
        raise UsageError(f"attention got {heads} query heads and {kv_heads} key heads; pass enable_gqa=True")
    if lower_right and not is_causal:
        raise UsageError("attention takes lower_right=True only with is_causal=True")
    mask = None if not is_causal else "lower_right" if lower_right and length != keys else "causal"
    is_in_rows = all(map(aligned, (q, k, v)))
    if attn_mask is not None:
        mask = _kind_of(attn_mask, (batch, heads, length, keys), q.dtype, is_causal)
        is_in_rows = is_in_rows and _has_dense_rows(attn_mask, keys)
    return {
        "B": batch,
        "Hq": heads,
        "Hkv": kv_heads,
        "L": length,
        "S": keys,
        "D": size,
        "dtype": DTYPES[q.dtype],
        "mask": mask,
        "layout": "rows" if is_in_rows else "strided",
    }


def _kind_of(mask: Tensor, scores: tuple[int, ...], dtype: torch.dtype, is_causal: bool) -> str:
    if is_causal:
        raise UsageError("attention takes attn_mask or is_causal, not both")
    if mask.ndim > 4 or any(size not in (1, full) for size, full in zip(mask.shape[::-1], scores[::-1], strict=False)):
        raise UsageError(f"attention needs an attn_mask that broadcasts to {[*scores]}; got {[*mask.shape]}")
    if mask.dtype not in (torch.bool, dtype):
        raise UsageError(f"attention needs an attn_mask in torch.bool or {dtype}; got {mask.dtype}")
    return "boolean" if mask.dtype == torch.bool else "additive"


def _has_dense_rows(mask: Tensor, keys: int) -> bool:
    """PyTorch's kernels may fault on a mask that repeats along the keys, or on an additive one at an odd address."""
    is_dense = mask.shape[-1:] == (keys,) and (keys == 1 or mask.stride(-1) == 1)
    return is_dense and (mask.dtype == torch.bool or mask.storage_offset() * mask.element_size() % 16 == 0)


def _inputs(problem: Problem, device: torch.device) -> tuple[Any, ...]:
    """A query attends to a few keys, so that the result is as large as v, and a missed block of keys shows in it."""
    batch, length, keys, kind = problem["B"], problem["L"], problem["S"], problem["mask"]
    dtype, skipped = getattr(torch, problem["dtype"]), int(problem["layout"] == "strided")

    def heads(count: int, rows: int, scale: float = 1.0) -> Tensor:
        return random((batch, count, rows, problem["D"] + skipped), dtype, device, scale)[..., skipped:]

    q, k, v = heads(problem["Hq"], length, 3), heads(problem["Hkv"], keys), heads(problem["Hkv"], keys)
    mask = None
    if kind in TENSOR_MASKS:
        mask = torch.empty((batch, 1, length, keys), dtype=torch.bool if kind == "boolean" else dtype, device=device)
        if not mask.is_meta:
            mask.bernoulli_(0.8) if kind == "boolean" else mask.normal_()
            mask[0, 0, 1:2] = False if kind == "boolean" else -torch.inf
    return q, k, v, mask, kind in ("causal", "lower_right"), None, True, kind == "lower_right"


def _by_token(q: Tensor) -> bool:
    """Whether q is a transpose of [B, L, H, D]. As in PyTorch the result then is too, and its heads merge for free."""
    return bool(q.shape[1] > 1 and q.shape[2] > 1 and q.stride(1) < q.stride(2))


def _result(empty: Callable[..., Tensor], q: Tensor) -> Tensor:
    batch, heads, length, size = q.shape
    if _by_token(q):
        strides = (length * heads * size, size, heads * size, 1)
        return empty((batch, length, heads, size), dtype=q.dtype).as_strided(q.shape, strides)
    return empty(q.shape, dtype=q.dtype)


def _laid_out(out: Tensor, by_token: bool) -> Tensor:
    return out.transpose(1, 2).contiguous().transpose(1, 2) if by_token else out.contiguous()


@tunedb.op(
    "attention",
    sizes={"B": "pow2", "Hq": "exact", "Hkv": "exact", "L": [1, 16, *LENGTHS], "S": LENGTHS},
    traits={"D": HEAD_SIZES, "dtype": [*DTYPES.values()], "mask": MASKS, "layout": ["rows", "strided"]},
    trait_defaults={"mask": None, "layout": "rows"},
    alike={"dtype": HALVES, "D": PADDED_TO_128},
    problem=_problem,
    inputs=_inputs,
    # The weights are rounded, and the first rows under a causal mask are several times the typical size.
    tolerance=lambda problem: 3 * tolerance(getattr(torch, problem["dtype"]), 1, max(problem["S"], 1024)),
    examples=["B=1,Hq=8,Hkv=2,L=256,S=256,D=64,dtype=bfloat16,mask=causal"],
    any_layout=True,
    autocast=True,
    fake=lambda q, *_: _result(q.new_empty, q),
)
def op(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    lower_right: bool = False,
) -> Tensor:
    (length, keys), group = (q.shape[2], k.shape[2]), q.shape[1] // k.shape[1]
    if lower_right and length != keys:
        attn_mask, is_causal = q.new_ones((length, keys), dtype=torch.bool).tril(keys - length), False
    elif attn_mask is not None:
        attn_mask = attn_mask[(None,) * (4 - attn_mask.ndim)]
    if group > 1:  # in fp32, PyTorch's own GQA would hold all the scores at once
        k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    return F.scaled_dot_product_attention(
        q.contiguous(), k.contiguous(), v.contiguous(), attn_mask, 0.0, is_causal, scale=scale
    )


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    lower_right: bool = False,
) -> Tensor:
    """`F.scaled_dot_product_attention` for q of shape [B, Hq, L, D], and k and v of shape [B, Hkv, S, D].

    With `is_causal`, query i sees keys 0 to i. With `lower_right` too, it sees keys 0 to i + S - L, as the last L
    tokens of a sequence do. A query that sees no key gives zeros.
    """
    return op(q, k, v, attn_mask, is_causal, scale, enable_gqa, lower_right)  # type: ignore[no-any-return]


@op.backend("zeros", constraint=lambda problem, *_: not problem.work, devices=["cuda", "cpu"])
def _zeros(plan: Plan, config: Config, q: Tensor, *_: Any) -> Tensor:
    plan.call(Tensor.zero_, out := _result(plan.empty, q))
    return out


def _suits_vendor(problem: Problem, target: Target) -> bool:
    return bool(suits_grid_of_sdpa(problem) and is_sm80(target) and problem["layout"] == "rows")


def _suits_flash(problem: Problem, config: Config, target: Target) -> bool:
    """Its causal mask is the lower right one."""
    same = {None: True, "causal": problem["L"] == problem["S"], "lower_right": problem["L"] < problem["S"]}
    return bool(_suits_vendor(problem, target) and problem["dtype"] != "float32" and same.get(problem["mask"]))


def _suits_cudnn(problem: Problem, config: Config, target: Target) -> bool:
    if adapter.cudnn_attention is None:
        return False
    wide_enough = problem["D"] <= (256 if target.arch == "sm_90" else 128) and min(problem["L"], problem["S"]) > 1
    return _suits_flash(problem, config, target) and wide_enough and problem["mask"] != "lower_right"


def _suits_stock(problem: Problem, config: Config, target: Target) -> bool:
    if target.device == "cpu":
        return problem.work > 0
    return _suits_flash(problem, config, target) and problem["mask"] != "lower_right"


def _suits_only_slower_kernels(problem: Problem, config: Config, target: Target) -> bool:
    """Less the calls for which PyTorch would hold all the scores at once, and those whose mask it may overflow."""
    if problem["mask"] == "additive":
        return False
    fused = problem["Hq"] == problem["Hkv"] or (problem["dtype"] != "float32" and target.arch == "sm_90")
    return fused and _suits_vendor(problem, target) and not _suits_flash(problem, config, target)


@op.backend("sdpa_general", constraint=_suits_only_slower_kernels, vendor=True)
@op.backend("sdpa", constraint=_suits_stock, devices=["cuda", "cpu"], default=True, vendor=True)
def _stock(
    plan: Plan,
    config: Config,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    *_: bool,
) -> Tensor:
    """Whichever kernel PyTorch picks."""
    keys = k.shape[2]
    if plan.problem["mask"] == "lower_right":
        plan.call(_lower_right, mask := plan.empty((q.shape[2], keys), torch.bool))
        is_causal = False
    mask = None if mask is None else mask[(None,) * (4 - mask.ndim)]
    named = {"is_causal": is_causal, "scale": scale, "enable_gqa": q.shape[1] != k.shape[1]}
    out = plan.call(_laid_out, plan.call(F.scaled_dot_product_attention, q, k, v, mask, **named), _by_token(q))
    if mask is not None and is_sm80(plan.target):  # as is every GPU that it serves
        blind_rows.clear(plan, out, q, mask.expand(*q.shape[:3], keys), _by_token(q))
    return out


def _lower_right(mask: Tensor) -> None:
    mask.fill_(True).tril_(mask.shape[1] - mask.shape[0])


def _first(results: tuple[Tensor, ...], by_token: bool) -> Tensor:
    return _laid_out(results[0], by_token)


def _may_flash_win(problem: Problem, config: Config, target: Target) -> bool:
    """On Hopper it beats cuDNN only on small calls, and takes up to twice as long on the others."""
    if adapter.flash_attention is None:
        return False
    is_small = problem["L"] <= 128 or problem["B"] * problem["Hq"] * problem["L"] * problem["S"] <= 2**24
    has_rival = target.arch == "sm_90" and _suits_cudnn(problem, config, target)
    return _suits_flash(problem, config, target) and (is_small or not has_rival)


@op.backend("sdpa_flash", constraint=_may_flash_win, default=True, vendor=True)
def _vendor_flash(
    plan: Plan,
    config: Config,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: None,
    is_causal: bool,
    scale: float | None,
    *_: bool,
) -> Tensor:
    return plan.call(_first, plan.call(adapter.flash_attention, q, k, v, 0.0, is_causal, scale=scale), _by_token(q))


@op.backend("sdpa_cudnn", constraint=_suits_cudnn, vendor=True)
def _vendor_cudnn(
    plan: Plan,
    config: Config,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: None,
    is_causal: bool,
    scale: float | None,
    *_: bool,
) -> Tensor:
    results = plan.call(adapter.cudnn_attention, q, k, v, None, False, 0.0, is_causal, scale=scale)
    return plan.call(_first, results, _by_token(q))


def _ours(
    launch: Callable[..., None],
    plan: Plan,
    config: Config,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    lower_right: bool,
) -> Tensor:
    length, keys, out = q.shape[2], k.shape[2], _result(plan.empty, q)
    reach = keys if not is_causal else keys - length if lower_right else 0
    q, scale = with_positive_scale(plan, q, scale)
    launch(
        plan, config, Attention(q, k, v, None if mask is None else mask.expand(*q.shape[:3], keys), reach, scale), out
    )
    return out


# Not `tiles`: the count of programs has the batch and the heads in it too.
_STEPS = {"L": "BLOCK_M", "S": "BLOCK_N"}
_register = op.backend("triton", **tuned_over(flash.CONFIGS), constraint=flash.legal, default=True, steps=_STEPS)
_register(partial(_ours, flash.launch))
if _hopper := adapter.experimental(".hopper", __package__):
    _register = op.backend(
        "gluon", configs=_hopper.CONFIGS, constraint=_hopper.legal, heuristic=_hopper.picks, steps=_STEPS
    )
    _register(partial(_ours, _hopper.launch))


def _is_stock_best(problem: Problem, target: Target) -> bool:
    """Our kernel has no matrix instruction for float32 or on older GPUs, and its tiles were chosen for NVIDIA's."""
    return suits_grid_of_sdpa(problem) and (problem["dtype"] == "float32" or not is_sm80(target))


def _is_additive(problem: Problem, target: Target) -> bool:
    return suits_grid_of_sdpa(problem) and problem["mask"] == "additive"


@stock.backend(op, "torch", devices=["cuda"], is_best=_is_stock_best, may_win=_is_additive)
def _stock_on_any_call(plan: Plan, config: Config, q: Tensor, *rest: Any) -> Tensor:
    """Where PyTorch has no fused kernel for bfloat16, it would hold all the scores at once."""
    widens = q.dtype == torch.bfloat16 and not has_matrix_unit(plan.target)
    return plan.call(_by_sdpa, torch.float32 if widens else q.dtype, q, *rest)


def _by_sdpa(
    dtype: torch.dtype,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    lower_right: bool,
) -> Tensor:
    """In `dtype`, on tensors that its fused kernels take. Not all of those give zeros to a query that sees no key."""
    (length, keys), group = (q.shape[2], k.shape[2]), q.shape[1] // k.shape[1]
    if lower_right and length != keys:
        mask, is_causal = q.new_empty((length, keys), dtype=torch.bool), False
        _lower_right(mask)
    if mask is not None:
        mask = mask[(None,) * (4 - mask.ndim)].expand(-1, -1, -1, keys)
        if mask.dtype == torch.bool:
            mask = torch.where(mask, q.new_zeros((), dtype=dtype), -torch.inf)
        elif mask.dtype != torch.float16:
            mask = _without_overflow(mask)
        mask = _in_rows(mask, dtype)
    if group > 1:
        k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    queries, k, v = (_in_rows(tensor, dtype) for tensor in (q, k, v))
    out = F.scaled_dot_product_attention(queries, k, v, mask, is_causal=is_causal, scale=scale)
    if mask is not None:
        out.masked_fill_(mask.isneginf().all(3, keepdim=True), 0)
    return _laid_out(out.to(q.dtype), _by_token(q))


def _without_overflow(mask: Tensor) -> Tensor:
    """The fused kernels scale a mask, which turns the least values into minus infinity. This shrinks those in order."""
    return torch.maximum(mask, (mask * 2.0**-16).sub_(2.0**104))


def _in_rows(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if tensor.dtype == dtype and aligned(tensor):
        return tensor
    return tensor.new_empty(tensor.shape, dtype=dtype).copy_(tensor)
