"""The worker and its bench, inside the program: the same screens and finals, on a kernel's real arguments."""

import copy
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

from ...errors import TunedbError
from ...records import Candidate, Measurement, Problem, Run
from ...runtime import triton_adapter
from ...runtime.binding import Bound
from ...runtime.triton_adapter import Binary
from ...store.writer import Writer
from ..clock import Clock
from ..handoff import Outcome, failed
from ..journal import InHand, Journal
from ..worker import Worker
from .arena import Arena
from .clocks import NoClock, OwnClock, QueueClock
from .verdict import Verdict

if TYPE_CHECKING:
    from ...runtime.dropin.call import Call

P = ParamSpec("P")
R = TypeVar("R")


def _without_hook(config: Any) -> Any:
    """While tuning, another hook comes between a config's own and the launch."""
    bare = copy.copy(config)
    bare.pre_hook = None
    return bare


class LiveWorker(Worker):
    verdict: Verdict

    def __init__(self, call: "Call") -> None:
        self._call, self._kernel = call, call.kernel
        self.arena = arena = Arena(call.names, call.args, call.keywords, call.index)
        self._device, self._finalists, self._typical_us = arena.device, {}, None
        launcher = call.kernel._launcher
        self._launches_of = {c: launcher.prepare(call.index, _without_hook(cfg)) for c, cfg in call.configs.items()}
        do_bench = triton_adapter.own_benchmark(call.kernel)
        self._clock: Clock = (
            OwnClock(arena, do_bench) if do_bench else NoClock() if call.index < 0 else QueueClock(arena)
        )
        # The arena does the job of Triton's own hooks, except inside a benchmark that is not ours.
        self._pre_hook = call.kernel.pre_hook if do_bench or call.kernel.user_defined_pre_hook else None
        self._post_hook = call.kernel.post_hook if do_bench or call.kernel.user_defined_post_hook else None
        for name in () if call.kernel.user_defined_pre_hook else arena.before.keys() & call.kernel.reset_to_zero:
            arena.before[name].zero_()

    @property
    def method(self) -> str:
        return NoClock.method if self._call.index < 0 else self._clock.method

    def binary(self, candidate: Candidate) -> Binary | None:
        """What the candidate needs compiled. If that cannot be told, its screen will meet the same error."""
        try:
            return self._kernel._launcher.binary(self._call.index, self._call.configs[candidate], *self.arena.sets[0])
        except Exception:
            return None

    def close(self) -> None:
        """The finalists' samplers refer back to this worker, and would hold the program's memory until a collection."""
        self._finalists.clear()

    def trial(self, candidate: Candidate, look: Callable[[], object]) -> bool:
        def once() -> bool:
            self.arena.restore()
            self._launch(candidate, *self.arena.sets[0], look)
            return True

        return self._contained(once) is True

    def _launch(
        self,
        candidate: Candidate,
        args: Sequence[Any],
        keywords: dict[str, Any],
        look: Callable[[], object] | None = None,
    ) -> Any:
        """With the hooks in Triton's order. `look` comes before the last, which may undo what the kernel wrote."""
        config, error = self._call.configs[candidate], None
        named = self._kernel._named(args, keywords | config.all_kwargs())
        for hook in filter(None, (config.pre_hook, self._pre_hook)):
            hook(named)
        rest = dict(keywords)
        try:
            compiled = self._launches_of[candidate](args, rest, rest.pop("grid"), rest.pop("warmup"))
            if look:
                look()
            return compiled
        except Exception as raised:
            error = raised
            raise
        finally:
            if self._post_hook:
                self._post_hook(named, exception=error)

    def _checked(self, candidate: Candidate, repeats: int) -> tuple[Outcome, Bound]:
        outcomes: list[Outcome] = []
        for _ in range(repeats if self._call.index >= 0 else 1):  # the interpreter has no races to expose
            self.arena.restore()
            compiled = self._launch(candidate, *self.arena.sets[0], lambda: outcomes.append(self.verdict.check()))
            if outcomes[-1].failure:
                break
        outcome = outcomes[-1]
        if outcome.failure and repeats > 1:
            outcome = failed("unstable", f"launch {len(outcomes)}: {outcome.reason}")
        return outcome._replace(shared_bytes=compiled and compiled.metadata.shared), partial(self._launch, candidate)

    def _restore(self) -> None:
        """Each launch restores what it needs."""


class LiveBench:
    """The process to lose is the program's. Its supervisor, if it has one, finds the culprit in the journal."""

    restarts = 0

    def __init__(self, call: "Call", worker: LiveWorker, run: Run, writer: Writer, journal: Journal | None) -> None:
        self._call, self._worker, self._run, self._writer, self._journal = call, worker, run, writer, journal

    def attempt(
        self, problem: Problem, method: Callable[Concatenate[Any, P], R], *args: P.args, **keywords: P.kwargs
    ) -> R | Outcome:
        candidate: Any = args[0]
        source, target = self._call.source(candidate.backend) or "", self._call.target
        row = Measurement(candidate, source, self._run, "screen", failure="crash", reason="the process ended")
        if self._journal:
            self._journal.take(InHand(os.getpid(), problem, target, row))
        try:
            return method(self._worker, *args, **keywords)
        except TunedbError:
            raise
        except Exception as error:  # the worker lets through only what has spoilt the GPU context
            reason = failed("crash", str(error).partition("\n")[0]).reason or ""
            if self._journal:
                self._journal.blame("crash", reason)
                os._exit(1)
            self._writer.add(problem, target, self._run, [row._replace(reason=reason)])
            raise TunedbError(
                f"{problem}: {candidate} spoilt this process's GPU context ({reason}). That is stored: run again"
            ) from error
        finally:
            if self._journal:
                self._journal.release()
