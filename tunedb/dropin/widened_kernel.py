"""A kernel that has rows beyond its author's choice, or is to get them: what each of its launches runs."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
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
from .widened_tuning import Author, Tuner, is_capturing
from .widening.arguments import Leaf, bound_by, circumstances
from .widening.call import Settled, WidenedCall, is_same, widened_call
from .widening.problems import Problems
from .widening.space import config_of

log = logging.getLogger("tunedb")

Bare = Callable[[Sequence[Any], Keywords, Any], Any]  # launches the kernel with all its keywords, on a grid of numbers

# For a check while serving, a call's arguments take at most so many bytes, and so small a part of the free memory.
MOST_CHECKED_BYTES, ROOM = 1 << 30, 8


def has_widened_rows(name: str) -> bool:
    """Whether any kernel of that name has."""
    catalog = serving.databases()
    return any(is_widened(spec.sizes) for spec in filter(None, map(catalog.known_spec, catalog.kernels_called(name))))


class _Choice(NamedTuple):
    """For one problem."""

    launch: Bare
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
    """The launches for which Triton would pick one binary. `read` gives a launch's aliases, and its integers."""

    read: Callable[[Keywords], tuple[object, tuple[int, ...]]]
    integers: frozenset[str]  # the expressions that it reads
    by_sizes: dict[object, _Entry]
    untuned: dict[object, _Entry]  # by bucket


class WidenedKernel:
    """It lies under the choice among an author's list, and so takes the config of that as the program's own."""

    def __init__(self, launcher: Launcher, identity: Identity, author: Author) -> None:
        self._launcher, self._bare, self._author = launcher, Launcher(launcher.kernel), author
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
        listed, kernel, variants = self._launcher.prepare(index, config), self._launcher.kernel, self._variants
        owner, is_watched, knobs = self._author.owner, triton_adapter.is_watched, config.all_kwargs()
        own = partial(_launch_with, self._bare.prepare(index, config_of({})))

        def slowly(launch: Settled, grid: Any, key: object) -> Any:
            with serving.lock, triton_adapter.own_launches:
                return self._choose_and_launch(index, config, own, launch, grid, key)

        def without_a_binder(args: Sequence[Any], keywords: Keywords, grid: Any, warmup: bool) -> Any:
            if warmup:
                return listed(args, keywords, grid, warmup)
            completed = self._launcher.completed(args, dict(**keywords, **knobs), grid, False, config.pre_hook)
            try:
                bound = bound_by(self._problems.signature, args, completed)
            except TypeError:  # the call is at fault, and Triton says how
                return own(args, completed, grid)
            programs = grid(bound) if callable(grid) else grid
            return slowly(Settled(args, keywords, completed, tuple(programs)), grid, None)

        if not triton_adapter.has_binder(kernel):
            return without_a_binder
        bind, stream, prefix = self._launcher.binder(index, config), devices.raw_stream(), _identify(index, config)

        def launch(args: Sequence[Any], keywords: Keywords, grid: Any, warmup: bool) -> Any:
            if warmup:
                return listed(args, keywords, grid, warmup)
            bound, specialisation, completed = bind(args, keywords, grid)
            programs, entry = grid(bound) if callable(grid) else grid, None
            if (variant := variants.get(key := (prefix, specialisation))) is not None:
                aliases, integers = variant.read(bound)
                sizes = (*integers, *programs)
                entry = variant.by_sizes.get((aliases, sizes)) or variant.untuned.get((aliases, _bucket(sizes)))
            if entry is None:
                settled = Settled(args, keywords, completed or dict(**keywords, **knobs), tuple(programs))
                return slowly(settled, grid, key)
            start, fixed, compiled, (general, owner.best_config, count, _, _) = entry
            if start is None or is_watched(kernel):
                launched = general(args, completed or dict(**keywords, **knobs), programs)
                compiled = compiled or launched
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

        def call_of(args: Sequence[Any], keywords: Keywords, programs: Any) -> WidenedCall:
            completed = self._launcher.completed(args, keywords | config.all_kwargs(), programs, False, None)
            return self._call(config, Settled(args, keywords, completed, tuple(programs)), programs)

        with serving.lock:
            serving.catch_up()
            return traced_options(call_of, args, keywords, grid, index, self._tuner.is_active)

    def _call(self, config: Any, launch: Settled, grid: Any) -> WidenedCall:
        listing = self._author.listing(launch.args, dict(launch.given), grid)
        return widened_call(self._problems, self._bare, launch, config, self._author.checking, listing)

    def _choose_and_launch(self, index: int, config: Any, own: Bare, launch: Settled, grid: Any, key: object) -> Any:
        bare = launch.args, launch.keywords, launch.programs
        try:
            call = self._call(config, launch, grid)
        except Exception as error:
            compiled = own(*bare)
            self._tuner.leave(f"its launch cannot be described ({type(error).__name__}: {error})")
            return compiled
        serving.catch_up()
        self._tuner.before(call, index, (launch.args, dict(launch.given), grid))
        place, is_lasting = (_identify(index, config), call.problem), True
        if choice := self._choices.get(place):
            try:
                self._author.owner.best_config = choice.config
                compiled = self._tuner.timed(call, index, partial(choice.launch, *bare))
            except triton_adapter.UNFIT:  # as another binary, for another kind of seed
                choice = None
        if choice is None:
            choice, compiled = self._first_launch(call, index, config, own, bare)
            # Inside a capture nothing could be checked, and a locked file may have rows.
            was_unchecked = choice.is_own and is_capturing(index) and bool(call.stored_for(index).tunings)
            is_lasting = not (serving.is_provisional() or was_unchecked)
        choice.tally()
        if is_lasting:
            _put(self._choices, place, choice)
        if key is None or compiled is None:
            return compiled
        entry = self._entry(call, index, choice, compiled)
        if is_lasting and not self._tuner.wants_next(call, index):
            self._remember(call, index, key, entry, launch)
        return entry.compiled or compiled

    def _first_launch(
        self, call: WidenedCall, index: int, config: Any, own: Bare, bare: Sequence[Any]
    ) -> tuple[_Choice, Any]:
        def use(candidate: Candidate) -> tuple[Bare, Any, Any]:
            launch, best = own, config
            if candidate != call.own:
                launch, best = self._instead(call, index, candidate, own, config), call.configs.written[candidate]
            self._author.owner.best_config = best
            return launch, best, self._tuner.timed(call, index, partial(launch, *bare))

        target, offers = devices.target_at(index), self._offers(call, index)
        offer, (launch, best, compiled) = serving.serve(call.problem, target, offers, use, triton_adapter.UNFIT)
        count = self._tuner.counting(call, index, serving.counter(call.problem, offer))
        is_own = offer.candidate == call.own
        return _Choice(launch, best, count, is_own, is_own or not call.changes_constants(offer.candidate)), compiled

    def _instead(self, call: WidenedCall, index: int, candidate: Candidate, own: Bare, config: Any) -> Bare:
        """The launch of another config. One that changes constants gives way wherever it was not checked.

        A factor of zero, or tensors that lie apart, may have hidden that its blocks overlap.
        """
        ours, theirs = call.configs[call.own].all_kwargs(), call.configs[candidate].all_kwargs()
        changes = {n: v for n, v in theirs.items() if n in LAUNCH_OPTIONS or not is_same(v, ours.get(n, ...))}
        prepared, programs = self._bare.prepare(index, config_of(changes)), call.grids[candidate]

        def launch(args: Sequence[Any], keywords: Keywords, _: Any) -> Any:
            kept = {n: v for n, v in keywords.items() if n not in changes and n not in LAUNCH_OPTIONS}
            return prepared(args, kept, programs, False)

        if not call.changes_constants(candidate):
            return launch
        checked = call.stored_for(index).circumstances(candidate)
        signature, owner, keyed = self._problems.signature, self._author.owner, {leaf.name for leaf in call.integers}

        def guarded(args: Sequence[Any], keywords: Keywords, grid: Any) -> Any:
            if circumstances(signature, args, keywords, keyed) == checked:
                with suppress(*triton_adapter.UNFIT):
                    return launch(args, keywords, grid)
            owner.best_config = config
            return own(args, keywords, grid)

        return guarded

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
        """A kernel with a list returns whichever binary ran, as its `best_config` says."""
        if not choice.keeps_arguments and self._author.has_list:
            return _Entry(None, (), None, choice)
        reported = compiled
        if not choice.is_own:
            reported = _Reported(compiled, call.own_binary(devices.target_at(index)), index)
        if not choice.keeps_arguments:
            return _Entry(None, (), reported, choice)
        loaded = triton_adapter.loaded(compiled)
        return _Entry(loaded.launch, loaded.fixed, reported, choice)

    def _remember(self, call: WidenedCall, index: int, key: object, entry: _Entry, launch: Settled) -> None:
        """One binary may have more sizes in a later call: a launch in place can be one that is not portable."""
        variant, counted = self._variants.get(key), frozenset(map(_expression, call.integers))
        if variant is None or not counted <= variant.integers:
            if variant:
                counted |= variant.integers
            variant = _Variant(_reader(tuple(map(_expression, call.tensors)), counted), counted, {}, {})
            _put(self._variants, key, variant)
        aliases, integers = variant.read(bound_by(self._problems.signature, launch.args, launch.keywords))
        sizes = (*integers, *call.programs)
        if self._tuner.is_active or call.stored_for(index).tunings:
            _put(variant.by_sizes, (aliases, sizes), entry)
        else:
            _put(variant.untuned, (aliases, _bucket(sizes)), entry)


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


