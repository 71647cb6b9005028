"""A kernel's call, as a case: what one from a running program and one from a replay folder have in common."""

import copy
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from ...core.checks import Check
from ...core.records import Candidate, Target
from ...dropin.call import KernelCall
from ...dropin.widening.call import WidenedCall
from ...lookup.catalog import Catalog
from ...lookup.offers import Offer
from ...runtime import devices
from ...runtime.codegen import Bound
from ...runtime.triton_adapter import Binary, registers_and_spills
from .address_tables import AddressTables
from .arena import SETS_BYTES, Arena
from .case import Case, Consensus, Harness, Resources
from .clocks import NoClock, OwnClock, QueueClock
from .kernel_check import KernelCheck
from .outcome import Outcome
from .traffic import moved_by_a_kernel
from .widened_check import WidenedCheck

LEAST_GAIN, LEAST_GAIN_US = 1.03, 1.0  # for which a program's own launch is left


class KernelCase(Case):
    """`call` may have stand-ins for its tensors. The hooks that run while it is compiled may write to them."""

    is_kernel = True

    def __init__(self, call: KernelCall, size: int) -> None:
        self.call, self.problem, self.op, self.function = call, call.problem, call.op, call.identity.function
        self.overrule, self._size = call.checking.overrule, size
        self.is_widened = isinstance(call, WidenedCall)
        self.by_agreement = call.checking.by_agreement and not self.is_widened
        self.work = 100 * size  # a GPU does about that much in the time that it takes to read a byte

    def candidates(self, target: Target) -> list[Candidate]:
        return self.call.candidates(target)

    def reachable(self, target: Target) -> list[Candidate]:
        return self.call.reachable(target)

    def neighbours(self, candidate: Candidate, target: Target) -> list[Candidate]:
        return self.call.neighbours(candidate, target)

    def is_gain(self, time_us: float, over_us: float) -> bool:
        """A kernel that loads its bounds may have been given dummy ones, on which only a launch's own cost is timed."""
        if not isinstance(self.call, WidenedCall):
            return time_us < over_us
        return time_us * LEAST_GAIN + (LEAST_GAIN_US if self.call.usage.loads_bounds else 0) < over_us

    def offers(self, target: Target, catalog: Catalog) -> Iterator[Offer]:
        return self.call.offers(target, catalog)

    def binaries(self, candidate: Candidate, target: Target) -> list[Binary]:
        call = self.call
        config, grid = call.configs[candidate], call.grids[candidate]
        return call.launcher.binaries(target.arch or "", config, call.args, dict(call.keywords), grid)

    def bytes_needed(self, target: Target, candidates: Sequence[Candidate]) -> int:
        return 6 * self._size + SETS_BYTES

    def target_on(self, machine: Target) -> Target:
        """On the CPU, a kernel can only be interpreted."""
        return devices.target_at(self.call.launcher.current_device()()) if machine.device == "cpu" else machine


class KernelHarness(Harness):
    def __init__(self, call: KernelCall, device: torch.device, is_timed: bool = True) -> None:
        index = call.launcher.current_device()()
        self._call, self._checking, self.interpreted = call, call.checking, index < 0
        is_listed = not isinstance(call, WidenedCall)
        self.times_rejected = is_listed  # so that the cost of the check is known
        self.times_host = is_listed and any(config.pre_hook for config in call.configs.values())
        tables, is_on_gpu = AddressTables(call, device), is_timed and index >= 0
        # Every set's tables would point into the first.
        self.arena = arena = Arena(call.arguments | tables.pointees, device, many=is_on_gpu and not tables.pointees)
        tables.point_into(arena)
        for name in arena.before.keys() & call.checking.zeroed:
            arena.before[name].zero_()
        sets = device, arena.sets, arena.restore
        do_bench = call.checking.do_bench
        if do_bench and is_timed:
            self.clock = OwnClock(do_bench, *sets)
        else:
            self.clock = QueueClock(*sets) if is_on_gpu else NoClock(*sets)
        self._launch = cache(lambda candidate: call.launcher.prepare(index, _without_hook(call.configs[candidate])))
        self._compiled = None
        self._moved_bytes: int | None = None
        # In a cycle, gigabytes of copies would wait for Python's collector, which does not count them.
        launched = partial(KernelHarness.launched, weakref.proxy(self))
        if isinstance(call, WidenedCall):
            self.checker: KernelCheck = WidenedCheck(call, arena, launched)
        else:
            self.checker = KernelCheck(call, arena, launched)

    @contextmanager
    def launched(self, candidate: Candidate, prepare: Callable[[], None] | None = None) -> Iterator[list[Tensor]]:
        self.arena.restore()
        with self._launched(candidate, self.arena.sets[0], prepare):
            yield []

    def check(self, candidate: Candidate, consensus: Consensus, repeats: int) -> Outcome:
        return self.checker.check(candidate, consensus, repeats)

    def assess(self, consensus: Consensus) -> Check:
        return self.checker.assess(consensus)

    def bind(self, candidate: Candidate) -> Bound:
        def run(*values: Any) -> None:
            with self._launched(candidate, values):
                pass

        return run

    def is_opaque(self, candidate: Candidate) -> bool:
        return bool(self._call.configs[candidate].pre_hook)

    def resources(self, candidate: Candidate) -> Resources:
        if self._compiled is None:
            return Resources()
        return Resources(self._compiled.metadata.shared, *registers_and_spills(self._compiled))

    def moved_bytes(self, candidate: Candidate) -> int | None:
        """The first finalist's stands for all, since they give one result."""
        if self._moved_bytes is None and (footprint := self.checker.written_by(candidate)):
            with suppress(Exception):  # a source that cannot be followed must cost only this figure
                self._moved_bytes = moved_by_a_kernel(self._call, candidate, footprint, self.arena.after)
        return self._moved_bytes

    @contextmanager
    def _launched(
        self, candidate: Candidate, values: Sequence[Any], prepare: Callable[[], None] | None = None
    ) -> Iterator[None]:
        """With the hooks in Triton's order. The last comes after the `with`, since it may undo what was written."""
        call, error = self._call, None
        (args, keywords), config, grid = call.split(values), call.configs[candidate], call.grids[candidate]
        named = call.launcher.named(args, keywords | config.all_kwargs(), grid)
        for hook in filter(None, (config.pre_hook, self._checking.pre_hook)):
            hook(named)
        try:
            if prepare:
                prepare()
            self._compiled = self._launch(candidate)(args, keywords, grid, False)
            yield
        except Exception as raised:
            error = raised
            raise
        finally:
            if self._checking.post_hook:
                self._checking.post_hook(named, exception=error)


def _without_hook(config: Any) -> Any:
    """While tuning, another hook comes between a config's own and the launch."""
    bare = copy.copy(config)
    bare.pre_hook = None
    return bare
