"""A candidate on a problem, as numbers.

Each number has a *role*, which means the same in every op. So one table of weights, by role, serves them all.
"""

from collections.abc import Sequence
from functools import cache, partial
from itertools import compress
from math import gcd, log, log2, prod
from typing import NamedTuple

from ..core.records import BackendSpec, Candidate, OpSpec, Target
from .borrowing import Difference
from .neighbours import MISALIGNED, Axes, Sizes

Coordinates = dict[tuple[str, str], float]  # by role and name

MAX_RESIDENT = 8  # programs on one SM
RESERVED = 1024  # bytes of shared memory that the GPU takes for each program


class Division(NamedTuple):
    """How a candidate divides the size at `place`: into tiles, or else into steps that `split` programs share."""

    place: int
    tile: int
    split: int
    parallel: bool


def divisions_of(spec: OpSpec, candidate: Candidate) -> list[Division]:
    backend, config = _backend(spec, candidate), candidate.config

    def knob(name: str | None) -> int:
        value = config.get(name or "")
        return value if type(value) is int and 0 < value < 2**62 else 0

    return [
        Division(place, tile, knob(backend.splits.get(name)) or 1, name in backend.tiles)
        for place, name in enumerate(spec.sizes)
        if (tile := knob(backend.tiles.get(name) or backend.steps.get(name)))
    ]


def _backend(spec: OpSpec, candidate: Candidate) -> BackendSpec:
    return spec.backends.get(candidate.backend, BackendSpec())


class Fit(NamedTuple):
    """How a candidate's tiling suits a problem, in logarithms. The names are roles."""

    programs: float = 0.0  # for each SM
    idle: float = 0.0  # the SMs over the programs, if there are too few
    last_wave: float = 0.0  # the waves over those that the work would fill, with one program on each SM
    last_resident_wave: float = 0.0  # the same, with as many as its shared memory holds
    waves: float = 0.0
    resident_waves: float = 0.0
    row_padding: float = 0.0
    tile_padding: float = 0.0
    step_padding: float = 0.0
    row_tiles: float = 0.0
    steps: float = 0.0  # of one program
    in_flight: float = 0.0  # bytes of shared memory in use on an SM
    partial_sums: float = 0.0  # what a split adds to a program's traffic


class Features:
    def __init__(self, spec: OpSpec, problems: Sequence[Sizes]) -> None:
        self._spec, self._axes = spec, (axes := Axes.of(spec, problems))
        stepped = {name for backend in spec.backends.values() for name in backend.steps}
        self._roles = [
            ("tiled" if place in axes.fixed else "rows") if tiled else "stepped" if name in stepped else "other"
            for place, (name, tiled) in enumerate(zip(spec.sizes, axes.in_output, strict=True))
        ]
        self.of_candidate, self._divisions = cache(self._of_candidate), cache(partial(divisions_of, spec))

    def of_problem(self, sizes: Sizes, difference: Difference) -> Coordinates:
        axes, logs = self._axes, [log(size + floor) for size, floor in zip(sizes, self._axes.floors, strict=True)]
        found = {("work", ""): sum(logs), ("output", ""): sum(compress(logs, axes.in_output))}
        for place, (name, role) in enumerate(zip(self._spec.sizes, self._roles, strict=True)):
            found[role, name] = logs[place]
            if role == "rows":
                found["few_rows", name] = log(sizes[place])
            if place in axes.fixed:
                found[f"{role}_misaligned", name] = MISALIGNED[gcd(sizes[place], 16)]
                found["ragged", name] = min(2, log2(64 // gcd(sizes[place], 64)))
        return found | {(role, ""): count for role, count in difference._asdict().items()}

    def loads(self, sizes: Sizes) -> tuple[int, ...]:
        """How wide a tile's loads and stores can be. Where that differs, a config may take ten times as long."""
        return tuple(min(MISALIGNED[gcd(sizes[p], 16)], 3) for p in self._axes.fixed if self._roles[p] != "other")

    def fit(self, candidate: Candidate, shared_bytes: int | None, sizes: Sizes, target: Target) -> Fit:
        if not (divisions := self._divisions(candidate)):
            return Fit()
        programs, steps, row_tiles, padding = 1, 1, 1, dict.fromkeys(("rows", "tiled", "stepped"), 0.0)
        tiles, depth = [d.tile for d in divisions if d.parallel], prod(d.tile for d in divisions if not d.parallel)
        for place, tile, split, parallel in divisions:
            count, role = -(-sizes[place] // (tile * split)), self._roles[place]
            # Rows that do not fill even one tile cost little: such a product waits for memory.
            padding["tiled" if role == "rows" and count > 1 else role] += log(count * split * tile / sizes[place])
            programs *= count * split if parallel else split
            steps *= 1 if parallel else count
            row_tiles *= count if role == "rows" else 1
        shared, sms = max(shared_bytes or 0, 0) + RESERVED, target.sm_count or 1
        resident = max(1, min(MAX_RESIDENT, (target.shared_memory or 0) // shared))
        load, waves, resident_waves = programs / sms, -(-programs // sms), -(-programs // (sms * resident))
        return Fit(
            log(load),
            -log(load) if waves == 1 else 0.0,
            log(waves / load) if waves > 1 else 0.0,
            log(resident_waves * resident / load) if resident_waves > 1 else 0.0,
            log(waves),
            log(resident_waves),
            padding["rows"],
            padding["tiled"],
            padding["stepped"],
            log(row_tiles),
            log(steps),
            log(min(resident, load) * shared / RESERVED),
            log(1 + (prod(d.split for d in divisions) - 1) * 2 * prod(tiles) / (steps * depth * (sum(tiles) or 1))),
        )

    def _of_candidate(self, candidate: Candidate, shared_bytes: int | None) -> Coordinates:
        """A positive number counts by its doublings, and any other value is an axis of its own."""
        backend, found = _backend(self._spec, candidate), {("backend", candidate.backend): 1.0}
        parts = {"tile": backend.tiles, "step": backend.steps, "split": backend.splits}
        roles = {knob: role for role, knobs in parts.items() for knob in knobs.values()}
        for name, value in candidate.config.items():
            if type(value) in (int, float) and value > 0:
                found[roles.get(name) or (name if name in ("num_warps", "num_stages") else "knob"), name] = log2(value)
            else:
                found["option", f"{name}={value}"] = 1.0
        return found | {("shared", ""): log2(1 + max(shared_bytes or 0, 0) / RESERVED)}
