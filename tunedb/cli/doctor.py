"""Is this installation ready to serve and to tune?"""

import os
import shutil
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing
from importlib import metadata
from pathlib import Path
from typing import Literal, NamedTuple

import torch

from ..core import hardware, registry, settings
from ..core.errors import TunedbError
from ..core.packages import files_in
from ..core.records import Target
from ..core.version import __version__
from ..lookup import staleness, versions
from ..lookup.ranking import standings
from ..report.amounts import many
from ..report.results import newest
from ..runtime import devices, triton_adapter
from ..store.reader import Reader


class Finding(NamedTuple):
    status: Literal["ok", "warning", "error"]
    subject: str
    detail: str


def examine(paths: Sequence[Path] | None) -> list[Finding]:
    target = devices.target_of(devices.pick(None))
    findings = [*_machine(target), *_ops(), *_shipped()]
    for path in paths or settings.layers():
        try:
            with closing(Reader(path)) as reader:
                findings += _database(reader, target)
        except TunedbError as error:
            findings.append(Finding("error", "database", str(error)))
    if not paths:
        findings.append(Finding("ok", "tuning", f"writes to {settings.writable_database()}"))
    return findings


def _machine(target: Target) -> Iterator[Finding]:
    versions = f"torch {torch.__version__}, Triton {hardware.installed('triton')}, SQLite {sqlite3.sqlite_version}"
    yield Finding("ok", "software", f"tunedb {__version__}, {versions}")
    if target.device == "cpu":
        yield Finding("ok", "device", f"{target.gpu}; with no GPU, only PyTorch back ends are tuned and served")
        if hardware.local_target().device != "cpu":
            yield Finding("warning", "device", "there is a GPU, but this torch cannot use it; install a CUDA build")
        return
    yield Finding("ok", "device", f"{target.gpu}, {target.arch}, driver {target.driver}, {target.runtime}")
    if not any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang"))):
        yield Finding("warning", "compiler", "no C compiler found; Triton needs one to build its launchers")
    if triton_adapter.interpreting():
        yield Finding("warning", "triton", "TRITON_INTERPRET is set, so kernels run very slowly")


def _ops() -> Iterator[Finding]:
    for name in registry.names():
        try:
            yield Finding("ok", "op", f"{name}, with back ends {', '.join(registry.spec(name).backends)}")
        except TunedbError as error:
            yield Finding("error", "op", str(error))


def _shipped() -> Iterator[Finding]:
    for group, pattern in (("databases", "*.db"), ("workloads", "*.jsonl")):
        for point in metadata.entry_points(group=f"tunedb.{group}"):
            if not files_in(point.module, pattern):
                yield Finding(
                    "error",
                    "package",
                    f"the entry point {point.name} of tunedb.{group} names {point.module}, which is no package with a "
                    f"{pattern} file. List those under [tool.setuptools.package-data], and build its wheel again",
                )


def _database(reader: Reader, target: Target) -> Iterator[Finding]:
    if damage := reader.damage():
        yield Finding("error", "database", f"{reader.path} is damaged: {damage[0]}")
        return
    yield Finding("ok", "database", f"{reader.path}, format version {reader.version}")
    replaced = versions.successors([reader], reader.op_names())
    shipped = reader.path in settings.shipped_databases()
    advice = "They serve wherever your own database has no rows" if shipped else "Tune again to refresh them"
    for spec in filter(None, map(reader.spec, reader.op_names())):
        if spec.name in replaced:
            yield Finding(
                "warning", spec.name, f"an earlier version of {replaced[spec.name]}; `tunedb prune --stale` drops it"
            )
            continue
        tunings = newest(reader.tunings(spec)).values()
        op = registry.declared.get(spec.name)
        for measured in dict.fromkeys(tuning.target for tuning in tunings):
            group = [tuning for tuning in tunings if tuning.target == measured]
            rows = (m for tuning in group for m in standings(tuning).ranked)
            not_current = {m.candidate.backend for m in rows if op and not op.is_current(m)}
            edited = sorted(not_current & op.spec.backends.keys()) if op else []  # one that is gone is passed over
            stale = staleness.stale(measured, target) if staleness.same_gpu(measured, target) else []
            stale += [f"source of {backend}" for backend in edited]
            detail = f"{many(len(group), 'problem')} on {measured.gpu}"
            if stale:
                yield Finding("warning", spec.name, f"{detail}; stale: {', '.join(stale)}. {advice}")
            else:
                yield Finding("ok", spec.name, detail)
