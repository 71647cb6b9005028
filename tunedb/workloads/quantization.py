"""The one reader of a model's `quantization_config`. It says what each layer is, whether or not tunedb can run that."""

import fnmatch
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from ..core.errors import UsageError
from . import quantization_keys as keys

Fields = Mapping[str, Any]

_PARTS = "text_config", "llm_config"  # of a model that has several, those that may have the entry


@dataclass(frozen=True)
class LayerScheme:
    """How a checkpoint stores one quantised layer."""

    method: str
    codes: str  # as int4 or fp8
    strategy: str = "channel"  # what shares a scale: tensor, channel, group or block
    group_size: int | None = None  # the columns of a group or block
    block_rows: int = 1
    activations: str | None = None  # what they are rounded to
    layout: str = ""  # the method's own word for how codes and zero points are packed
    symmetric: bool | None = None  # None if the config does not say
    reordered: bool = False  # each column's group is in a tensor
    scales_divide: bool = False


class _Names:
    """Some of a model's layers. A config may list 50,000, so plain names are kept in sets."""

    def __init__(self, exact: Iterable[str] = (), parts: Iterable[str] = (), patterns: Iterable[str] = ()) -> None:
        self._exact, self._parts = set(exact), set(parts)
        self._patterns = [re.compile(pattern) for pattern in patterns]

    def has_name(self, names: Iterable[str]) -> bool:
        return any(map(self._has, names))

    def has_class(self, classes: Iterable[str]) -> bool:
        return not self._exact.isdisjoint(classes)

    def _has(self, name: str) -> bool:
        words = name.split(".")
        runs = (".".join(words[start:end]) for end in range(1, len(words) + 1) for start in range(end))
        if name in self._exact or (self._parts and not self._parts.isdisjoint(runs)):
            return True
        return any(pattern.match(name) for pattern in self._patterns)


_ANY = _Names(patterns=[""])
_Rule = tuple[_Names, LayerScheme | None]


class Quantization:
    """What a checkpoint's `quantization_config` says of each layer. `method` is its `quant_method`.

    A package that announces a model's workload can read the config with it, as `from_pretrained` and `--engine` do.
    """

    def __init__(self, method: str, rules: Sequence[_Rule], skipped: Sequence[_Names], only: _Names = _ANY) -> None:
        self.method, self._rules, self._skipped, self._only = method, rules, skipped, only

    @classmethod
    def of(cls, config: Any) -> "Self | None":
        """From a model's config, as a dict or an object. None if it is plain. An unknown key is a `UsageError`."""
        fields = config if isinstance(config, Mapping) else getattr(config, "__dict__", {})
        given, early = fields.get("quantization_config"), fields.get("compression_config")
        if not given and isinstance(early, Mapping) and "quant_method" in early:  # as compressed-tensors once had it
            given = early
        if not given:
            part = _first(fields, *_PARTS)
            return cls.of(part) if part else None
        given = given.to_dict() if hasattr(given, "to_dict") else given
        try:
            method = _word(given.get("quant_method"))
            if method not in _READERS:
                raise UsageError(
                    f"tunedb cannot run a model that is quantised by the method {method!r}. "
                    "It runs GPTQ in 4 or 8 bits; AWQ; compressed-tensors; and FP8"
                )
            if method == "fp8":
                _choice(fields, "expert_dtype", "fp8")  # DeepSeek-V4 has it outside the entry
            return cls(method, *_READERS[method](given))
        except UsageError:
            raise
        except (AttributeError, KeyError, TypeError, ValueError, OverflowError, re.error) as error:
            raise UsageError(f"the model's quantization_config cannot be read: {error!r}") from error

    @property
    def schemes(self) -> list[LayerScheme]:
        return [*dict.fromkeys(scheme for _, scheme in self._rules if scheme)]

    def scheme_of(self, *names: str, classes: Sequence[str] = ("Linear",)) -> LayerScheme | None:
        """That of the layer that goes by these names, and is of these classes. None if the config leaves it plain."""
        if any(skipped.has_name(names) or skipped.has_class(classes) for skipped in self._skipped):
            return None
        return self.stored_as(*names, classes=classes) if self._only.has_name(names) else None

    def stored_as(self, *names: str, classes: Sequence[str] = ("Linear",)) -> LayerScheme | None:
        """As `scheme_of`, for a layer that is known to be quantised, whatever the lists of plain layers say."""
        for layers, scheme in self._rules:
            if layers.has_name(names):
                return scheme
        return next((scheme for layers, scheme in self._rules if layers.has_class(classes)), None)


