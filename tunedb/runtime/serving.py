"""What happens once per call signature: check the arguments, choose a candidate, bind its plan, and count it."""

import logging
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from shlex import quote
from types import EllipsisType
from typing import Any, Protocol, TypeVar
from weakref import WeakSet

import torch

from ..core import callbacks, registry, settings
from ..core.errors import MissError, UsageError
from ..core.kernel_names import is_kernel, is_widened
from ..core.records import Candidate, Problem, Target, to_text
from ..lookup.catalog import Catalog
from ..lookup.layers import Layer
from ..lookup.offers import MISSES as MISSES
from ..lookup.offers import Offer
from ..lookup.rejections import Viewpoint
from ..lookup.staleness import same_gpu
from ..store.connection import LOCK_WAIT_S
from ..workloads import tally
from ..workloads.tally import Call, Tally
from . import devices, graphs, tf32, vetting
from .codegen import Bound, Code, calling, generate
from .hot_path import HotPath
from .op import Op
from .plan import ALIGNMENT
from .triton_adapter import Binary
from .vetting import Evidence, Question, Verdict, Vetting

T = TypeVar("T")

log = logging.getLogger("tunedb")

MAX_PLANS = 4096  # for each op; the oldest makes room


class Cache(Protocol):
    def clear(self) -> None: ...


@dataclass(frozen=True, slots=True)
class Planned:
    code: Code
    is_reference: bool
    tally: Tally  # which `code` ticks


lock = threading.RLock()
_plans: dict[str, dict[Any, Planned]] = defaultdict(dict)
_caches: WeakSet[Cache] = WeakSet()
_tried_tuning: set[tuple[Problem, Target]] = set()
_greeted: set[Target] = set()
_was_sound: set[str] = set()  # ops that were served while none of their candidates was known to be wrong
_catalog: Catalog | None = None
_earlier: list[Layer] = []  # of catalogs that are closed, and whose choices stay
_no_rows = Catalog([])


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
        tally.settle()  # into the workload that was being kept until now
        settings.change({name: value for name, value in given.items() if value is not ...})
        _tried_tuning.clear()
        _forget_rows()


def forget() -> None:
    """Drop every plan, everything read from the databases, and what this process saw to be wrong."""
    with lock:
        vetting.seen_wrong.clear()
        _forget_rows()


def _forget_rows() -> None:
    global _catalog, _no_rows
    _catalog, _no_rows = None, Catalog([])
    _drop_choices()


def _drop_choices() -> None:
    global _earlier
    _earlier = []
    _plans.clear()
    _was_sound.clear()
    for cache in _caches:
        cache.clear()


def remember_to_forget(cache: Cache) -> None:
    _caches.add(cache)


def reread() -> None:
    """Open the databases anew for the next choice. The choices that were made stay, unless a file was unreadable."""
    global _catalog, _earlier
    with lock:
        _earlier = loaded()
        if _catalog and _catalog.is_blind:
            _drop_choices()
        _catalog = None


def catch_up(wait_s: float = 0) -> None:
    """Before a new choice: a file may have been unlocked, or have gained a rejection."""
    if not stored().catch_up(wait_s):
        reread()


def stored() -> Catalog:
    """The databases. Their rejections hold in every mode, so they are read even under `TUNEDB_DISABLE`."""
    global _catalog
    with lock:
        _catalog = _catalog or Catalog(quiet=settings.policy().disabled)
        return _catalog


def loaded() -> list[Layer]:
    """The files behind the present choices, each as it was for the oldest of those. This waits for no lock."""
    catalog, earlier = _catalog, _earlier
    stamps = {layer.path: layer.stamp for layer in earlier if not layer.error}
    return [
        layer if layer.error else layer._replace(stamp=stamps.get(layer.path, layer.stamp))
        for layer in (catalog.layers() if catalog else earlier)
    ]


def databases() -> Catalog:
    """All that this process may serve from."""
    return _no_rows if settings.policy().disabled else stored()


def is_provisional() -> bool:
    """Whether a database is locked. The choices made meanwhile stay off the hot path, so that each call tries it."""
    return _catalog is not None and _catalog.is_locked


