"""PyTorch TunableOp's CSV: a solution and a time for each product. Its untuned file lists products alone."""

import logging
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import dropwhile
from typing import Any

from ..core import hardware
from ..core.records import Batch, Item, Problem, Target, Value
from ..store import codec
from ..workloads.workload import Line
from .foreign import Hints, run_for, spec_for, timed, untimed
from .input_file import InputFile

log = logging.getLogger("tunedb")

NAME, BACKEND = "TunableOp", "blas"

_READING = 2  # rows of a file that an earlier version read differently must be outranked, and not joined
_ROW = re.compile(r'^\s*"?(Validator"?\s*[,;\t]|\w*Gemm\w*TunableOp_)', re.MULTILINE)
_KIND = re.compile(r"(Gemm|GemmAndBias|GemmStridedBatched|ScaledGemm)TunableOp_(.+)_[NT]{2}")
_SIZES = re.compile(r"([nt]{2})_(\d+)_(\d+)_(\d+)(?:_B_(\d+))?(?:_ld_(\d+_\d+_\d+))?(?:_rw_([01]))?(?:_bias_(.+))?")
_DTYPES = {"Half": "float16", "BFloat16": "bfloat16", "float": "float32", "double": "float64"}
_DEFAULTS: dict[str, Value] = {"bias": False, "ld": None, "rowwise": False}
_GEMM, _BMM = (
    spec_for(f"tunableop_{name}", sizes, ["dtype", "layout", *_DEFAULTS], [BACKEND], _DEFAULTS)
    for name, sizes in (("gemm", "MNK"), ("bmm", "BMNK"))
)


def recognises(source: InputFile) -> bool:
    return bool(_ROW.search(source.head))


def read(source: InputFile, hints: Hints) -> Iterator[Item | Line]:
    validators: dict[str, str] = {}
    target = run = None
    skipped = 0
    for line in dropwhile(lambda line: not _ROW.match(line), source.lines()):  # a spreadsheet may add a title
        line = re.split(r'[,;\t]\s*"?BLAS_PARAMS:', line)[0]  # which PYTORCH_TUNABLEOP_BLAS_LOG adds
        cells = [cell.strip().strip('"') for cell in line.split(";" if ";" in line else "\t" if "\t" in line else ",")]
        kind, sizes, solution, time = (*cells, "", "", "")[:4]
        if kind == "Validator":
            validators[sizes] = codec.text(solution)
        elif not any(cells) or kind.startswith("#"):
            continue
        elif solution:
            if not (target and run):
                target = _target(validators, hints)
                run = run_for(source, NAME, target, _READING)
                yield from (_GEMM, _BMM)
            if cells[4:] and cells[4].isdigit():
                raise ValueError("the time has a comma in it; write it with a point")
            candidate = codec.candidate_of(BACKEND, {"solution": solution})
            ms = float(time.replace(",", ".") or 0)  # 0 where it had nothing to compare, and so timed nothing
            row = timed(candidate, run, ms, 1e3) if ms else untimed(candidate, run)
            yield Batch(_problem(kind, sizes), target, run, [row])
        elif validators:
            raise ValueError("the row is cut short: it has no solution")
        elif shape := _as_linear(_problem(kind, sizes)):
            yield Line(source.place, "linear", shape)
        else:
            skipped += 1
    if skipped:
        log.warning("%s: %d products are left out, since `linear` does not compute them", source.path, skipped)


def _target(validators: dict[str, str], hints: Hints) -> Target:
    torch = validators.get("PT_VERSION")
    if not (arch := validators.get("GCN_ARCH_NAME", "").partition(":")[0]):
        return hints.target(torch=torch)
    named = hardware.described(hints.gpu or "")
    return replace(named if named.arch == arch else Target(arch, arch), torch=torch)


def _problem(kind: str, sizes: str) -> Problem:
    """BLAS is column-major, so its first size is torch's N. `layout` keeps BLAS's letters: `tn` is a linear layer."""
    op, found = _KIND.fullmatch(kind), _SIZES.fullmatch(sizes)
    if not (op and found):
        raise ValueError(f"{kind!r:.60}, {sizes!r:.60} is not a product that TunableOp writes")
    layout, n, m, k, batch, ld, rowwise, bias = found.groups()
    dense = f"{k if layout[0] == 't' else n}_{m if layout[1] == 't' else k}_{n}"
    traits: dict[str, Value] = {
        "dtype": _DTYPES.get(op[2], op[2]),
        "layout": layout,
        "bias": op[1] == "GemmAndBias" if bias in (None, "None") else _DTYPES.get(bias, bias),
        "ld": None if ld == dense else ld,
        "rowwise": rowwise == "1",
    }
    numbers = {name: int(size) for name, size in zip("BMNK", (batch, m, n, k), strict=True) if size}
    return codec.problem_of(_BMM if batch else _GEMM, traits, numbers)


def _as_linear(problem: Problem) -> dict[str, Any] | None:
    dtype = "float32" if problem["dtype"] == "tf32" else problem["dtype"]
    if problem.op != _GEMM.name or dtype not in ("float16", "bfloat16", "float32"):
        return None
    layout = {"tn": "rows", "nn": "w_transposed"}.get(problem["layout"], "strided")
    shape = dict(problem.sizes) | {"dtype": dtype, "bias": problem["bias"], "layout": layout}
    return shape | {"tf32": True} if problem["dtype"] == "tf32" else shape
