"""Finding out by probes what a norm, a feed-forward or experts of `transformers` compute, whatever their names."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import permutations
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...gemm import activations
from ...rows import rms_norm
from .proof import Unproven, at_every_scale, is_stock, random, require_alike, stand_in

WIDTH = 16  # of a probe's weights
_FEED_FORWARDS = "MLP", "Mlp", "Intermediate", "FeedForward", "FFN"  # only a first sieve
_ROUTED = ["hidden_states", "top_k_index", "top_k_weights"]
_IN_A_NORM = {"weight", "variance_epsilon", "eps", "_norm", "torch", "pow", "mean", "rsqrt"}
_IN_A_NORM |= {"dtype", "to", "type_as", "float", "float32", "float16", "bfloat16"}


class Norm(NamedTuple):
    eps: str = "variance_epsilon"  # the attribute
    adds_one: bool = False  # to its weight


class FeedForward(NamedTuple):
    """The children that make `down(activation(gate(x)) * up(x))`. One layer may be both gate and up, in halves."""

    gate: str = "gate_proj"
    up: str | None = "up_proj"
    down: str | None = "down_proj"
    activation: str = "act_fn"
    dropouts: tuple[str, ...] = ()


def is_conv1d(layer: Any) -> bool:
    return any(kind.__name__ == "Conv1D" and is_stock(kind) for kind in type(layer).__mro__)


def is_whisper(model: Any) -> bool:
    """The one that generates, with or without an overlay."""
    return type(model).__name__ == "WhisperForConditionalGeneration" and is_stock(type(model))


def is_like_a_norm(module: nn.Module) -> bool:
    shapes = {name: parameter.ndim for name, parameter in module.named_parameters()}
    return shapes == {"weight": 1} and "Norm" in type(module).__name__


def is_like_experts(module: nn.Module) -> bool:
    shapes = {name: parameter.ndim for name, parameter in module.named_parameters(recurse=False)}
    return shapes == {"gate_up_proj": 3, "down_proj": 3}


def is_like_a_feed_forward(module: nn.Module) -> bool:
    layers, _, others = parts_of(module)
    return 0 < len(layers) < 4 and len(others) <= 1 and type(module).__name__.endswith(_FEED_FORWARDS)


def require_plain_experts(module: Any) -> None:
    """Every implementation of `transformers` computes its gate by `_apply_gate`, which is where a clamp would be."""
    if [*inspect.signature(module.forward).parameters] != _ROUTED or not hasattr(module, "_apply_gate"):
        raise Unproven("it is not called with each token's experts and their weights")
    _require_only(module, {"chunk", "act_fn"}, ["_apply_gate"])
    if others := {name for name, _ in (*module.named_children(), *module.named_buffers())} - {"act_fn"}:
        raise Unproven(f"its result may depend on {min(others)}")


def _require_only(module: nn.Module, allowed: set[str], names: Sequence[str] = ("forward", "_norm")) -> None:
    """A probe shows what the code computes for one input. Code that names nothing else has no other case."""
    methods = [inspect.unwrap(getattr(type(module), name)) for name in names if hasattr(module, name)]
    if len(inspect.signature(methods[0]).parameters) != 2:
        raise Unproven("it takes more than one argument")
    if others := {name for method in methods for name in method.__code__.co_names} - allowed:
        raise Unproven(f"its result may depend on {min(others)}")


def norm_of(module: Any) -> Norm:
    _require_only(module, _IN_A_NORM)
    eps = next((name for name in ("variance_epsilon", "eps") if type(getattr(module, name, None)) is float), "")
    x, weight = at_every_scale(2, 7, len(module.weight)), random(len(module.weight), seed=1)

    def theirs() -> tuple[Tensor, Tensor]:
        """With its dtype for 16-bit tensors."""
        narrow = stand_in(module, weight=weight.bfloat16()).forward(x.bfloat16())
        return stand_in(module, weight=weight).forward(x), narrow.new_zeros(1)

    def ours(adds_one: bool) -> tuple[Tensor, Tensor]:
        return rms_norm.op.reference(x, weight + adds_one, getattr(module, eps)), x.new_zeros(1, dtype=torch.bfloat16)

    with suppress(Unproven):
        require_alike("rms_norm", theirs, partial(ours, True))
        return Norm(eps, True)
    require_alike("rms_norm", theirs, partial(ours, False))
    return Norm(eps)


def parts_of(module: nn.Module) -> tuple[list[str], list[str], list[str]]:
    """The names of its linear layers, of its dropouts, and of its other children."""
    children = dict(module.named_children())
    layers = [name for name, child in children.items() if isinstance(child, nn.Linear) or is_conv1d(child)]
    dropouts = [name for name, child in children.items() if type(child) is nn.Dropout]
    return layers, dropouts, [name for name in children if name not in layers + dropouts]


def feed_forward_of(module: nn.Module, activation: str, function: str) -> FeedForward:
    """`activation` is the child that computes `function`."""
    layers, dropouts, _ = parts_of(module)
    _require_only(module, {*layers, *dropouts, activation, "chunk"})
    reasons = []
    for roles in _castings(layers):
        try:
            _probe(module, found := FeedForward(*roles, activation, (*dropouts,)), function)
            return found
        except Unproven as reason:
            reasons.append(reason)
    raise reasons[0]


def _castings(layers: list[str]) -> Iterator[tuple[str, str | None, str | None]]:
    for first, *rest in permutations(layers):
        if len(rest) == 2:
            yield first, rest[0], rest[1]
        else:
            down = rest[0] if rest else None
            yield first, None, down
            yield first, first, down


def _probe(module: Any, roles: FeedForward, function: str) -> None:
    x, (gate, up, down) = at_every_scale(2, 7, WIDTH), (random(WIDTH, WIDTH, seed=seed) for seed in (1, 2, 3))
    weights = {roles.up: up, roles.gate: torch.cat([gate, up]) if roles.gate == roles.up else gate, roles.down: down}
    parts: dict[str, Any] = {name: partial(F.linear, weight=weight) for name, weight in weights.items() if name}
    parts |= dict.fromkeys(roles.dropouts, torch.clone) | {roles.activation: getattr(module, roles.activation).forward}

    def ours() -> Tensor:
        hidden = activations.apply(F.linear(x, gate), function) * (F.linear(x, up) if roles.up else 1)
        return F.linear(hidden, down) if roles.down else hidden

    require_alike("gated_linear" if roles.up else "linear", partial(stand_in(module, **parts).forward, x), ours)
