"""The trait `tf32`, of the ops whose stock back ends multiply through cuBLAS."""

import torch

from tunedb import Problem


def is_used_for(dtype: torch.dtype) -> bool:
    return dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"


def error(problem: Problem) -> float:
    """What keeping only 10 bits of each operand's mantissa adds to the tolerance of one product."""
    return 2**-8 if problem["tf32"] else 0.0
