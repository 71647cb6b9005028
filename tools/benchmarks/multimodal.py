"""`generate()` of Whisper and LLaVA with `graphs=True`, against the stock model's compiled static cache."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

import tunedb
from tunedb_kernels import accelerate

from .families import eager, twin
from .model import Timer
from .results import print_table
from .timers import interleaved

TOKENS = 64
Request = dict[str, Any]


def _whisper(width: int, encoder: int, decoder: int, mels: int, batch: int) -> tuple[Any, Request]:
    """As the published ones, it suppresses 88 tokens at each step."""
    transformers, sizes = import_module("transformers"), {"d_model": width, "num_mel_bins": mels}
    for side, layers in (("encoder", encoder), ("decoder", decoder)):
        sizes |= {f"{side}_layers": layers, f"{side}_attention_heads": width // 64, f"{side}_ffn_dim": 4 * width}
    model = transformers.AutoModelForSpeechSeq2Seq.from_config(transformers.WhisperConfig(**sizes), dtype=torch.float16)
    model.generation_config.suppress_tokens = [*range(1, 89)]
    features = torch.randn(batch, mels, 3000, dtype=torch.float16)
    return model, {"input_features": features, "force_unique_generate_call": True}


def _llava(layers: int, batch: int) -> tuple[Any, Request]:
    transformers = import_module("transformers")
    text = {"model_type": "llama", "num_hidden_layers": layers, "vocab_size": 32064, "max_position_embeddings": 4096}
    config = transformers.LlavaConfig(text_config=text)
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    ids = torch.randint(3, 32000, (batch, 608))
    ids[:, 4:580] = config.image_token_id
    pixels = torch.randn(batch, 3, 336, 336, dtype=torch.bfloat16)
    return model, {"input_ids": ids, "attention_mask": torch.ones_like(ids), "pixel_values": pixels}


MODELS: dict[str, Callable[[int], tuple[Any, Request]]] = {
    "Whisper-small": partial(_whisper, 768, 12, 12, 80),
    "Whisper-large-v3-turbo": partial(_whisper, 1280, 32, 4, 128),
    "LLaVA-1.5-7B, 8 of 32 layers": partial(_llava, 8),
}


def _on_a_static_cache(model: Any, request: Request) -> Callable[[], object]:
    """`generate()` compiles its step for such a cache. Keeping one spares it the recording of new CUDA graphs."""
    transformers, config = import_module("transformers"), model.config.get_text_config(decoder=True)
    prompt = request["input_ids"].shape[1] if "input_ids" in request else 1
    cache = transformers.StaticCache(config, max_cache_len=prompt + TOKENS)
    if model.config.is_encoder_decoder:
        sound = transformers.StaticCache(config, max_cache_len=config.max_source_positions)
        cache = transformers.EncoderDecoderCache(cache, sound)

    def answer() -> object:
        cache.reset()
        return model.generate(**request, past_key_values=cache)

    return answer


def timers_of(name: str, batch: int) -> dict[str, Timer]:
    torch.manual_seed(0)
    with torch.device("cuda"):
        stock, request = MODELS[name](batch)
    stock.eval().generation_config.eos_token_id = None
    ours = twin(stock)
    report = accelerate(ours, warmup=False, graphs=True, max_batch=batch, max_context=1024)
    assert report.replaced.get("") == "graphs", report.left[""]
    request |= {"max_new_tokens": TOKENS, "do_sample": False}
    return {
        "ours": eager(partial(ours.generate, **request)),
        "static": eager(_on_a_static_cache(stock, request)),
    }


def print_row(name: str, batch: int, timers: dict[str, Timer]) -> None:
    ms = interleaved(timers, rounds=5)
    figures = [f"{ms[way]:.1f}" for way in ("static", "ours")]
    columns = ["model", "batch", "compiled static cache, ms", "ours, ms", "speed over static"]
    print_table(columns, [[name, str(batch), *figures, f"{ms['static'] / ms['ours']:.2f}x"]], 2)


def multimodal(folder: Path) -> None:
    """A whole greedy request for 64 tokens, with its encoder and prompt, on random weights and the shipped databases.

    Whisper has its published sizes and hears 30 seconds. LLaVA sees one image and 32 tokens. Its decoder is cut short,
    which leaves the host a larger share of a token than in the whole model.
    """
    tunedb.configure(db=[])
    for name in MODELS:
        for batch in (1, 8):
            torch.compiler.reset()  # so that each size is compiled for itself
            print_row(name, batch, timers_of(name, batch))
