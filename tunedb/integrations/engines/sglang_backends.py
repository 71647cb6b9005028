"""Where SGLang, left to its defaults, would not open a config file."""

from tunedb import Problem, Target

from ...core.hardware import installed
from ...workloads.engine_models import Loading, Sizes
from . import scaling
from .excerpt import capability_of

NAME = f"SGLang {installed('sglang') or ''}".strip()
FLAGS = "--moe-runner-backend triton --fp8-gemm-backend triton"


def as_loaded(shape: Sizes, loading: Loading) -> Sizes:
    """It keeps a checkpoint's blocks."""
    return shape


def objection(problem: Problem, loading: Loading, target: Target) -> str | None:
    """Why the problem's file would not be opened, and what to do about it."""
    capability, scales = capability_of(target), problem["scales"]
    if scales and capability < 89:
        return f"{target.gpu} has no fp8 products, so {NAME} opens no file for fp8 weights"
    if "E" not in problem.shape:
        has_rival = scales.endswith("x128") and capability >= 90 and capability != 110
        if has_rival or (scales == "32x32" and capability == 90):
            return (
                f"on {target.gpu}, {NAME} runs the block-fp8 layers with DeepGEMM or CUTLASS, and would not open their "
                "config files. To use them, start it with --fp8-gemm-backend triton, and compare the speeds"
            )
    elif (block := scaling.block_of(scales)) and problem["N"] % block[0]:
        return (
            f"{NAME} cannot load most models whose share of the experts, N={problem['N']}, ends inside a block of "
            f"{scales}. Use fewer GPUs, or --ep-size, and give the shape of such a share with --shape"
        )
    elif capability // 10 == 10:
        return (
            f"on {target.gpu}, {NAME} runs the experts of most models with FlashInfer, and would not open their config "
            "files. To use them, start it with --moe-runner-backend triton, and compare the speeds"
        )
    return None