_Read = tuple[Sequence[_Rule], Sequence[_Names], _Names]


def _first(fields: Fields, *names: str) -> Any:
    return next((fields[name] for name in names if fields.get(name)), None)


def _word(value: Any) -> str:
    return str(getattr(value, "value", value)).lower()


def _account_for(given: Fields, known: Collection[str], place: str = "") -> None:
    """A key with no value says nothing."""
    for key, value in given.items():
        if key not in known and value not in (None, {}, []):
            raise _unknown(place + key, value)


def _unknown(key: str, value: Any) -> UsageError:
    return UsageError(
        f"the model's quantization_config has {key}={value!r:.80}, which tunedb does not know, and which may change "
        "what the weights stand for. Load the model with its own library, or remove the key if it is only a note"
    )


def _choice(given: Fields, key: str, *known: Any) -> Any:
    """Its value, which must be one of these. The first is the default."""
    value = given.get(key)
    if value is None:
        return known[0]
    value = _word(value) if isinstance(known[0], str) else value
    if value not in known:
        raise _unknown(key, value)
    return value


def _whole(key: str, value: Any) -> int:
    if isinstance(value, bool) or value not in (int(value), str(int(value))):
        raise _unknown(key, value)
    return int(value)


def _listed(given: Fields, key: str) -> list[str]:
    names = given.get(key) or []
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"{key} is {names!r:.80}, and no list of names")
    return [*names]


def _left_plain(given: Fields) -> _Names:
    """A name stands for every layer with those parts in its own. `transformers` also takes regular expressions."""
    names = _listed(given, "modules_to_not_convert") + _listed(given, "ignored_layers")
    names += [] if given.get("lm_head") else ["lm_head"]
    patterns = [name.removeprefix("re:") for name in names if not re.fullmatch(r"[\w.-]*", name)]
    patterns = [fnmatch.translate(name) if name.startswith("*") else name for name in patterns]
    return _Names(parts=(name.strip(".") for name in names), patterns=patterns)


def _in_groups(scheme: LayerScheme, size: Any) -> LayerScheme:
    if size is None or _whole("group_size", size) == -1:
        return replace(scheme, strategy="channel", reordered=False)
    if int(size) < 1:
        raise _unknown("group_size", size)
    return replace(scheme, strategy="group", group_size=int(size))


def _in_blocks(scheme: LayerScheme, key: str, sides: Any) -> LayerScheme:
    rows, columns = (_whole(key, side) for side in (sides.split("x") if isinstance(sides, str) else sides))
    if min(rows, columns) < 1:
        raise _unknown(key, sides)
    return replace(scheme, strategy="block", group_size=columns, block_rows=rows)


def _with_rules(given: Fields, scheme_of: Callable[[Fields], LayerScheme], known: Collection[str]) -> _Read:
    """GPTQModel's `dynamic` maps a pattern to what it changes, or with `-:` to nothing. The first match counts."""
    rules: list[_Rule] = []
    skipped = []
    for pattern, changes in (given.get("dynamic") or {}).items():
        if pattern.startswith("-:"):
            skipped.append(pattern.removeprefix("-:"))
        else:
            _account_for(changes, known, f"dynamic[{pattern!r}].")
            rules.append((_Names(patterns=[pattern.removeprefix("+:")]), scheme_of({**given, **changes})))
    steps = given.get("modules_in_block_to_quantize") or []
    chosen = [name for step in steps for name in ([step] if isinstance(step, str) else step)]
    only = _Names(parts=[*chosen, "lm_head"]) if chosen else _ANY
    return [*rules, (_ANY, scheme_of(given))], [_left_plain(given), _Names(patterns=skipped)], only


def _packed_scheme(given: Fields, method: str, bits: Any, group_size: Any, layout: str) -> LayerScheme:
    _choice(given, "method", method)
    _choice(given, "data_type", "int", "int_sym", "int_asym")
    _choice(given, "pack_dtype", "int32", "torch.int32")
    scheme = LayerScheme(method, f"int{_whole('bits', bits)}", layout=layout)
    return _in_groups(scheme, group_size)


def _layout(given: Fields, default: str, *names: str) -> str:
    """Several keys may give it. Libraries differ in which they believe, so all must agree."""
    layouts = {name: _word(given[name]) for name in names if given.get(name)}
    if len({*layouts.values()}) > 1:
        raise UsageError(f"the model's quantization_config contradicts itself: {layouts}")
    return next(iter(layouts.values()), default)


