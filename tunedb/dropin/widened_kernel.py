"""A kernel that has rows beyond its author's choice, or is to get them: what each of its launches runs."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch

from ..core import callbacks, settings
from ..core.kernel_names import LAUNCH_OPTIONS, is_widened
from ..core.records import Candidate
from ..lookup.offers import Offer
from ..lookup.widened import MOST_POINTS, adds_to, spans
from ..predict.timings import Sizes
from ..runtime import devices, serving, triton_adapter
from ..runtime.codegen import define
from ..runtime.triton_adapter import Binary
from ..runtime.vetting import Evidence, Question, Verdict, seen_wrong
from .identity import Identity
from .launcher import Keywords, Launch, Launcher
from .tensors import regions, tensors_of
from .widened_tracing import traced_options
from .widened_tuning import Author, Tuner
from .widening.call import Grids, WidenedCall, widened_call
from .widening.problems import Problems

log = logging.getLogger("tunedb")

# For a check while serving, a call's arguments take at most so many bytes, and so small a part of the free memory.
MOST_CHECKED_BYTES, ROOM = 1 << 30, 8


def has_widened_rows(name: str) -> bool:
    """Whether any kernel of that name has."""
    catalog = serving.databases()
    return any(is_widened(spec.sizes) for spec in filter(None, map(catalog.known_spec, catalog.kernels_called(name))))


class _Choice(NamedTuple):
    """For one problem."""

    launch: Launch
    config: Any
    tally: Callable[[], None]
    is_own: bool
    keeps_arguments: bool  # whether its binary takes the very arguments and grid of the program's own launch


class _Entry(NamedTuple):
    """For one binary of the program's, at one size. With no `start`, the choice's own `launch` runs."""

    start: Callable[..., None] | None
    fixed: Sequence[Any]
    compiled: Any
    choice: _Choice


class _Variant(NamedTuple):
    """The launches for which Triton would pick one binary."""

    integers: Callable[[Keywords], tuple[int, ...]]
    by_sizes: dict[tuple[Any, ...], _Entry]
    untuned: dict[tuple[int, ...], _Entry]  # by bucket


class WidenedKernel:
    """It lies under the choice among an author's list, and so takes the config of that as the program's own."""

    def __init__(self, launcher: Launcher, identity: Identity, author: Author) -> None:
        self._launcher, self._author = launcher, author
        self._problems = Problems(identity, launcher.kernel, author.has_list)
        self._variants: dict[object, _Variant] = {}
        self._choices: dict[object, _Choice] = {}
        self._passed: dict[object, list[Sizes]] = defaultdict(list)  # where this process has checked a config
        self._checks: Counter[object] = Counter()  # by bucket
        self._tuner = Tuner(identity.function.__name__, author, self._forget, self._variants.clear)
        serving.remember_to_forget(self)

    def clear(self) -> None:
        self._tuner.clear()
        self._forget()

    def _forget(self) -> None:
        self._variants.clear()
        self._choices.clear()

    def prepare(self, index: int, config: Any) -> Launch:
        """As `Launcher.prepare`. A warm-up gives the author's binary, which its caller may launch at any size."""
        own, kernel, variants = self._launcher.prepare(index, config), self._launcher.kernel, self._variants
        owner, is_watched = self._author.owner, triton_adapter.is_watched

        def slowly(args: Sequence[Any], keywords: Keywords, grid: Any, warmup: bool, key: object = None) -> Any:
            if warmup:
                return own(args, keywords, grid, warmup)
            with serving.lock, triton_adapter.own_launches:
                return self._choose_and_launch(index, config, own, args, keywords, grid, key)

        if not triton_adapter.has_binder(kernel):
            return slowly
        bind, stream, prefix = self._launcher.binder(index, config), devices.raw_stream(), _identify(index, config)

        def launch(args: Sequence[Any], keywords: Keywords, grid: Any, warmup: bool) -> Any:
            if warmup:
                return own(args, keywords, grid, warmup)
            bound, specialisation, _ = bind(args, keywords, grid)
            if (variant := variants.get(key := (prefix, specialisation))) is None:
                return slowly(args, keywords, grid, False, key)
            programs = grid(bound) if callable(grid) else grid
            sizes = (*variant.integers(bound), *programs)
            if (entry := variant.by_sizes.get(sizes) or variant.untuned.get(_bucket(sizes))) is None:
                return slowly(args, keywords, grid, False, key)
            start, fixed, compiled, (general, owner.best_config, count, _, _) = entry
            if start is None or is_watched(kernel):
                general(args, keywords, grid, False)
            else:
                x, axes = programs[0], len(programs)
                y, z = programs[1] if axes > 1 else 1, programs[2] if axes > 2 else 1
                start(x, y, z, stream(index), *fixed, *bound.values())
            count()
            return compiled

        return launch

    def traced(
        self, index: int, config: Any, args: Sequence[Any], keywords: Mapping[str, Any], grid: Sequence[Any]
    ) -> dict[str, Any]:
        """For a tracer: the launch options that the graph should have in place of this config's."""
        with serving.lock:
            serving.catch_up()
            return traced_options(partial(self._call, config), args, keywords, grid, index, self._tuner.is_active)

    def _call(self, config: Any, args: Sequence[Any], keywords: Keywords, grid: Any) -> WidenedCall:
        listing, checking = self._author.listing(args, keywords, grid), self._author.checking
        return widened_call(self._problems, self._launcher, (args, keywords), config, Grids(grid), checking, listing)

    def _choose_and_launch(
        self, index: int, config: Any, own: Launch, args: Sequence[Any], keywords: Keywords, grid: Any, key: object
    ) -> Any:
        try:
            call = self._call(config, args, keywords, grid)
        except Exception as error:  # if the call is at fault, Triton says how
            compiled = own(args, keywords, grid, False)
            self._tuner.leave(f"its launch cannot be described ({type(error).__name__}: {error})")
            return compiled
        serving.catch_up()
        self._tuner.before(call, index)
        place, is_lasting = (_identify(index, config), call.problem), True
        if choice := self._choices.get(place):
            try:
                compiled = self._tuner.timed(call, index, partial(choice.launch, args, keywords, grid, False))
            except triton_adapter.UNFIT:  # as another binary, for another kind of seed
                choice = None
        if choice is None:
            choice, compiled = self._first_launch(call, index, config, own, (args, keywords, grid, False))
            # Inside a capture nothing could be checked, and a locked file may have rows.
            was_unchecked = choice.is_own and _is_capturing(index) and _has_rows(call, index)
            is_lasting = not (serving.is_provisional() or was_unchecked)
        self._author.owner.best_config = choice.config
        choice.tally()
        if is_lasting:
            _put(self._choices, place, choice)
        if key is None or compiled is None:
            return compiled
        entry = self._entry(call, index, choice, compiled)
        if is_lasting and not self._tuner.wants_next(call, index):
            self._remember(call, index, key, entry)
        return entry.compiled

    def _first_launch(
        self, call: WidenedCall, index: int, config: Any, own: Launch, launch_args: Sequence[Any]
    ) -> tuple[_Choice, Any]:
        def use(candidate: Candidate) -> tuple[Launch, Any]:
            launch = own
            if candidate != call.own:
                launch = partial(_without_options, self._launcher.prepare(index, call.configs[candidate]))
            return launch, self._tuner.timed(call, index, partial(launch, *launch_args))

        target, offers = devices.target_at(index), self._offers(call, index)
        offer, (launch, compiled) = serving.serve(call.problem, target, offers, use, triton_adapter.UNFIT)
        count = self._tuner.counting(call, index, serving.counter(call.problem, offer))
        if offer.candidate == call.own:
            return _Choice(own, config, count, True, True), compiled
        keeps_arguments = not call.changes_constants(offer.candidate)
        return _Choice(launch, call.configs[offer.candidate], count, False, keeps_arguments), compiled

    def _offers(self, call: WidenedCall, index: int) -> Iterator[Offer]:
        for offer in call.offers(devices.target_at(index), serving.databases()):
            if offer.match == "default" and (nearby := self._checked_now(call, index)):
                yield nearby
            yield offer

    def _checked_now(self, call: WidenedCall, index: int) -> Offer | None:
        """What won elsewhere in the bucket, if it gives the results of the program's own launch on copies of this call.

        Not for a kernel with a list, whose author may have left the config out because it does harm at some size.
        """
        policy, target, catalog = settings.policy(), devices.target_at(index), serving.databases()
        if self._author.has_list or not policy.interpolates or policy.batch_invariant or catalog.is_blind:
            return None
        checked, ladder = call.checked(target, catalog), catalog.ladder(call.problem, target, call.op)
        if checked.here or not (promising := checked.promising()):
            return None
        suspects = call.suspects(target, catalog)
        usable = (c for c in promising if c not in suspects and c in call.configs)
        if (candidate := next((c for c in usable if not ladder.is_banned([c], call.problem)), None)) is None:
            return None
        offer, place = checked.offer(candidate, checked.tunings), call.bucket(index)
        passed = self._passed[place, candidate]
        points = [*checked.points(candidate), *passed]
        if spans(points, checked.sizes):
            return offer
        if not (self._checks[place] < MOST_POINTS and adds_to(points, checked.sizes, True) and _can_check(call, index)):
            return None
        self._checks[place] += 1
        question = Question([offer], Evidence({}, {}, (), (), False, False), [call.own])
        verdict: Verdict = callbacks.check_now(call, devices.device_at(index), question)
        if verdict.wrong:
            log.warning("%s: %s is not used: %s", call.problem, candidate, verdict.wrong[candidate])
            seen_wrong[call.problem.op].update(verdict.wrong)
            self._forget()
        if candidate not in verdict.passed:
            return None
        passed.append(checked.sizes)
        return offer

    def _entry(self, call: WidenedCall, index: int, choice: _Choice, compiled: Any) -> _Entry:
        start, fixed, *_ = triton_adapter.loaded(compiled) if choice.keeps_arguments else (None, ())
        if not choice.is_own and (choice.keeps_arguments or not self._author.has_list):
            compiled = _Reported(compiled, call.own_binary(devices.target_at(index)), index)
        return _Entry(start, fixed, compiled, choice)

    def _remember(self, call: WidenedCall, index: int, key: object, entry: _Entry) -> None:
        if key not in self._variants:
            _put(self._variants, key, _Variant(_getter(tuple((i.parameter, i.path) for i in call.integers)), {}, {}))
        variant, sizes = self._variants[key], (*(leaf.value for leaf in call.integers), *call.programs)
        if self._tuner.is_active or _has_rows(call, index):
            _put(variant.by_sizes, sizes, entry)
        else:
            _put(variant.untuned, _bucket(sizes), entry)


