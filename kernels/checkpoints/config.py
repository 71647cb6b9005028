"""What a `quantization_config` says of each layer."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from tunedb import UsageError

from ..quant.packing import BLOCK, GROUP_SIZES, Form

SUPPORTED = (
    "GPTQ in 4 or 8 bits; AWQ (gemm); compressed-tensors' W4A16, W8A16, int8 W8A8, and FP8 by tensor, channel or "
    "block; and FP8 by tensor or block, as DeepSeek and Qwen3 have it"
)

Method = Literal["gptq", "awq", "compressed-tensors", "fp8"]
# How GPTQ's zero points are stored: as they are, or less one. That subtraction is of each, or of a whole word of them.
Zeros = Literal["plain", "each less one", "word less ones"]


class Scheme(NamedTuple):
    method: Method
    codes: str  # int4, int8 or fp8
    group_size: int | None = None
    block_rows: int = 1
    rounds_activations: bool = False
    zeros: Zeros = "plain"

    def form(self, k: int) -> Form:
        """As which a layer with rows of k values is packed."""
        if self.codes != "int4" and (self.group_size or k) >= k and self.block_rows == 1:
            return Form(self.codes)
        group = min(self.group_size or k, k)
        size = next((size for size in GROUP_SIZES[::-1] if group % size == 0 or group == k), GROUP_SIZES[0])
        return Form(self.codes, size, self.codes == "fp8" and self.block_rows == self.group_size == BLOCK)


class Quantization(NamedTuple):
    """Each pattern is a regular expression for the start of a module's name. An empty one is for any linear layer."""

    targets: Sequence[tuple[str, Scheme]]
    skipped: Sequence[str]

    def scheme_of(self, name: str) -> Scheme | None:
        if any(re.match(pattern, name) for pattern in self.skipped):
            return None
        return next((scheme for pattern, scheme in self.targets if re.match(pattern, name)), None)


def refuse(what: str) -> UsageError:
    return UsageError(f"tunedb cannot run {what}. It runs {SUPPORTED}")


def quantization_of(config: Any) -> Quantization | None:
    """From a model's config, as a dict or as an object. The part of a model that has several may have the entry."""
    fields = config if isinstance(config, Mapping) else vars(config)
    if not (given := fields.get("quantization_config")):
        return quantization_of(fields["text_config"]) if fields.get("text_config") else None
    given = given.to_dict() if hasattr(given, "to_dict") else given
    try:
        method = _word(given.get("quant_method"))
        if method not in _READERS:
            raise refuse(f"the quantisation method {method!r}")
        found = _READERS[method](given)
        for pattern in (*found.skipped, *(pattern for pattern, _ in found.targets)):
            re.compile(pattern)
    except UsageError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError, re.error) as error:
        raise UsageError(f"the model's quantization_config cannot be read: {error!r}") from error
    return found


def _word(value: Any) -> str:
    return str(getattr(value, "value", value)).lower()


def _part(name: str) -> str:
    """A pattern for any module that has this among the parts of its name."""
    return rf"(.*\.)?{re.escape(name)}(\.|$)"


def _group(given: Mapping[str, Any], default: int | None) -> int | None:
    size = given.get("group_size", default)
    if size is not None and int(size) > 0 and int(size) % GROUP_SIZES[0]:
        raise refuse(f"groups of {size}, which is no multiple of {GROUP_SIZES[0]}")
    return int(size) if size is not None and int(size) > 0 else None


