"""tunedb's built-in ops. Importing this registers each one under `torch.ops.tunedb`."""

from .gemm.linear import linear

__all__ = ["linear"]
