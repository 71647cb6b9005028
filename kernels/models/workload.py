"""The workload of any model, from its `config.json` alone. `tunedb tune --model` asks for this."""

from collections.abc import Mapping
from typing import Any

from tunedb import UsageError

from .accelerate import accelerate
from .lines import Line, chain_lines, limits_of, lines_by_device, sampling_lines

ATTENTION = "attention", "decode_attention"
RECORD = "Run `tunedb record -o FILE -- COMMAND`, and tune with --workload FILE"


def workload_of(config: Mapping[str, Any], **serving: Any) -> list[Line]:
    """`serving` has `tensor_parallel`, `quantize`, `dtype`, `max_batch` and `max_context`; None is the default."""
    ranks = _size(serving, "tensor_parallel") or 1
    lines = _lines(config, serving, ranks)
    if ranks > 1 and not any(line.get("op") in ATTENTION for line in lines):
        # Layers that split one product into Q, K and V go by the whole model's sizes, so their share cannot run.
        lines += [_share(line, ranks) for line in _lines(config, serving, 1) if line.get("op") in ATTENTION]
    return lines


def _lines(config: Mapping[str, Any], serving: Mapping[str, Any], ranks: int) -> list[Line]:
    max_batch, max_context = _size(serving, "max_batch"), _size(serving, "max_context")
    dtype = serving["dtype"] or config.get("dtype") or config.get("torch_dtype") or "bfloat16"
    try:
        from .checkpoints.skeleton import Unbuildable, skeleton_of
    except ModuleNotFoundError as error:
        raise UsageError("a model's calls are found by running its code: pip install transformers") from error
    try:
        model = skeleton_of(config, dtype, ranks)
    except Unbuildable as reason:
        raise UsageError(f"transformers cannot build the model: {reason}. {RECORD}") from reason
    accelerate(model, serving["quantize"], warmup=False)
    limits = limits_of(model, max_batch, max_context)
    by_device = lines_by_device(model, limits)
    if not by_device:
        raise UsageError(f"accelerate finds no layer to replace in a {type(model).__name__} in {dtype}. {RECORD}")
    groups = *by_device.values(), *sampling_lines(model, limits.batch).values(), chain_lines(model, limits)
    return [line for lines in groups for line in lines]


def _share(line: Line, ranks: int) -> Line:
    heads = {name: max(1, line["shape"][name] // ranks) for name in ("Hq", "Hkv")}
    return line | {"shape": line["shape"] | heads}


def _size(serving: Mapping[str, Any], name: str) -> int | None:
    if serving[name] is None:
        return None
    text = str(serving[name]).strip().removesuffix(".0")
    if not text.isdecimal() or not 1 <= int(text[:30]) <= 2**62:
        raise UsageError(f"{name}={serving[name]} is not a size: give a whole number from 1 to 2^62")
    return int(text)
