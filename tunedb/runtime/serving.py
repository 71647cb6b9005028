"""What happens once per call signature: check the arguments, choose a candidate, bind its plan, and count it."""

import logging
import os
import threading
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from .. import settings
from ..database import Database
from ..errors import UsageError
from ..lookup.ladder import Offer
from ..records import Problem
from . import devices
from .binding import Bound, bind
from .hot_path import HotPath
from .plan import ALIGNMENT

if TYPE_CHECKING:
    from .definition import Op

log = logging.getLogger("tunedb")

MAX_PLANS = 4096  # for each op; the oldest makes room

_lock = threading.RLock()
_plans: dict[str, dict[Any, Bound]] = defaultdict(dict)
_hot_paths: set[HotPath] = set()
_counts: dict[str, Counter[str]] = defaultdict(Counter)
_database: Database | None = None


def configure(*, db: settings.Paths | None = None) -> None:
    """Name the databases to serve from, in place of `TUNEDB_DB`. Later calls look their plans up afresh."""
    with _lock:
        settings.name_databases(db)
        forget()


def stats() -> dict[str, dict[str, int]]:
    """For each op that was called: its signatures by match, how many were stale, and its compiles and benchmarks."""
    names = ("pinned", "exact", "bucket", "nearest", "default", "stale", "compiles", "benchmarks")
    with _lock:
        return {op: {name: counts[name] for name in names} for op, counts in _counts.items()}


def forget() -> None:
    """Drop every plan and everything read from the databases."""
    global _database
    with _lock:
        if _database is not None:
            _database.close()
        _database = None
        _plans.clear()
        for hot_path in _hot_paths:
            hot_path.clear()


def resolve(op: "Op", args: Sequence[Any], hot_path: HotPath) -> Bound:
    """The plan for these arguments, which `hot_path` then finds by itself."""
    key = tuple(map(_signature, args))
    with _lock:
        plans = _plans[op.name]
        if key not in plans:
            device = _device_of(op, args)
            bound = _choose(op, op.problem(args), device, args)
            if len(plans) >= MAX_PLANS:
                del plans[next(iter(plans))]
            plans[key] = bound
        _hot_paths.add(hot_path)
        hot_path.remember(args, plans[key])
        return plans[key]


def _signature(arg: Any) -> Any:
    if isinstance(arg, torch.Tensor):
        return arg.shape, arg.stride(), arg.dtype, arg.device, arg.data_ptr() % ALIGNMENT
    return tuple(arg) if isinstance(arg, list) else arg


def _device_of(op: "Op", args: Sequence[Any]) -> torch.device:
    found = [arg.device for arg in args if isinstance(arg, torch.Tensor)]
    if len(set(found)) > 1:
        raise UsageError(f"{op.name} needs its tensors on one device, but they are on {', '.join(map(str, found))}")
    return found[0]


def _choose(op: "Op", problem: Problem, device: torch.device, args: Sequence[Any]) -> Bound:
    global _database
    _database = _database or Database()
    target, counts = devices.target_of(device), _counts[op.name]
    offers = _database._offers(problem, target)
    while True:
        offer = next(offers)
        try:
            plan = op.plan(offer.candidate, problem, target, args)
            compiles = sum(not b.is_loaded(device.index) and not b.is_compiled() for b in plan._binaries())
            bound = bind(plan, device)
        except Exception as error:
            if offer.match == "default":
                raise
            # A config that was tuned elsewhere may not compile or fit here.
            log.warning("%s: cannot use %s, trying the next best: %s", problem, offer.candidate, error)
        else:
            counts.update({offer.match: 1, "stale": bool(offer.stale), "compiles": compiles})
            _report(problem, offer)
            return bound


def _report(problem: Problem, offer: Offer) -> None:
    stale = f", stale: {', '.join(offer.stale)}" if offer.stale else ""
    level = logging.DEBUG if offer.match in ("pinned", "exact", "bucket") and not stale else logging.INFO
    log.log(level, "%s: %s (%s%s)", problem, offer.candidate, offer.match, stale)


def _after_fork() -> None:
    """A child must not use its parent's SQLite connections, or a lock that one of its threads held."""
    global _lock, _database
    _lock, _database = threading.RLock(), None


os.register_at_fork(after_in_child=_after_fork)
