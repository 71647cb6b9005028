"""Runs with made-up times, for the tools that only move rows."""

import random
from collections.abc import Iterable, Iterator

from tunedb.core.records import Batch, Candidate, Item, Measurement, OpSpec, Run, Target

SPEC = OpSpec("table", {"M": "exact"}, {})
GPUS = Target("H100 SXM"), Target("H200")
CANDIDATES = [Candidate.of("tiled", {"BLOCK": block}) for block in range(10)]


def made_up_run(number: int, sizes: Iterable[int], clock_mhz: int | None = None) -> Iterator[Item]:
    """The same arguments give the same rows."""
    run = Run(f"run-{number}", f"2026-01-01T00:00:00.{number:06}+00:00", "0", "made up", sm_clock_mhz=clock_mhz)
    yield SPEC
    for size in sizes:
        rng = random.Random(f"{number} {size}")
        rows = [Measurement(c, "source", run, "final", rng.uniform(10, 20), samples=16) for c in CANDIDATES]
        yield Batch(SPEC.problem({"M": size}), GPUS[number % len(GPUS)], run, rows)
