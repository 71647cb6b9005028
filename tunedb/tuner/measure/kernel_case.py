"""A kernel's call, as a case: what one from a running program and one from a replay folder have in common."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...core.records import Candidate, Target
from ...lookup.catalog import Catalog
from ...lookup.ladder import Offer
from ...runtime import devices
from ...runtime.codegen import Bound
from ...runtime.dropin.call import KernelCall
from ...runtime.triton_adapter import Binary
from .arena import SETS_BYTES, Arena
from .case import BadReference, Case, Consensus, Harness
from .clocks import NoClock, OwnClock, QueueClock
from .judge import STEPS, Judge, kernel_tolerance

MAX_CAMPS = 6  # different results that are held at once


class KernelCase(Case):
    """`call` may have stand-ins for its tensors. The hooks that run while it is compiled may write to them."""

    def __init__(self, call: KernelCall, size: int) -> None:
        self.call, self.problem, self.op, self.function = call, call.problem, call.op, call.identity.function
        self.by_agreement, self._size = not call.checking.reference, size
        self.work = 100 * size  # a GPU does about that much in the time that it takes to read a byte

    def candidates(self, target: Target) -> list[Candidate]:
        return [*self.call.configs]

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
    def __init__(self, call: KernelCall, device: torch.device) -> None:
        index = call.launcher.current_device()()
        self._call, self._checking, self.interpreted = call, call.checking, index < 0
        self.arena = arena = Arena(call.arguments, device, many=index >= 0)
        for name in arena.before.keys() & call.checking.zeroed:
            arena.before[name].zero_()
        sets = device, arena.sets, arena.restore
        do_bench = call.checking.do_bench
        self.clock = OwnClock(do_bench, *sets) if do_bench else NoClock(*sets) if index < 0 else QueueClock(*sets)
        self._launches = {c: call.launcher.prepare(index, _without_hook(config)) for c, config in call.configs.items()}
        self._judges: dict[Consensus | None, Judge] = {}
        self._rehearsed, self._compiled = False, None

    @contextmanager
    def launched(self, candidate: Candidate) -> Iterator[list[Tensor]]:
        self.arena.restore()
        with self._launched(candidate, self.arena.sets[0]):
            yield []

    def bind(self, candidate: Candidate) -> Bound:
        def run(*values: Any) -> None:
            with self._launched(candidate, values):
                pass

        return run

    def shared_bytes(self, candidate: Candidate) -> int | None:
        return self._compiled and self._compiled.metadata.shared

    def judge(self, candidate: Candidate, consensus: Consensus) -> Judge:
        if not self._rehearsed:
            self._rehearse(candidate)
        key = None if self._checking.reference else consensus
        judge = self._judges.pop(key, None) or (self._by_agreement(key) if key else self._by_reference())
        self._judges = dict([*self._judges.items()][-MAX_CAMPS:]) | {key: judge}
        return judge

    @contextmanager
    def _launched(self, candidate: Candidate, values: Sequence[Any]) -> Iterator[None]:
        """With the hooks in Triton's order. The last comes after the `with`, since it may undo what was written."""
        call, error = self._call, None
        (args, keywords), config, grid = call.split(values), call.configs[candidate], call.grids[candidate]
        named = call.launcher.named(args, keywords | config.all_kwargs(), grid)
        for hook in filter(None, (config.pre_hook, self._checking.pre_hook)):
            hook(named)
        try:
            self._compiled = self._launches[candidate](args, keywords, grid, False)
            yield
        except Exception as raised:
            error = raised
            raise
        finally:
            if self._checking.post_hook:
                self._checking.post_hook(named, exception=error)

    def _judge_of(self, right: Mapping[str, Tensor], loose: Sequence[str]) -> Judge:
        dtypes = [tensor.dtype for tensor in self.arena.before.values()]
        return Judge(self.arena, right, partial(_limit, self._checking.tolerance, dtypes), loose)

    def _by_agreement(self, consensus: Consensus) -> Judge:
        with self.launched(consensus.leader):
            return self._judge_of({n: self.arena.after[n].clone() for n in self.arena.written()}, consensus.ignored)

    def _by_reference(self) -> Judge:
        arena, op, reference = self.arena, self._call.problem.op, self._checking.reference
        arena.restore()
        args, keywords = self._call.split(arena.sets[0])
        named = self._call.launcher.named(args, keywords, next(iter(self._call.grids.values())))
        try:
            given = reference and reference(named | dict(zip(self._call.arguments, arena.sets[0], strict=True)))
        except Exception as error:
            raise BadReference(f"the reference of {op} raised {error!r}") from error
        if not isinstance(given, Mapping) or not given or not given.keys() <= arena.before.keys():
            raise BadReference(f"the reference of {op} must give a dict with some of: {', '.join(arena.before)}")
        for name, content in given.items():
            if not isinstance(content, Tensor) or content.shape != arena.before[name].shape:
                raise BadReference(f"the reference of {op} must give {name} the shape {[*arena.before[name].shape]}")
        right = {name: content.to(arena.device, copy=True) for name, content in given.items()}
        return self._judge_of(right, [name for name in arena.before if name not in right])

    def _rehearse(self, candidate: Candidate) -> None:
        """If the kernel seems to change nothing, `torch.empty` may have handed out memory that holds the result.

        A config that skips part of its output would then pass. So find the tensors that are only written, and fill
        them with NaN.
        """
        arena = self.arena
        with self.launched(candidate):
            changes_nothing = not self._judge_of({}, ()).verdict([]).failure
        self._rehearsed = True
        for name, before in arena.before.items() if changes_nothing else ():
            if before.dtype in STEPS and 0 not in before.stride():
                kept, only_written = before.clone(), False
                before.fill_(torch.nan)
                try:
                    with self.launched(candidate):
                        only_written = arena.written() == [name] and not arena.after[name].isnan().all()
                finally:
                    if not only_written:
                        before.copy_(kept)


def _limit(given: float | None, among: Sequence[torch.dtype], dtype: torch.dtype) -> float:
    return given if given is not None and dtype.is_floating_point else kernel_tolerance(dtype, among)


def _without_hook(config: Any) -> Any:
    """While tuning, another hook comes between a config's own and the launch."""
    bare = copy.copy(config)
    bare.pre_hook = None
    return bare
