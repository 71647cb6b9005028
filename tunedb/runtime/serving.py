"""What happens once per call signature: check the arguments, choose a candidate, bind its plan, and count it."""

import logging
import os
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from types import EllipsisType
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from .. import recording, settings
from ..database import Database
from ..errors import MissError, TunedbError, UsageError
from ..lookup.ladder import Offer
from ..records import Problem, Target
from . import devices
from .binding import Bound, Code, spell
from .hot_path import HotPath
from .plan import ALIGNMENT, Plan

if TYPE_CHECKING:
    from .definition import Op

T = TypeVar("T")

log = logging.getLogger("tunedb")

MAX_PLANS = 4096  # for each op; the oldest makes room
MISSES = ("nearest", "default")
COUNTERS = ("pinned", "exact", "bucket", *MISSES, "stale", "compiles", "benchmarks")

_lock = threading.RLock()
_plans: dict[str, dict[Any, Code]] = defaultdict(dict)
_hot_paths: set[HotPath] = set()
_counts: dict[str, Counter[str]] = defaultdict(Counter)
_tried_tuning: set[tuple[Problem, Target]] = set()
_database: Database | None = None


def configure(
    db: settings.Paths | EllipsisType | None = ...,
    on_miss: settings.OnMiss | EllipsisType | None = ...,
    *,
    batch_invariant: bool | EllipsisType | None = ...,
) -> None:
    """Change how this process serves. Later calls read the databases and choose afresh.

    db: the databases to read before the user's and the shipped ones, in place of `TUNEDB_DB`.
    on_miss: `"nearest"`, `"default"`, `"error"` or `"tune"`, in place of `TUNEDB_ON_MISS`.
    batch_invariant: make each row's result independent of the batch size, in place of `TUNEDB_BATCH_INVARIANT`.

    An argument that is left out stays as it is. None hands it back to its environment variable.
    """
    given = {"db": db, "on_miss": on_miss, "batch_invariant": batch_invariant}
    with _lock:
        settings.change({name: value for name, value in given.items() if value is not ...})
        forget()


def stats() -> dict[str, dict[str, int]]:
    """For each op that was called: its signatures by match, how many were stale, and its compiles and benchmarks."""
    with _lock:
        return {op: {name: counts[name] for name in COUNTERS} for op, counts in _counts.items()}


def forget() -> None:
    """Drop every plan and everything read from the databases."""
    global _database
    with _lock:
        _database = None
        _plans.clear()
        for hot_path in _hot_paths:
            hot_path.clear()


def database() -> Database:
    global _database
    with _lock:
        _database = _database or Database()
        return _database


def resolve(op: "Op", args: Sequence[Any], hot_path: HotPath) -> Bound:
    """The plan for these arguments. One that is asked for twice is handed to `hot_path`; many lengths never are."""
    key = tuple(map(_signature, args))
    with _lock:
        if code := _plans[op.name].get(key):
            _hot_paths.add(hot_path)
            hot_path.remember(args, code)
        else:
            device = _device_of(op, args)
            code = _serve(op, op.problem(args), device, args)
            plans = _plans[op.name]
            if len(plans) >= MAX_PLANS:
                del plans[next(iter(plans))]
            plans[key] = code
    return code.function()


def offers(op: "Op", problem: Problem, target: Target, source: Callable[[], Database] = database) -> Iterator[Offer]:
    """The ladder as the settings allow it."""
    policy = settings.policy()
    if policy.batch_invariant:
        return iter([Offer(op.batch_invariant(problem, target), "default")])
    if policy.disabled:
        return Database([])._offers(problem, target)
    return source()._offers(problem, target, interpolate=policy.on_miss in ("nearest", "tune"))


def first_usable(
    op: "Op", problem: Problem, target: Target, args: Sequence[Any], ladder: Iterator[Offer], use: Callable[[Plan], T]
) -> tuple[Offer, T]:
    """A config that was tuned elsewhere may not compile or fit here. Then the next best serves."""
    while True:
        offer = next(ladder)
        if offer.match in MISSES and problem.work and settings.policy().strict:
            raise MissError(
                f"{problem} is not tuned for {target.gpu}, and on_miss is 'error'. "
                f"Run: tunedb tune {op.name} --shape {str(problem).partition(' ')[2]}"
            )
        try:
            return offer, use(op.plan(offer.candidate, problem, target, args))
        except Exception as error:
            if offer.match == "default":
                raise
            log.warning("%s: cannot use %s, trying the next best: %s", problem, offer.candidate, error)


def _serve(op: "Op", problem: Problem, device: torch.device, args: Sequence[Any]) -> Code:
    target, counts = devices.target_of(device), _counts[op.name]
    ladder = offers(op, problem, target)
    if settings.policy().tunes and problem.work and (problem, target) not in _tried_tuning:
        ladder = chain([best := next(ladder)], ladder)
        if best.match in MISSES:
            _tried_tuning.add((problem, target))
            counts["benchmarks"] += _tune(problem, device)
            ladder = offers(op, problem, target)

    def load(plan: Plan) -> Code:
        counts["compiles"] += sum([not b.is_loaded(device.index) and not b.is_compiled() for b in plan._binaries()])
        if count := recording.counter(problem):
            plan.call(count)
        return spell(plan, device)

    offer, code = first_usable(op, problem, target, args, ladder, load)
    counts[offer.match] += 1
    counts["stale"] += bool(offer.stale)
    level = logging.INFO if offer.stale or offer.match in MISSES else logging.DEBUG
    if log.isEnabledFor(level):
        stale = f", stale: {', '.join(offer.stale)}" if offer.stale else ""
        log.log(level, "%s: %s (%s%s)", problem, offer.candidate, offer.match, stale)
    return code


def _tune(problem: Problem, device: torch.device) -> int:
    from .. import tune  # the one call back up the layers, made through the public name

    log.warning("tuning %s now, since on_miss is 'tune'", problem)
    try:
        report = tune(problem.op, problem.shape, device=str(device))
    except TunedbError as error:
        log.warning("%s stays untuned: %s", problem, error)
        return 0
    if report.interrupted:
        raise KeyboardInterrupt
    forget()  # another process may have tuned it already
    return report.timed


def _signature(arg: Any) -> Any:
    if isinstance(arg, torch.Tensor):
        return arg.shape, arg.stride(), arg.dtype, arg.device, arg.data_ptr() % ALIGNMENT
    return tuple(arg) if isinstance(arg, list) else arg


def _device_of(op: "Op", args: Sequence[Any]) -> torch.device:
    found = [arg.device for arg in args if isinstance(arg, torch.Tensor)]
    if len(set(found)) > 1:
        raise UsageError(f"{op.name} needs its tensors on one device, but they are on {', '.join(map(str, found))}")
    return found[0]


def _after_fork() -> None:
    """A child must not use its parent's SQLite connections, or a lock that one of its threads held."""
    global _lock, _database
    _lock, _database = threading.RLock(), None


os.register_at_fork(after_in_child=_after_fork)