def resolve(op: Op, args: Sequence[Any], hot_path: HotPath, autograd: Bound | None = None) -> Bound:
    """The plan for these arguments. One that is asked for twice is handed to `hot_path`; many lengths never are.

    Where gradients are needed, `autograd(*args, plan)` runs it and records the call.
    """
    key = tuple(map(_signature, args))
    with lock:
        if key not in _plans[op.name] or is_provisional():
            catch_up()
        if not (planned := (known := _plans[op.name].get(key))):
            planned = _plan_call(op, _device_of(op, args), args)
            plans = _plans[op.name]
            if len(plans) >= MAX_PLANS:
                del plans[next(iter(plans))]
            plans[key] = planned
        code = planned.code
        if autograd and planned.is_reference:
            code = calling(op.reference, len(args)).counted(planned.tally)
        elif autograd:
            code = calling(autograd, len(args), code)
        if known and not is_provisional():
            remember_to_forget(hot_path)
            hot_path.remember(args, code)
            if planned.is_reference:
                hot_path.leave(args, planned.tally.count)
    return code.function()


def offers(op: Op, problem: Problem, target: Target, catalog: Catalog | None = None) -> Iterator[Offer]:
    """What would serve a problem, best first."""
    return _as_settings_allow((catalog or databases()).offers, op, problem, target)


def _as_settings_allow(
    ladder: Callable[..., Iterator[Offer]], op: Op, problem: Problem, target: Target
) -> Iterator[Offer]:
    policy = settings.policy()
    if policy.batch_invariant:
        yield Offer(op.batch_invariant(problem, target), "default")
        return
    for offer in ladder(problem, target, interpolate=policy.interpolates):
        yield offer
        if offer.match == "default":
            return


def vetting_of(
    problem: Problem,
    read: Callable[[Catalog], Evidence],
    defaults: Callable[[], Sequence[Candidate]],
    check: Callable[[Question], Verdict],
) -> Vetting:
    """An op's first wrong candidate voids the choices that were made for it on trust."""

    def evidence() -> Evidence:
        found = read(stored())
        if not found.suspects:
            _was_sound.add(problem.op)
        elif problem.op in _was_sound:
            _drop_choices()
        return found

    def wait() -> Evidence:
        catch_up(LOCK_WAIT_S)
        return evidence()

    return Vetting(problem, evidence(), defaults, check, wait)


def first_usable(
    problem: Problem,
    target: Target,
    ladder: Iterable[Offer],
    use: Callable[[Candidate], T],
    unfit: tuple[type[Exception], ...] = (Exception,),
) -> tuple[Offer, T]:
    """A config that was tuned elsewhere may not compile or fit here. Then the next best serves."""
    of_defaults, of_others = [], []
    for offer in ladder:
        _refuse_miss(problem, target, offer)
        try:
            return offer, use(offer.candidate)
        except unfit as error:
            if offer.match == "default":
                of_defaults.append(error)
            else:
                of_others.append(error)
                log.warning("%s: cannot use %s, trying the next best: %s", problem, offer.candidate, error)
    raise (of_defaults or of_others)[0]


def serve(
    problem: Problem,
    target: Target,
    ladder: Iterable[Offer],
    use: Callable[[Candidate], T],
    unfit: tuple[type[Exception], ...] = (Exception,),
) -> tuple[Offer, T]:
    """The same, for a new signature of a real call, whose choice is counted and logged."""
    compiles = Binary.compiles
    offer, result = first_usable(problem, target, ladder, use, unfit)
    tally.add_signature(Call.of(problem, offer))
    tally.add_work(problem.op, "compiles", Binary.compiles - compiles)
    level = logging.INFO if offer.stale or offer.match in MISSES else logging.DEBUG
    if log.isEnabledFor(level):
        stale = f", stale: {', '.join(offer.stale)}" if offer.stale else ""
        log.log(level, "%s: %s (%s%s)", problem, offer.candidate, offer.match, stale)
    return offer, result


def counter(problem: Problem, offer: Offer | None = None) -> Callable[[], None]:
    """What counts one launch of a kernel that this offer serves. With none, no row does."""
    call = Call.of(problem, offer) if offer else Call(problem, "default")
    return Tally({call: 1}).count


def _refuse_miss(problem: Problem, target: Target, offer: Offer) -> None:
    """A widened kernel falls back on the program's own launch, which needs no row."""
    if offer.match in MISSES and problem.work and settings.policy().strict and not is_widened(problem.shape):
        raise MissError(f"{problem} is not tuned for {target.gpu}, and on_miss is 'error'. Run: {how_to_tune(problem)}")


def how_to_tune(problem: Problem) -> str:
    if is_kernel(problem.op):
        return "tunedb tune -- YOUR COMMAND"
    return f"tunedb tune {quote(problem.op)} --shape {quote(to_text(problem.shape))}"