def _can_check(call: WidenedCall, index: int) -> bool:
    size = sum(len(region.content) for region in regions(tensors_of(call.arguments).values()))
    if size > MOST_CHECKED_BYTES or is_capturing(index):
        return False
    return index < 0 or ROOM * size <= torch.accelerator.get_memory_info(index)[0]


def _identify(index: int, config: Any) -> tuple[object, ...]:
    return index, repr(config.all_kwargs()), config.pre_hook


def _launch_with(launch: Launch, args: Sequence[Any], keywords: Keywords, grid: Any) -> Any:
    return launch(args, keywords, grid, False)


def _bucket(sizes: Sequence[int]) -> tuple[int, ...]:
    """As `bucket`, but quicker, and for any integers."""
    return tuple([(int(size) - 1).bit_length() if size > 0 else size - 1 for size in sizes])


def _expression(leaf: Leaf) -> str:
    return f"bound[{leaf.parameter!r}]{leaf.path}{'.base' if leaf.is_described else ''}"


@lru_cache(maxsize=1024)
def _reader(tensors: tuple[str, ...], integers: frozenset[str]) -> Callable[..., Any]:
    text = f"""def read(bound):
    starts = [{", ".join(f"{tensor}.data_ptr()" for tensor in tensors)}]
    aliases = None if len({{*starts}}) == {len(tensors)} else (*map(starts.index, starts),)
    return aliases, ({"".join(f"{integer}, " for integer in sorted(integers))})"""
    return define(text, "read", {})


def _put(table: dict[Any, Any], key: object, value: object) -> None:
    if len(table) >= serving.MAX_PLANS:
        del table[next(iter(table))]
    table[key] = value
