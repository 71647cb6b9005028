"""Whisper's step, which also attends to the sound. The keys and values of that are made once, by the prompt.

The graphs run the step as it is written here, in two thirds of the stock one's launches. It must give the stock logits
on a trial. Nothing else calls it, so the encoder, the prompt and the ordinary path keep their own attention.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, EncoderDecoderCache

from ..layers import calls
from ..layers.overlays import bare
from ..layers.proof import Unproven, activation_of, random, require_stock
from .cache import Form, Request, StepCache, emptied, forms_of, refilled, size_of
from .text_steps import Start, TextSteps, given

_INPUTS = {"encoder_outputs", "attention_mask", "decoder_attention_mask", "use_cache"}  # the sound's mask is not read
_CLOSE = {torch.float32: 0.01, torch.float16: 0.02, torch.bfloat16: 0.1}  # of the largest logit


class WhisperSteps(TextSteps):
    has_prompt_graphs = False
    _activations: dict[nn.Module, str]  # by layer, as `require_known` finds them

    def longest(self) -> int:
        return int(self.model.config.max_target_positions)

    def room(self, max_context: int) -> int:
        return min(max_context, self.longest())

    def towers(self) -> list[nn.Module]:
        return [self.model.model.encoder]

    def require_known(self) -> None:
        if (way := self.model.config._attn_implementation) != "sdpa":
            raise Unproven(f"its attention is {way!r}, and the tuned ops stand only for 'sdpa'")
        decoder = self.model.model.decoder
        attentions = [part for layer in decoder.layers for part in (layer.self_attn, layer.encoder_attn)]
        for module in (self.model.model, decoder, *decoder.layers, *attentions):  # whose code a graph does not run
            require_stock(module)
        self._activations = {layer: activation_of(layer.activation_fn) for layer in decoder.layers}

    def empty_cache(self, batch: int, device: Any) -> StepCache:
        """With room for a few tokens."""
        forms = self._forms()
        return StepCache(forms, torch.zeros(size_of(forms, batch, 4), device=device, dtype=self.model.dtype), batch, 4)

    def _forms(self) -> list[Form]:
        config = self.model.config
        text = Form(None, config.decoder_attention_heads, config.d_model // config.decoder_attention_heads)
        count = 2 * len(self.model.model.decoder.layers)
        return [text] * count + [text._replace(encoded=config.max_source_positions)] * count

    def forms(self) -> list[Form]:
        """After a trial of the step, on the token that follows a prompt of two."""
        config, device, dtype = self.model.config, self.model.device, self.model.dtype
        sound = {"encoder_outputs": (random(1, config.max_source_positions, config.d_model).to(device, dtype),)}
        cache, tokens = EncoderDecoderCache(DynamicCache(), DynamicCache()), torch.arange(3, device=device)[None]
        prompt, step = ({"input_ids": part, "position_ids": part} for part in tokens.split(2, 1))
        self.ordinary(sound, cache, **prompt)
        if (forms := self._forms()) != forms_of(cache):
            raise Unproven("it has more state than a cache of keys and values")
        parked = emptied(cache, forms)
        wanted = self.ordinary(sound, refilled(config, forms, parked, 2), **step).float()
        fixed = self.empty_cache(1, device)
        fixed.admit(Request(2, torch.zeros_like(tokens[:, :1]), None, parked))
        found = self.replayed(fixed, **step, attention_mask=fixed.mask_of_a_step())
        if not (found - wanted).abs().max() <= _CLOSE[dtype] * wanted.abs().max():
            raise Unproven("its step gives other logits than the one that we know")
        return forms

    def replayed(self, cache: Any, **inputs: Any) -> Tensor:
        """The cache's `mask_of_a_step` has said which keys each sequence sees."""
        decoder, ids, (_, starts, ends) = self.model.model.decoder, inputs["input_ids"], cache.seen
        hidden = decoder.embed_tokens(ids) + decoder.embed_positions(ids, position_ids=inputs["position_ids"])
        count = len(decoder.layers)
        for layer, text, sound in zip(decoder.layers, cache.layers[:count], cache.layers[count:], strict=True):
            own, x = layer.self_attn, layer.self_attn_layer_norm(hidden)
            text.update(_heads(own, own.k_proj(x)), _heads(own, own.v_proj(x)))
            hidden = _attended(own, x, text, starts, ends, hidden)
            hidden = _attended(layer.encoder_attn, layer.encoder_attn_layer_norm(hidden), sound, None, None, hidden)
            x = layer.final_layer_norm(hidden)
            wide = calls.linear(x, *bare(layer.fc1), self._activations[layer], None)
            hidden = _added(layer.fc2, layer.activation_fn(layer.fc1(x)) if wide is None else wide, hidden)
        return self.model.proj_out(decoder.layer_norm(hidden))[:, -1]  # type: ignore[no-any-return]

    def ordinary(self, request: dict[str, Any], cache: Any, **inputs: Any) -> Tensor:
        inputs = {f"decoder_{name}": value for name, value in inputs.items()}
        return super().ordinary(request, cache, encoder_outputs=request["encoder_outputs"], **inputs)

    def start_of(self, ids: Tensor, request: dict[str, Any]) -> Start | None:
        cache: Any = request.get(self.cache_name)
        if given(request) - _INPUTS != {self.cache_name} or type(cache) is not EncoderDecoderCache:
            return None
        if {type(cache.self_attention_cache), type(cache.cross_attention_cache)} != {DynamicCache}:
            return None
        if request["encoder_outputs"][0].shape[:2] != (len(ids), self.model.config.max_source_positions):
            return None
        positions = self.model.prepare_inputs_for_generation(ids, **request).get("decoder_position_ids")
        if positions is None:
            positions = torch.arange(ids.shape[1], device=ids.device)[None]
        return Start(positions, request.get("decoder_attention_mask"), is_only_text=False)


def _heads(attention: Any, x: Tensor) -> Tensor:
    return x.view(len(x), -1, 1, attention.head_dim)


def _attended(
    attention: Any, x: Tensor, cached: Any, starts: Tensor | None, ends: Tensor | None, residual: Tensor
) -> Tensor:
    q = _heads(attention, attention.q_proj(x))
    out = calls.decode_attention(q, cached.keys, cached.values, ends, None, starts, attention.scaling)
    if out is None:
        raise Unproven(f"decode_attention takes no heads of {attention.head_dim} in {q.dtype}")
    return _added(attention.out_proj, out.reshape(x.shape), residual)


def _added(layer: Any, x: Tensor, residual: Tensor) -> Tensor:
    y = calls.linear(x, *bare(layer), None, residual)
    return residual + layer(x) if y is None else y  # type: ignore[no-any-return]
