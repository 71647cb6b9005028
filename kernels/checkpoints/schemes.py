"""Which of the schemes that a `quantization_config` may name are run here, and in which packed form."""

from typing import Any

from tunedb import LayerScheme, Quantization, UsageError

from ..quant.packing import BLOCK, GROUP_SIZES, Form

SUPPORTED = (
    "GPTQ in 4 or 8 bits; AWQ (gemm); compressed-tensors' W4A16, W8A16, int8 W8A8, and FP8 by tensor, channel or "
    "block; and FP8 by tensor, row or block, as DeepSeek, Qwen3 and GPTQModel have it"
)
GPTQ_LAYOUTS = "gptq", "gptq_by_word", "gptq_v2"
_COMPRESSED_LAYOUTS = "pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision"


def refuse(what: str) -> UsageError:
    return UsageError(f"tunedb cannot run {what}. It runs {SUPPORTED}")


def quantization_of(config: Any) -> Quantization | None:
    """That of a model's config, if all of its schemes are run here."""
    found = Quantization.of(config)
    for scheme in found.schemes if found else []:
        if obstacle := _obstacle(scheme):
            raise refuse(obstacle)
    return found


def _obstacle(scheme: LayerScheme) -> str | None:
    bits = scheme.codes.removeprefix("int")
    if scheme.method == "compressed-tensors":  # whose groups may be any size, if their scales repeat
        return _compressed_obstacle(scheme)
    if scheme.method not in ("gptq", "awq", "fp8"):
        return f"the quantisation method {scheme.method!r}"
    if scheme.method == "gptq" and scheme.layout not in GPTQ_LAYOUTS:
        return f"GPTQ in the format {scheme.layout!r}"
    if scheme.method == "gptq" and bits not in ("4", "8"):
        return f"GPTQ in {bits} bits"
    if scheme.method == "awq" and (scheme.layout, bits) != ("gemm", "4"):
        return f"AWQ of the version {scheme.layout!r} in {bits} bits"
    if scheme.group_size and scheme.group_size % GROUP_SIZES[0]:
        return f"groups of {scheme.group_size}, which is no multiple of {GROUP_SIZES[0]}"
    return None


def _compressed_obstacle(scheme: LayerScheme) -> str | None:
    codes, activations = scheme.codes, scheme.activations
    is_known = codes in ("int4", "int8", "fp8") and activations in (None, codes) and activations != "int4"
    if not is_known or scheme.strategy not in ("tensor", "channel", "group", "block"):
        return (
            f"compressed-tensors with {codes} weights by {scheme.strategy}, and {activations or '16-bit'} activations"
        )
    if scheme.layout not in _COMPRESSED_LAYOUTS:
        return f"compressed-tensors in the format {scheme.layout!r}"
    return None


def form_of(scheme: LayerScheme, k: int) -> Form:
    """As which a layer with rows of k values is packed."""
    if scheme.codes == "fp8" and scheme.block_rows == scheme.group_size == BLOCK:
        return Form("fp8", BLOCK, True)
    group = min(scheme.group_size or k, k)
    if scheme.codes != "int4" and group == k:
        return Form(scheme.codes)
    size = next((size for size in GROUP_SIZES[::-1] if group % size == 0 or group == k), GROUP_SIZES[0])
    return Form(scheme.codes, size)
