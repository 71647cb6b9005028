"""What quantising does to a real model."""

import copy
from importlib import import_module
from math import exp
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch

from tunedb.runtime import devices
from tunedb_kernels import accelerate

from .results import print_table

MODEL = "HuggingFaceTB/SmolLM2-135M"
SCHEMES = (None, "int8", "fp8", "int4_g32", "int4_g64", "int4")
WINDOWS, LENGTH = 32, 512


def _windows() -> torch.Tensor:
    text = "\n\n".join(topics[name] for name in sorted(topics))
    tokenizer = import_module("transformers").AutoTokenizer.from_pretrained(MODEL)
    tokens: torch.Tensor = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0]
    return tokens.unfold(0, LENGTH, (len(tokens) - LENGTH) // (WINDOWS - 1))[:WINDOWS, None]


def _read(model: Any, windows: torch.Tensor) -> tuple[float, torch.Tensor]:
    """Its perplexity, and its likeliest tokens."""
    outputs = (model(window, labels=window, use_cache=False) for window in windows.to(model.device))
    losses, guesses = zip(*((output.loss.item(), output.logits.argmax(-1)) for output in outputs), strict=True)
    return exp(sum(losses) / WINDOWS), torch.cat(guesses)


@torch.no_grad()
def perplexity(folder: Path) -> None:
    """SmolLM2-135M in float32, on 32 passages of 512 tokens from the language reference that comes with Python."""
    transformers, device = import_module("transformers"), devices.pick(None)
    stock, windows = (
        transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(device),
        _windows(),
    )
    base, expected = _read(stock, windows)
    rows = [["stock", f"{base:.3f}", "", ""]]
    for scheme in SCHEMES:
        model = copy.deepcopy(stock)
        accelerate(model, scheme)
        value, guesses = _read(model, windows)
        same = (guesses == expected).float().mean()
        rows.append([scheme or "accelerated", f"{value:.3f}", f"{value / base:.3f}x", f"{same:.1%}"])
    print_table(["weights", "perplexity", "of stock's", "same likeliest token"], rows, 1)
