"""The classes that a model's modules are turned into. Each keeps the attributes, and so the state, that it had.

`prove` holds a module to the rule of `proof.py`. `forward` confirms that what was proved still stands, since a program
may change a model at any time, and that the op takes the call.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, ClassVar

import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ...adapter import buffers_of, children_of, is_watched, parameters_of
from ...moe import moe
from ...moe.experts import MAX_EXPERTS, MAX_TOP_K
from . import calls
from .calls import left_to_stock
from .proof import Unproven, activation_of, at_every_scale, random, require_alike, stand_in
from .quantized import QuantizedLinear
from .recognition import WIDTH, FeedForward, Norm, feed_forward_of, norm_of, parts_of, require_plain_experts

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

    def is_as_proven(self) -> bool:
        return self._stock.forward is self._proven[0]

    def __reduce__(self: Any) -> tuple[Any, ...]:
        """The class is made at run time, so a pickle names its two bases."""
        return _blank, type(self).__bases__, self.__getstate__()


@cache
def _subclass(overlay: Any, stock: Any, forward: Any) -> Any:
    """`transformers` finds a model's layers by their class, and by its name and module."""
    own = {"_stock": stock, "_proven": (forward,), "__module__": stock.__module__}
    return type(stock.__name__, (overlay, stock), own)


def _blank(overlay: Any, stock: Any) -> object:
    return object.__new__(_subclass(overlay, stock, stock.forward))


def stock_class(module: nn.Module) -> Any:
    if isinstance(module, Overlay):
        return module._stock
    return nn.Linear if type(module) is TunedLinear else type(module)


class TunedLinear(nn.Linear):
    """An eager encoder waits for the host, so where the stock product serves, this asks PyTorch as little as it can.

    It remembers its kind for that. One that is out of date leads only to the stock product, or to the longer way.
    """

    tunedb_kind = 0

    def note_kind(self) -> None:
        own = parameters_of(self)
        self.tunedb_kind = 0 if own.get("weight") is None else calls.kind_of_layer(own["weight"], own.get("bias"))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self.note_kind()
        return self

    def forward(self, input: Tensor) -> Tensor:
        own: Any = self._parameters
        if "weight" not in own or "bias" not in own or nn.Linear.forward is not _linear_forward:
            return super().forward(input)
        weight, bias = own["weight"], own["bias"]
        is_eager = type(input) is Tensor and not is_dynamo_compiling()
        if is_eager and (count := left_to_stock.get(self.tunedb_kind + input.numel())):
            count()
            return F.linear(input, weight, bias)
        y = calls.linear_unless_stock(input, weight, bias, None, None)
        return F.linear(input, weight, bias) if y is None else y


class TunedConv1D(Overlay):
    """GPT-2's linear layer, whose weight is transposed."""

    @classmethod
    def prove(cls, module: Any) -> None:
        x, weight, bias = random(2, 7, WIDTH), random(WIDTH, 8, seed=1), random(8, seed=2)
        theirs = partial(stand_in(module, weight=weight, bias=bias, nf=8).forward, x)
        require_alike("linear", theirs, partial(F.linear, x, weight.t(), bias))

    def operands(self) -> tuple[Any, Any]:
        own = parameters_of(self)
        is_whole = own.get("weight") is not None and "bias" in own
        return (own["weight"].t(), own["bias"]) if is_whole and self.is_as_proven() else (None, None)

    def forward(self, x: Tensor) -> Tensor:
        y = calls.linear(x, *self.operands(), None, None)
        return super().forward(x) if y is None else y  # type: ignore[no-any-return]


def bare(layer: Any) -> tuple[Any, Any]:
    """Its weight and bias. Both are None if it must be called itself: it may have got an adapter or a hook since."""
    if type(layer) is TunedLinear and not is_watched(layer) and nn.Linear.forward is _linear_forward:
        own = parameters_of(layer)
        return (own.get("weight"), own["bias"]) if "bias" in own else (None, None)
    return layer.operands() if isinstance(layer, TunedConv1D) and not is_watched(layer) else (None, None)


class TunedRMSNorm(Overlay):
    tunedb_norm = Norm()

    @classmethod
    def prove(cls, module: Any) -> None:
        module.tunedb_norm = norm_of(module)

    def forward(self, *args: Any, **named: Any) -> Tensor:
        if len(args) == 1 and not named and self._stock.forward is self._proven[0]:
            (eps, adds_one), weight = self.tunedb_norm, parameters_of(self).get("weight")
            if adds_one and not calls.is_plain(weight):
                return super().forward(*args)  # type: ignore[no-any-return]
            if adds_one:
                weight = weight.float() + 1
                y = calls.rms_norm_in_float32(args[0], weight, getattr(self, eps))
            else:
                y = calls.rms_norm(args[0], weight, getattr(self, eps))
            if y is None:
                y = calls.rms_norm_for_training(args[0], weight, getattr(self, eps), adds_one)
            if y is not None:
                return y  # type: ignore[no-any-return]
        return super().forward(*args, **named)  # type: ignore[no-any-return]


class _Gated(Overlay):
    """What fuses its module's activation. The probe's finding is kept on that, so another in its place has none."""

    tunedb_roles = FeedForward()

    @staticmethod
    def _probe_activation(function: Any) -> str:
        function.tunedb_activation = name = activation_of(function)
        return name

    def fused_activation(self) -> str | None:
        """None if the module is no longer as it was proved."""
        function = children_of(self).get(self.tunedb_roles.activation)
        if function is None or is_watched(function) or self._stock.forward is not self._proven[0]:
            return None
        return function.__dict__.get("tunedb_activation")  # type: ignore[no-any-return]


