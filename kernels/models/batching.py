"""`varlen_attention` behind the continuous batching of `transformers`. Importing this registers it.

The stock way makes a mask for each kind of layer, and the model hands one of them to each attention. Here the model
gets an empty mask in place of each, whose width is that kind's window. So a layer has the window that it had.
"""

import inspect
import logging
import threading
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.generation.continuous_batching import ContinuousBatchingManager, PagedAttentionCache

from ..attention.varlen_attention import varlen_attention
from . import dry_run, interface
from .modules import Overlay
from .proof import Unproven, mentions

log = logging.getLogger("tunedb")

# Later versions of `transformers` have each layer update the cache. Earlier ones leave that to a "paged|" attention.
LAYERS_UPDATE = "kwargs" in inspect.signature(PagedAttentionCache.update).parameters
# By "flash" it knows one that takes lengths in place of a mask.
NAME = "tunedb_flash" if LAYERS_UPDATE else "paged|tunedb_flash"
FULL, SLIDING = "full_attention", "sliding_attention"


class TunedBatching(Overlay):
    """For a model that holds a tuned attention, whose name the stock manager does not know."""

    @classmethod
    def prove(cls, module: Any) -> None:
        """Each manager looks at the model by itself."""

    def init_continuous_batching(self, *args: Any, **named: Any) -> Any:
        return manager(self, self._stock.init_continuous_batching, *args, **named)


def manager(model: Any, start: Callable[..., Any], *args: Any, **named: Any) -> Any:
    """What `start` gives. Until it stops, the model is on this attention if that is proved, and else on SDPA."""
    _join_session(model, start_up := _StartUp())
    try:
        started = start(model, *args, **named)
        started.__class__ = _Manager
        _join_session(model, started)
        # For this attention a manager would capture graphs unasked, which disturbs other threads. For SDPA it does not.
        if started.batch_processor is None and not _asks_for_graphs(model, *args, **named):
            limits = started.continuous_batching_config
            limits.use_cuda_graph, limits.use_async_batching = (False, False), False
    finally:
        _leave_session(model, start_up)
    return started


def _asks_for_graphs(model: Any, generation: Any = None, limits: Any = None, *_: Any, **named: Any) -> bool:
    """From the arguments of `init_continuous_batching`."""
    generation = generation or named.get("generation_config") or model.generation_config
    limits = (
        limits or named.get("continuous_batching_config") or getattr(generation, "continuous_batching_config", None)
    )
    options = "use_cuda_graph", "q_padding_interval_size", "kv_padding_interval_size"
    return any(getattr(limits, option, None) for option in options)


class _StartUp:
    """Holds the session open for a manager that is still being made."""


class _Manager(ContinuousBatchingManager):  # type: ignore[misc]
    """A manager may be started again, and may still run after `stop` has returned."""

    _was_stopped = False

    def start(self) -> None:
        self._was_stopped = False
        _join_session(self.model, self)
        super().start()

    def stop(self, *args: Any, **named: Any) -> None:
        self._was_stopped = False
        super().stop(*args, **named)
        self._was_stopped = True
        if not self.is_running():
            _leave_session(self.model, self)

    def join(self, *args: Any, **named: Any) -> None:
        super().join(*args, **named)
        if self._was_stopped and not self.is_running():
            _leave_session(self.model, self)


class _Session:
    """The time for which a model has managers."""

    def __init__(self, model: Any) -> None:
        self.managers: WeakSet[object] = WeakSet()
        self._configs = interface.tuned_configs(model)
        name, self._hook = "sdpa", None
        try:
            masks = _proved_masks(model)
        except Unproven as reason:
            log.info("continuous batching keeps the stock attention: %s", reason)
        else:
            name = NAME
            self._hook = model.register_forward_pre_hook(partial(_put_masks, masks), with_kwargs=True)
        for config in self._configs:
            config._attn_implementation_internal = name

    def end(self) -> None:
        if self._hook:
            self._hook.remove()
        for config in self._configs:
            config._attn_implementation_internal = interface.NAME


_sessions: WeakKeyDictionary[Any, _Session] = WeakKeyDictionary()
_lock = threading.Lock()


def _join_session(model: Any, member: object) -> None:
    with _lock:
        if model not in _sessions:
            _sessions[model] = _Session(model)
        _sessions[model].managers.add(member)


def _leave_session(model: Any, member: object) -> None:
    with _lock:
        if model in _sessions:
            _sessions[model].managers.discard(member)
            if not _sessions[model].managers:
                _sessions.pop(model).end()


