"""One forward and backward pass through a public Triton library, unmodified, in a process of its own.

python -m tools.benchmarks.library_calls fla|liger seen|unseen RESULTS.pt
"""

import json
import sys
import time
from collections.abc import Callable
from importlib import import_module

import torch
import triton
from torch import Tensor

import tunedb

Pass = tuple[Callable[[], Tensor], list[Tensor]]


def _random(*shape: int, scale: float = 1.0) -> Tensor:
    return (scale * torch.randn(shape, device="cuda", dtype=torch.bfloat16)).requires_grad_()


def fla(seen: bool) -> Pass:
    """The chunked delta rule. The number of heads is a key of its kernels."""
    rule = import_module("fla.ops.delta_rule").chunk_delta_rule
    heads = 16 if seen else 12
    q, k, v = (_random(2, 2048, heads, 128, scale=128**-0.5) for _ in range(3))
    beta = torch.rand(2, 2048, heads, device="cuda", dtype=torch.bfloat16).requires_grad_()
    return lambda: rule(q, k, v, beta)[0], [q, k, v, beta]


def liger(seen: bool) -> Pass:
    """Dynamic tanh, then a SwiGLU block whose configs set tensor descriptors in a `pre_hook`. Both widths are keys."""
    norm = import_module("liger_kernel.ops.dyt").LigerDyTFunction.apply
    block = import_module("liger_kernel.ops.mlp").LigerMLPFunction.apply
    width, hidden = (2048, 5632) if seen else (1536, 4096)
    x, alpha, gamma = _random(2, 1024, width), _random(1), _random(width)
    weights = [_random(*shape, scale=shape[1] ** -0.5) for shape in ((hidden, width), (hidden, width), (width, hidden))]
    return lambda: block(norm(x, alpha, gamma, None), *weights), [x, alpha, gamma, *weights]


def main(library: str, keys: str, out: str) -> None:
    torch.manual_seed(0)
    forward, inputs = {"fla": fla, "liger": liger}[library](keys == "seen")
    small = _random(64, 64)
    (small @ small).sum().backward()  # cuBLAS and autograd have start-up costs too, which are no autotuner's
    hits: list[bool] = []
    triton.knobs.compilation.listener = lambda **event: hits.append(event["cache_hit"])
    torch.cuda.synchronize()
    start = time.perf_counter()
    y = forward()
    results = [y, *torch.autograd.grad(y, inputs, y.detach())]
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    torch.save(results, out)
    print(json.dumps({"seconds": seconds, "compiles": hits.count(False), "stats": tunedb.stats()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
