"""`varlen_attention` on the heads of today's models, in vLLM's own cache, against FlashAttention-3."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from itertools import accumulate
from math import ceil
from pathlib import Path
from random import Random
from statistics import geometric_mean
from typing import Any, NamedTuple

import torch
from torch import Tensor

import tunedb
from tunedb_kernels import varlen_attention

from .races import race
from .results import print_table

PAGE, ROOM = 16, 32768  # keys of a page, and of a row of the table
SPREAD = 0.5  # of the lengths' logarithms
COLD = 200 << 20  # bytes of caches that are read in turn, so that none is left in the L2
SEED = 2  # change it with the seeds, so that the drawn heads had no part in making them
FP8 = torch.float8_e4m3fn
Lengths = Sequence[tuple[int, int]]  # each sequence's queries and keys


class Heads(NamedTuple):
    queries: int
    keys: int
    size: int
    window: int = 0
    softcap: float = 0.0
    sinks: bool = False
    fp8_cache: bool = False

    def __str__(self) -> str:
        options = [f"window {self.window}"] if self.window else []
        options += [name for name in ("softcap", "sinks", "fp8_cache") if getattr(self, name)]
        return ", ".join([*map(str, self[:3]), *options])


KINDS = [
    Heads(40, 8, 128),
    Heads(40, 8, 128, fp8_cache=True),
    Heads(8, 1, 128),
    Heads(16, 8, 256),
    Heads(16, 8, 256, window=1024),
    Heads(32, 16, 128, softcap=50.0),
    Heads(64, 8, 64, sinks=True),
    Heads(64, 8, 64, window=128, sinks=True),
    Heads(32, 32, 96),
]
# Other models' heads, of which three are drawn.
OTHERS = [
    Heads(28, 4, 128),
    Heads(32, 4, 128),
    Heads(14, 2, 64),
    Heads(32, 8, 64),
    Heads(24, 8, 128),
    Heads(96, 8, 128),
    Heads(32, 8, 128, window=4096),
    Heads(16, 8, 256, window=4096, softcap=50.0),
    Heads(8, 4, 256, window=1024),
    Heads(16, 2, 256),
    Heads(32, 32, 128),
]


def log_normal(count: int, mean: int) -> list[int]:
    rng = Random(count * mean)
    draws = [rng.lognormvariate(0, SPREAD) for _ in range(count)]
    return [round(draw * mean * count / sum(draws)) for draw in draws]


def decoding(count: int, keys: int) -> Lengths:
    return [(1, length) for length in log_normal(count, keys)]


MIXED = [*decoding(40, 1200), *((length, length) for length in log_normal(4, 1500))]
DECODED = {
    f"{count} x {keys:,}": decoding(count, keys)
    for count, keys in [(1, 8000), (3, 5000), (16, 2000), (48, 900), (64, 3000)]
}


def batch_of(heads: Heads, lengths: Lengths) -> dict[str, Any]:
    """Keywords for `varlen_attention`. As in vLLM, each key lies beside its value, and the table has room to spare."""
    counts, keys = zip(*lengths, strict=True)
    numbers = partial(torch.tensor, dtype=torch.int32, device="cuda")
    random = partial(torch.randn, dtype=torch.bfloat16, device="cuda")
    in_use = torch.arange(0, ROOM, PAGE, device="cuda") < numbers(keys)[:, None]
    order = torch.randperm(sum(ceil(count / PAGE) for count in keys), dtype=torch.int32, device="cuda")
    cache = random(len(order), PAGE, heads.keys, 2 * heads.size).to(FP8 if heads.fp8_cache else torch.bfloat16)
    scale = torch.full((), 0.75, device="cuda").expand(len(keys), heads.keys) if heads.fp8_cache else None
    return {
        "q": (2 * random(sum(counts), heads.queries, heads.size)).to(cache.dtype).to(torch.bfloat16),
        "k": cache[..., : heads.size],
        "v": cache[..., heads.size :],
        "cu_seqlens_q": numbers([0, *accumulate(counts)]),
        "max_seqlen_q": max(counts),
        "max_seqlen_k": max(keys),
        "seqused_k": numbers(keys),
        "block_table": torch.zeros_like(in_use, dtype=torch.int32).masked_scatter_(in_use, order),
        "causal": True,
        "window_size": (heads.window - 1, 0) if heads.window else (-1, -1),
        "softcap": heads.softcap,
        "sinks": random(heads.queries) if heads.sinks else None,
        "k_descale": scale,
        "v_descale": scale,
    }


def batches_of(heads: Heads, lengths: Lengths) -> list[dict[str, Any]]:
    seen = sum(min(keys, queries + (heads.window or keys)) for queries, keys in lengths)
    size = seen * heads.keys * heads.size * (2 if heads.fp8_cache else 4)
    return [batch_of(heads, lengths) for _ in range(min(64, max(2, ceil(COLD / size))))]


def flash(batch: dict[str, Any]) -> Callable[[], Tensor]:
    """With its schedule made beforehand. Over an fp8 cache its queries are fp8 too, and are narrowed beforehand."""
    interface, named = import_module("vllm.vllm_flash_attn.flash_attn_interface"), dict(batch)
    (_, heads, size), k = batch["q"].shape, batch["k"]
    named["s_aux"], named["q"] = named.pop("sinks"), batch["q"].to(k.dtype)
    if k.dtype == FP8:
        named["q_descale"] = torch.ones((), device="cuda").expand_as(batch["k_descale"])
    named["scheduler_metadata"] = interface.get_scheduler_metadata(
        *(len(batch["seqused_k"]), batch["max_seqlen_q"], batch["max_seqlen_k"], heads, k.shape[2], size),
        cache_seqlens=batch["seqused_k"],
        qkv_dtype=k.dtype,
        page_size=PAGE,
        has_softcap=batch["softcap"] > 0,
        **{name: batch[name] for name in ("cu_seqlens_q", "causal", "window_size")},
    )
    return partial(interface.flash_attn_varlen_func, **named, fa_version=3)


def _compare(heads: Heads, lengths: Lengths) -> tuple[float, float]:
    """Our time, and our speed over theirs. Their fp8 weights have three bits, so the two then agree only roughly."""
    batches = batches_of(heads, lengths)
    ours, theirs = [(partial(varlen_attention, **batch),) for batch in batches], [(flash(batch),) for batch in batches]
    result, expected = ours[0][0]().float(), theirs[0][0]().float()
    error = ((result - expected).norm(dim=2) / expected.norm(dim=2)).max().item()
    if not error < (0.15 if heads.fp8_cache else 0.02):
        raise SystemExit(f"With heads of {heads}, a result is off FlashAttention-3's by {error:.1%}")
    times = race({"ours": (lambda call: call(), ours), "theirs": (lambda call: call(), theirs)})
    return times["ours"], times["theirs"] / times["ours"]


def paged(folder: Path) -> None:
    """From the shipped databases alone, against FlashAttention-3 as vLLM builds it, with its schedule made beforehand.

    The cache is laid out as vLLM's, in pages of 16, and lengths are log-normal. The mixed batch has 4 prompts of about
    1,500 tokens, and 40 sequences that decode at about 1,200. The others only decode, at so many sequences times keys.
    Over an fp8 cache, FlashAttention-3's queries are fp8 too. The last three kinds of head are drawn at random.
    """
    tunedb.configure(db=[])
    batches = {"mixed": MIXED, **{f"decoding, {name}": lengths for name, lengths in DECODED.items()}}
    mixed, decoded = [], []
    for heads in KINDS + Random(SEED).sample(OTHERS, 3):
        results = {name: _compare(heads, lengths) for name, lengths in batches.items()}
        rows = [[str(heads), name, f"{time:.1f}", f"{gain:.2f}x"] for name, (time, gain) in results.items()]
        print_table(["heads, of keys, size", "batch", "µs", "against FlashAttention-3"], rows, 2)
        mixed.append(results.pop("mixed")[1])
        decoded += [gain for _, gain in results.values()]
    for name, gains in {"A mixed batch": mixed, "Decoding": decoded}.items():
        print(f"{name} against FlashAttention-3: geomean {geometric_mean(gains):.3f}x, worst {min(gains):.3f}x")
