"""The classes that a model's modules are turned into. Each keeps the attributes, and so the state, that it had.

`prove` holds a module to the rule of `proof.py`. `forward` confirms that what was proved still stands, since a program
may change a model at any time, and that the op takes the call.
"""

from functools import cache, partial
from typing import Any, ClassVar

import torch.nn.functional as F
from torch import Tensor, nn

from ..adapter import buffers_of, children_of, is_watched, parameters_of
from ..gemm import gated_linear
from ..moe import moe
from ..rows import rms_norm
from . import calls
from .proof import Unproven, activation_of, at_every_scale, random, require_alike, stand_in
from .quantized import QuantizedLinear  # where version 0.1 had it, and its pickles look for it

WIDTH = 16  # of a probe's weights
EXPERTS = (None, "auto", "eager", "batched_mm", "grouped_mm")  # the ways of `transformers` that `moe` stands for

_linear_forward = nn.Linear.forward


class Overlay(nn.Module):
    """A class that goes on top of a module's stock one, whose `forward` stays within reach of `super()`."""

    _stock: ClassVar[Any]
    _proven: ClassVar[tuple[Any]]  # the stock `forward` as it was; in a tuple, it is not bound

    @classmethod
    def prove(cls, module: Any) -> None:
        """Raises `Unproven` unless the op stands for the module."""
        raise NotImplementedError

    @classmethod
    def cover(cls: Any, module: Any) -> None:
        cls.prove(module)
        module.__class__ = _subclass(cls, module.__class__, module.__class__.forward)

    def __reduce__(self: Any) -> tuple[Any, ...]:
        """The class is made at run time, so a pickle names its two bases."""
        return _blank, type(self).__bases__, self.__getstate__()


@cache
def _subclass(overlay: Any, stock: Any, forward: Any) -> Any:
    """`transformers` finds a model's layers by their class, and by its name."""
    return type(stock.__name__, (overlay, stock), {"_stock": stock, "_proven": (forward,)})


def _blank(overlay: Any, stock: Any) -> object:
    return object.__new__(_subclass(overlay, stock, stock.forward))


def stock_class(module: nn.Module) -> Any:
    return module._stock if isinstance(module, Overlay) else nn.Linear if type(module) is TunedLinear else type(module)


class TunedLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        own = parameters_of(self)
        if "bias" in own and nn.Linear.forward is _linear_forward:
            y = calls.linear(input, own.get("weight"), own["bias"], None, None)
            if y is not None:
                return y  # type: ignore[no-any-return]
        return super().forward(input)


class TunedRMSNorm(Overlay):
    variance_epsilon: float

    @classmethod
    def prove(cls, module: Any) -> None:
        x, weight = at_every_scale(2, 7, module.weight.numel()), random(module.weight.numel(), seed=1)
        theirs = partial(stand_in(module, weight=weight).forward, x)
        require_alike("rms_norm", theirs, lambda: rms_norm.op.reference(x, weight, module.variance_epsilon))

    def forward(self, hidden_states: Tensor) -> Tensor:
        if self._stock.forward is self._proven[0]:
            y = calls.rms_norm(hidden_states, parameters_of(self).get("weight"), self.variance_epsilon)
            if y is not None:
                return y  # type: ignore[no-any-return]
        return super().forward(hidden_states)  # type: ignore[no-any-return]


class _Gated(Overlay):
    """What fuses its module's `act_fn`. The probe's finding is kept on that, so another in its place has none."""

    @staticmethod
    def _probe_activation(module: Any) -> str:
        module.act_fn.tunedb_activation = name = activation_of(module.act_fn)
        return name

    def fused_activation(self) -> str | None:
        """None if the module is no longer as it was proved."""
        function = children_of(self).get("act_fn")
        if function is None or is_watched(function) or self._stock.forward is not self._proven[0]:
            return None
        return function.__dict__.get("tunedb_activation")  # type: ignore[no-any-return]


