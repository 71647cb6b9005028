"""What is known of a result's correctness, and how a library's user may overrule a kernel's check."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, get_args

from .errors import UsageError
from .kernel_names import is_kernel, plain_name
from .records import Measurement, Run

Basis = Literal["reference", "agreement", "unchecked"]

NO_MAJORITY = "none has a majority, so only those that agree with the default compete"
RAN_ALONE = "no other config ran"
UNLIKE_THE_DEFAULT = "it is not known to give what the default gives"
_NOT_RECORDED = "its check was not recorded; `tunedb tune --retune` records it"
_OVERRULED = "; overruled: "


class Check(NamedTuple):
    """What a result was compared with, and what that left open. A kernel's row that passed has this as its `reason`."""

    basis: Basis
    doubts: str = ""

    def __str__(self) -> str:
        return f"{self.basis}: {self.doubts}" if self.doubts else self.basis

    @classmethod
    def of(cls, op: str, row: Measurement) -> "Check":
        basis: Any
        basis, _, doubts = (row.reason or "").partition(": ")
        if row.run.origin:
            return cls("unchecked", f"it was imported from {row.run.origin}")
        if basis in get_args(Basis):
            return cls(basis, doubts)
        if not is_kernel(op):
            return cls("reference")
        # Version 0.1 stored only the error, and gave an error of 0 to what it could not check.
        return cls("agreement") if row.error else cls("unchecked", _NOT_RECORDED)


class Overrule(NamedTuple):
    """It is part of the method of each run that it applies to."""

    tolerance: float | None = None
    ignore: Sequence[str] = ()
    off: bool = False

    def __str__(self) -> str:
        if self.off:
            return f"{_OVERRULED}no check"
        parts = [] if self.tolerance is None else [f"tolerance {self.tolerance}"]
        parts += [f"ignoring {name}" for name in self.ignore]
        return _OVERRULED + ", ".join(parts)

    @classmethod
    def of(cls, run: Run) -> "Overrule | None":
        text = run.method.partition(_OVERRULED)[2]
        if not text:
            return None
        tolerance = re.match(r"tolerance (inf|\d+(\.\d+)?(e[-+]\d+)?)", text)
        ignored = tuple(re.findall(r"ignoring ([^,]+)", text))
        return cls(float(tolerance[1]) if tolerance else None, ignored, text == "no check")


def is_undecided(op: str, row: Measurement) -> bool:
    """Whether a kernel's check was made in full, and could not tell if this config is right."""
    return (row.reason or "").startswith("unchecked: ") and is_kernel(op) and _OVERRULED not in row.run.method


Overrules = Mapping[str, Overrule]  # by a kernel's name
GivenChecks = Mapping[str, Mapping[str, Any] | Literal[False]]


def overrules_of(check: GivenChecks | None) -> Overrules:
    """From the `check` of `tune` and `patch_triton`."""
    if not isinstance(check, Mapping | None):
        raise UsageError(f"check={check!r} must be a dict by kernel name, such as {{'my_kernel': False}}")
    return {kernel: _overrule(kernel, given) for kernel, given in (check or {}).items()}


def _overrule(kernel: str, given: Any) -> Overrule:
    if given is False:
        return Overrule(off=True)
    if not isinstance(given, Mapping) or not given or given.keys() - {"tolerance", "ignore"}:
        raise UsageError(f"the check of {kernel} must be False, or a dict with 'tolerance' or 'ignore', not {given!r}")
    tolerance, ignore = given.get("tolerance"), given.get("ignore", ())
    if tolerance is not None and not (isinstance(tolerance, int | float) and tolerance >= 0):
        raise UsageError(f"the tolerance of {kernel} must be a number from 0, such as 0.02, not {tolerance!r}")
    return Overrule(tolerance and float(tolerance), (ignore,) if isinstance(ignore, str) else tuple(sorted(ignore)))


def overrule_for(op: str, overrules: Overrules) -> Overrule | None:
    return overrules.get(op) or overrules.get(plain_name(op))


def unmatched(overrules: Overrules, ops: set[str]) -> str | None:
    """What to say if a name is none of these ops'."""
    kernels = {plain_name(op) for op in ops if is_kernel(op)}
    if unknown := sorted(overrules.keys() - kernels - {*filter(is_kernel, ops)}):
        return f"cannot overrule the check of {unknown[0]}: the kernels are {', '.join(sorted(kernels)) or 'none'}"
    return None
