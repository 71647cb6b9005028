"""Eleven families of `transformers`, before and after `accelerate`."""

import copy
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

import tunedb
from tunedb_kernels import accelerate

from .compiled_models import LAYERS, WHISPER
from .model import Timer, timer
from .results import print_table
from .timers import interleaved


def _decoder(width: int, wide: int, heads: int, kv_heads: int, head: int, **more: int) -> dict[str, Any]:
    sizes = {"hidden_size": width, "intermediate_size": wide, "head_dim": head, "vocab_size": 32000, "pad_token_id": 0}
    return {**sizes, "num_attention_heads": heads, "num_key_value_heads": kv_heads, **more}


LITE = {"n_routed_experts": 64, "num_experts_per_tok": 6, "moe_intermediate_size": 1408, "first_k_dense_replace": 1}
DECODERS = {
    "llama": _decoder(2048, 8192, 32, 8, 64),
    "qwen3": _decoder(2560, 9728, 32, 8, 128),
    "qwen3_moe": _decoder(2048, 6144, 32, 4, 128, num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768),
    "gemma3_text": _decoder(2560, 10240, 8, 4, 256),
    "phi3": _decoder(5120, 17920, 40, 10, 128),
    "gpt_oss": _decoder(2880, 2880, 64, 8, 64, num_local_experts=32, num_experts_per_tok=4),
    "gpt2": {},
    "deepseek_v2": _decoder(2048, 10944, 16, 16, 64, **LITE) | {"q_lora_rank": None},
}
ENCODERS: dict[str, tuple[dict[str, Any], Callable[[], torch.Tensor]]] = {
    "bert": ({}, lambda: torch.randint(1000, (8, 128))),
    "vit": ({}, lambda: torch.randn(16, 3, 224, 224)),
    "whisper": (WHISPER, lambda: torch.randn(1, 80, 3000)),
}
WARM_CALLS = 3  # after which the hot paths are filled, and compiled code has its CUDA graphs
TRAINED = "llama", "gemma3_text", "gpt2"
ROUNDS = {"forward": 15, "in a graph": 3, "generate": 5, "a step in a graph": 5, "training": 3}

Pairs = dict[str, tuple[Timer | None, Timer | None]]  # by case: the stock model's, and ours


def twin(model: Any) -> Any:
    """A copy that reads the same weights, so that where they lie makes no difference."""
    return copy.deepcopy(model, {id(weight): torch.nn.Parameter(weight.data) for weight in model.parameters()})


def both(family: str, dtype: torch.dtype) -> tuple[Any, Any]:
    """The stock model, and an accelerated copy."""
    transformers, fields = (
        import_module("transformers"),
        DECODERS[family] if family in DECODERS else ENCODERS[family][0],
    )
    config = transformers.AutoConfig.for_model(family, **fields, num_hidden_layers=LAYERS, eos_token_id=None)
    with torch.device("cuda"):
        kind = transformers.AutoModelForCausalLM if family in DECODERS else transformers.AutoModel
        stock = kind.from_config(config, dtype=dtype).eval()
    stock = stock.encoder if family == "whisper" else stock
    accelerate(ours := twin(stock), warmup=False)
    return stock, ours


def eager(call: Callable[[], object]) -> Timer:
    def milliseconds() -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e3

    for _ in range(WARM_CALLS):
        call()
    return milliseconds


def _graphed(call: Callable[[], object]) -> Timer | None:
    """None if the model waits for the host."""
    call()
    capture = import_module("tunedb_kernels.models.generation.capture")
    try:
        replay = capture.Pool(torch.device("cuda", 0)).capture(call)
    except capture.Uncapturable:
        return None
    return timer(lambda: (replay(), call))  # `call` holds the tensors that the graph uses


def timers_of(family: str, model: Any) -> Iterator[tuple[str, Timer | None]]:
    torch.manual_seed(0)
    if family in ENCODERS:
        x = ENCODERS[family][1]().cuda()
        forward = partial(model, x.to(model.dtype) if x.is_floating_point() else x)
    else:
        forward = partial(
            model, ids := torch.randint(1, 1000, (2, 256), device="cuda"), logits_to_keep=1, use_cache=False
        )
    yield "forward", eager(forward)
    yield "in a graph", _graphed(forward)
    if family in DECODERS:
        yield "generate", eager(partial(model.generate, ids, attention_mask=ids > 0, max_new_tokens=8))
        cache = import_module("transformers").StaticCache(model.config, max_cache_len=512)
        model(ids, past_key_values=cache)
        yield "a step in a graph", _graphed(partial(model, ids[:, :1].clone(), past_key_values=cache))


def pairs_of(family: str, dtype: torch.dtype) -> Pairs:
    models = both(family, dtype)
    with torch.no_grad():
        theirs, ours = (dict(timers_of(family, model)) for model in models)
    pairs = {case: (theirs[case], ours[case]) for case in ours}
    if family in TRAINED:
        pairs["training"] = eager(partial(train, models[0])), eager(partial(train, models[1]))
    return pairs


@torch.no_grad()
def print_row(family: str, dtype: torch.dtype, pairs: Pairs) -> None:
    row = [family, str(dtype).removeprefix("torch.")]
    for case, rounds in ROUNDS.items():
        theirs, ours = pairs.get(case, (None, None))
        if theirs and ours:
            times = interleaved({"theirs": theirs, "ours": ours}, rounds * (10 if family in ENCODERS else 1))
            row.append(f"{times['theirs'] / times['ours']:.2f}x")
        else:
            row.append("")
    print_table(["family", "dtype", *ROUNDS], [row], 2)


def families(folder: Path) -> None:
    """The speed of `accelerate` over the stock model: random weights, real widths, four layers, shipped databases.

    A decoder's forward pass takes 2 x 256 tokens, and `generate()` adds 8 to those, without `graphs=True`. A training
    step takes 4 x 1024. BERT takes 8 x 128 tokens, ViT 16 images, and Whisper's encoder one clip. An encoder's pass
    lasts about a millisecond and waits for the host, so it is timed in ten times as many rounds.
    """
    tunedb.configure(db=[])
    for family in (*DECODERS, *ENCODERS):
        for dtype in (torch.bfloat16, torch.float16):
            print_row(family, dtype, pairs_of(family, dtype))


@torch.enable_grad()
def train(model: Any) -> None:
    ids = torch.randint(1, 1000, (4, 1024), device="cuda")
    model.train()(ids, labels=ids).loss.backward()
    model.eval().zero_grad()