class TunedMLP(_Gated):
    @classmethod
    def prove(cls, module: Any) -> None:
        name, x = cls._probe_activation(module), at_every_scale(2, 7, WIDTH)
        gate, up, down = (random(WIDTH, WIDTH, seed=seed) for seed in (1, 2, 3))
        layers = {
            f"{role}_proj": partial(F.linear, weight=w) for role, w in {"gate": gate, "up": up, "down": down}.items()
        }
        theirs = partial(stand_in(module, **layers, act_fn=module.act_fn.forward).forward, x)
        require_alike("gated_linear", theirs, lambda: F.linear(gated_linear.op.reference(x, gate, up, name), down))

    def forward(self, x: Tensor) -> Tensor:
        own, hidden = children_of(self), None
        if activation := self.fused_activation():
            gate, up = own.get("gate_proj"), own.get("up_proj")
            if type(gate) is type(up) is QuantizedLinear:
                hidden = _packed_gate(x, gate, up, activation)
            else:
                hidden = calls.gated_linear(x, _bare_weight(gate), _bare_weight(up), activation)
        if hidden is None:
            return super().forward(x)  # type: ignore[no-any-return]
        return own["down_proj"](hidden)  # type: ignore[no-any-return]


def _packed_gate(x: Tensor, gate: Any, up: Any, activation: str) -> Any:
    if any(is_watched(layer) or parameters_of(layer).get("bias") is not None for layer in (gate, up)):
        return None
    weight = children_of(gate)["weight"]
    first, second = buffers_of(weight), buffers_of(children_of(up)["weight"])
    if "order" in first or "order" in second or x.size(-1) != weight.shape[1]:
        return None
    packed = first["data"], first["scales"], second["data"], second["scales"]
    return calls.quant_gated_linear(x, *packed, activation, weight.rounds_activations)


def _bare_weight(layer: Any) -> Any:
    """None if the layer has a bias, or must be called itself: an adapter or a hook may have been added since."""
    if type(layer) is not TunedLinear or is_watched(layer) or nn.Linear.forward is not _linear_forward:
        return None
    own = parameters_of(layer)
    return own.get("weight") if own.get("bias", ...) is None else None


class TunedExperts(_Gated):
    config: Any

    @classmethod
    def prove(cls, module: Any) -> None:
        if (way := module.config._experts_implementation) not in EXPERTS:
            raise Unproven(f"its implementation is {way!r}")
        if not module.down_proj.is_cpu and module.down_proj.element_size() != 2:
            raise Unproven("on a GPU, moe takes only 16-bit weights")
        cls.probe(module)

    @classmethod
    def probe(cls, module: Any) -> str:
        """Gives its activation."""
        if not hasattr(module, "act_fn"):
            raise Unproven("it has no activation that moe knows")
        name, count = cls._probe_activation(module), len(module.down_proj)
        x, first, second = (
            at_every_scale(7, WIDTH),
            random(count, 2 * WIDTH, WIDTH),
            random(count, WIDTH, WIDTH, seed=1),
        )
        weights, ids = random(7, count).softmax(1).topk(min(2, count))
        theirs = stand_in(module, gate_up_proj=first, down_proj=second, act_fn=module.act_fn.forward).forward
        require_alike(
            "moe", partial(theirs, x, ids, weights), partial(moe.op.reference, x, first, second, weights, ids, name)
        )
        return name

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        x, own = hidden_states, parameters_of(self)
        if (activation := self.fused_activation()) and self.config._experts_implementation in EXPERTS:
            weights = top_k_weights if top_k_weights.dtype is x.dtype else top_k_weights.float()  # as under autocast
            y = calls.moe(x, own.get("gate_up_proj"), own.get("down_proj"), weights, top_k_index, activation)
            if y is not None:
                return y  # type: ignore[no-any-return]
        return super().forward(x, top_k_index, top_k_weights)  # type: ignore[no-any-return]
