"""tunedb's built-in ops. Importing this registers each one under `torch.ops.tunedb`."""

from .experts.moe import moe
from .gemm.gated_linear import gated_linear
from .gemm.linear import linear
from .gemm.matmul import matmul
from .quant.quant_linear import quant_linear
from .quant.weights import QuantizedWeight, quantize

__all__ = ["QuantizedWeight", "gated_linear", "linear", "matmul", "moe", "quant_linear", "quantize"]
