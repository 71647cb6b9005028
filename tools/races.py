"""What the benchmarks of device time share: tune some problems, and then time the winners afresh beside others."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

import tunedb
from tunedb import registry
from tunedb.lookup.ranking import standings
from tunedb.records import Candidate
from tunedb.runtime import devices
from tunedb.runtime.binding import bind
from tunedb.shapes import problem_of

from .timers import Operands, Replay, interleaved

Shape = dict[str, Any]
Case = tuple[str, Shape]
DATABASE = "ops.db"


def tune(folder: Path, cases: Sequence[Case]) -> Callable[[str, Shape], str]:
    """Tune them, unless the folder was kept, and serve them. Gives a function that names a case's winning back end."""
    db = folder / DATABASE
    kept = tunedb.Database([db] if db.exists() else [])
    if any((choice := kept.lookup(*case)).match != "exact" or choice.stale for case in cases):
        tunedb.tune(workload=[{"op": op, "shape": shape} for op, shape in cases], db=db, device="cuda")
    tunedb.configure(db=db)
    database = tunedb.Database(db)
    return lambda op, shape: database.lookup(op, shape).backend


def race(ways: Mapping[str, tuple[Any, Operands]]) -> dict[str, float]:
    return interleaved({name: Replay(*way).time_us for name, way in ways.items()}, rounds=7)


def ranking(folder: Path, op: str, shape: Shape) -> list[Candidate]:
    """A tuned problem's candidates, best first."""
    problem, database = problem_of(registry.spec(op), shape), tunedb.Database(folder / DATABASE)
    tuning = max((t for t in database._tunings(op) if t.problem == problem), key=lambda t: t.run.age)
    return [m.candidate for m in standings(tuning).ranked]


def forced(op: str, candidate: Candidate, sets: Operands) -> tuple[Any, Operands]:
    """A way to run this candidate, whatever the database says."""
    declared, device = registry.load(op), torch.device("cuda", 0)
    return bind(declared.plan(candidate, declared.problem(sets[0]), devices.target_of(device), sets[0]), device), sets
