"""Compiling all that an accelerated model may launch, so that no request waits for the compiler."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any

from torch import nn

import tunedb

from ..tensors import DTYPES
from . import products
from .workload import FAMILIES, MAX_BATCH, MAX_CONTEXT, Line, Served, workload_of

log = logging.getLogger("tunedb")

_OTHER_WAYS = (
    "`tunedb tune --model` tunes all of a model's calls. If fewer sizes were tuned on purpose, "
    "give accelerate that max_batch and max_context, or warmup=False"
)


def warm_up(
    model: nn.Module, ops: Collection[str], max_batch: int | None = None, max_context: int | None = None
) -> None:
    """A strict database's miss is raised. After any other failure, a binary is compiled by its first call."""
    if not any(tensor.is_cuda for tensor in chain(model.parameters(), model.buffers())):
        return
    calls = partial(calls_by_device, model, ops, max_batch, max_context)
    try:
        try:
            _load(calls())
        except tunedb.MissError:  # `tune --model` leaves out the logits of all but the last token
            _load(calls(all_logits=False))
    except tunedb.MissError as miss:
        raise tunedb.MissError(f"{miss}\n{_OTHER_WAYS}") from None
    except tunedb.TunedbError as error:
        log.warning("the model's warm-up stopped early: %s", error)


def _load(calls: dict[str, list[Line]]) -> None:
    for device, lines in calls.items():
        if device.startswith("cuda"):
            tunedb.warmup(lines, device)


def calls_by_device(
    model: nn.Module,
    ops: Collection[str],
    max_batch: int | None = None,
    max_context: int | None = None,
    all_logits: bool = True,
) -> dict[str, list[Line]]:
    """Its products, and those of the other `ops` that it now calls."""
    dtype = next((DTYPES[p.dtype] for p in model.parameters() if p.dtype in DTYPES), "bfloat16")
    batch, context = limits_of(model, max_batch, max_context)
    serving = {"tensor_parallel": None, "quantize": None, "dtype": dtype, "max_batch": batch, "max_context": context}
    heads = [part.get_output_embeddings() for part in model.modules() if hasattr(part, "get_output_embeddings")]  # type: ignore[operator]
    found: dict[str, dict[str, Line]] = defaultdict(dict)
    for layer, device, op, shape in products.products_of(model, dtype):
        rows = batch if layer in heads and not all_logits else batch * context
        found[device][repr((op, shape, rows))] = {"op": op, "shape": {"M": f"1..{rows}", **shape}}
    others = [line for line in _derived(model, serving) if line["op"] in {*ops} - {*products.OPS}] if ops else []
    return {device: [*lines.values(), *others] for device, lines in found.items()}


def limits_of(model: Any, max_batch: int | None, max_context: int | None) -> tuple[int, int]:
    """By default, those of `tune --model`."""
    longest = getattr(getattr(model, "config", None), "max_position_embeddings", None) or MAX_CONTEXT
    return max_batch or MAX_BATCH, max_context or min(MAX_CONTEXT, longest)


def _derived(model: nn.Module, serving: dict[str, Any]) -> Iterator[Line]:
    """From the config of each stack of layers in it, where that can be read."""
    yield from products.attention_of(model, Served({"model_type": None}, serving))
    for module in model.modules():
        config: Any = getattr(module, "config", None)
        if hasattr(module, "layers") and getattr(config, "model_type", None) in FAMILIES:
            with suppress(tunedb.UsageError):
                yield from workload_of(config.to_dict(), **serving)
