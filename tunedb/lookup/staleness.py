"""How the target that was measured differs from the one that asks."""

import re
from math import inf

from ..core.records import Target


def same_gpu(measured: Target, here: Target) -> bool:
    # A slice of a GPU can carry the whole one's name.
    return measured.gpu == here.gpu and not _differs(measured.sm_count, here.sm_count)


def can_lend(measured: Target, here: Target) -> bool:
    """GPUs of one architecture run the same binaries. CPUs of one architecture differ too much to lend."""
    return here.device != "cpu" and measured.arch is not None and measured.arch == here.arch


def stale(measured: Target, here: Target) -> list[str]:
    differences = {
        "driver": _differs(measured.driver, here.driver),
        "triton": _differs(measured.triton, here.triton),
        "torch": _differs(measured.torch, here.torch) or _differs(measured.runtime, here.runtime),
        "gpu": not same_gpu(measured, here),
    }
    return [name for name, differs in differences.items() if differs]


def distance(measured: Target, here: Target) -> tuple[float, ...]:
    """A sort key, closest first. The GPU counts most, then the compiler, then the vendor library, then the driver."""
    return (
        not same_gpu(measured, here),
        abs((measured.sm_count or 0) - here.sm_count) if here.sm_count else 0,
        _gap(measured.triton, here.triton),
        _gap(measured.torch, here.torch),
        _gap(measured.runtime, here.runtime),
        _gap(measured.driver, here.driver),
    )


def _differs(measured: object, here: object) -> bool:
    return measured is not None and here is not None and measured != here


def _gap(measured: str | None, here: str | None) -> float:
    if here is None or measured == here:
        return 0
    return inf if measured is None else 1 + abs(version_number(measured) - version_number(here))


def version_number(version: str) -> int:
    parts = [*map(int, re.findall(r"\d{1,9}", version)), 0, 0, 0]
    return (parts[0] * 1000 + parts[1]) * 1000 + parts[2]