def _gptq(given: Fields) -> _Read:
    """The layout "gptq" stores each zero point less one. GPTQModel subtracts from a whole word of them at once."""
    _account_for(given, keys.GPTQ)
    _choice(given, "awq_gemm_checkpoint", False)
    layout = "marlin" if given.get("is_marlin_format") else _layout(given, "gptq", "checkpoint_format", "format")
    if layout == "gptq" and "gptqmodel" in str((given.get("meta") or {}).get("quantizer")).lower():
        layout = "gptq_by_word"

    def scheme_of(own: Fields) -> LayerScheme:
        scheme = _packed_scheme(own, "gptq", own["bits"], own.get("group_size", 128), layout)
        is_reordered = _choice(own, "desc_act", False, True) and not own.get("static_groups")
        symmetric = _choice(own, "sym", None, True, False)
        return replace(scheme, symmetric=symmetric, reordered=bool(is_reordered and scheme.group_size))

    return _with_rules(given, scheme_of, keys.RULE)


def _awq(given: Fields) -> _Read:
    _account_for(given, keys.AWQ)
    layout = _layout(given, "gemm", "version", "format", "checkpoint_format")
    if _word(given.get("backend")) == "llm-awq":
        layout = "llm-awq"

    def scheme_of(own: Fields) -> LayerScheme:
        bits, size = own.get("bits", own.get("w_bit", 4)), own.get("group_size", own.get("q_group_size", 128))
        return _packed_scheme(own, "awq", bits, size, layout)

    return _with_rules(given, scheme_of, keys.RULE)


def _fp8(given: Fields) -> _Read:
    if given.keys() & {"weight_scale_semantics", "weight_scale_method", "method"}:
        _account_for(given, keys.GPTQ_MODEL_FP8 | keys.FP8)
        return _with_rules(given, _gptq_model_fp8, keys.GPTQ_MODEL_FP8_RULE)
    _account_for(given, keys.FP8)
    _choice(given, "scale_fmt", "float", "ue8m0")
    _choice(given, "activation_scheme", "dynamic", "static")
    return [(_ANY, replace(_fp8_weights(given), activations="fp8"))], [_left_plain(given)], _ANY


def _fp8_weights(given: Fields) -> LayerScheme:
    for key in ("fmt", "format", "checkpoint_format"):
        _choice(given, key, "e4m3", "float8_e4m3fn", "fp8")
    for key in ("expert_dtype", "store_dtype"):
        _choice(given, key, "fp8")
    scheme = LayerScheme("fp8", "fp8", "tensor")
    if sides := given.get("weight_block_size"):
        return _in_blocks(scheme, "weight_block_size", sides)
    return scheme


def _gptq_model_fp8(given: Fields) -> LayerScheme:
    """Its `weight_scale_inv` divides the codes, where everyone else's multiplies them."""
    _choice(given, "method", "fp8")
    _choice(given, "bits", 8)
    _choice(given, "weight_scale_semantics", "inverse")
    scheme = replace(_fp8_weights(given), scales_divide=True)
    if _choice(given, "weight_scale_method", "row", "tensor", "block") == "row" and not scheme.group_size:
        return replace(scheme, strategy="channel")
    return scheme


def _fbgemm(given: Fields) -> _Read:
    _account_for(given, keys.FBGEMM)
    return [(_ANY, LayerScheme("fbgemm_fp8", "fp8", activations="fp8"))], [_left_plain(given)], _ANY


def _modelopt(given: Fields) -> _Read:
    _account_for(given, keys.MODELOPT)
    if (algorithm := given.get("quant_algo")) != "FP8":
        raise UsageError(f"the model is quantised by 'modelopt' with quant_algo={algorithm!r}; tunedb knows only FP8")
    names = _listed(given, "ignore") + _listed(given, "exclude_modules")
    skipped = _Names(parts=names, patterns=(fnmatch.translate(name) for name in names if "*" in name))
    return [(_ANY, LayerScheme("modelopt", "fp8", "tensor", activations="fp8"))], [skipped], _ANY


