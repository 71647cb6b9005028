"""A widened kernel's launch that `torch.compile` traces. The graph gets the winner at static, checked sizes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ..core import settings
from ..lookup.widened import changes
from ..runtime import devices, dynamo, serving
from .replay import recorder
from .tracing import UNREADABLE, tag_compile_caches
from .widening.call import WidenedCall

_KEPT_BY_INDUCTOR = "num_warps", "num_stages"


def traced_options(
    call_of: Callable[[Sequence[Any], dict[str, Any], Any], WidenedCall],
    args: Sequence[Any],
    keywords: Mapping[str, Any],
    grid: Sequence[Any],
    index: int,
    is_wanted: bool,
) -> dict[str, Any]:
    """The launch options to change, if any. `is_wanted` says that this process tunes or records the kernel."""
    policy = settings.policy()
    if is_wanted and policy.job:
        policy.job.traced.touch()
    try:
        values = [dynamo.unwrapped(value) for value in (*args, *keywords.values())]
        stand_ins, programs = [*map(dynamo.stand_in, values)], [*map(dynamo.unwrapped, grid)]
        named = dict(zip(keywords, stand_ins[len(args) :], strict=True))
        call = call_of(stand_ins[: len(args)], named, [*map(dynamo.example, programs)])
    except (*UNREADABLE, TypeError, ValueError):
        return {}
    if is_wanted and policy.replay:
        recorder.record_refusal(call, "torch.compile traces it", policy.replay)
        serving.counter(call.problem)()
    if not all(map(_is_settled, (*values, *programs))):
        return {}
    storages = [value.untyped_storage() for value in values if isinstance(value, torch.Tensor)]
    if len({*storages}) < len(storages):  # which the stand-ins do not show
        return {}
    target = devices.target_at(index)
    for offer in call.offers(target, serving.databases()):
        changed = changes(offer.candidate, call.own)
        if not changed:
            break
        is_kept = all(name in _KEPT_BY_INDUCTOR and value for name, value in changed.items())
        if is_kept and not call.changes_constants(offer.candidate):
            serving.serve(call.problem, target, [offer], lambda candidate: None)
            tag_compile_caches(f"{call.problem}: {offer.candidate}")
            return changed
    return {}


def _is_settled(value: Any) -> bool:
    """Whether every run of the graph has what the stand-in has: this very integer, or an aligned tensor."""
    if isinstance(value, tuple):
        return all(map(_is_settled, value))
    if isinstance(value, torch.Tensor):
        offset = value.storage_offset()
        return isinstance(offset, int) and offset * value.element_size() % 16 == 0
    return not isinstance(value, torch.SymInt | torch.SymBool)