def _proved_masks(model: Any) -> Any:
    """The empty masks, if each layer hands its attention one of them, the lengths, and nothing that the op lacks."""
    config = model.config
    if config._attn_implementation != interface.NAME:
        raise Unproven("it is not a decoder on the tuned attention")
    if model.device.type not in ("cpu", "cuda"):
        raise Unproven(f"it is on {model.device}")
    if mentions(model, "is_flash_attention_requested"):
        raise Unproven("its code asks whether its attention is FlashAttention")
    if hooked := _hooked_around_attention(model):
        raise Unproven(f"{hooked} has a hook, which may read or change the mask")
    masks = _empty_masks(config, "cpu")
    lengths = torch.tensor([0, dry_run.TOKENS], device="cpu")
    run = partial(dry_run.dry_run, model, [config], **next(dry_run.prompts(model)), use_cache=False)
    ordinary, batched = run(), run(attention_mask=_as_given(masks), cu_seq_lens_q=lengths)
    inside = {part for layer in ordinary.calls for part in layer.modules()}
    for module, error in batched.errors.items():
        if module in inside or module not in ordinary.errors:
            raise Unproven(f"its {type(module).__name__} fails in a dry run ({error})")
    if not batched.calls or batched.calls.keys() != ordinary.calls.keys():
        raise Unproven("its layers do not reach their attention")
    for calls in batched.calls.values():
        for call in calls:
            if not any(call.mask is mask for mask in masks.values()):
                raise Unproven("a layer changes its mask")
            if call.others.pop("cu_seq_lens_q", None) is not lengths:
                raise Unproven("a layer does not hand on the sequences' lengths")
            if reason := interface.objection(call._replace(mask=None)):
                raise Unproven(reason)
    return _as_given(_empty_masks(config, model.device))


def _as_given(masks: dict[str, Tensor]) -> Any:
    """The stock manager gives a model with one kind of layer the mask alone."""
    return masks if len(masks) > 1 else next(iter(masks.values()))


def _hooked_around_attention(model: nn.Module) -> str | None:
    """A dry run calls no hook, and one that runs before a module can change its arguments."""
    for name, module in model.named_modules():
        is_hooked = module._forward_pre_hooks or "forward" in vars(module)
        if is_hooked and any(hasattr(inner, "is_causal") for inner in module.modules()):
            return name or "the model"
    return None


def _empty_masks(config: Any, device: Any) -> dict[str, Tensor]:
    """For the kinds of layer that the paged cache finds."""
    window = getattr(config, "sliding_window", None)
    kinds = getattr(config, "layer_types", None) or [FULL if window is None else SLIDING]
    if unknown := {*kinds} - {FULL, SLIDING}:
        raise Unproven(f"it has a layer of the kind {min(unknown)}")
    if SLIDING in kinds and not (type(window) is int and window > 1):
        raise Unproven(f"its window is {window}")
    widths: dict[str, Any] = {FULL: 0, SLIDING: window}
    return {kind: torch.empty(1, 1, 0, widths[kind], device=device) for kind in kinds}


def _put_masks(masks: Any, model: Any, args: Any, named: dict[str, Any]) -> Any:
    return (args, named | {"attention_mask": masks}) if interface.BATCHED in named else None


def attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, *more: Any, **named: Any
) -> tuple[Tensor, None]:
    if interface.BATCHED not in named:
        return interface.attend(module, query, key, value, attention_mask, *more, **named)
    return _attend_batch(module, query, key, value, attention_mask.shape[3], *more, **named), None


def _attend_batch(
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    window: int,
    dropout: float = 0.0,
    scaling: float | None = None,
    **named: Any,
) -> Tensor:
    longest = (named.get(f"max_length_{side}", named.get(f"max_seqlen_{side}")) for side in "qk")
    kind = SLIDING if window else FULL
    lengths: Any = [x[kind] if isinstance(x, dict) else x for x in (named["cu_seq_lens_k"], *longest)]
    if LAYERS_UPDATE:
        k, v = (x[0].transpose(0, 1) for x in (k, v))
    else:
        k, v = named["cache"].update(k, v, module.layer_idx, named["read_index"], named["write_index"])
    options: Any = dropout, scaling, True, (window - 1, 0)
    out: Tensor = varlen_attention(q[0].transpose(0, 1), k, v, named["cu_seq_lens_q"], *lengths, *options)
    return out[None]


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, interface.make_mask)
