"""A new `torch.library` op, with PyTorch and a Triton kernel competing for each size.

tunedb tune doubled --import examples/doubling.py --shape n=100000,dtype=float32
"""

import torch
import triton
import triton.language as tl

import tunedb


@tunedb.op(
    "mine::doubled",
    sizes={"n": "pow2"},
    traits={"dtype": ["float32", "bfloat16"]},
    problem=lambda x: {"n": x.numel(), "dtype": str(x.dtype).removeprefix("torch.")},
    inputs=lambda problem, device: [torch.randn(problem["n"], dtype=getattr(torch, problem["dtype"]), device=device)],
)
def doubled(x: torch.Tensor) -> torch.Tensor:
    return 2 * x  # the reference


@doubled.backend("torch", devices=["cpu", "cuda"], default=True, vendor=True)
def stock(plan, config, x):
    return plan.call(torch.mul, x, 2)


@triton.jit
def kernel(x, y, n, BLOCK: tl.constexpr):
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + places, 2 * tl.load(x + places, places < n), places < n)


@doubled.backend("triton", configs=tunedb.space(BLOCK=[256, 1024, 4096], num_warps=[2, 4, 8]), tiles={"n": "BLOCK"})
def blocks(plan, config, x):
    y = plan.empty(x.shape, x.dtype)
    plan.launch(kernel, (triton.cdiv(x.numel(), config["BLOCK"]),), x, y, x.numel(), **config)
    return y
