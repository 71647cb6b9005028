"""Top-k and top-p, wherever vLLM masks the logits for them. It keeps the draw."""

from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig

from ..rows.top_k_top_p import FILTERS, op
from ..tensors import DTYPES
from . import races
from .hooks import Hook
from .server import Part, Server, doublings, rows_of, up_to

KIND = "top-k and top-p"
_HAS_TWO_RUNNERS = hasattr(VllmConfig, "use_v2_model_runner")  # in 0.26, and not in 0.36

sampler = SimpleNamespace(logits=None)  # in place of a module: the model does not hold vLLM's sampler


def _apply(stock: Callable[..., Tensor], logits: Tensor, k: Tensor | None, p: Tensor | None) -> Tensor:
    is_covered = 0 < len(logits) <= rows_of(sampler) and (logits.shape[1:], logits.dtype) == sampler.logits
    is_plain = (k is None or k.dtype == torch.int32) and (p is None or p.dtype == torch.float32)
    if not (is_covered and is_plain) or (k is None and p is None) or not races.wins(op.name, op.describe(logits, k, p)):
        return stock(logits, k, p)
    op(logits, k, p)
    return logits


def parts(config: Any, server: Server) -> Iterator[Part]:
    """vLLM widens the logits before it samples, except in the second of two model runners."""
    model = config.model_config
    if model.runner_type != "generate":
        return
    dtype = model.head_dtype if _HAS_TWO_RUNNERS and config.use_v2_model_runner else torch.float32
    sampler.logits = (model.get_vocab_size(),), dtype
    rows = server.sequences * server.queries
    shapes = [{"N": model.get_vocab_size(), "dtype": DTYPES[dtype], "filters": filters} for filters in FILTERS]
    reason = races.reason_to_leave(op.name, [shape | {"M": size} for shape in shapes for size in doublings(rows)])
    shape, *more = (shape | {"M": up_to(rows)} for shape in shapes)
    yield Part(KIND, reason, op.name, shape, races.RIVAL, sampler, rows, more)


# Each module has the function under its own name.
_CALLERS = ["sample.ops.topk_topp_sampler", "worker.gpu.sample.sampler", "worker.gpu.sample.states"]
if _HAS_TWO_RUNNERS:
    _CALLERS.append("sample.rejection_sampler")
HOOKS = [Hook(f"vllm.v1.{module}", "apply_top_k_top_p", "logits, k, p", _apply) for module in _CALLERS]
