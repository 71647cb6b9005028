"""Calls of every op that no seed holds and no survey picks: half from other models' sizes, half from random ones."""

import random
from collections.abc import Callable, Iterator
from itertools import cycle, islice
from typing import Any, NamedTuple

from tunedb.lookup.buckets import span
from tunedb.lookup.catalog import Catalog
from tunedb.lookup.staleness import same_gpu

from .races import Case, Shape


class Model(NamedTuple):
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_size: int


MODELS = {
    "Qwen3-0.6B": Model(1024, 3072, 16, 8, 128),
    "Qwen3-14B": Model(5120, 17408, 40, 8, 128),
    "Gemma-3-4B": Model(2560, 10240, 8, 4, 256),
    "Gemma-3-12B": Model(3840, 15360, 16, 8, 256),
    "Gemma-2-27B": Model(4608, 36864, 32, 16, 128),
    "Yi-34B": Model(7168, 20480, 56, 8, 128),
    "Falcon-7B": Model(4544, 18176, 71, 1, 64),
    "GLM-4-9B": Model(4096, 13696, 32, 2, 128),
    "InternLM2-20B": Model(6144, 16384, 48, 8, 128),
    "MiniCPM-2B": Model(2304, 5760, 36, 36, 64),
    "ViT-g": Model(1408, 6144, 16, 16, 88),
    "ViT-bigG": Model(1664, 8192, 16, 16, 104),
    "Qwen2.5-VL's encoder": Model(1280, 3420, 16, 16, 80),
    "ModernBERT-large": Model(1024, 2624, 16, 16, 64),
    "Stable Diffusion 3": Model(1536, 6144, 24, 24, 64),
}
EXPERTS = {  # E, N, K and top_k
    "Phi-3.5-MoE": (16, 6400, 4096, 2),
    "Granite-1B-A400M": (32, 512, 1024, 8),
    "Qwen2-57B-A14B": (64, 2560, 3584, 8),
    "ERNIE-4.5-21B": (64, 1536, 2560, 6),
    "Qwen3-Next": (512, 512, 2048, 10),
    "LFM2-8B": (32, 1792, 2048, 4),
}
EPILOGUES: list[Shape] = [
    {"bias": True},
    *({"bias": True, "activation": name} for name in ("relu", "gelu", "gelu_tanh")),
    {"activation": "silu"},
    {"residual": True},
    {"bias": True, "residual": True},
]
DTYPES = "bfloat16", "float16"
FEW_ROWS = 64  # the most of a quantised product


def size(rng: random.Random, low: int, high: int, step: int = 1) -> int:
    """Log-uniform, so that small and large ones count alike."""
    return int(max(1, round(low * (high / low) ** rng.random() / step)) * step)


def _model(rng: random.Random) -> Model:
    if rng.random() < 0.5:
        return rng.choice([*MODELS.values()])
    widths = (size(rng, 256, high, 8 if rng.random() < 0.1 else 64) for high in (8192, 20000))
    kv_heads = size(rng, 1, 16)
    return Model(next(widths), next(widths), kv_heads * size(rng, 1, 8), kv_heads, rng.choice([64, 96, 128, 128]))


def _product(rng: random.Random, rows: int = 4096, model: Model | None = None) -> Shape:
    hidden, wide, heads, kv_heads, head = model or _model(rng)
    n, k = rng.choice([(wide, hidden), (hidden, wide), (hidden, hidden), ((heads + 2 * kv_heads) * head, hidden)])
    return {"M": size(rng, 1, rows), "N": n, "K": k}


def _gated(rng: random.Random) -> Shape:
    hidden, wide, *_ = _model(rng)
    return {"M": size(rng, 1, 4096), "N": wide, "K": hidden, "activation": rng.choice(["silu", "silu", "gelu_tanh"])}


def _matmul(rng: random.Random) -> Shape:
    narrow = rng.choice(["int8", "int8", "float8_e4m3fn", None])
    return _product(rng) | {"batch": 1, "layout": rng.choice(["nt", "nt", "nn"])} | ({"b": narrow} if narrow else {})


def _quantised(rng: random.Random) -> Shape:
    shape = _product(rng, FEW_ROWS)
    grouped = ["int4_g128", "int4_g128", "int4_g64"] * (shape["K"] % 128 == shape["N"] % 8 == 0)
    return shape | {"weights": rng.choice(["int8", "fp8", *grouped])}