class _Reported:
    """The kernel that ran, as a launch returns it. Some libraries keep that, and launch it themselves at any size.

    So all that launches it leads to the author's binary.
    """

    def __init__(self, compiled: Any, own: Binary, index: int) -> None:
        self._compiled, self._own, self._index = compiled, own, index

    def __getattr__(self, name: str) -> Any:
        launches = name in ("run", "function", "module", "packed_metadata", "launch_metadata")
        return getattr(self._own.load(self._index).compiled if launches else self._compiled, name)

    def __getitem__(self, grid: Any) -> Any:
        return self._own.load(self._index).compiled[grid]


def _has_rows(call: WidenedCall, index: int) -> bool:
    """In its bucket."""
    return bool(call.checked(devices.target_at(index), serving.databases()).tunings)


def _can_check(call: WidenedCall, index: int) -> bool:
    size = sum(len(region.content) for region in regions(tensors_of(call.arguments).values()))
    if size > MOST_CHECKED_BYTES or _is_capturing(index):
        return False
    return index < 0 or ROOM * size <= torch.accelerator.get_memory_info(index)[0]


def _is_capturing(index: int) -> bool:
    return index >= 0 and devices.is_capturing()


def _identify(index: int, config: Any) -> tuple[object, ...]:
    return index, repr(config.all_kwargs()), config.pre_hook


def _without_options(launch: Launch, args: Sequence[Any], keywords: Keywords, grid: Any, warmup: bool) -> Any:
    return launch(args, {name: value for name, value in keywords.items() if name not in LAUNCH_OPTIONS}, grid, warmup)


def _bucket(sizes: Sequence[int]) -> tuple[int, ...]:
    """As `bucket`, but quicker, and for any integers."""
    return tuple([(int(size) - 1).bit_length() if size > 0 else size - 1 for size in sizes])


@lru_cache(maxsize=1024)
def _getter(places: tuple[tuple[str, str], ...]) -> Callable[..., Any]:
    items = "".join(f"bound[{parameter!r}]{path}, " for parameter, path in places)
    return define(f"def integers(bound):\n    return ({items})", "integers", {})


def _put(table: dict[Any, Any], key: object, value: object) -> None:
    if len(table) >= serving.MAX_PLANS:
        del table[next(iter(table))]
    table[key] = value
