"""Going through one of vLLM's models for the parts that may be ours."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from torch import nn

from . import attention, experts, gating, norms, products, rotation, sampling
from .server import Part, Server

Line = dict[str, Any]


def parts_of(model: Any, config: Any) -> list[Part]:
    """An encoder of images or sound sees large steps alone, and is left out."""
    server = Server.of(config)
    language_model: nn.Module = model.get_language_model() if hasattr(model, "get_language_model") else model
    modules = [*language_model.modules()]
    modules += getattr(language_model, "attention_instances", {}).values()  # where transformers' code calls them
    linear = products.parts(modules, server)
    return [
        *linear,
        *gating.parts(modules, linear, server),
        *norms.parts(modules, linear, server, config.parallel_config.tensor_parallel_size),
        *experts.parts(modules, server),
        *rotation.parts(modules, server),
        *attention.parts(modules, server),
        *sampling.parts(config, server),
    ]


def lines_of(parts: Iterable[Part]) -> list[Line]:
    counts = Counter((p.op, tuple(shape.items())) for p in parts if p.shape for shape in (p.shape, *p.more))
    return [{"op": op, "shape": dict(shape), "count": count} for (op, shape), count in counts.items()]
