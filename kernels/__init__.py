"""tunedb's built-in ops. Importing this registers each one under `torch.ops.tunedb`."""

# In a checkout this folder can also be imported as `kernels`, which `transformers` tries, for another project's sake.
if __name__ != "kernels":
    from .attend.attention import attention
    from .attend.decode_attention import decode_attention
    from .experts.moe import moe
    from .gemm.gated_linear import gated_linear
    from .gemm.linear import linear
    from .gemm.matmul import matmul
    from .models.accelerate import accelerate
    from .quant.quant_linear import quant_linear
    from .quant.weights import QuantizedWeight, quantize
    from .rows.rms_norm import rms_norm
    from .rows.softmax import softmax

__all__ = [
    "QuantizedWeight",
    "accelerate",
    "attention",
    "decode_attention",
    "gated_linear",
    "linear",
    "matmul",
    "moe",
    "quant_linear",
    "quantize",
    "rms_norm",
    "softmax",
]
