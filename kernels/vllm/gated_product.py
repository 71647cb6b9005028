"""A gated layer as vLLM has it, with our product: one for both halves, and then vLLM's kernel for the activation."""

import torch
from torch import Tensor

from ..gemm import linear
from ..quant import quant_linear

GATES = {"silu": "silu_and_mul", "gelu": "gelu_and_mul", "gelu_tanh": "gelu_tanh_and_mul"}


def product_then_gate(x: Tensor, data: Tensor, scales: Tensor | None, activation: str, round_x: bool) -> Tensor:
    if scales is None:
        both: Tensor = linear.op(x, data, None, None, None)
    else:
        both = quant_linear.op(x, data, scales, None, None, None, round_x)
    y = both.new_empty((*both.shape[:-1], both.shape[-1] // 2))
    getattr(torch.ops._C, GATES[activation])(y, both)
    return y
