"""Kernel Tuner's cache: one kernel, device and problem size, with every config's time in milliseconds."""

import logging
import re
from collections.abc import Iterator
from statistics import quantiles
from typing import Any

from ..core import hardware
from ..core.records import Batch, Candidate, Item, Measurement, Run
from ..core.shapes import size_of
from ..store import codec
from ..workloads.workload import parse_json
from .foreign import Hints, rejected, run_for, spec_for, timed
from .input_file import InputFile

log = logging.getLogger("tunedb")

NAME, BACKEND = "Kernel Tuner", "kernel"
_FAILURES = {
    "InvalidConfig": "resources",
    "CompilationFailedConfig": "compile",
    "RuntimeFailedConfig": "error",
    "ErrorConfig": "error",
}


def recognises(source: InputFile) -> bool:
    return bool(re.match(r'\{.*"(tune_params(_keys)?"|cache"\s*:\s*\{\s*"[^"]*"\s*:\s*\{)', source.head, re.DOTALL))


def read(source: InputFile, hints: Hints) -> Iterator[Item]:
    text = source.text().rstrip()
    # It appends an entry and a comma at a time, and closes the file only when it ends well.
    if re.search(r'(\},|"cache":\s*\{)$', text[-40:]):
        log.warning("%s was left open by a run that did not finish; its finished entries are read", source.path)
        text = text.removesuffix(",") + "}}"
    body = parse_json(text)
    target = hardware.described(codec.text(body["device_name"])) if body.get("device_name") else hints.target()
    run, rows = run_for(source, NAME, target, hints.op), []
    for key, entry in body["cache"].items():
        source.place = f"entry {key!r:.60}"
        rows.append(_row(codec.candidate_of(BACKEND, {k: entry[k] for k in body["tune_params_keys"]}), run, entry))

    source.place = "problem_size"
    given = body.get("problem_size")
    listed = given if isinstance(given, list) else [given]
    # A size may also be absent, "callable", or an expression of the parameters.
    numeric = all(type(size) in (int, float) for size in listed)
    sizes = {name: size_of(name, size) for name, size in zip("xyz", listed, strict=False)} if numeric else {}
    traits = {} if sizes or given is None else {"problem_size": " x ".join(map(str, listed))}
    spec = spec_for(hints.op or body["kernel_name"], sizes, traits, [BACKEND])
    yield spec
    if rows:
        yield Batch(codec.problem_of(spec, traits, sizes), target, run, rows)


def _row(candidate: Candidate, run: Run, entry: dict[str, Any]) -> Measurement:
    if failure := next((value for value in entry.values() if isinstance(value, str) and value in _FAILURES), None):
        return rejected(candidate, run, failure, _FAILURES[failure])
    if "__error__" in entry or entry["time"] == 1e20:  # its mark of a failure, before it had words for them
        return rejected(candidate, run, "it failed")
    if len(times := entry.get("times") or ()) < 2:
        return timed(candidate, run, entry["time"], 1e3)
    low, _, high = quantiles(times)
    return timed(candidate, run, entry["time"], 1e3, spread_us=(high - low) * 1e3, samples=len(times))
