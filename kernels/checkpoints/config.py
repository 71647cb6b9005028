"""The `quantization_config` of a saved model. Every other reader must get the same model from it, or stop.

`transformers` matches it against a model's own names, and vLLM against the names in the files. So it has both.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from ..quant.packing import BLOCK
from .writing import Kind

# compressed-tensors refuses a key that it does not know, and shows its value. `transformers` has it check each group,
# and vLLM each group's `weights`.
STOP = "only_for_tunedb"
_EXPERTS = re.compile(r"(.*\.experts)(\.|$)")
_JOINED = {  # the layers that vLLM runs as one, by its name for that
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
}
_FP8_ROWS = Kind("fp8", None, False, False, False, False)


def config_of(kinds: Mapping[str, Kind], plain: Collection[str]) -> dict[str, Any]:
    """`plain` names the layers that are not quantised. The commonest kind is that of every layer not named."""
    names = defaultdict(list)
    for name, kind in kinds.items():
        names[kind].append(name)
    ranked = sorted(names, key=lambda kind: -len(names[kind]))
    groups = [_group(kind, names[kind] if place else ["Linear"]) for place, kind in enumerate(ranked)]
    layouts = {kind.layout for kind in names}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": layouts.pop() if len(layouts) == 1 else "mixed-precision",
        "config_groups": {f"group_{place}": group for place, group in enumerate(groups)},
        "ignore": _ignored(kinds, plain) + _unlike(kinds),
    }


def _ignored(quantised: Collection[str], plain: Collection[str]) -> list[str]:
    """A reader may have a layer for each expert, under names of its own, so plain experts are given by a pattern."""
    packed = {found[1] for name in quantised if (found := _EXPERTS.match(name))}
    ignored = []
    for name in plain:
        mixture = _EXPERTS.match(name)
        if not mixture or mixture[1] in packed:
            ignored.append(name)
        else:
            prefix = re.escape(mixture[1]) if packed else r".*\.experts"
            ignored.append(rf"re:{prefix}(\..*)?$")
    return [*dict.fromkeys(ignored)]


def _unlike(kinds: Mapping[str, Kind]) -> list[str]:
    """vLLM would take one kind for layers that it joins. If it ignores the joined layer, it stops at their scales."""
    found = defaultdict(set)
    for name, kind in kinds.items():
        parent, _, role = name.rpartition(".")
        for joined, roles in _JOINED.items():
            if role in roles:
                found[f"{parent}.{joined}"].add(kind)
    return [name for name, own in found.items() if len(own) > 1]


def describe_experts(config: dict[str, Any], kinds: Collection[Kind | None]) -> None:
    """For a model whose weights `transformers` joins as it loads. `kinds` has those of such weights; None is plain.

    It takes one group for all of them: the first with a pattern that has the word "experts". It lets plain weights
    through only if that group is fp8, and otherwise leaves them random. The group added here matches no layer.
    """
    if all(kind is None or kind.codes == "fp8" for kind in kinds):
        kind = _FP8_ROWS
    elif len({*kinds}) == 1 and (only := next(iter(kinds))) and only.layout == "pack-quantized":
        kind = only
    else:
        stop_transformers(config, "transformers would misread this model's experts")
        return
    config["config_groups"]["experts"] = _group(kind, ["re:(?!)experts"])


def stop_transformers(config: dict[str, Any], reason: str) -> None:
    config["config_groups"]["group_0"][STOP] = reason


def stop_all_others(config: dict[str, Any], reason: str) -> None:
    config["config_groups"]["group_0"]["weights"][STOP] = reason


def _group(kind: Kind, targets: list[str]) -> dict[str, Any]:
    numbers = {"type": "float" if kind.codes == "fp8" else "int", "num_bits": 4 if kind.codes == "int4" else 8}
    by_group = {"strategy": "group", "group_size": kind.group_size}
    weights: dict[str, Any] = {**numbers, "symmetric": not kind.has_zeros, "dynamic": False}
    if kind.in_blocks:
        weights |= {"strategy": "block", "block_structure": [BLOCK, BLOCK]}
    else:
        weights |= by_group if kind.group_size else {"strategy": "channel"}
    if kind.is_reordered:
        weights["actorder"] = "group"
    inputs = None
    if kind.rounds_activations:
        inputs = {**numbers, "symmetric": True, "dynamic": True} | (
            by_group if kind.in_blocks else {"strategy": "token"}
        )
    return {"targets": targets, "format": kind.layout, "weights": weights, "input_activations": inputs}
