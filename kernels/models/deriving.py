"""The workload of any model, from its `config.json` alone. `tunedb tune --model` asks for this.

Its products are read from its layers, which `transformers` builds without weights. That is skipped for a plain model of
a family that `workload.py` writes out, so a machine that tunes for one needs no `transformers`.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from tunedb import Quantization, UsageError

from . import products, workload
from .accelerate import accelerate
from .workload import FAMILIES, STEPS, Line, Served


def workload_of(config: Mapping[str, Any], **serving: Any) -> list[Line]:
    listed = [*workload.workload_of(config, **serving)] if config["model_type"] in FAMILIES else []
    if listed and not Quantization.of(config):
        return listed
    found = [*_products(config, Served(config, serving))]
    replaced = {*products.OPS, *(line["op"].removeprefix("quant_") for line in found)}
    return [*found, *(line for line in listed if line["op"] not in replaced)]


def _products(config: Mapping[str, Any], served: Served) -> Iterator[Line]:
    try:
        from .building import built
    except ModuleNotFoundError as error:
        raise UsageError("this model must be built to be read: pip install transformers") from error
    accelerate(model := built(config, served.dtype, served.ranks), served.weights, warmup=False)
    head = model.get_output_embeddings() if model.can_generate() else None
    found = products.products_of(model, served.dtype)
    if not (counts := Counter((layer is head, op, (*shape.items(),)) for layer, _, op, shape in found)):
        raise UsageError(f"accelerate finds no layer to replace in a {type(model).__name__}. {workload.RECORD}")
    for (is_head, op, shape), calls in counts.items():
        if is_head:
            yield served.line(op, STEPS, M=f"1..{served.batch}", **dict(shape))
        else:
            yield from served.per_token(op, calls, **dict(shape))
    if served.ranks > 1:  # the heads are seen in a call, which a divided model may not be able to make
        accelerate(model := built(config, served.dtype, 1), warmup=False)
    yield from products.attention_of(model, served)
