"""tunedb's built-in ops. Importing this registers each one under `torch.ops.tunedb`."""

if __name__ == "kernels":
    # In a checkout this folder hides another project of that name, which `transformers` imports. It steps aside.
    import sys
    from importlib import machinery, util
    from pathlib import Path

    _others = [folder for folder in sys.path if Path(folder).resolve() != Path(__file__).resolve().parents[1]]
    if (_spec := machinery.PathFinder.find_spec(__name__, _others)) and _spec.loader:
        sys.modules[__name__] = util.module_from_spec(_spec)
        _spec.loader.exec_module(sys.modules[__name__])
else:
    from .attention.attention import attention
    from .attention.decode_attention import decode_attention
    from .attention.varlen_attention import varlen_attention
    from .gemm.gated_linear import gated_linear
    from .gemm.linear import linear
    from .gemm.matmul import matmul
    from .models.accelerate import accelerate
    from .models.pretrained import from_pretrained
    from .moe.moe import moe
    from .quant.quant_linear import quant_linear
    from .quant.weights import QuantizedWeight, quantize
    from .rows.rms_norm import rms_norm
    from .rows.softmax import softmax
    from .rows.top_k_top_p import top_k_top_p

__all__ = [
    "QuantizedWeight",
    "accelerate",
    "attention",
    "decode_attention",
    "from_pretrained",
    "gated_linear",
    "linear",
    "matmul",
    "moe",
    "quant_linear",
    "quantize",
    "rms_norm",
    "softmax",
    "top_k_top_p",
    "varlen_attention",
]
