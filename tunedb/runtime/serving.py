"""What happens once per call signature: check the arguments, choose a candidate, bind its plan, and count it."""

import logging
import os
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from types import EllipsisType
from typing import TYPE_CHECKING, Any, Protocol, TypeVar
from weakref import WeakSet

import torch

from .. import recording, registry, settings
from ..database import Database
from ..errors import MissError, UsageError
from ..kernel_names import is_kernel
from ..lookup.ladder import Offer
from ..records import Problem, Target, to_text
from . import devices
from .binding import Bound, Code, spell
from .hot_path import HotPath
from .plan import ALIGNMENT, Plan
from .triton_adapter import Binary

if TYPE_CHECKING:
    from .definition import Op

T = TypeVar("T")

log = logging.getLogger("tunedb")

MAX_PLANS = 4096  # for each op; the oldest makes room
MISSES = ("nearest", "default")
COUNTERS = ("pinned", "exact", "bucket", *MISSES, "stale", "compiles", "benchmarks")


class Cache(Protocol):
    def clear(self) -> None: ...


lock = threading.RLock()
_plans: dict[str, dict[Any, Code]] = defaultdict(dict)
_caches: WeakSet[Cache] = WeakSet()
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
    with lock:
        settings.change({name: value for name, value in given.items() if value is not ...})
        forget()


def stats() -> dict[str, dict[str, int]]:
    """For each op that was called: its signatures by match, how many were stale, and its compiles and benchmarks."""
    with lock:
        return {op: {name: counts[name] for name in COUNTERS} for op, counts in _counts.items()}


def forget() -> None:
    """Drop every plan and everything read from the databases."""
    global _database
    with lock:
        _database = None
        _plans.clear()
        for cache in _caches:
            cache.clear()


def remember_to_forget(cache: Cache) -> None:
    _caches.add(cache)


def reread() -> None:
    """Open the databases anew for the next choice, and keep the choices that were made."""
    global _database
    _database = None


def database() -> Database:
    global _database
    with lock:
        _database = _database or Database()
        return _database


def is_planned(op: "Op", args: Sequence[Any]) -> bool:
    return tuple(map(_signature, args)) in _plans[op.name]


def resolve(op: "Op", args: Sequence[Any], hot_path: HotPath) -> Bound:
    """The plan for these arguments. One that is asked for twice is handed to `hot_path`; many lengths never are."""
    key = tuple(map(_signature, args))
    with lock:
        if code := _plans[op.name].get(key):
            remember_to_forget(hot_path)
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
        refuse_miss(problem, target, offer)
        try:
            return offer, use(op.plan(offer.candidate, problem, target, args))
        except Exception as error:
            if offer.match == "default":
                raise
            log.warning("%s: cannot use %s, trying the next best: %s", problem, offer.candidate, error)


def refuse_miss(problem: Problem, target: Target, offer: Offer) -> None:
    if offer.match in MISSES and problem.work and settings.policy().strict:
        raise MissError(f"{problem} is not tuned for {target.gpu}, and on_miss is 'error'. Run: {how_to_tune(problem)}")


def how_to_tune(problem: Problem) -> str:
    if is_kernel(problem.op):
        return "tunedb tune -- YOUR COMMAND"
    return f"tunedb tune {problem.op} --shape {to_text(problem.shape)}"


def first_try_at_tuning(problem: Problem, target: Target) -> bool:
    """True once for each problem, and only if the settings ask for tuning."""
    fresh = settings.policy().tunes and problem.work > 0 and (problem, target) not in _tried_tuning
    if fresh:
        _tried_tuning.add((problem, target))
    return fresh


def count(op: str, counter: str, more: int) -> None:
    _counts[op][counter] += more


def announce(problem: Problem, offer: Offer) -> None:
    """Count and log a new signature's choice."""
    counts = _counts[problem.op]
    counts[offer.match] += 1
    counts["stale"] += bool(offer.stale)
    level = logging.INFO if offer.stale or offer.match in MISSES else logging.DEBUG
    if log.isEnabledFor(level):
        stale = f", stale: {', '.join(offer.stale)}" if offer.stale else ""
        log.log(level, "%s: %s (%s%s)", problem, offer.candidate, offer.match, stale)


def _serve(op: "Op", problem: Problem, device: torch.device, args: Sequence[Any]) -> Code:
    target, counts = devices.target_of(device), _counts[op.name]
    if first_try_at_tuning(problem, target):
        counts["benchmarks"] += _tune(op, problem, device)
    ladder = offers(op, problem, target)

    def load(plan: Plan) -> Code:
        if tally := recording.counter(problem):
            plan.call(tally)
        return spell(plan, device)

    compiles = Binary.compiles
    offer, code = first_usable(op, problem, target, args, ladder, load)
    counts["compiles"] += Binary.compiles - compiles
    announce(problem, offer)
    return code


def _tune(op: "Op", problem: Problem, device: torch.device) -> int:
    from ..tuner import on_demand  # the one call back up the layers

    if settings.policy().job:
        if op.name in registry.announced():
            return 0  # the job tunes all of an installed op's problems together, once the program has ended
    elif next(offers(op, problem, devices.target_of(device))).match not in MISSES:
        return 0
    timed = on_demand.tune_op(problem, device)
    forget()  # even if nothing was timed: another process may have tuned it already
    return timed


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
    global lock, _database
    lock, _database = threading.RLock(), None


os.register_at_fork(after_in_child=_after_fork)
