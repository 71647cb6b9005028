"""cuDNN's graph API, which compiles a fused kernel for each shape. It needs the package `nvidia-cudnn-frontend`."""

import threading
from functools import cache, lru_cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from tunedb import Config, Plan, Problem, Target

from ..tensors import dense
from .product import Operands, Product

CONFIGS: list[Config] = [{}]
_lock = threading.Lock()  # a handle has one stream at a time


@cache
def installed() -> bool:
    return find_spec("cudnn") is not None


def legal(operands: Operands, problem: Problem, config: Config, target: Target) -> bool:
    aligned = problem["N"] % 8 == problem["K"] % 8 == 0 and operands.layout == "nt" and operands.x_bytes == 2
    indexable = 0 < max(problem["M"], problem["N"]) * max(problem["N"], problem["K"]) < 2**31 and problem.work > 0
    return aligned and indexable and (target.arch or "").startswith("sm_") and installed()


def build(plan: Plan, config: Config, product: Product) -> Tensor:
    tensors = [dense(plan, tensor) for tensor in (product.x, product.w, product.bias, product.residual)]
    y = plan.empty(product.shape, product.dtype)
    plan.call(_run, product.activation, *tensors, y)
    return y


def _run(activation: str | None, x: Tensor, w: Tensor, bias: Tensor | None, residual: Tensor | None, y: Tensor) -> None:
    n, k = w.shape
    with _lock, torch.cuda.device(y.device):
        handle = _handle(y.device)
        import_module("cudnn").set_stream(handle, torch.cuda.current_stream().cuda_stream)
        graph = _graph(y.device, y.dtype, y.numel() // n, n, k, bias is not None, activation, residual is not None)
        tensors = {
            uid: tensor.clone() if tensor.data_ptr() % 16 else tensor
            for uid, tensor in enumerate((x, w, bias, residual, y), 1)
            if tensor is not None
        }
        graph.execute(tensors, y.new_empty(graph.get_workspace_size(), dtype=torch.uint8), handle)


@cache
def _handle(device: torch.device) -> Any:
    return import_module("cudnn").create_handle()


@lru_cache(maxsize=1024)
def _graph(
    device: torch.device, dtype: torch.dtype, m: int, n: int, k: int, bias: bool, activation: str | None, residual: bool
) -> Any:
    cudnn = import_module("cudnn")
    single = cudnn.data_type.FLOAT
    graph = cudnn.pygraph(intermediate_data_type=single, compute_data_type=single, handle=_handle(device))

    def rows(uid: int, height: int, width: int) -> Any:
        return graph.tensor([1, height, width], [height * width, width, 1], dtype, uid=uid)

    y = graph.matmul(rows(1, m, k), graph.tensor([1, k, n], [n * k, 1, k], dtype, uid=2))
    if bias:
        y = graph.add(y, rows(3, 1, n))
    if activation:
        y = getattr(graph, {"gelu_tanh": "gelu_approx_tanh", "silu": "swish"}.get(activation, activation))(y)
    if residual:
        y = graph.add(y, rows(4, m, n))
    y.set_output(True).set_dim([1, m, n]).set_stride([m * n, n, 1]).set_uid(5).set_data_type(dtype)
    graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    return graph
