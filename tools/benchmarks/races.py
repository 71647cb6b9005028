"""What the benchmarks of device time share: tune some problems, and then time the winners afresh beside others."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

import tunedb
from tunedb.core import registry
from tunedb.core.records import Candidate
from tunedb.core.shapes import problem_of
from tunedb.lookup.catalog import Catalog
from tunedb.lookup.ranking import standings
from tunedb.runtime import devices
from tunedb.runtime.codegen import bind
from tunedb.runtime.op import load

from .timers import Operands, Replay, interleaved

Shape = dict[str, Any]
Case = tuple[str, Shape]
Ways = dict[str, tuple[Callable[..., Any], Operands]]
DATABASE = "ops.db"


def tune(folder: Path, cases: Sequence[Case]) -> Callable[[str, Shape], str]:
    """Tune them, unless the folder was kept, and serve them. Gives a function that names a case's winning back end."""
    db = folder / DATABASE
    kept = Catalog([db] if db.exists() else [])
    if any((choice := kept.lookup(*case)).match != "exact" or choice.stale for case in cases):
        tunedb.tune(workload=[{"op": op, "shape": shape} for op, shape in cases], db=db, device="cuda")
    tunedb.configure(db=db)
    database = Catalog(db)
    return lambda op, shape: database.lookup(op, shape).backend


def race(ways: Mapping[str, tuple[Any, Operands]]) -> dict[str, float]:
    return interleaved({name: Replay(*way).time_us for name, way in ways.items()}, rounds=7)


def ranking(folder: Path, op: str, shape: Shape) -> list[Candidate]:
    """A tuned problem's candidates, best first."""
    problem, database = problem_of(registry.spec(op), shape), Catalog(folder / DATABASE)
    tuning = max((t for t in database.tunings(op) if t.problem == problem), key=lambda t: t.run.age)
    return [m.candidate for m in standings(tuning).ranked]


def forced(op: str, candidate: Candidate, sets: Operands) -> tuple[Any, Operands]:
    """A way to run this candidate, whatever the database says."""
    declared, device = load(op), torch.device("cuda", 0)
    return bind(declared.plan(candidate, declared.problem(sets[0]), devices.target_of(device), sets[0]), device), sets