class TunedMLP(_Gated):
    @classmethod
    def prove(cls, module: Any) -> None:
        if len(others := parts_of(module)[2]) != 1:
            raise Unproven("its activation is not a plain module")
        function = cls._probe_activation(getattr(module, others[0]))
        module.tunedb_roles = feed_forward_of(module, others[0], function)

    def forward(self, *args: Any, **named: Any) -> Tensor:
        hidden = self.inner(args[0]) if len(args) == 1 and not named else None
        if hidden is None:
            return super().forward(*args, **named)  # type: ignore[no-any-return]
        down = self.tunedb_roles.down
        return children_of(self)[down](hidden) if down else hidden  # type: ignore[no-any-return]

    def fused_op(self) -> str | None:
        """None if its first layers differ or are wrapped, or are gated and have a bias."""
        first, second = self.tunedb_roles[:2]
        layers = [getattr(self, name) for name in (first, second) if name]
        if second and any(layer.bias is not None for layer in layers):
            return None
        if all(isinstance(layer, TunedLinear | TunedConv1D) for layer in layers):
            return "gated_linear" if second else "linear"
        if {*map(type, layers)} == {QuantizedLinear} and second not in (None, first):
            gate, up = (layer.weight for layer in layers)
            return "quant_gated_linear" if gate.form == up.form and gate.order is up.order is None else None
        return None

    def inner(self, x: Tensor) -> Any:
        """What its last layer takes, or None if the stock code must run."""
        own, (first, second, _, _, dropouts) = children_of(self), self.tunedb_roles
        if not (activation := self.fused_activation()):
            return None
        if dropouts and not all(_is_idle(own.get(name)) for name in dropouts):
            return None
        gate, up = own.get(first), own.get(second)
        if type(gate) is type(up) is QuantizedLinear and gate is not up:
            return _packed_gate(x, gate, up, activation)
        weight, bias = bare(gate)
        if weight is None:
            return None
        if second is None:
            return calls.linear(x, weight, bias, activation, None)
        if first == second:
            (weight, other), other_bias = weight.chunk(2), None
        else:
            other, other_bias = bare(up)
        return calls.gated_linear(x, weight, other, activation) if bias is other_bias is None else None


def _is_idle(dropout: Any) -> bool:
    return type(dropout) is nn.Dropout and not (dropout.training and dropout.p) and not is_watched(dropout)


def _packed_gate(x: Tensor, gate: Any, up: Any, activation: str) -> Any:
    if any(is_watched(layer) or parameters_of(layer).get("bias") is not None for layer in (gate, up)):
        return None
    weight = children_of(gate)["weight"]
    first, second = buffers_of(weight), buffers_of(children_of(up)["weight"])
    if "order" in first or "order" in second or x.size(-1) != weight.shape[1]:
        return None
    packed = first["data"], first["scales"], second["data"], second["scales"]
    return calls.quant_gated_linear(x, *packed, activation, weight.rounds_activations)


class TunedExperts(_Gated):
    config: Any

    @classmethod
    def prove(cls, module: Any) -> None:
        require_plain_experts(module)
        if (way := module.config._experts_implementation) not in EXPERTS:
            raise Unproven(f"its implementation is {way!r}")
        if module.down_proj.device.type not in ("cpu", "meta") and module.down_proj.element_size() != 2:
            raise Unproven("on a GPU, moe takes only 16-bit weights")
        if len(module.down_proj) > MAX_EXPERTS:
            raise Unproven(f"moe takes up to {MAX_EXPERTS} experts, and it has {len(module.down_proj)}")
        top_k = getattr(module.config, "num_experts_per_tok", None)
        if type(top_k) is int and top_k > MAX_TOP_K:
            raise Unproven(f"moe takes up to {MAX_TOP_K} experts for a token, and it has {top_k}")
        cls.probe(module)

    @classmethod
    def probe(cls, module: Any) -> str:
        """Gives its activation."""
        if not hasattr(module, "act_fn"):
            raise Unproven("it has no activation that moe knows")
        name, count = cls._probe_activation(module.act_fn), len(module.down_proj)
        x = at_every_scale(7, WIDTH)
        first, second = random(count, 2 * WIDTH, WIDTH), random(count, WIDTH, WIDTH, seed=1)
        weights, ids = random(7, count).softmax(1).topk(min(2, count))
        theirs = stand_in(module, gate_up_proj=first, down_proj=second, act_fn=module.act_fn.forward).forward
        ours = partial(moe.op.reference, x, first, second, weights, ids, name)
        require_alike("moe", partial(theirs, x, ids, weights), ours)
        return name

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        x, own = hidden_states, parameters_of(self)
        if (activation := self.fused_activation()) and self.config._experts_implementation in EXPERTS:
            weights = top_k_weights if top_k_weights.dtype is x.dtype else top_k_weights.float()  # as under autocast
            y = calls.moe(x, own.get("gate_up_proj"), own.get("down_proj"), weights, top_k_index, activation)
            if y is not None:
                return y  # type: ignore[no-any-return]
        return super().forward(x, top_k_index, top_k_weights)  # type: ignore[no-any-return]
