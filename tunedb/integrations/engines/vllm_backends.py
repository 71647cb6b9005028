"""Where vLLM, left to its defaults, would not open a config file. The tests ask vLLM's own code the same questions."""

from importlib.util import find_spec
from types import SimpleNamespace

from tunedb import Problem, Target

from ...core.hardware import installed
from ...workloads.engine_models import Loading, Sizes
from . import scaling
from .excerpt import Excerpt, capability_of, folder_of

_EXECUTOR = folder_of("vllm") / "model_executor"
_FP8_ORACLE, _REFINE = "layers/fused_moe/oracle/fp8.py", "refine_fp8_moe_block_shape"
NAME = f"vLLM {installed('vllm') or ''}".strip()
FLAGS = "--moe-backend triton --linear-backend triton"


def as_loaded(shape: Sizes, loading: Loading) -> Sizes:
    """Where a GPU's share of the experts ends inside a block, newer versions split the blocks, and name the file so."""
    block = scaling.block_of(shape["scales"])
    if not (block and "E" in shape and loading.method in (None, "fp8") and _mentions(_FP8_ORACLE, f"def {_REFINE}")):
        return shape
    layer = SimpleNamespace(intermediate_size_per_partition=shape["N"], hidden_dim=shape["K"], tp_size=loading.ranks)
    rows, columns = Excerpt(_EXECUTOR / _FP8_ORACLE, _REFINE).bound()[_REFINE](layer, block) or block
    return shape | {"scales": f"{rows}x{columns}"}


def objection(problem: Problem, loading: Loading, target: Target) -> str | None:
    """Why the problem's file would not be opened, and what to do about it."""
    capability, scales = capability_of(target), problem["scales"]
    if scales and capability < 89:
        return f"{target.gpu} has no fp8 products, so {NAME} runs Marlin, and opens no file for fp8 weights"
    if "E" not in problem.shape:
        return _instead("the block-fp8 layers", _dense_rival(scales, capability), "--linear-backend triton", target)
    if (block := scaling.block_of(scales)) and problem["N"] % block[0]:
        if (refined := as_loaded(problem.shape, loading)["scales"]) != scales:
            return f"for N={problem['N']}, {NAME} opens the file of smaller blocks. Tune with scales={refined}"
        return (
            f"{NAME} cannot load these experts, since a GPU's share, N={problem['N']}, ends inside a block of "
            f"{scales}. Use fewer GPUs, or --enable-expert-parallel, and give the shape of such a share with --shape"
        )
    return _instead("the experts", _experts_rival(scales, loading, capability), "--moe-backend triton", target)


def delta_objection(head_sizes: tuple[object, object], target: Target) -> str | None:
    """The same, for the kernels of the gated delta rule."""
    capability = capability_of(target)
    rule = "layers/mamba/gdn/qwen_gdn_linear_attn.py"
    if _mentions(rule, "head_k_dim == head_v_dim == 128"):
        has_rival = head_sizes == (128, 128) and (capability == 90 or capability // 10 in (10, 12))
    else:
        has_rival = capability == 90 or (head_sizes[0] == 128 and capability // 10 == 10)
    if not has_rival or (capability > 90 and "CUDA 12" in str(target.runtime)):
        return None
    return (
        f"on {target.gpu}, {NAME} reads prompts with FlashInfer's gated delta rule, and not with the Triton kernels. "
        "To use their results, start it with --gdn-prefill-backend triton, and compare the speeds"
    )


def _instead(layers: str, rival: str | None, flag: str, target: Target) -> str | None:
    if rival is None:
        return None
    return (
        f"on {target.gpu}, {NAME} runs {layers} with {rival}, and would not open their config files. "
        f"To use them, start it with {flag}, and compare the speeds"
    )


def _dense_rival(scales: str, capability: int) -> str | None:
    if scales.endswith("x128") and (capability == 90 or capability // 10 in (10, 12)):
        return "DeepGEMM or CUTLASS"
    is_marlin_opt_in = _mentions("kernels/linear/scaled_mm/marlin.py", "VLLM_TEST_FORCE_FP8_MARLIN")
    return None if is_marlin_opt_in else "Marlin or Humming"


def _experts_rival(scales: str | None, loading: Loading, capability: int) -> str | None:
    is_blackwell, has_flashinfer = capability // 10 in (10, 12), bool(find_spec("flashinfer"))
    if scales is None:
        is_first_on_hopper = _mentions("layers/fused_moe/oracle/unquantized.py", "FLASHINFER_CUTEDSL")
        return "FlashInfer" if has_flashinfer and (is_blackwell or (capability == 90 and is_first_on_hopper)) else None
    if scales == "128x128":
        return "FlashInfer or DeepGEMM" if is_blackwell else None
    if "x" in scales or loading.is_dynamic:
        return None
    if scales == "tensor" and has_flashinfer and (is_blackwell or capability == 90):
        return "FlashInfer"
    return "CUTLASS" if loading.method != "fp8" and 90 <= capability < 110 else None


def _mentions(file: str, words: str) -> bool:
    """Versions are told apart by their code, so that a nightly build or a fork is judged rightly too."""
    return (_EXECUTOR / file).is_file() and words.encode() in (_EXECUTOR / file).read_bytes()
