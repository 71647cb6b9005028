"""Forward and backward passes through the commonest parts of public Triton libraries, unmodified.

For Triton's tutorials, set TRITON_TUTORIALS to the folder `python/tutorials` of its source.
"""

import ast
import os
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOKENS = 2, 2048, 16  # sequences, their length, and heads
WIDTH = 2048
DTYPE = torch.bfloat16
os.environ |= {"CCE_AUTOTUNE": "1", "FLA_CACHE_RESULTS": "0"}  # or else their kernels are not tuned in each process

_leaves: list[Tensor] = []  # of the pass that is running


def leaf(*shape: int, scale: float = 1.0) -> Tensor:
    _leaves.append((scale * torch.randn(shape, device=DEVICE, dtype=DTYPE)).requires_grad_())
    return _leaves[-1]


def _qkv(size: int = 128) -> list[Tensor]:
    return [leaf(*TOKENS, size, scale=size**-0.5) for _ in range(3)]


def _decay(*size: int) -> Tensor:
    return F.logsigmoid(leaf(*TOKENS, *size).float()) / 16


def layer(name: str, *args: Any, **keywords: Any) -> Any:
    layer = resolve_name(f"fla.modules:{name}")(*args, **keywords).to(DEVICE, DTYPE)
    _leaves.extend(layer.parameters())
    return layer


def _weights(*shape: int) -> Tensor:
    return leaf(*shape, scale=shape[-1] ** -0.5)


def _state_space() -> Any:
    x, steps = leaf(*TOKENS, 64), leaf(*TOKENS, scale=0.1)
    decay, b, c = -leaf(TOKENS[2]).float().exp(), *(leaf(*TOKENS[:2], 1, 128, scale=0.1) for _ in range(2))
    scan = resolve_name("mamba_ssm.ops.triton.ssd_combined:mamba_chunk_scan_combined")
    return scan(x, steps, decay, b, c, min(256, TOKENS[1] // 2), D=leaf(TOKENS[2]).float(), dt_softplus=True)


@cache
def _int4_layer(dtype: torch.dtype) -> Any:
    resolve_name("gemlite:reset_config")()  # or it would take a config that it ships, and tune nothing
    size = 2 * WIDTH
    nibbles = torch.randint(16, (size, size), dtype=torch.uint8, device=DEVICE)
    scales = torch.rand(size * size // 128, 1, dtype=dtype, device=DEVICE)
    packer = resolve_name("gemlite.helper:A16Wn")(device=DEVICE, dtype=dtype)
    return packer.from_weights(nibbles, scales / 64, torch.full_like(scales, 8), 4, 128)


def _int4(m: int) -> Any:
    x = leaf(m, 2 * WIDTH).detach()
    return _int4_layer(DTYPE)(x)


def _cross_entropy() -> Any:
    targets = torch.randint(16 * WIDTH, TOKENS[:2], device=DEVICE)
    loss = resolve_name("cut_cross_entropy:linear_cross_entropy")
    return loss(leaf(*TOKENS[:2], WIDTH), _weights(16 * WIDTH, WIDTH), targets)


def _int8() -> Any:
    a, b = (torch.randint(-128, 128, (WIDTH, WIDTH), dtype=torch.int8, device=DEVICE) for _ in range(2))
    scales = (leaf(WIDTH, scale=2**-8).detach() for _ in range(2))
    return resolve_name("torchao.prototype.quantized_training.int8_mm:scaled_int8_mm")(a, b.T, *scales)


@cache
def _tutorial(number: str, name: str) -> Any:
    """Its file is run only as far as this name, since it goes on to run benchmarks."""
    [path] = Path(os.environ["TRITON_TUTORIALS"]).glob(f"{number}-*.py")
    statements, names = iter(ast.parse(path.read_bytes()).body), {"__name__": path.stem}
    while name not in names:
        exec(compile(ast.Module([next(statements)], []), path, "exec"), names)
    return names[name]


def _tutorial_attention() -> Any:
    """This tutorial takes only float16, as does the next."""
    return _tutorial("06", "attention")(*(leaf(2, 16, 2048, 64).half() for _ in range(3)), True, 0.125, False)


def _tutorial_groups() -> Any:
    a, b = ([_weights(size, size).detach().half() for size in (1024, 512, 256, 128)] for _ in range(2))
    return _tutorial("08", "group_gemm_fn")(a, b)[0]


PASSES: dict[str, Callable[[], Any]] = {
    "delta_rule": lambda: resolve_name("fla.ops:chunk_delta_rule")(*_qkv(), leaf(*TOKENS).sigmoid()),
    "gla": lambda: resolve_name("fla.ops:chunk_gla")(*_qkv(64), _decay(64)),
    "hgrn": lambda: resolve_name("fla.ops.hgrn:chunk_hgrn")(leaf(*TOKENS, 64).flatten(2), _decay(64).flatten(2)),
    "convolution": lambda: layer("ShortConvolution", WIDTH, 4)(leaf(*TOKENS[:2], WIDTH)),
    "gated_norm": lambda: layer("FusedRMSNormGated", 128)(*_qkv()[:2]),
    "norm": lambda: layer("RMSNorm", WIDTH)(leaf(*TOKENS[:2], WIDTH)),
    "rotary": lambda: layer("RotaryEmbedding", 128)(*_qkv()[:2]),
    "dyt": lambda: resolve_name("liger_kernel.ops.dyt:LigerDyTFunction.apply")(
        leaf(2048, WIDTH), leaf(1), leaf(WIDTH), None
    ),
    "mlp": lambda: resolve_name("liger_kernel.ops.mlp:LigerMLPFunction.apply")(
        leaf(2, 1024, WIDTH), _weights(5632, WIDTH), _weights(5632, WIDTH), _weights(WIDTH, 5632)
    ),
    "state_space": _state_space,
    "int4_decoding": lambda: _int4(1),
    "int4_batch": lambda: _int4(32),
    "cross_entropy": _cross_entropy,
    "int8": _int8,
    "matmul": lambda: _tutorial("03", "matmul")(leaf(2048, WIDTH), _weights(WIDTH, WIDTH)),
    "attention": _tutorial_attention,
    "groups": _tutorial_groups,
}


def run(name: str, seed: int = 0, passes: Mapping[str, Callable[[], Any]] = PASSES) -> list[Tensor]:
    """Gives the output and the gradients."""
    torch.manual_seed(seed)
    _leaves.clear()
    y = result[0] if isinstance(result := passes[name](), tuple) else result
    try:
        if y.requires_grad:
            y.backward(torch.randn_like(y))
    except RuntimeError as error:  # a library refuses some of its kernels on some versions of Triton
        print(f"{name} stopped: {error}")
    return [y.detach(), *(leaf.grad for leaf in _leaves if leaf.grad is not None)]