def _moe(rng: random.Random) -> Shape:
    sizes = rng.choice([*EXPERTS.values()])
    return {"M": size(rng, 1, 4096), **dict(zip(("E", "N", "K", "top_k"), sizes, strict=True))}


def _heads(rng: random.Random) -> Shape:
    return dict(zip(("Hq", "Hkv", "D"), _model(rng)[2:], strict=True))


def _attention(rng: random.Random) -> Shape:
    length, mask = size(rng, 32, 4096), rng.choice([None, "causal", "causal", "boolean"])
    return _heads(rng) | {"B": size(rng, 1, 8192 // length), "L": length, "S": length, "mask": mask}


def _decode(rng: random.Random) -> Shape:
    keys = size(rng, 128, 16384)
    return _heads(rng) | {"B": size(rng, 1, min(64, 65536 // keys)), "S": keys}


def _norm(rng: random.Random) -> Shape:
    return {"M": size(rng, 1, 16384), "N": _model(rng).hidden}


def _softmax(rng: random.Random) -> Shape:
    columns = size(rng, 16, 200_000)
    return {"M": size(rng, 1, min(65536, 2**26 // columns)), "N": columns}


GROUPS: dict[str, tuple[str, int, Callable[[random.Random], Shape]]] = {  # each one's op, and its count in each dtype
    "linear": ("linear", 50, _product),
    "linear, with an epilogue": ("linear", 21, lambda rng: _product(rng) | rng.choice(EPILOGUES)),
    "gated_linear": ("gated_linear", 15, _gated),
    "matmul": ("matmul", 15, _matmul),
    "quant_linear": ("quant_linear", 15, _quantised),
    "moe": ("moe", 15, _moe),
    "attention": ("attention", 15, _attention),
    "decode_attention": ("decode_attention", 15, _decode),
    "rotary": ("rotary", 15, lambda rng: _heads(rng) | {"M": size(rng, 1, 8192)}),
    "rms_norm": ("rms_norm", 15, _norm),
    "add_rms_norm": ("add_rms_norm", 15, _norm),
    "softmax": ("softmax", 15, _softmax),
    "softmax_backward": ("softmax_backward", 15, _softmax),
}


def draw(group: str, dtype: str, seed: int, gpu: str | None = None) -> list[Case]:
    """Less any that falls in a bucket which was tuned."""
    (op, count, make), rng, shipped = GROUPS[group], random.Random(f"{group} {dtype} {seed}"), Catalog()
    dtypes: dict[str, Any] = {"a": dtype, "b": dtype} if op == "matmul" else {"dtype": dtype}

    def cases() -> Iterator[Case]:
        while True:
            if shipped.lookup(op, shape := dtypes | make(rng), gpu).match not in ("exact", "bucket"):
                yield op, shape

    return [*islice(cases(), count)]


def products(count: int, seed: int, gpu: str | None = None) -> dict[str, list[Shape]]:
    """Plain `linear`, in two groups of so many shapes. In each, the dtypes take turns."""
    rng, shipped = random.Random(f"products {seed}"), Catalog()
    target, buckets = shipped.target(gpu), shipped.spec("linear").sizes["M"]
    tunings = [tuning for tuning in shipped.tunings("linear") if same_gpu(tuning.target, target)]
    weights = {tuning.sizes[1:] for tuning in tunings}

    of_models: list[Shape] = []
    while len(of_models) < count:
        shape = _product(rng, model=rng.choice([*MODELS.values()]))
        if (shape["N"], shape["K"]) not in weights and shape not in of_models:
            of_models.append(shape)

    inside: list[Shape] = []
    plain = {tuning.sizes for tuning in tunings if dict(tuning.origin.traits).keys() == {"dtype"}}
    for m, n, k in rng.sample(sorted(sizes for sizes in plain if 2 < sizes[0] <= 4096), count):
        rows = span(buckets, m)
        inside.append({"M": rows[rng.randint(0, len(rows) // 8)], "N": n, "K": k})

    groups = {"of other models": of_models, "just inside a bucket": inside}
    return {
        name: [shape | {"dtype": dtype} for shape, dtype in zip(shapes, cycle(DTYPES))]
        for name, shapes in groups.items()
    }
