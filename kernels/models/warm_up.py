"""Compiling all that an accelerated model may launch, so that no request waits for the compiler."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

from torch import nn

import tunedb

from ..tensors import DTYPES
from . import products
from .workload import FAMILIES, MAX_BATCH, MAX_CONTEXT, Line, Served, workload_of

log = logging.getLogger("tunedb")

ROWS = f"1..{MAX_BATCH * MAX_CONTEXT}"


def warm_up(model: nn.Module, ops: Collection[str]) -> None:
    """A failure is only a warning: what was not compiled here is compiled by its first call."""
    on_a_gpu = any(tensor.is_cuda for tensor in chain(model.parameters(), model.buffers()))
    for device, lines in calls_by_device(model, ops).items() if on_a_gpu else ():
        if device.startswith("cuda"):
            try:
                tunedb.warmup(lines, device)
            except tunedb.TunedbError as error:
                log.warning("the model's warm-up stopped early: %s", error)


def calls_by_device(model: nn.Module, ops: Collection[str]) -> dict[str, list[Line]]:
    """Its products, and those of the other `ops` that it now calls."""
    dtype = next((DTYPES[p.dtype] for p in model.parameters() if p.dtype in DTYPES), "bfloat16")
    found: dict[str, dict[str, Line]] = defaultdict(dict)
    for _, device, op, shape in products.products_of(model, dtype):
        found[device][repr((op, shape))] = {"op": op, "shape": {"M": ROWS, **shape}}
    others = [line for line in _derived(model, dtype) if line["op"] in {*ops} - {*products.OPS}] if ops else []
    return {device: [*lines.values(), *others] for device, lines in found.items()}


def _derived(model: nn.Module, dtype: str) -> Iterator[Line]:
    """From the config of each stack of layers in it, where that can be read."""
    serving = dict.fromkeys(("tensor_parallel", "quantize", "max_batch", "max_context"))
    yield from products.attention_of(model, Served({"model_type": None}, {**serving, "dtype": dtype}))
    for module in model.modules():
        config: Any = getattr(module, "config", None)
        if hasattr(module, "layers") and getattr(config, "model_type", None) in FAMILIES:
            with suppress(tunedb.UsageError):
                yield from workload_of(config.to_dict(), **serving, dtype=dtype)
