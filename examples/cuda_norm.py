"""A CUDA C++ kernel with compile-time knobs as a back end. It competes with PyTorch for each size.

tunedb tune cuda_norm --import examples/cuda_norm.py --shape rows=4096,columns=4096,dtype=bfloat16
"""

from pathlib import Path

import torch
import torch.nn.functional as F

import tunedb

EPS = 1e-6
KERNEL = tunedb.CudaKernel(Path(__file__).parent / "rms_norm.cu", "rms_norm")


def problem(x, weight):
    if x.ndim != 2 or weight.shape != x.shape[1:] or weight.dtype != x.dtype:
        raise ValueError("cuda_norm takes a matrix, and a weight of its dtype for each column")
    return {"rows": x.shape[0], "columns": x.shape[1], "dtype": str(x.dtype).removeprefix("torch.")}


def inputs(problem, device):
    shapes = (problem["rows"], problem["columns"]), (problem["columns"],)
    return [torch.randn(shape, dtype=getattr(torch, problem["dtype"]), device=device) for shape in shapes]


@tunedb.op(
    "mine::cuda_norm",
    sizes={"rows": "pow2", "columns": "exact"},
    traits={"dtype": ["float32", "bfloat16"]},
    problem=problem,
    inputs=inputs,
    reduction="columns",
)
def cuda_norm(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return F.rms_norm(x, weight.shape, weight, EPS)


@cuda_norm.backend("torch", devices=["cpu", "cuda"], default=True, vendor=True)
def stock(plan, config, x, weight):
    return plan.call(F.rms_norm, x, weight.shape, weight, EPS)


def fits(problem, config, target):
    """Rows are whole packs, and a pack is no larger than the 16 bytes that tensors are aligned to."""
    widest = {"float32": 4, "bfloat16": 8}.get(problem["dtype"], 0)
    return target.maker == "nvidia" and config["WIDTH"] <= widest and problem["columns"] % config["WIDTH"] == 0


@cuda_norm.backend(
    "cuda",
    configs=tunedb.space(THREADS=[64, 128, 256, 512, 1024], WIDTH=[1, 2, 4, 8]),
    constraint=fits,
    tiles={"rows": 1},
)
def by_blocks(plan, config, x, weight):
    rows, columns = x.shape
    y = plan.empty(x.shape, x.dtype)
    scalar = "float" if x.dtype == torch.float32 else "__nv_bfloat16"
    plan.launch(KERNEL, (rows,), x, weight, y, columns, EPS, threads=config["THREADS"], SCALAR=scalar, **config)
    return y
