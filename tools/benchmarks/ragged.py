"""Attention over sequences of unequal lengths, against FlashAttention-3 as vLLM builds it. Every result is checked."""

from importlib import import_module
from math import exp
from pathlib import Path
from random import Random
from statistics import geometric_mean
from typing import Any

import torch
from torch import Tensor

from tunedb_kernels import decode_attention

from .attention import PEAK, cache
from .races import Shape, race, tune
from .results import print_table
from .timers import arguments

KEYS, PAGE, ROOM = 65536, 16, 32768  # of a decoded batch; and the most that one of its sequences may have
BATCHES = 16, 64
OP = "varlen_attention"


def varlen(batch: int, queries: int, keys: int, **changes: Any) -> Shape:
    return cache(batch, 32, 8, keys) | {"L": queries, "mask": "causal"} | changes


VARLEN = {
    "4 prompts of up to 4096": varlen(4, 4096, 4096),
    "8 prompts of up to 2048": varlen(8, 2048, 2048),
    "32 prompts of up to 512": varlen(32, 512, 512),
    "an encoder's 32 of up to 512": varlen(32, 512, 512, Hq=12, Hkv=12, D=64, mask=None),
    "prompts and decoding": varlen(32, 2048, 2048),
    "the same in pages": varlen(32, 2048, 2048, page=PAGE),
    "4 speculated tokens, in pages": varlen(64, 4, 2048, page=PAGE),
}
FP8 = varlen(64, 1, 4096, page=PAGE, fp8_cache=True)


def mixes(batch: int) -> dict[str, list[int]]:
    rng = Random(1)
    draws = [exp(rng.gauss(0, 1)) for _ in range(batch)]
    return {
        "even": [KEYS // batch] * batch,
        "log-normal": [round(draw * KEYS / sum(draws)) for draw in draws],
        "one long": [ROOM] + [(KEYS - ROOM) // (batch - 1)] * (batch - 1),
    }


def paged(keys: list[int], room: int) -> tuple[Tensor, ...]:
    """The arguments of `decode_attention`, with the pages in a random order."""
    lengths = torch.tensor(keys, dtype=torch.int32, device="cuda")
    in_use = torch.arange(0, room, PAGE, device="cuda") < lengths[:, None]
    order = torch.randperm(int(in_use.sum()), dtype=torch.int32, device="cuda")
    k, v = (torch.randn(len(order), PAGE, 8, 128, dtype=torch.bfloat16, device="cuda").transpose(1, 2) for _ in "kv")
    q = 3 * torch.randn(len(keys), 32, 128, dtype=torch.bfloat16, device="cuda")
    return q, k, v, lengths, torch.zeros_like(in_use, dtype=torch.int32).masked_scatter_(in_use, order)


def _flash(q: Tensor, k: Tensor, v: Tensor, tops: Tensor, longest: int, keys: int, named: dict[str, Any]) -> Any:
    interface = import_module("vllm.vllm_flash_attn.flash_attn_interface")
    return interface.flash_attn_varlen_func(q, k, v, longest, tops, keys, **named, fa_version=3)


def _against_flash(ours: Any, sets: Any, theirs: Any) -> tuple[float, float]:
    result = ours(*sets[0])
    torch.testing.assert_close(result[0] if type(result) is tuple else result, _flash(*theirs[0]), atol=0.04, rtol=0.02)
    times = race({"ours": (ours, sets), "theirs": (_flash, theirs)})
    return times["ours"], times["theirs"] / times["ours"]


def _print_summary(gains: list[float]) -> None:
    print(f"Against FlashAttention-3: geomean {geometric_mean(gains):.3f}x, worst {min(gains):.3f}x")


def ragged(folder: Path) -> None:
    """Paged decoding of 65k keys in any mix of lengths, over an fp8 cache, and `varlen_attention`."""
    decoded = [cache(batch, 32, 8, ROOM, PAGE) for batch in BATCHES] + [cache(64, 32, 8, FP8["S"], PAGE)]
    winner = tune(folder, [*(("decode_attention", s) for s in decoded), *((OP, s) for s in (*VARLEN.values(), FP8))])
    _decoding()
    _in_fp8()
    rows, gains = [], []
    for name, shape in VARLEN.items():
        sets, theirs = arguments(OP, shape), []
        for q, k, v, tops, offsets, _, table, _, longest, keys, *_ in sets:
            where = {"cu_seqlens_k": offsets} if table is None else {"seqused_k": offsets.diff(), "block_table": table}
            theirs.append((q, k, v, tops, longest, keys, where | {"causal": bool(shape["mask"])}))
        time, gain = _against_flash(torch.ops.tunedb.varlen_attention, sets, theirs)
        rows.append([name, winner(OP, shape), len(sets[0][0]), f"{time:.1f}", f"{gain:.3f}x"])
        gains.append(gain)
    print_table(["batch", "winner", "queries", "µs", "against FlashAttention-3"], rows, 2)
    _print_summary(gains)


def _decoding() -> None:
    rows, gains = [], []
    for batch in BATCHES:
        tops, even = torch.arange(batch + 1, dtype=torch.int32, device="cuda"), 0.0
        for name, keys in mixes(batch).items():
            sets, theirs = [paged(keys, ROOM) for _ in range(2)], []
            for q, k, v, lengths, table in sets:
                named = {"seqused_k": lengths, "block_table": table, "causal": True}
                theirs.append((q, k.transpose(1, 2), v.transpose(1, 2), tops, 1, max(keys), named))
            time, gain = _against_flash(decode_attention, sets, theirs)
            even, share = even or time, sum(keys) * 4096 / time / PEAK
            rows.append([name, batch, f"{time:.1f}", f"{share:.1%}", f"{time / even:.3f}", f"{gain:.3f}x"])
            gains.append(gain)
    print_table(["lengths", "batch", "µs", "of 3.0 TB/s", "over even", "against FlashAttention-3"], rows, 1)
    _print_summary(gains)


def _in_fp8() -> None:
    rows = []
    for length in (1024, 4096):
        wide = [paged([length] * FP8["B"], FP8["S"]) for _ in range(2)]
        narrow = [(q, *(x.to(torch.float8_e4m3fn) for x in (k, v)), *rest) for q, k, v, *rest in wide]
        q, k, v, *rest = narrow[0]
        expected = decode_attention(q, k.to(q.dtype), v.to(q.dtype), *rest)
        torch.testing.assert_close(decode_attention(*narrow[0]), expected, atol=0.04, rtol=0.02)
        slow, fast = race({"bf16": (decode_attention, wide), "fp8": (decode_attention, narrow)}).values()
        rows.append([2 * wide[0][1].nbytes >> 20, f"{slow:.1f}", f"{fast:.1f}", f"{slow / fast:.3f}x"])
    print_table(["MiB in bf16", "µs in bf16", "in fp8", "gain"], rows, 0)