_STRATEGIES = "tensor", "channel", "group", "block", "tensor_group"
_FP8 = {"type": "float", "num_bits": 8}
_W8A8 = {"weights": {"strategy": "channel"}, "input_activations": {"num_bits": 8}}
# A group may be just a list of targets, under one of these names.
_PRESETS: dict[str, Fields] = {
    "UNQUANTIZED": {},
    "W4A16": {"weights": {"num_bits": 4, "group_size": 128}},
    "W4A16_ASYM": {"weights": {"num_bits": 4, "group_size": 128, "symmetric": False}},
    "W8A16": {"weights": {"num_bits": 8, "group_size": 128}},
    "W8A8": _W8A8,
    "INT8": _W8A8,
    "FP8": {"weights": _FP8, "input_activations": _FP8},
    "FP8_DYNAMIC": {"weights": _FP8 | {"strategy": "channel"}, "input_activations": _FP8},
    "FP8_BLOCK": {"weights": _FP8 | {"strategy": "block", "block_structure": [128, 128]}, "input_activations": _FP8},
}


def _compressed(given: Fields) -> _Read:
    """As the library has it: a layer's own name counts first, then the patterns in sorted order, then its class."""
    _account_for(given, keys.COMPRESSED)
    _account_for(given.get("transform_config") or {}, keys.TRANSFORMS, "transform_config.")
    sparsity = given.get("sparsity_config") or {}
    if (sparse := _word(sparsity.get("format", "dense"))) != "dense":
        raise UsageError(f"the model is quantised by compressed-tensors in the sparse format {sparse!r}")
    _account_for(sparsity, keys.SPARSITY, "sparsity_config.")
    by_target: dict[str, LayerScheme | None] = {}
    for name, group in (given.get("config_groups") or {}).items():
        if isinstance(group, list):
            if name.upper() not in _PRESETS:
                raise UsageError(f"the model is quantised by the preset {name!r}, which tunedb does not know")
            group = {**_PRESETS[name.upper()], "targets": group}
        _account_for(group, keys.GROUP, f"{name}.")
        scheme = _compressed_scheme(name, group, _word(group.get("format") or given.get("format") or "dense"))
        by_target |= dict.fromkeys(_listed(group, "targets") if "targets" in group else ["Linear"], scheme)
    named: dict[LayerScheme | None, list[str]] = {}
    patterns = []
    for target, scheme in sorted(by_target.items()):
        if target.startswith("re:"):
            patterns.append((_targets([target]), scheme))
        else:
            named.setdefault(scheme, []).append(target)
    rules = [(_targets(names), scheme) for scheme, names in named.items()]
    return rules + patterns, [_targets(_listed(given, "ignore"))], _ANY


def _targets(targets: Sequence[str]) -> _Names:
    """A plain word may be a layer's name or a class's."""
    words = [target for target in targets if not target.startswith("re:")]
    patterns = [target.removeprefix("re:") for target in targets if target.startswith("re:")]
    return _Names(exact=words, patterns=patterns)


def _compressed_scheme(name: str, group: Fields, layout: str) -> LayerScheme | None:
    for part in ("weights", "input_activations", "output_activations"):
        _account_for(group.get(part) or {}, keys.NUMBERS, f"{name}.{part}.")
    weights, inputs = group.get("weights"), group.get("input_activations")
    if weights is None:
        return None
    _choice(weights, "dynamic", False)
    order = _word(weights.get("actorder") or "weight")
    if order not in ("weight", "static", "group", "dynamic", "true"):
        raise _unknown("actorder", order)
    scheme = LayerScheme(
        "compressed-tensors",
        _numbers(weights),
        activations=_numbers({"type": weights.get("type"), **inputs}) if inputs else None,
        layout=layout,
        symmetric=_choice(weights, "symmetric", True, False),
        reordered=order not in ("weight", "static"),
    )
    size = weights.get("group_size")
    strategy = _choice(weights, "strategy", "tensor" if size is None else "group", *_STRATEGIES)
    if strategy == "block":
        return _in_blocks(scheme, "block_structure", weights["block_structure"])
    _choice(weights, "block_structure", None)
    if strategy in ("tensor", "channel"):
        _choice(weights, "group_size", None, -1)
        return replace(scheme, strategy=strategy, reordered=False)
    grouped = _in_groups(scheme, size)
    return grouped if strategy == "group" else replace(grouped, strategy=strategy)


def _numbers(given: Fields) -> str:
    kind = "fp" if _choice(given, "type", "int", "float") == "float" else "int"
    return f"{kind}{_whole('num_bits', given.get('num_bits', 8))}"


_READERS = {
    "gptq": _gptq,
    "awq": _awq,
    "fp8": _fp8,
    "compressed-tensors": _compressed,
    "fbgemm_fp8": _fbgemm,
    "modelopt": _modelopt,
}
