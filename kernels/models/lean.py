"""A decoder layer in few launches: one product for Q, K and V, one kernel up to the cache, and fused residuals."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling

from ..adapter import children_of, is_watched, parameters_of
from ..attention import attention, rotary_append
from . import calls, interface, merging, rope_patch
from .generation.cache import CACHE_NAMES, FixedCache, cache_name
from .modules import Overlay, TunedLinear, TunedMLP, TunedRMSNorm, bare
from .proof import Unproven, random, require_alike, stand_in
from .quantized import QuantizedLinear

PROJECTIONS, HEAD_NORMS = ("q_proj", "k_proj", "v_proj"), ("q_norm", "k_norm")
_USED = {*CACHE_NAMES, "attention_mask", "position_embeddings"}
_PROBED = {"q_proj": 16, "k_proj": 8, "v_proj": 8, "o_proj": 16}  # the rows of a probe's weights


class TunedLayer(Overlay):
    """Each fusion gives way by itself to a hook, an adapter or a changed part."""

    tunedb_is_lean = True  # by which it is known where `transformers` may not be imported
    tunedb_kept: dict[str, Any]

    @classmethod
    def prove(cls, module: Any) -> None:
        if not isinstance(own := module.self_attn, rope_patch.TunedRotation):
            raise Unproven("its attention is not the tuned one")
        x, (cos, sin) = random(2, 5, 16), random(2, 2, 5, 8, seed=1)
        weights = {name: random(n, 16, seed=n + i) for i, (name, n) in enumerate(_PROBED.items())}
        norms = {name: random(8, seed=i) for i, name in enumerate(HEAD_NORMS) if name in children_of(own)}
        parts: dict[str, Any] = {name: partial(F.linear, weight=weight / 4) for name, weight in weights.items()}
        parts |= {name: partial(F.rms_norm, normalized_shape=[8], weight=w, eps=0.1) for name, w in norms.items()}
        config = stand_in(module.self_attn.config, _attn_implementation_internal="sdpa")
        inner = stand_in(own, **parts, head_dim=8, num_key_value_groups=2, config=config, training=False)
        outer = {"input_layernorm": torch.sin, "post_attention_layernorm": torch.cos, "mlp": torch.tanh}
        layer = stand_in(module, **outer, self_attn=partial(own._stock.forward, inner))

        def theirs() -> tuple[Tensor, ...]:
            """The cache halves what it is given, so that attention must read what comes back."""
            given: list[Tensor] = []
            cache = SimpleNamespace(update=lambda k, v, *_, **__: given.extend([k, v]) or (k / 2, v / 2))  # type: ignore[func-returns-value]
            return layer.forward(x, **{cache_name(module.__class__): cache}, position_embeddings=(cos, sin)), *given

        def ours() -> tuple[Tensor, ...]:
            keys, values = x.new_empty(2, 2, 1, 5, 8)
            qkv = [parts[name](x.sin()) for name in PROJECTIONS]
            q = rotary_append.op.reference(*qkv, cos, sin, keys, values, None, *map(norms.get, HEAD_NORMS), 0.1)
            q = q.unflatten(2, (2, 8)).transpose(1, 2)
            heads = attention.op.reference(q, keys / 2, values / 2, None, True, own.scaling)
            hidden = x + parts["o_proj"](heads.transpose(1, 2).flatten(2))
            return hidden + hidden.cos().tanh(), keys, values

        require_alike("a lean layer", theirs, ours)

    @classmethod
    def cover(cls, module: Any) -> None:
        super().cover(module)
        module.tunedb_kept = {}
        if merging.can_merge(layers := [getattr(module.self_attn, name) for name in PROJECTIONS]):
            merging.merge(layers)

    def state_dict(self, *args: Any, **named: Any) -> Any:
        """Libraries that save a model take tensors of one storage for tied weights, and may drop all but one."""
        known = {*(named.get("destination") or ())}
        state = super().state_dict(*args, **named)
        for key in state.keys() - known:
            if not named.get("keep_vars") and any(f"self_attn.{name}." in key for name in PROJECTIONS):
                state[key] = merging.on_its_own(state[key])
        return state

    def is_lean(self) -> bool:
        own = children_of(self).get("self_attn")
        return (
            self.is_as_proven()
            and isinstance(own, rope_patch.TunedRotation)
            and own.is_as_proven()
            and not (own.training or is_watched(own))
            and own.config._attn_implementation == interface.NAME  # type: ignore[union-attr]
            and all(map(_is_bare_norm, filter(None, map(children_of(own).get, HEAD_NORMS))))
        )

    def forward(self, *args: Any, **named: Any) -> Any:
        is_recorded = is_compiling() or torch.is_grad_enabled() or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
        is_plain = len(args) == 1 and not is_recorded and calls.is_plain(args[0])
        if not (is_plain and "position_embeddings" in named and self.is_lean()):
            return super().forward(*args, **named)
        parts, hidden, name = children_of(self), args[0], cache_name(self._stock)
        has_other_name = any(other in named for other in CACHE_NAMES if other != name)
        if has_other_name or calls.autocast_dtype(hidden) or hidden.ndim != 3 or not hidden.numel():
            return super().forward(*args, **named)
        own, cache = parts["self_attn"], named.get(name)
        others = {name: value for name, value in named.items() if name not in _USED}
        heads = self._heads(own, parts["input_layernorm"](hidden), named["position_embeddings"], cache, others)
        attended, _ = interface.attend(own, *heads, named.get("attention_mask"), 0.0, own.scaling, **others)
        attended, norm = attended.flatten(2), parts["post_attention_layernorm"]
        output, both = children_of(own)["o_proj"], None
        if type(output) is TunedLinear or not _is_bare_norm(norm):
            hidden = self._added(output, attended, hidden)
        else:
            attended, weight = output(attended), parameters_of(norm).get("weight")
            both = calls.add_rms_norm(attended, hidden, weight, norm.variance_epsilon)
            hidden = both[1] if both else hidden + attended
        x, mlp = both[0] if both else norm(hidden), parts["mlp"]
        down = mlp.tunedb_roles.down if isinstance(mlp, TunedMLP) and not is_watched(mlp) else None
        if down and (inner := mlp.inner(x)) is not None:
            return self._added(children_of(mlp)[down], inner, hidden)
        return hidden + mlp(x)

    def _heads(
        self, own: Any, x: Tensor, angles: Any, cache: Any, others: dict[str, Any]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The queries, and all the keys and values."""
        parts, (batch, length, _), size = children_of(own), x.shape, own.head_dim
        layers, norms = [parts[name] for name in PROJECTIONS], [parts.get(name) for name in HEAD_NORMS]
        q, k, v = merging.product(x, layers, self.tunedb_kept) or [layer(x) for layer in layers]
        if isinstance(cache, FixedCache):
            slot = cache.layers[own.layer_idx]
            keys, values, place = slot.keys, slot.values, slot.place
        else:
            keys, values, place = *(k.new_empty((batch, k.shape[2] // size, length, size)) for _ in "kv"), None
        weights = [norm and parameters_of(norm).get("weight") for norm in norms]
        eps, *other_eps = {norm.variance_epsilon if norm else 0.0 for norm in norms}
        rest = keys, values, place, *weights, eps
        if other_eps or (rotated := calls.rotary_append(q, k, v, *angles, *rest)) is None:
            q, k, v = (part.unflatten(2, (-1, size)) for part in (q, k, v))
            q, k = (norm(part) if norm else part for norm, part in zip(norms, (q, k), strict=True))
            q, keys = own.rotate(q.transpose(1, 2), k.transpose(1, 2), *angles)
            values, place = v.transpose(1, 2), None
        else:
            q = rotated.view(batch, length, -1, size).transpose(1, 2)
        if cache is not None and place is None:
            more = {"kwargs": others} if cache_name(self._stock) == "cache" else {}
            keys, values = cache.update(keys, values, own.layer_idx, **more)
        return q, keys, values

    def _added(self, layer: Any, x: Tensor, residual: Tensor) -> Any:
        weight, bias = bare(layer)
        if weight is None and type(layer) is QuantizedLinear and residual.numel() == layer.out_features:
            is_free = not is_watched(layer) and parameters_of(layer).get("bias") is None and residual.dtype is x.dtype
            return layer.with_bias(x, residual.reshape(-1)) if is_free else residual + layer(x)  # one row is a bias
        y = None if weight is None else calls.linear(x, weight, bias, None, residual)
        return residual + layer(x) if y is None else y


def _is_bare_norm(norm: Any) -> bool:
    is_ours = isinstance(norm, TunedRMSNorm) and norm.is_as_proven()
    return is_ours and norm.tunedb_norm == TunedRMSNorm.tunedb_norm and not is_watched(norm)