def _gptq(given: Mapping[str, Any]) -> Quantization:
    layout = _word(given.get("checkpoint_format") or given.get("format") or "gptq")
    if layout not in ("gptq", "gptq_v2") or given.get("is_marlin_format"):
        raise refuse(f"GPTQ in the format {'marlin' if given.get('is_marlin_format') else layout!r}")
    by_word = "gptqmodel" in str((given.get("meta") or {}).get("quantizer", "")).lower()
    zeros: Zeros = "plain" if layout == "gptq_v2" else "word less ones" if by_word else "each less one"

    def scheme(changes: Mapping[str, Any]) -> Scheme:
        if (bits := int((own := {**given, **changes})["bits"])) not in (4, 8):
            raise refuse(f"GPTQ in {bits} bits")
        return Scheme("gptq", f"int{bits}", _group(own, 128), zeros=zeros)

    dynamic = given.get("dynamic") or {}
    targets = [(rule.removeprefix("+:"), scheme(own)) for rule, own in dynamic.items() if not rule.startswith("-:")]
    skipped = [rule[2:] for rule in dynamic if rule.startswith("-:")] + [_part("lm_head")] * (not given.get("lm_head"))
    return Quantization([*targets, ("", scheme({}))], skipped)


def _awq(given: Mapping[str, Any]) -> Quantization:
    version, bits = (
        _word(given.get("version") or given.get("format") or "gemm"),
        given.get("bits", given.get("w_bit", 4)),
    )
    if version != "gemm" or bits != 4 or _word(given.get("backend")) == "llm-awq":
        raise refuse(f"AWQ of the version {version!r} in {bits} bits")
    skipped = ["lm_head", *(given.get("modules_to_not_convert") or ())]
    return Quantization(
        [("", Scheme("awq", "int4", _group(given, given.get("q_group_size", 128))))], [*map(_part, skipped)]
    )


def _fp8(given: Mapping[str, Any]) -> Quantization:
    if (kind := _word(given.get("fmt", "e4m3"))) not in ("e4m3", "float8_e4m3fn"):
        raise refuse(f"FP8 of the type {kind}")
    rows, columns = given.get("weight_block_size") or (1, None)
    scheme = Scheme("fp8", "fp8", _group({"group_size": columns}, None), int(rows), rounds_activations=True)
    skipped = given.get("modules_to_not_convert") or given.get("ignored_layers") or ()
    return Quantization([("", scheme)], [*map(_part, ["lm_head", *skipped])])


def _compressed(given: Mapping[str, Any]) -> Quantization:
    if (given.get("transform_config") or {}).get("config_groups"):
        raise refuse("compressed-tensors with transforms")
    if (sparse := _word((given.get("sparsity_config") or {}).get("format", "dense"))) != "dense":
        raise refuse(f"compressed-tensors in the sparse format {sparse!r}")
    targets = [
        (_target(target), _compressed_scheme(group, _word(group.get("format") or given.get("format"))))
        for group in (given.get("config_groups") or {}).values()
        if group.get("weights")
        for target in group["targets"]
    ]
    return Quantization(sorted(targets, key=lambda entry: not entry[0]), [*map(_target, given.get("ignore") or ())])


def _target(target: str) -> str:
    return "" if target == "Linear" else target[3:] if target.startswith("re:") else f"{re.escape(target)}$"


def _compressed_scheme(group: Mapping[str, Any], layout: str) -> Scheme:
    weights, inputs = group["weights"], group.get("input_activations")
    codes, activations = (
        x and f"{'fp' if _word(x['type']) == 'float' else 'int'}{x['num_bits']}" for x in (weights, inputs)
    )
    strategy = _word(weights.get("strategy") or ("group" if weights.get("group_size") else "tensor"))
    is_known = codes in ("int4", "int8", "fp8") and activations in (None, codes) and activations != "int4"
    if not is_known or strategy not in ("tensor", "channel", "group", "block"):
        raise refuse(
            f"compressed-tensors with {codes} weights by {strategy}, and {activations or '16-bit'} activations"
        )
    if layout not in ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision"):
        raise refuse(f"compressed-tensors in the format {layout!r}")
    rows, size = weights["block_structure"] if strategy == "block" else (1, weights.get("group_size"))
    return Scheme("compressed-tensors", str(codes), int(size) if size and size > 0 else None, int(rows), bool(inputs))


_READERS = {"gptq": _gptq, "awq": _awq, "fp8": _fp8, "compressed-tensors": _compressed}
