"""The norms that add a residual. Beside one of our products, ours lets the next kernel start while it runs."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from vllm.model_executor.layers.layernorm import RMSNorm

from . import races
from .server import Part, Server, up_to

KIND, OP = "norm", "add_rms_norm"


def reason_to_leave(width: int, dtype: str, rows: int) -> str | None:
    found = [races.race(OP, {"M": size, "N": width, "dtype": dtype}) for size in (1, rows)]
    if not all(found):
        return races.UNTIMED
    return None if all(race and race.is_won for race in found) else races.SLOWER


def parts(modules: Iterable[Any], products: Iterable[Part], server: Server, ranks: int) -> Iterator[Part]:
    """Those as wide as the input of most products, which are the ones between them."""
    taken = [part for part in products if part.shape and part.kind != "LM head"]
    widths = Counter(part.shape["K"] for part in taken if part.shape)
    for norm in modules:
        if type(norm) is not RMSNorm or not widths or norm.hidden_size != widths.most_common(1)[0][0]:
            continue
        if not server.is_compiled:
            yield Part(KIND, "it is not compiled")
        elif ranks > 1:
            yield Part(KIND, "vLLM fuses it with the sum over GPUs")
        else:
            rows = min(part.rows for part in taken)
            reason = "no product beside it is ours" if all(part.reason for part in taken) else None
            shape = {"M": up_to(server.rows), "N": norm.hidden_size, "dtype": server.dtype}
            reason = reason or reason_to_leave(norm.hidden_size, server.dtype, rows)
            yield Part(KIND, reason, OP, shape, races.RIVAL, norm, rows)
