"""Forward and backward passes through the commonest parts of flash-linear-attention and Liger Kernel, unmodified.

python -m tools.benchmarks.library_passes [--parallel] [NAME...]
"""

import subprocess
import sys
from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOKENS = 2, 2048, 16  # sequences, their length, and heads
WIDTH = 2048


def _random(*shape: int, scale: float = 1.0) -> Tensor:
    return (scale * torch.randn(shape, device=DEVICE, dtype=torch.bfloat16)).requires_grad_()


def _qkv(size: int = 128) -> list[Tensor]:
    return [_random(*TOKENS, size, scale=size**-0.5) for _ in range(3)]


def _decay(*size: int) -> Tensor:
    return F.logsigmoid(_random(*TOKENS, *size).float()) / 16


def _layer(name: str, *args: Any, **keywords: Any) -> Any:
    return resolve_name(f"fla.modules:{name}")(*args, **keywords).to(DEVICE, torch.bfloat16)


def _weights(*shape: int) -> Tensor:
    return _random(*shape, scale=shape[-1] ** -0.5)


def _packed_gated_delta_rule() -> Any:
    *operands, gate, beta = (t.flatten(0, 1)[None] for t in (*_qkv(), _decay(), _random(*TOKENS).sigmoid()))
    starts = torch.tensor([0, 300, 1324, 4096], device=DEVICE)
    rule = resolve_name("fla.ops:chunk_gated_delta_rule")
    return rule(*operands, gate, beta, use_qk_l2norm_in_kernel=True, cu_seqlens=starts)


def _moe() -> Any:
    weights, experts = _random(2048, 8).softmax(1).topk(2)
    operands = _random(2048, 1024), _weights(8, 1024, 1024), _weights(8, 1024, 512), experts.int(), weights
    return resolve_name("liger_kernel.ops.fused_moe:LigerFusedMoEFunction.apply")(*operands)


PASSES: dict[str, Callable[[], Any]] = {
    "delta_rule": lambda: resolve_name("fla.ops:chunk_delta_rule")(*_qkv(), _random(*TOKENS).sigmoid()),
    "gated_delta_rule": _packed_gated_delta_rule,
    "gla": lambda: resolve_name("fla.ops:chunk_gla")(*_qkv(64), _decay(64)),
    "hgrn": lambda: resolve_name("fla.ops.hgrn:chunk_hgrn")(_random(*TOKENS, 64).flatten(2), _decay(64).flatten(2)),
    "convolution": lambda: _layer("ShortConvolution", WIDTH, 4)(_random(*TOKENS[:2], WIDTH)),
    "gated_norm": lambda: _layer("FusedRMSNormGated", 128)(*_qkv()[:2]),
    "norm": lambda: _layer("RMSNorm", WIDTH)(_random(*TOKENS[:2], WIDTH)),
    "rotary": lambda: _layer("RotaryEmbedding", 128)(*_qkv()[:2]),
    "swiglu": lambda: resolve_name("fla.modules.activations:swiglu")(_random(2048, WIDTH), _random(2048, WIDTH)),
    "dyt": lambda: resolve_name("liger_kernel.ops.dyt:LigerDyTFunction.apply")(
        _random(2048, WIDTH), _random(1), _random(WIDTH), None
    ),
    "mlp": lambda: resolve_name("liger_kernel.ops.mlp:LigerMLPFunction.apply")(
        _random(2, 1024, WIDTH), _weights(5632, WIDTH), _weights(5632, WIDTH), _weights(WIDTH, 5632)
    ),
    "moe": _moe,
}


def main(words: list[str]) -> None:
    names = [word for word in words if word != "--parallel"] or [*PASSES]
    if "--parallel" in words:
        processes = [subprocess.Popen([sys.executable, "-m", __spec__.name, name]) for name in names]
        raise SystemExit(any([process.wait() for process in processes]))  # noqa: C419 (each is waited for)
    for name in names:
        torch.manual_seed(0)
        try:
            y = result[0] if isinstance(result := PASSES[name](), tuple) else result
            y.backward(torch.randn_like(y))
        except RuntimeError as error:  # a library refuses some of its kernels on some versions of Triton
            print(f"{name} stopped: {error}")


if __name__ == "__main__":
    main(sys.argv[1:])