def tune_if_asked(
    problem: Problem, target: Target, ladder: Iterator[Offer], *what: object, is_due: bool = False
) -> int | None:
    """Once for each problem, if the settings ask for it or it `is_due`. Gives the candidates tried, or None."""
    policy = settings.policy()
    if not (policy.tunes or is_due) or not problem.work or (problem, target) in _tried_tuning:
        return None
    _tried_tuning.add((problem, target))
    # A job tunes all of an installed op's problems together, once the program has ended.
    if problem.op in registry.announced() if policy.job else next(ladder).match not in MISSES:
        return None
    timed = callbacks.tune_now(*what)
    tally.add_work(problem.op, "benchmarks", timed)
    reread()  # even if nothing was timed: another process may have tuned it already
    return timed


def _plan_call(op: Op, device: torch.device, args: Sequence[Any]) -> Planned:
    """A call in float32 has a plan for each setting of TF32."""

    def plan_again(args: Sequence[Any]) -> Code:
        with lock:
            return _plan(op, op.problem(args), device, args).code

    problem = op.problem(args)
    planned = _plan(op, problem, device, args)
    if tf32.matters(problem):
        return replace(planned, code=tf32.watching(planned.code, plan_again))
    return planned


def _plan(op: Op, problem: Problem, device: torch.device, args: Sequence[Any]) -> Planned:
    target = devices.target_of(device)
    if tune_if_asked(problem, target, _legal_offers(op, problem, target), [problem], device) is not None:
        _drop_choices()
    if target not in _greeted and target.device != "cpu" and op.name in registry.announced():
        _greet(target)

    def load(candidate: Candidate) -> Code:
        plan = op.plan(candidate, problem, target, args)
        for slot in map(op.parameters.index, op.mutates):  # so that autograd notices a saved tensor that has changed
            plan = plan if args[slot] is None else plan.then(torch.autograd.graph.increment_version, slot)
        return generate(plan, device)

    offer, code = serve(problem, target, _vetted_offers(op, problem, target, device), load)
    calls = Tally({Call.of(problem, offer): 1})
    return Planned(code.counted(calls), op.backends[offer.candidate.backend].is_reference, calls)


def _legal_offers(op: Op, problem: Problem, target: Target) -> Iterator[Offer]:
    return _as_settings_allow(databases().legal_offers, op, problem, target)


def _vetted_offers(op: Op, problem: Problem, target: Target, device: torch.device) -> Iterator[Offer]:
    def own(candidate: Candidate) -> Candidate | None:
        backend = op.backends.get(candidate.backend)
        return candidate if backend and (backend.heuristic or candidate in backend.configs_on(target.maker)) else None

    def evidence(catalog: Catalog) -> Evidence:
        fallible = [name for name, backend in op.backends.items() if not backend.is_reference]
        return vetting.evidence_of(problem, Viewpoint(target, op.is_current), catalog, own, fallible)

    def defaults() -> list[Candidate]:
        if settings.policy().batch_invariant:
            return [op.batch_invariant(problem, target)]
        default = op.default(problem, target)
        others = databases().ladder(problem, target).least_suspect(op.candidates(problem, target), problem)
        return [default, *others] if default else []

    def spare() -> Iterator[Offer]:
        yield from (Offer(candidate, "default") for candidate in defaults())

    check = partial(callbacks.check_now, problem, device)
    return vetting_of(problem, evidence, defaults, check).vetted(_legal_offers(op, problem, target), spare())


def _greet(target: Target) -> None:
    """Say, once, that a GPU has no rows of its own."""
    policy = settings.policy()
    _greeted.add(target)
    is_quiet = policy.disabled or policy.batch_invariant or policy.tunes or policy.recording
    if not is_quiet and not any(same_gpu(stored, target) for stored in databases().stored_targets()):
        log.warning("%s has not been tuned, so each op takes a safe choice. Run: tunedb tune --budget 5m", target.gpu)


def _signature(arg: Any) -> Any:
    if isinstance(arg, torch.Tensor):
        return arg.shape, arg.stride(), arg.dtype, arg.device, arg.data_ptr() % ALIGNMENT
    return tuple(arg) if isinstance(arg, list) else arg


def _device_of(op: Op, args: Sequence[Any]) -> torch.device:
    found = [arg.device for arg in args if isinstance(arg, torch.Tensor)]
    if len(set(found)) > 1:
        raise UsageError(f"{op.name} needs its tensors on one device, but they are on {', '.join(map(str, found))}")
    return found[0]


def _after_fork() -> None:
    """A child must not use its parent's SQLite connections, or a lock that one of its threads held."""
    global lock
    lock = threading.RLock()
    reread()


os.register_at_fork(after_in_child=_after_fork)
graphs.count_replays()
