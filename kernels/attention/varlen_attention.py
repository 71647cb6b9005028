"""`varlen_attention`: packed sequences of any lengths, each over its own keys, with FlashAttention's arguments."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

import tunedb
from tunedb import Config, Plan, Problem, Target, UsageError

from .. import adapter, stock
from ..checking import random, tolerance
from ..makers import tuned_over
from ..targets import has_fp8, has_little_shared_memory, is_sm80
from ..tensors import DTYPES, HALVES, MAX_SIZE, cdiv, power_of_two
from . import prefill, split_kv, tile_list, torch_flash
from .call import HEAD_SIZES, aligned, padded, require_heads, require_numbers, suits_grid_of_sdpa, with_positive_scale
from .flash import BANDS
from .ragged import MAX_KEYS, UNBOUNDED, Ragged, mixed_lengths
from .shares import Few

NAME = "varlen_attention"
FP8 = torch.float8_e4m3fn
FEW = 16  # queries of a sequence. Up to so many, programs share its keys; beyond, its queries
QUERIES, KEYS = [1, 4, FEW, *(1 << power for power in range(6, 18))], [1 << power for power in range(7, 18)]
WINDOWS = [256, 1024, 4096]
MAX_PROMPTS = 8192  # tokens. A batch that is made for tuning decodes its other sequences, as a server's would
STEP = 512  # queries whose scores the reference holds at once

# FlashAttention's further arguments, in its versions 2 to 4 and in vLLM's, with the values that ask for nothing.
IDLE: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("alibi_slopes", "seqused_q", "qv", "q_v", "q_descale", "out", "s_aux"), (None,)),
    **dict.fromkeys(("learnable_sink", "page_table", "scheduler_metadata", "cp_tot_seqused_k", "pack_gqa"), (None,)),
    **dict.fromkeys(("attention_chunk", "sm_margin", "cp_rank"), (0,)),
    "return_attn_probs": (False,),
    "num_splits": (0, 1),
    "fa_version": (2, 3, 4),
    "cp_world_size": (1,),
}


def _call(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    lengths: Tensor | None,
    block_table: Tensor | None,
    starts: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    scale: float | None,
    left: int,
    right: int,
    *more: Any,
) -> Ragged:
    k, v = ((cache if cache.ndim == 4 else cache[None]).transpose(1, 2) for cache in (k, v))
    left, right = (UNBOUNDED if side < 0 else min(side, UNBOUNDED) for side in (left, right))
    scale = q.shape[2] ** -0.5 if scale is None else scale
    return Ragged(q, k, v, lengths, block_table, starts, scale, cu_seqlens_q, cu_seqlens_k, left, right, *more)


def window_trait(keys: int) -> int:
    """For a query that sees so many keys up to its own: the first of WINDOWS that holds them, or else 0."""
    return next((size for size in WINDOWS if 0 < keys <= size), 0)


def _problem(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> dict[str, Any]:
    tops, offsets, lengths, table, starts, longest, keys, _, left, right, softcap, sinks, *_ = rest
    if q.ndim != 3 or k.shape != v.shape or k.shape[-1:] != q.shape[2:] or k.ndim not in (4, 3 + (table is not None)):
        got = ", ".join(str([*tensor.shape]) for tensor in (q, k, v))
        raise UsageError(
            f"{NAME} needs q of shape [tokens, Hq, D], and k and v of shape [tokens, Hkv, D], "
            f"or with a block_table [pages, page, Hkv, D]; got {got}"
        )
    if tops is not None and (tops.ndim != 1 or not len(tops)):
        raise UsageError(f"{NAME} needs cu_seqlens_q of shape [B + 1]; got {[*tops.shape]}")
    call, in_fp8 = _call(q, k, v, *rest), k.dtype == v.dtype == FP8 and q.element_size() == 2
    require_heads(NAME, q, call.k, call.v, FP8 if in_fp8 else None)
    require_numbers(NAME, call.batch + 1, cu_seqlens_q=tops, cu_seqlens_k=offsets)
    require_numbers(NAME, call.batch, seqused_k=lengths, starts=starts, block_table=table)
    if table is None and (offsets is None if k.ndim == 3 else offsets is not None or len(k) != call.batch):
        raise UsageError(f"{NAME} needs cu_seqlens_k for packed keys, and a block_table for keys in pages")
    _require_options(call, in_fp8)
    if max(call.room, len(q)) > MAX_KEYS or call.batch + len(q) // 16 > tile_list.MAX_COUNT or min(longest, keys) < 0:
        raise UsageError(
            f"{NAME} takes up to {MAX_KEYS:,} keys, {tile_list.MAX_COUNT:,} sequences and 16 times as many tokens, and "
            f"no negative length; got room for {call.room:,}, {call.batch:,}, {len(q):,} and {min(longest, keys)}"
        )
    return {
        "B": call.batch,
        "Hq": q.shape[1],
        "Hkv": call.k.shape[1],
        "L": max(longest, 1) * bool(len(q)),
        "S": max(keys, 1),
        "D": q.shape[2],
        "dtype": DTYPES[q.dtype],
        "fp8_cache": in_fp8,
        "page": 0 if table is None else k.shape[1],
        "mask": "window" if left >= 0 else "causal" if right >= 0 else None,
        "window": window_trait(left + 1),
        "softcap": softcap > 0,
        "sinks": sinks is not None,
        "layout": "rows" if all(map(aligned, (q, k, v))) else "strided",
    }


def _require_options(call: Ragged, in_fp8: bool) -> None:
    if not 0 <= call.softcap < torch.inf:
        raise UsageError(f"attention needs a softcap that is positive, or 0 for none; got {call.softcap}")
    if call.sinks is not None and (call.sinks.shape != call.q.shape[1:2] or call.sinks.dtype not in DTYPES):
        got = f"{[*call.sinks.shape]} in {call.sinks.dtype}"
        raise UsageError(f"attention needs sinks of shape [{call.q.shape[1]}], one float for each head; got {got}")
    heads = call.k.shape[1], call.batch
    for scale in (scale for scale in (call.k_scale, call.v_scale) if scale is not None):
        fits = scale.ndim <= 2 and all(n in (1, full) for n, full in zip(scale.shape[::-1], heads, strict=False))
        if not (in_fp8 and fits and scale.dtype == torch.float32):
            raise UsageError(
                f"attention takes scales only for a cache in {FP8}, in float32, that broadcast to {[*heads[::-1]]}; "
                f"got {[*scale.shape]} in {scale.dtype}, for a cache in {call.k.dtype}"
            )


def _inputs(problem: Problem, device: torch.device) -> tuple[Any, ...]:
    """Lengths are mixed. Pages are in a random order, and a window of no given size is a wide one."""
    batch, longest, room, page, heads = (problem[name] for name in ("B", "L", "S", "page", "Hkv"))
    if type(page) is not int or page < 0:
        raise UsageError(f"{NAME} needs a page of 0, for none, or more; got page={page}")
    if problem["window"] and problem["mask"] != "window":
        raise UsageError(f"{NAME} takes window={problem['window']} only with mask=window; got mask={problem['mask']}")
    keys, dtype = mixed_lengths(batch, room), getattr(torch, problem["dtype"])
    counts = [longest] * batch if longest <= FEW else mixed_lengths(batch, longest)
    counts = [
        n if n == longest or total <= MAX_PROMPTS else 1 for n, total in zip(counts, accumulate(counts), strict=True)
    ]
    skipped, used = int(problem["layout"] == "strided"), [cdiv(count, page or 1) for count in keys]

    def vectors(*shape: int, dtype: torch.dtype = dtype, scale: float = 1.0) -> Tensor:
        return random((*shape, problem["D"] + skipped), dtype, device, scale)[..., skipped:]

    def sums(numbers: list[int]) -> Tensor:
        return torch.tensor([0, *accumulate(numbers)], dtype=torch.int32, device=device)

    shape = (sum(used), page, heads) if page else (sum(keys), heads)
    k, v = (vectors(*shape, dtype=FP8 if problem["fp8_cache"] else dtype) for _ in "kv")
    table = torch.empty((batch, cdiv(room, page)), dtype=torch.int32, device=device) if page else None
    if table is not None and not table.is_meta:
        in_use = torch.arange(table.shape[1], device=device) < torch.tensor(used, device=device)[:, None]
        table.zero_().masked_scatter_(in_use, torch.randperm(len(k), device=device).int())
    scales = [torch.full((), value, device=device) if problem["fp8_cache"] else None for value in (0.75, 1.5)]
    left = problem["window"] - 1 if problem["window"] else max(room // 4, WINDOWS[-1])
    window = {None: (-1, -1), "causal": (-1, 0), "window": (left, 0)}[problem["mask"]]
    sinks = random([problem["Hq"]], dtype, device, 3) if problem["sinks"] else None
    q, options = (
        vectors(sum(counts), problem["Hq"], scale=3),
        (None, *window, 10.0 * problem["softcap"], sinks, *scales),
    )
    return q, k, v, sums(counts), sums(keys), None, table, None, longest, room, *options


def _one_by_one(*args: Any) -> tuple[Tensor, Tensor]:
    """In at least float32. It reads the lengths on the host."""
    call = _call(*args)
    (tokens, heads, _), wide = call.q.shape, torch.promote_types(call.q.dtype, torch.float32)
    out, lse = call.q.new_zeros(call.q.shape), call.q.new_full((heads, tokens), -torch.inf, dtype=torch.float32)
    tops = range(tokens + 1) if call.tops is None else call.tops.clamp(0, tokens).tolist()
    sinks = call.q.new_full((heads,), -torch.inf) if call.sinks is None else call.sinks
    for b in range(call.batch if heads else 0):
        places, end, k, v = _keys_of(call, b, tops[b + 1] - tops[b], wide)
        for top in range(tops[b], tops[b + 1], STEP):
            rows = slice(top, min(top + STEP, tops[b + 1]))
            ahead = places - torch.arange(rows.start, rows.stop, device=places.device)[:, None] - (end - tops[b + 1])
            scores = call.q[rows].to(wide).unflatten(1, (len(k), -1)).permute(1, 2, 0, 3) @ k[:, None].mT * call.scale
            scores = (scores / call.softcap).tanh() * call.softcap if call.softcap else scores
            scores = scores.masked_fill_((ahead > call.right) | (ahead < -call.left), -torch.inf)
            logs = scores.logsumexp(3).logaddexp(sinks.to(wide).view(len(k), -1, 1))
            weights = scores.sub_(logs.nan_to_num(torch.nan, neginf=0)[..., None]).exp_()
            out[rows], lse[:, rows] = (weights @ v[:, None]).flatten(0, 1).transpose(0, 1), logs.flatten(0, 1)
    return out, lse


def _keys_of(call: Ragged, b: int, count: int, wide: torch.dtype) -> tuple[Tensor, int, Tensor, Tensor]:
    """The places of the keys that a sequence sees, the place after its last, and those keys and values by head."""
    start, end = 0, call.room if call.offsets is None else int(call.offsets[b + 1] - call.offsets[b])
    end = end if call.lengths is None else int(call.lengths[b])
    if call.offsets is not None and call.table is None:
        start, end = int(call.offsets[b]), min(int(call.offsets[b]) + end, int(call.offsets[b + 1]))
    end = max(0, min(end, call.room))
    start = max(0, start, end - count - call.left, 0 if call.starts is None else int(call.starts[b]))
    places = inner = torch.arange(min(start, end), end, device=call.q.device)
    outer = torch.full_like(places, b if call.offsets is None else 0)
    if call.table is not None:
        outer = call.table[b, places // call.k.shape[2]]
        outer, places = (numbers[(outer >= 0) & (outer < len(call.k))] for numbers in (outer, places))
        inner = places % call.k.shape[2]

    def gathered(cache: Tensor, scale: Tensor | None) -> Tensor:
        found = cache[outer, :, inner].to(wide).transpose(0, 1)
        return found if scale is None else found * scale.to(wide).expand(call.batch, len(found))[b, :, None, None]

    return places, end, gathered(call.k, call.k_scale), gathered(call.v, call.v_scale)


@tunedb.op(
    NAME,
    sizes={"B": "pow2", "Hq": "exact", "Hkv": "exact", "L": QUERIES, "S": KEYS},
    traits={
        "D": HEAD_SIZES,
        "dtype": [*DTYPES.values()],
        "fp8_cache": [False, True],
        "page": [],
        "mask": [None, "causal", "window"],
        "window": [0, *WINDOWS],
        "softcap": [False, True],
        "sinks": [False, True],
        "layout": ["rows", "strided"],
    },
    trait_defaults={
        "fp8_cache": False,
        "page": 0,
        "mask": None,
        "window": 0,
        "softcap": False,
        "sinks": False,
        "layout": "rows",
    },
    alike={
        "dtype": HALVES,
        "mask": ["causal", "window"],
        "window": [0, *WINDOWS],
        "softcap": [False, True],
        "sinks": [False, True],
    },
    problem=_problem,
    inputs=_inputs,
    tolerance=lambda problem: 3 * tolerance(getattr(torch, problem["dtype"]), 1, max(problem["S"], 1024)),
    examples=["B=4,Hq=8,Hkv=2,L=256,S=256,D=64,dtype=bfloat16,mask=causal"],
    any_layout=True,
    fake=lambda q, *_: (q.new_empty(q.shape), q.new_empty(q.shape[1::-1], dtype=torch.float32)),
)
def op(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    lengths: Tensor | None,
    block_table: Tensor | None,
    starts: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    scale: float | None = None,
    left: int = -1,
    right: int = -1,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    lengths_and_places = cu_seqlens_q, cu_seqlens_k, lengths, block_table, starts, max_seqlen_q, max_seqlen_k
    return _one_by_one(q, k, v, *lengths_and_places, scale, left, right, softcap, sinks, k_scale, v_scale)


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int | None, int | None] | None = (-1, -1),
    softcap: float | None = 0.0,
    alibi_slopes: None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    seqused_k: Tensor | None = None,
    sinks: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    return_softmax_lse: bool = False,
    **others: Any,
) -> Any:
    """Attention of q, [tokens, Hq, D], whose sequence b is the tokens from `cu_seqlens_q[b]` to `cu_seqlens_q[b + 1]`.

    k and v are packed alike, [tokens, Hkv, D], or with a `block_table` are [pages, page, Hkv, D]. The result is shaped
    as q. With `return_softmax_lse` it is a pair, whose second is each query's log-sum-exp, [Hq, tokens] in float32.

    FlashAttention's other arguments are taken at their defaults. Results repeat exactly, whatever `deterministic` says.
    """
    if others or alibi_slopes is not None or return_attn_probs:
        _require_idle(alibi_slopes=alibi_slopes, return_attn_probs=return_attn_probs, **others)
    if dropout_p:
        raise UsageError(f"{NAME} has no dropout; got dropout_p={dropout_p}")
    if cu_seqlens_q is None or (cu_seqlens_k is None and seqused_k is None):
        raise UsageError(f"{NAME} needs cu_seqlens_q, and cu_seqlens_k or seqused_k")
    if window_size is not None and (not isinstance(window_size, Sequence) or len(window_size) != 2):
        raise UsageError(f"{NAME} needs a window_size of (left, right), with -1 for no limit; got {window_size}")
    if max_seqlen_k is None:
        max_seqlen_k = len(k) if block_table is None else block_table.shape[-1] * k.shape[1]
    longest = _rounded(len(q) if max_seqlen_q is None else int(max_seqlen_q)), _rounded(int(max_seqlen_k))
    where = cu_seqlens_q, cu_seqlens_k, seqused_k, block_table, None
    left, right = (-1 if side is None else side for side in window_size or (-1, -1))
    options = softmax_scale, left, 0 if causal else right, float(softcap or 0), sinks, k_descale, v_descale
    result = op(q, k, v, *where, *longest, *options)
    return result if return_softmax_lse else result[0]


def _require_idle(**given: Any) -> None:
    for name, value in given.items():
        if name not in IDLE:
            raise TypeError(f"{NAME}() got an unexpected keyword argument {name!r}")
        if isinstance(value, Tensor) or value not in IDLE[name]:
            got = "a tensor" if isinstance(value, Tensor) else repr(value)
            raise UsageError(f"{NAME} takes {name} only as {' or '.join(map(repr, IDLE[name]))}; got {got}")


def _rounded(length: int) -> int:
    """So that a sequence may grow for a long time under one plan."""
    return length if length <= FEW else power_of_two(length)


@op.backend("zeros", constraint=lambda problem, *_: not problem.work)
def _stock(plan: Plan, config: Config, *args: Any) -> tuple[Tensor, Tensor]:
    out, lse = plan.empty(args[0].shape, args[0].dtype), plan.empty(args[0].shape[1::-1], torch.float32)
    plan.call(_fill, out, lse, *(args if plan.problem.work else ()))
    return out, lse


def _fill(out: Tensor, lse: Tensor, *args: Any) -> None:
    out[...], lse[...] = _one_by_one(*args) if args else (0, -torch.inf)


def _few(problem: Problem) -> Few:
    group = problem["Hq"] // problem["Hkv"]
    queries = problem["L"] if problem["L"] <= FEW else max(1, min(4, 32 // group))
    most = 64 if problem["dtype"] != "float32" and problem["D"] <= 128 else 32
    return Few(max(split_kv.GROUP_ROWS, min(power_of_two(queries * group), most)), queries, alone=problem["L"] <= FEW)


def _is_taken(problem: Problem, target: Target) -> bool:
    indexable = problem.work and problem["B"] * problem["Hq"] * FEW <= MAX_SIZE and not problem["Hq"] % problem["Hkv"]
    return bool(indexable and (has_fp8(target) or not problem["fp8_cache"]))


def _has_few_queries(problem: Problem, target: Target) -> bool:
    return bool(_is_taken(problem, target) and problem["L"] <= FEW)


def _can_split(problem: Problem, config: Config, target: Target) -> bool:
    return _has_few_queries(problem, target) and split_kv.legal(_few(problem).rows, problem, config, target)


def _for_few_queries(problem: Problem, target: Target) -> Config | None:
    """The config of `split_kv` beside a kernel that takes the long ones."""
    rows = _few(problem).rows
    return next((config for config in split_kv.CONFIGS if split_kv.legal(rows, problem, config, target)), None)


def _has_long_sequences(problem: Problem, target: Target) -> bool:
    return _is_taken(problem, target) and problem["L"] > FEW and _for_few_queries(problem, target) is not None


def _can_tile(problem: Problem, config: Config, target: Target) -> bool:
    m, n, d, width = config["BLOCK_M"], config["BLOCK_N"], padded(problem["D"]), 2 + 2 * (problem["dtype"] == "float32")
    fits = m * (d + n) // (32 * config["num_warps"]) <= (192 if width == 2 else 48)
    staged = (m + 2 * n * (config["num_stages"] + problem["fp8_cache"])) * d * width
    fits = fits and staged <= (target.shared_memory or staged)
    needs_few_rows = width == 4 or d > 128 or has_little_shared_memory(target)
    return fits and (m > 32 or needs_few_rows) and _has_long_sequences(problem, target)


def _prepared(plan: Plan, *args: Any) -> Ragged:
    call = _call(*args).made_dense(plan)
    q, scale = with_positive_scale(plan, call.q, call.scale)
    return call._replace(q=q, scale=scale)


def _build(launch: Callable[..., None], plan: Plan, config: Config, q: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    out, lse = plan.empty(q.shape, q.dtype), plan.empty(q.shape[1::-1], torch.float32)
    launch(plan, config, _prepared(plan, q, *rest), out, lse)
    return out, lse


def _by_keys(launch: Callable[..., None], plan: Plan, config: Config, call: Ragged, out: Tensor, lse: Tensor) -> None:
    launch(plan, config, call, out, lse, _few(plan.problem))


def _by_tiles(plan: Plan, config: Config, call: Ragged, out: Tensor, lse: Tensor) -> None:
    if call.tops is not None:
        prefill.launch(plan, config, call, out, lse, _few(plan.problem).queries)
    _by_keys(split_kv.launch, plan, _for_few_queries(plan.problem, plan.target) or config, call, out, lse)


def _by_first_tiles(plan: Plan, _: Config, call: Ragged, out: Tensor, lse: Tensor) -> None:
    """For a call that another back end cannot take, though its problem does not say so."""
    config = next(config for config in _TILED if _can_tile(plan.problem, config, plan.target))
    _by_tiles(plan, config, call, out, lse)


def _on_hopper(plan: Plan, config: Config, call: Ragged, out: Tensor, lse: Tensor) -> None:
    launch = _hopper.launch if _hopper.takes(call) else _by_first_tiles
    launch(plan, config, call, out, lse)


_TILES = [
    (128, 64, 8, 3),
    (128, 128, 8, 3),
    (64, 64, 4, 3),
    (64, 64, 4, 2),
    (64, 32, 4, 3),
    (32, 32, 4, 2),
    (16, 16, 8, 1),
]
_TILED = [
    {"BLOCK_M": m, "BLOCK_N": n, "BAND": band, "num_warps": warps, "num_stages": stages}
    for m, n, warps, stages in _TILES
    for band in BANDS[:0:-1]
]
_STEPS = {"L": "BLOCK_M", "S": "BLOCK_N"}
_hopper: Any = adapter.experimental(".hopper_ragged", __package__)


def _register_for_hopper(name: str, module: Any, takes: stock.Test, launch: Callable[..., None], **more: Any) -> None:
    """The first that picks a config is the default."""

    def legal(problem: Problem, config: Config, target: Target) -> bool:
        return bool(takes(problem, target) and module.legal(problem, config, target))

    def picks(problem: Problem, target: Target) -> Sequence[Config]:
        return module.picks(problem, target) if takes(problem, target) else []

    op.backend(name, configs=module.CONFIGS, constraint=legal, heuristic=picks, **more)(partial(_build, launch))


op.backend("triton", **tuned_over(_TILED), constraint=_can_tile, default=True, steps=_STEPS)(partial(_build, _by_tiles))
_register = op.backend("triton_split", **tuned_over(split_kv.CONFIGS), constraint=_can_split, default=True)
_register(partial(_build, partial(_by_keys, split_kv.launch)))
if _hopper:
    _register_for_hopper("gluon", _hopper, _has_long_sequences, _on_hopper, steps=_STEPS)
for _name, _file in (("gluon_short", ".hopper_short"), ("gluon_split", ".hopper_split")):
    if _decoder := adapter.experimental(_file, __package__):
        _register_for_hopper(_name, _decoder, _has_few_queries, partial(_by_keys, _decoder.launch))


def _suits_torch_flash(problem: Problem, config: Config, target: Target) -> bool:
    if adapter.packed_attention is None or not is_sm80(target) or not suits_grid_of_sdpa(problem):
        return False
    has_option = any(problem[name] for name in ("page", "fp8_cache", "softcap", "sinks"))
    is_plain = not has_option and problem["dtype"] != "float32" and problem["layout"] == "rows"
    return is_plain and _has_long_sequences(problem, target)


@op.backend("sdpa_flash", constraint=_suits_torch_flash, vendor=True)
def _by_torch_flash(plan: Plan, config: Config, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    """The problem does not say whether the keys are packed."""
    if k.ndim == 4 or not len(k):
        return _build(_by_first_tiles, plan, config, q, k, v, *rest)
    return torch_flash.build(plan, _prepared(plan, q, k, v, *rest), k, v)


stock.backend(op, "torch")(_stock)
