"""Shapes as people type them, checked against an op's declaration."""

import operator
import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from .errors import UsageError
from .records import OpSpec, Problem, Value, to_text

Shape = str | Mapping[str, Any]

MAX_SIZE = 2**62
_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32", "float": "float32"}
_DTYPES |= {"fp64": "float64", "double": "float64", "f16": "float16", "f32": "float32", "f64": "float64"}
_WORDS: dict[str, Value] = {"true": True, "false": False, "none": None, "null": None}


def parse_pairs(text: str) -> dict[str, Value]:
    """Read `M=16,dtype=bfloat16`."""
    pairs: dict[str, Value] = {}
    for part in filter(str.strip, text.split(",")):
        name, _, value = (piece.strip() for piece in part.partition("="))
        if not name or not value or "=" in value:
            raise UsageError(f"cannot read {part.strip()!r} in {text!r}: write NAME=VALUE pairs, as in M=16,N=4096")
        if name in pairs:
            raise UsageError(f"{name} is given twice in {text!r}")
        pairs[name] = parse_value(value)
    return pairs


def parse_value(text: str) -> Value:
    if re.fullmatch(r"[-+]?\d{1,30}", text):
        return int(text)
    if re.fullmatch(r"[-+]?\d{1,30}(\.\d+)?(e[-+]?\d{1,2})?", text):
        return float(text)
    return _WORDS.get(text.lower(), text)


def dtype_of(value: Value) -> str | None:
    """PyTorch's name for a dtype that is spelt, say, `BF16` or `torch.bfloat16`. None for anything else."""
    word = value.lower().removeprefix("torch.") if isinstance(value, str) else ""
    return _DTYPES.get(word) or (word if re.fullmatch(r"(b?float|u?int|complex)\d+\w*", word) else None)


def named(spec: OpSpec, shape: Shape) -> dict[str, Any]:
    """The shape under the op's own spelling of each name, with none unknown and none missing."""
    given = parse_pairs(shape) if isinstance(shape, str) else shape
    names = [*spec.sizes, *spec.traits]
    spelling = {name.lower(): name for name in names} | {name: name for name in names}
    result: dict[str, Any] = {}
    for typed, value in given.items():
        name = spelling.get(typed) or spelling.get(str(typed).lower())
        if name is None:
            raise UsageError(f"{spec.name} has no size or trait {typed!r}; it takes {', '.join(names)}")
        if name in result:
            raise UsageError(f"{name} is given twice in the shape for {spec.name}")
        result[name] = value
    if missing := [name for name in names if name not in result and name not in spec.trait_defaults]:
        if any(name in spec.traits and not spec.traits[name] for name in missing):  # which may hold anything
            way = f"`tunedb list {shlex.quote(spec.name)} --json` has the shapes that are stored"
            raise UsageError(f"the shape for {spec.name} lacks {', '.join(missing)}: {way}")
        example = {name: next(iter(spec.traits.get(name, ())), 1024) for name in missing}
        raise UsageError(f"the shape for {spec.name} lacks {', '.join(missing)}: add, say, {to_text(example)}")
    return result


def problem_of(spec: OpSpec, shape: Shape) -> Problem:
    values = named(spec, shape)
    return spec.problem(
        {name: size_of(name, v) if name in spec.sizes else trait_of(spec, name, v) for name, v in values.items()}
    )


def size_of(name: str, value: Any) -> int:
    with suppress(TypeError):
        number = parse_value(value.strip()) if isinstance(value, str) else value
        size = operator.index(int(number) if type(number) is float and number.is_integer() else number)  # type: ignore[arg-type]
        if not isinstance(number, bool) and 1 <= size <= MAX_SIZE:
            return size
    raise UsageError(f"{name}={value} is not a size: give a whole number from 1 to 2^62")


def span_of(name: str, value: Any) -> range:
    """One size, or a range of them as in `1..64`."""
    if isinstance(value, range) and value.step == 1:
        value = f"{value.start}..{value.stop - 1}"
    ends = re.fullmatch(r"(.+?)\.\.(.+)", value) if isinstance(value, str) else None
    low, high = (size_of(name, end) for end in (ends.groups() if ends else (value, value)))
    if low > high:
        raise UsageError(f"{name}={value} is an empty range; put the smaller size first")
    return range(low, high + 1)


def ranged_problem_of(spec: OpSpec, shape: Shape) -> tuple[Problem, tuple[tuple[str, int], ...]]:
    """The smallest problem of a shape, and the end of each size that is given as a range."""
    values, up_to = named(spec, shape), []
    for name in sorted(spec.sizes):
        if isinstance(values[name], range) or ".." in str(values[name]):
            span = span_of(name, values[name])
            values[name] = span[0]
            up_to.append((name, span[-1]))
    return problem_of(spec, values), tuple(up_to)


def trait_of(spec: OpSpec, name: str, value: Any) -> Value:
    allowed = spec.traits[name]
    if not allowed and isinstance(value, Value):
        return value
    word = str(value).strip().lower().removeprefix("torch.")
    for option in allowed:
        if option == value or str(option).lower() in (word, _DTYPES.get(word)):
            return option
    options = ", ".join(str(option).lower() for option in allowed) or "a number, a word, true or false"
    raise UsageError(f"{spec.name} does not take {name}={value}; it takes {options}")
