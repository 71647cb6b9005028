"""A candidate on a problem, as numbers.

Each number has a *role*, which means the same in every op. So one table of weights, by role, serves them all.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import compress
from math import gcd, log, log2
from typing import NamedTuple

import numpy as np

from ..core.records import BackendSpec, Candidate, OpSpec
from .neighbours import MISALIGNED, Array, Axes
from .timings import Difference, Sizes, fixed_tile, is_library

Coordinates = dict[tuple[str, str], float]  # by role and name

NARROW = 3  # the misalignment from which no load is 16 bytes wide, and libraries change to other kernels
MAX_RESIDENT, ROOMY = 8, 4  # programs on one SM: the most, and as many as its registers are likely to hold
AS_MANY_AS_FIT, USUAL_RESIDENT = -1, 2  # a split of 0 leaves the count to the back end, which fills a wave of so many
RESERVED = 1024  # bytes of shared memory that the GPU takes for each program

# A rough time for a tiling, from 16-bit products on Hopper. The weights and the neighbours' rows correct it.
# Values in a microsecond, for each SM: multiplied; stored; and loaded, at its own limit, the cache's and memory's.
MULTIPLIED, STORED, INTO_SM, FROM_CACHE, FROM_MEMORY = 6.6e6, 1.5e4, 1.15e5, 5.8e4, 1.2e4
PAST_THE_EDGE = 8.8e5  # for the whole GPU: values that a descriptor fills in where a tile overhangs
LAUNCH_US, LOAD_US = 2.2, 0.37

# The same wave by wave, from products of few rows.
FIRST_US, NEXT_US, SUMMING_US = 0.9, 1.2, 0.85  # to start the first wave, a later one, and the sum of a split
STREAMED, STREAM_US = 6.1e4, 0.5  # the values that one SM gets from memory in a microsecond; and one load's wait
BUSY_STAGES, LEAST_STAGES = 1.6, 0.4  # the stages that hide none of that wait; and what a loop hides by itself
# A lone wave that fills the SMs lands evenly on them. One that leaves room lands on those that come free first.
SLACK, SLACK_US = 0.22, 0.4  # the share of room from which it costs most; and that, over the root of the memory's time


class Config(NamedTuple):
    coordinates: Coordinates
    tiling: list[float]  # each size's tile, then its step, then its split; and last the stages and the shared memory
    is_library: bool


class Fit(NamedTuple):
    """How tilings suit their problems, in logarithms. The names are roles."""

    programs: Array  # for each SM
    idle: Array  # the SMs over the programs, if there are too few
    last_wave: Array  # the waves over those that the work would fill, with one program on each SM
    last_resident_wave: Array  # the same, with as many as its shared memory holds
    last_roomy_wave: Array  # and with no more than `ROOMY`
    waves: Array
    resident_waves: Array
    row_padding: Array
    tile_padding: Array
    step_padding: Array
    row_tiles: Array
    steps: Array  # of one program
    short_loop: Array  # its stages over those, if there are too few to fill the pipeline
    in_flight: Array  # bytes of shared memory in use on an SM
    partial_sums: Array  # what a split adds to a program's traffic
    bare_padding: Array  # all of it, where there are not both tiles and steps. Where there are, these tell its cost:
    arithmetic: Array  # the busiest SM's time for it, over the least that the problem could take
    traffic: Array  # the same for its loads
    waiting: Array  # for the loads that its pipeline is too short to hide
    crowding: Array  # the programs that it has room for, over its share. It is handed them if it comes free first
    slack: Array  # the time that a lone wave loses by landing so unevenly
    wave_by_wave: Array  # for all that it does, if each wave waits for its own loads
    roofline: Array  # and if they all overlap
    overhang: Array  # what tiles that overhang would add to that. It depends on how a back end loads, so is last


class Features:
    def __init__(self, spec: OpSpec, problems: Sequence[Sizes]) -> None:
        self.spec, self._axes = spec, Axes.of(spec, problems)
        stepped = {name for backend in spec.backends.values() for name in backend.steps}
        self._roles = []
        for place, name in enumerate(spec.sizes):
            if self._axes.in_output[place]:
                self._roles.append("tiled" if place in self._axes.fixed else "rows")
            else:
                self._roles.append("stepped" if name in stepped else "other")
        self._has_role = {role: np.array(self._roles) == role for role in ("rows", "tiled", "stepped")}
        self.of_problem, self.of_config = lru_cache(4096)(self._of_problem), lru_cache(4096)(self._of_config)
        self.problem_axes = [*self.of_problem((1,) * len(spec.sizes), Difference())]

    def loads(self, sizes: Sizes) -> tuple[int, ...]:
        """How wide a tile's loads and stores can be. Where that differs, a config may take ten times as long."""
        return tuple(min(MISALIGNED[sizes[p] % 16], NARROW) for p in self._axes.fixed if self._roles[p] != "other")

    def _of_problem(self, sizes: Sizes, difference: Difference) -> Coordinates:
        axes = self._axes
        logs = [log(size + floor) for size, floor in zip(sizes, axes.floors, strict=True)]
        found = {("work", ""): sum(logs), ("output", ""): sum(compress(logs, axes.in_output))}
        for place, (name, role) in enumerate(zip(self.spec.sizes, self._roles, strict=True)):
            found[role, name] = logs[place]
            if role == "rows":
                found["few_rows", name] = log(sizes[place])
                found["one_row", name] = sizes[place] == 1
                found["odd_rows", name] = log(1 + -sizes[place] % 64 / (sizes[place] + 64))
            if place in axes.fixed:
                found[f"{role}_misaligned", name] = min(MISALIGNED[sizes[place] % 16], NARROW)
                found[f"{role}_odd", name] = sizes[place] % 2
                found["ragged", name] = min(2, log2(64 // gcd(sizes[place], 64)))
        return found | {(role, ""): count for role, count in difference._asdict().items()}

    def _of_config(self, candidate: Candidate, shared_bytes: int | None) -> Config:
        """A positive number counts by its doublings, and any other value is an axis of its own."""
        backend, config = self.spec.backends.get(candidate.backend, BackendSpec()), candidate.config
        parts = {"tile": backend.tiles, "step": backend.steps, "split": backend.splits}
        roles = {"num_warps": "num_warps", "num_stages": "num_stages"}
        roles |= {knob: role for role, knobs in parts.items() for knob in knobs.values()}
        found = {("backend", candidate.backend): 1.0}
        for name, value in config.items():
            if type(value) in (int, float) and value > 0:
                found[roles.get(name, "knob"), name] = log2(value)
            else:
                found["option", f"{name}={value}"] = 1.0

        tiles, steps, splits = ([_count(config, part.get(name)) for name in self.spec.sizes] for part in parts.values())
        for place, name in enumerate(self.spec.sizes):
            tiles[place] = tiles[place] or fixed_tile(backend, name)
            if name in backend.splits and not splits[place]:
                splits[place] = AS_MANY_AS_FIT
        stages = _count(config, "num_stages")
        if shared_bytes is None:  # not compiled yet: each stage holds a step of each tile, in 16 bits
            shared_bytes = 2 * stages * sum(tiles) * sum(steps)
        shared = max(shared_bytes, 0) + RESERVED
        found["shared", ""] = log2(shared / RESERVED)
        return Config(found, [*tiles, *steps, *splits, stages, shared], is_library(self.spec, candidate))

    def fit(self, tilings: Array, extents: Array) -> Array:
        """The fields of `Fit`, for each tiling. Its extents are the sizes, the SMs and their shared memory."""
        tilings, extents = tilings.T.copy(), extents.T.copy()  # sums over long rows are several times quicker
        sizes, (sms, shared_memory), (stages, shared) = extents[:-2], extents[-2:], tilings[-2:]
        tile, step, split = tilings[:-2].reshape(3, *sizes.shape)
        is_tiled, is_divided = tile > 0, tile + step > 0
        piece = np.where(is_divided, np.where(is_tiled, tile, step), sizes)
        pieces, resident = np.ceil(sizes / piece), (shared_memory // shared).clip(1, MAX_RESIDENT)
        tiles = np.where(is_tiled, pieces, 1).prod(0)
        filling = np.minimum(resident, USUAL_RESIDENT) * sms // tiles
        split = np.where(split == AS_MANY_AS_FIT, filling, split).clip(1, pieces)
        counts = np.ceil(pieces / split)
        padding = np.log(counts * split * piece / sizes)
        is_row = self._has_role["rows"]

        programs = tiles * split.prod(0)
        load = programs / sms
        waves, resident_waves = np.ceil(load), np.ceil(load / resident)
        steps = np.where(is_tiled, 1, counts).prod(0)
        depth = steps * np.where(is_divided & ~is_tiled, piece, 1).prod(0)
        area, edge = np.maximum(tile, 1).prod(0), np.maximum(tile.sum(0), 1)
        filled = (is_tiled * sizes / counts).sum(0)  # the part of the edge that is inside the tensors, on average

        is_product = (area > 1) & (step > 0).any(0)
        work = np.where(is_divided, sizes, 1).prod(0) / sms
        memory_us = work * (is_divided / sizes).sum(0) / FROM_MEMORY
        least_us = LAUNCH_US + np.hypot(work / MULTIPLIED, memory_us)
        arithmetic_us = waves * depth * area / MULTIPLIED
        traffic_us = depth * np.hypot(waves * edge / INTO_SM, load * filled / FROM_CACHE)
        waiting_us = resident_waves * steps * LOAD_US / np.maximum(stages - 1, 1)
        loop_us = np.sqrt(arithmetic_us**2 + traffic_us**2 + memory_us**2 + waiting_us**2)
        around_us = LAUNCH_US + waves * area / STORED
        overhang_us = programs * depth * (tile.sum(0) - filled) / PAST_THE_EDGE

        last_load = load - (resident_waves - 1) * resident
        latency_us = steps * STREAM_US / np.maximum(stages - BUSY_STAGES, LEAST_STAGES)
        program_us = depth * np.hypot(edge / STREAMED, area / MULTIPLIED)
        loads = np.array([resident, last_load])
        full_us, last_us = np.sqrt((memory_us * loads / load) ** 2 + latency_us**2 + (np.ceil(loads) * program_us) ** 2)
        slack_us = (resident_waves == 1) * np.minimum((1 - load / resident) / SLACK, 1) * SLACK_US * np.sqrt(memory_us)
        waves_us = FIRST_US + (resident_waves - 1) * (full_us + NEXT_US) + last_us + SUMMING_US * (programs > tiles)
        fit = Fit(
            programs=np.log(load),
            idle=-np.log(np.minimum(load, 1)),
            last_wave=_last_wave(load),
            last_resident_wave=_last_wave(load / resident),
            last_roomy_wave=_last_wave(load / np.minimum(resident, ROOMY)),
            crowding=is_product * (load > 1) * np.log(np.maximum(resident / load, 1)),
            waves=np.log(waves),
            resident_waves=np.log(resident_waves),
            # Rows that do not fill even one tile cost little: such a product waits for memory.
            row_padding=is_row @ (padding * (counts == 1)),
            tile_padding=is_row @ (padding * (counts > 1)) + self._has_role["tiled"] @ padding,
            step_padding=self._has_role["stepped"] @ padding,
            row_tiles=is_row @ np.log(counts),
            steps=np.log(steps),
            short_loop=np.log(np.maximum(stages / steps, 1)),
            in_flight=np.log(np.minimum(resident, load) * shared / RESERVED),
            partial_sums=np.log1p((split.prod(0) - 1) * 2 * area / (depth * edge)),
            bare_padding=~is_product * (padding * (counts > 1)).sum(0),
            arithmetic=is_product * np.log1p(arithmetic_us / least_us),
            traffic=is_product * np.log1p(traffic_us / least_us),
            waiting=is_product * np.log1p(waiting_us / least_us),
            slack=is_product * slack_us / least_us,
            wave_by_wave=is_product * np.log((waves_us + slack_us) / least_us),
            roofline=is_product * np.log((around_us + loop_us) / least_us),
            overhang=is_product * np.log((around_us + np.hypot(loop_us, overhang_us)) / (around_us + loop_us)),
        )
        return np.where(is_divided.any(0), fit, 0)


def _last_wave(load: Array) -> Array:
    return np.where(load > 1, np.log(np.ceil(load) / load), 0)


def _count(config: Mapping[str, object], knob: str | None) -> int:
    value = config.get(knob or "")
    return value if type(value) is int and 0 < value < 2**62 else 0
