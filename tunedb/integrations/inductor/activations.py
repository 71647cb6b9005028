"""Which of our activations some steps of a graph compute.

The steps are read into a formula, which must be one of those listed here. Only the order of a sum's terms and of a
product's factors is free. Nothing is cancelled or folded: `x + 1e4 - 1e4` rounds, and `x * (x > 0)` is NaN at -inf.
"""

from collections.abc import Sequence
from math import isclose, pi, sqrt
from typing import NamedTuple

import torch
from torch.fx import Node

from .graphs import aten, calls, is_move, is_same_size, value

MAX_OPERATIONS = 12  # no formula here has more, and each may double a formula's length


class Formula(NamedTuple):
    function: str
    operands: tuple["Formula | float", ...] = ()


Operand = Formula | float
X = Formula("x")


def _of(function: str, *operands: Operand) -> Formula:
    return Formula(function, operands)


def _sum(*terms: Operand) -> Formula:
    return _of("sum", *sorted(terms, key=repr))


def _product(*factors: Operand) -> Formula:
    flat: list[Operand] = []
    for factor in factors:
        if isinstance(factor, Formula) and factor.function == "product":
            flat += factor.operands
        else:
            flat.append(factor)
    return _of("product", *sorted(flat, key=repr))


_ERF_SCALE, _TANH_SCALE, _CUBE_SCALE = sqrt(0.5), sqrt(2 / pi), 0.044715


def _gelu(step: Formula) -> Formula:
    return _product(0.5, X, _sum(1.0, step))


_NAMES = {
    X: "identity",
    _of("relu", X): "relu",
    _product(X, _of("sigmoid", X)): "silu",
    _of("quotient", X, _sum(1.0, _of("exp", _product(-1.0, X)))): "silu",
    _gelu(_of("erf", _product(_ERF_SCALE, X))): "gelu",
    _gelu(_of("tanh", _product(_TANH_SCALE, _sum(X, _product(_CUBE_SCALE, X, X, X))))): "gelu_tanh",
    _gelu(_of("tanh", _product(_TANH_SCALE, X, _sum(1.0, _product(_CUBE_SCALE, X, X))))): "gelu_tanh",
}
_UNARY = {getattr(aten, name).default: name for name in ("relu", "sigmoid", "exp", "erf", "tanh")}


def activation_of(source: Node, steps: Sequence[Node]) -> str | None:
    """What the last step is of the source: "identity", an activation of our ops, or None for anything else."""
    if sum(not is_move(step) for step in steps) > MAX_OPERATIONS:
        return None
    formulas, last = {source: X}, X
    for step in steps:
        keeps_precision = value(step).dtype in (value(source).dtype, torch.float32)
        keeps_elements = is_same_size([value(step).numel()], [value(source).numel()])
        formula = _read(step, formulas) if keeps_precision and keeps_elements else None
        if formula is None:
            return None
        formulas[step] = last = formula
    return _NAMES.get(last)


def _read(step: Node, formulas: dict[Node, Formula]) -> Formula | None:
    if is_move(step):
        return formulas.get(step.args[0])
    if step.kwargs or not all(arg in formulas or type(arg) in (int, float) for arg in step.args):
        return None
    operands = [formulas[arg] if isinstance(arg, Node) else _constant(arg) for arg in step.args]
    if len(operands) == 1 and step.target in _UNARY:
        return _of(_UNARY[step.target], *operands)
    if len(operands) == 1 and calls(step, aten.neg.default):
        return _product(-1.0, *operands)
    return _binary(step, *operands) if len(operands) == 2 else None


def _binary(step: Node, left: Operand, right: Operand) -> Formula | None:
    if calls(step, aten.add.Tensor, aten.add.Scalar):
        return _sum(left, right)
    if calls(step, aten.mul.Tensor, aten.mul.Scalar):
        return _product(left, right)
    if calls(step, aten.div.Tensor, aten.div.Scalar):
        return _product(left, _ERF_SCALE) if right == sqrt(2) else _of("quotient", left, right)
    if calls(step, aten.pow.Tensor_Scalar) and left == X and right in (2, 3):
        return _product(X, X) if right == 2 else _product(X, X, X)
    if calls(step, aten.clamp_min.default) and right == 0:
        return _of("relu", left)
    return None


def _constant(number: float) -> float:
    """Programs spell the irrational ones to different lengths. Any other must be exact."""
    irrationals = _ERF_SCALE, _TANH_SCALE, sqrt(2)
    return next((known for known in irrationals if isclose(number, known, rel_tol=1e-6)), float(number))
