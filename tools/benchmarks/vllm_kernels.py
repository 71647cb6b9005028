"""The races that the plug-in reads at start-up: our best candidate against vLLM's kernel, as the seed has them."""

from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

import tunedb

from .results import print_table

Shape = dict[str, Any]
TOKENS = 1, 8, 32, 128, 512


class Race(NamedTuple):
    op: str
    rival: str
    shapes: list[Shape]
    size: str = "M"  # which counts the tokens of a step


_LAYERS = [{"N": n, "K": k} for n, k in ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))]
_INT4 = [layer | {"weights": "int4_g128"} for layer in _LAYERS]
_FP8 = [layer | {"weights": "fp8_block", "round_x": True} for layer in _LAYERS]
_GATED = [{"N": n, "K": k, "activation": "silu"} for n, k in ((14336, 4096), (8192, 2048))]
_HEADS = [{"Hq": 32, "Hkv": kv_heads, "D": size} for kv_heads, size in ((8, 128), (8, 64), (4, 128))]
_DECODING = [heads | {"L": 1, "S": 1024, "page": 16, "mask": "causal"} for heads in _HEADS]
RACES = {
    "int4 layers, against Machete": Race("quant_linear", "vllm_machete", _INT4),
    "int4 layers, against Marlin": Race("quant_linear", "vllm_marlin", _INT4),
    "block fp8 layers, against DeepGEMM": Race("quant_linear", "vllm_deep_gemm", _FP8),
    "a gated layer": Race("gated_linear", "vllm", _GATED),
    "a norm that adds the residual": Race("add_rms_norm", "vllm", [{"N": 2048}, {"N": 4096}]),
    "the rotation and the cache": Race("rotary_paged", "vllm", _HEADS[:2]),
    "experts": Race("moe", "vllm", [{"E": 128, "N": 768, "K": 2048, "top_k": 8}]),
    "decoding attention": Race("varlen_attention", "vllm", _DECODING, "B"),
}


def stored_races(folder: Path) -> None:
    """Our speed over vLLM's kernel, by the tokens of a step, from the H100's seed. Nothing is timed here."""
    with tunedb.Database() as seeds:
        rows = [[name, *(_speed(seeds, race, tokens) for tokens in TOKENS)] for name, race in RACES.items()]
    print_table(["part", *map(str, TOKENS)], rows, 1)


def _speed(seeds: tunedb.Database, race: Race, tokens: int) -> str:
    """The geomean of its shapes, if each was tuned itself."""
    sized = {race.size: tokens, "dtype": "bfloat16"}
    found = [seeds.compare(race.op, shape | sized, race.rival, "H100 SXM") for shape in race.shapes]
    speeds = [each.backend_us / each.best_us for each in found if each and each.is_own]
    return f"{geometric_mean(speeds):.2f}x" if len(speeds) == len(found) else ""
