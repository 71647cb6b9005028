"""The models of section `torch-compile`: random weights at real widths, cut to a few layers."""

from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

LAYERS = 4


class Model(NamedTuple):
    build: Callable[[], nn.Module]
    inputs: Callable[[int, int], list[Tensor]]  # of a batch and a length
    dtype: torch.dtype
    tuned: tuple[int, int]
    other: tuple[int, int]
    trains: bool = False


class First(nn.Module):
    """A `transformers` model's first output."""

    def __init__(self, family: str, part: str = "", **config: Any) -> None:
        super().__init__()
        transformers = import_module("transformers")
        model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, **config))
        self.model = getattr(model, part) if part else model

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x)[0]  # type: ignore[no-any-return]


class DiffusionBlock(nn.Module):
    """As in DiT-XL: the condition shifts, scales and gates each half of the layer."""

    def __init__(self, width: int = 1152, heads: int = 16) -> None:
        super().__init__()
        self.heads, self.condition = heads, nn.Linear(width, 6 * width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        shift, scale, gate, shift_2, scale_2, gate_2 = self.condition(F.silu(condition))[:, None].chunk(6, -1)
        heads = self.qkv(F.layer_norm(x, x.shape[-1:]) * (1 + scale) + shift).unflatten(-1, (3, self.heads, -1))
        x = x + gate * self.out(
            F.scaled_dot_product_attention(*heads.permute(2, 0, 3, 1, 4)).transpose(1, 2).flatten(2)
        )
        wide = self.up(F.layer_norm(x, x.shape[-1:]) * (1 + scale_2) + shift_2)
        return x + gate_2 * self.down(F.gelu(wide, approximate="tanh"))  # type: ignore[no-any-return]


class Diffusion(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(DiffusionBlock() for _ in range(LAYERS))

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        for block in self.blocks:
            x = block(x, condition)
        return x


def _decoder(family: str, width: int, wide: int, heads: int, kv_heads: int, head: int) -> Callable[[], nn.Module]:
    sizes = {"hidden_size": width, "intermediate_size": wide, "head_dim": head, "vocab_size": 32000}
    counts = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "num_hidden_layers": LAYERS}
    return lambda: First(family, "", **sizes, **counts, use_cache=False)


def _tokens(batch: int, length: int) -> list[Tensor]:
    return [torch.randint(1000, 30000, (batch, length))]


def _images(batch: int, side: int) -> list[Tensor]:
    return [torch.randn(batch, 3, side, side)]


_LLAMA = _decoder("llama", 2048, 8192, 32, 8, 64)
WHISPER = {"d_model": 768, "encoder_attention_heads": 12, "encoder_ffn_dim": 3072, "decoder_attention_heads": 12}
BF16, FP16 = torch.bfloat16, torch.float16
MODELS = {
    "Llama": Model(_LLAMA, _tokens, BF16, (2, 16), (2, 40)),
    "Gemma-3": Model(_decoder("gemma3_text", 2560, 10240, 8, 4, 256), _tokens, BF16, (1, 256), (1, 600)),
    "BERT": Model(lambda: First("bert", num_hidden_layers=LAYERS), _tokens, FP16, (8, 128), (6, 80)),
    "ViT": Model(lambda: First("vit", num_hidden_layers=LAYERS), _images, BF16, (16, 224), (6, 224)),
    "Whisper": Model(
        lambda: First("whisper", "encoder", **WHISPER, encoder_layers=LAYERS, decoder_layers=1),
        lambda batch, frames: [torch.randn(batch, 80, frames)],
        FP16,
        (1, 3000),
        (2, 3000),
    ),
    "ResNet-50": Model(lambda: First("resnet", depths=[2, 2, 2, 2]), _images, FP16, (32, 224), (16, 224)),
    "DiT": Model(Diffusion, lambda b, n: [torch.randn(b, n, 1152), torch.randn(b, 1152)], BF16, (2, 256), (4, 256)),
    "Llama-training": Model(_LLAMA, _tokens, BF16, (2, 512), (2, 320), trains=True),
}
