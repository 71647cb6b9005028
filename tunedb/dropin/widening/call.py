"""A kernel's call whose default is the program's own launch, and whose other configs its author did not choose."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ...core import settings
from ...core.kernel_names import LAUNCH_OPTIONS
from ...core.records import Candidate, Problem, Target
from ...lookup.buckets import sizes_of
from ...lookup.catalog import Catalog
from ...lookup.offers import Offer
from ...lookup.rejections import HARMFUL, UNSAFE, Viewpoint
from ...lookup.widened import Checked, adds_to, bucket, changes_only_options, has_spans
from ...runtime import devices, serving, triton_adapter
from ...runtime.triton_adapter import Binary
from ...runtime.vetting import seen_wrong
from ..call import Checking, KernelCall
from ..identity import candidates_of, is_constant
from ..launcher import Launcher
from .arguments import Leaf, circumstances
from .problems import Launched, Problems
from .space import DEFAULT_WARPS, Space, config_of, maker_of, with_options
from .usage import Usage

WINNERS = 3  # of a bucket's search, which are checked at its other sizes
_FINAL_OPTIONS = "launch_cooperative_grid", "ir_override"  # with which no other may change


class Listing(NamedTuple):
    """What an autotuned kernel's list adds: new combinations of its values, and which configs its pruning keeps.

    `completed` gives a combination's keywords once the heuristics have run, and its grid.
    """

    combinations: Callable[[], Mapping[Candidate, Any]] = dict
    kept: Callable[[Mapping[Candidate, Any]], Collection[Candidate]] = list
    completed: Callable[[Candidate, Any], tuple[Mapping[str, Any], Any]] | None = None


class Settled(NamedTuple):
    """A launch whose hook, heuristics and grid have each run, once. None of them sees the program's tensors again."""

    args: Sequence[Any]
    given: Mapping[str, Any]  # the program's keywords
    keywords: dict[str, Any]  # with those of the config and the heuristics
    programs: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class WidenedCall(KernelCall):
    configs: Space
    usage: Usage
    integers: Sequence[Leaf]  # those whose values are in the problem
    tensors: Sequence[Leaf]
    programs: Sequence[int]  # its grid, with as many axes as the program gave
    refusal: str  # why nothing else may be tried, if that is so
    only: Sequence[Candidate] | None = None  # where it is not searched, but checks what won at another size
    is_outgrown: bool = False  # whether its stored rows were timed on far less work

    @property
    def own(self) -> Candidate:
        return self.configs.own

    @property
    def has_work(self) -> bool:
        return all(self.programs)

    @property
    def own_keywords(self) -> dict[str, Any]:
        return {**self.keywords, **self.configs[self.own].all_kwargs()}

    def changes_constants(self, candidate: Candidate) -> bool:
        """Whether the kernel can tell it from the program's own launch by its arguments."""
        is_told = any(name in self.launcher.kernel.arg_names for name in LAUNCH_OPTIONS)
        return is_told or not changes_only_options(candidate, self.own)

    def bucket(self, index: int) -> tuple[object, ...]:
        """On the device with this number."""
        return index, self.problem.op, self.problem.traits, bucket(sizes_of(self.problem))

    def circumstances(self) -> str:
        signature = inspect.signature(self.identity.function)
        return circumstances(signature, self.args, self.own_keywords, [leaf.name for leaf in self.integers])

    def own_binary(self, target: Target) -> Binary:
        return triton_adapter.specialise(self.launcher.kernel, target.arch or "", self.args, self.own_keywords)[0]

    def candidates(self, target: Target) -> list[Candidate]:
        if self.only is not None:
            return [*dict.fromkeys([self.own, *(c for c in self.only if c in self.configs)])]
        return [self.own, *self.neighbours(self.own, target)]

    def neighbours(self, candidate: Candidate, target: Target) -> list[Candidate]:
        if self.only is not None:
            return []
        return self.configs.neighbours(candidate, maker_of(target), self.usage)

    def reachable(self, target: Target) -> list[Candidate]:
        return self.configs.whole(maker_of(target)) if self.only is None else self.candidates(target)

    def checked(self, target: Target, catalog: Catalog) -> Checked:
        return catalog.ladder(self.problem, target, self.op).checked(self.problem)

    def stored_for(self, index: int) -> Checked:
        """In the databases that serve this process, for the device with this number."""
        return self.checked(devices.target_at(index), serving.databases())

    def suspects(self, target: Target, catalog: Catalog) -> set[Candidate]:
        """Those that were wrong or did harm, at any size and on any GPU."""
        stored = catalog.rejections.anywhere(self.problem.op, Viewpoint(target, self.op.is_current), UNSAFE)
        return {*stored, *seen_wrong[self.problem.op]}

    def harmful(self, target: Target, catalog: Catalog) -> Collection[Candidate]:
        """Those that crashed or hung at any size. Trying one at each other size would cost a restart each time."""
        return catalog.rejections.anywhere(self.problem.op, Viewpoint(target, self.op.is_current), HARMFUL).keys()

    def part_in(self, checked: Checked, since: str) -> "WidenedCall | Problem":
        """What it adds to its bucket: a search, or a check of the winners. Or else the problem that stands for it."""
        searched = checked.searched(since)
        if self.is_outgrown or not searched or searched[0].sizes == checked.sizes:
            return self
        if checked.here in searched:
            return self.problem
        winners = checked.winners(searched[0])[:WINNERS]
        may_span = has_spans(self.op.spec) and all(changes_only_options(winner, self.own) for winner in winners[:1])
        if winners and adds_to([tuning.sizes for tuning in searched], checked.sizes, may_span):
            return replace(self, only=winners)
        return searched[0].problem

    def offers(self, target: Target, catalog: Catalog) -> Iterator[Offer]:
        """Only what was checked for these sizes, even if it is pinned; and then the program's own launch.

        A config that was wrong anywhere serves only the very sizes that it passed on, and only if those are all.
        """
        if not (settings.policy().batch_invariant or catalog.is_blind):
            ladder, checked = catalog.ladder(self.problem, target, self.op), self.checked(target, catalog)
            suspects = self.suspects(target, catalog) if checked.tunings else set()
            refused = catalog.rejections.at(self.problem, Viewpoint(target, self.op.is_current)) if suspects else {}
            for offer in ladder.offers(self.problem):
                candidate = offer.candidate
                if candidate == self.own:
                    yield offer
                    break
                is_suspect = candidate in suspects
                if offer.match == "default" or candidate in refused or (is_suspect and self.usage.loads_bounds):
                    continue
                if checked.vouches_for(candidate, may_span=not is_suspect) and candidate in self.configs:
                    yield offer
        yield Offer(self.own, "default")


def widened_call(
    problems: Problems,
    launcher: Launcher,
    launch: Settled,
    config: Any,
    checking: Callable[[str], Checking],
    listing: Listing,
    own: Candidate | None = None,
) -> WidenedCall:
    """`launcher` is the bare kernel's. `config` is its list's choice, or sets nothing. `checking` takes the op's name.

    A recorded config has what the heuristics gave among its knobs, so it comes with its `own` candidate.
    """
    args, given, completed, programs = launch
    keywords = {n: v for n, v in given.items() if n not in LAUNCH_OPTIONS and completed[n] is v}
    if options := {name: value for name, value in given.items() if name in LAUNCH_OPTIONS}:
        config = config_of(config.all_kwargs() | options)
    knobs = config.all_kwargs()
    own = own or next(iter(candidates_of([config])))
    own = with_options(own, {"num_warps": own.config.get("num_warps", DEFAULT_WARPS)})
    ours = Launched.of(problems.signature, args, completed, programs)
    op, problem, usage, integers, tensors = problems.describe(ours)
    refusal, grids = _refusal(usage, ours), {own: programs}

    def whole(values: Mapping[str, Any]) -> Any:
        return config_of({name: value for name, value in values.items() if name not in keywords})

    def admit(candidate: Candidate, other: Any) -> Any:
        """The author's own functions see the config, and may refuse it by raising."""
        with suppress(Exception):
            if not refusal and listing.kept({candidate: other}):
                make = with_other_options if changes_only_options(candidate, own) else combined
                return make(candidate, other)
        return None

    def with_other_options(candidate: Candidate, other: Any) -> Any:
        """Its constants and its grid stay those of the program's launch, whatever the heuristics would make of it."""
        theirs, grids[candidate] = other.all_kwargs(), programs
        return whole(completed | {n: theirs.get(n) for n in LAUNCH_OPTIONS if theirs.get(n) != knobs.get(n)})

    def combined(candidate: Candidate, other: Any) -> Any:
        if usage.loads_bounds or listing.completed is None:
            return None
        values, grid = listing.completed(candidate, other)
        theirs = Launched.of(problems.signature, args, values, grid)
        changed = (name for name, value in theirs.bound.items() if not is_same(value, ours.bound[name]))
        if not all(is_constant(problems.signature.parameters[name]) for name in changed):
            return None
        grids[candidate] = theirs.grid
        return whole(values) if usage.covers(problems.usage(theirs)) else None

    # An option is left alone where a heuristic sets it, or where it is a parameter that was not given by name.
    fixed = [n for n in LAUNCH_OPTIONS if completed.get(n) != knobs.get(n) or (n in ours.bound and n not in knobs)]
    space = Space(own, config, whole(completed), listing.combinations, admit, fixed)
    common = problems.identity, op, problem, launcher, args, keywords, space, grids
    return WidenedCall(*common, _against_its_own(checking(problem.op)), usage, integers, tensors, programs, refusal)


def is_same(ours: Any, theirs: Any) -> bool:
    return ours is theirs or (type(ours) is type(theirs) and type(ours) in (int, float, str) and ours == theirs)


def _refusal(usage: Usage, launched: Launched) -> str:
    if usage.may_wait:
        return "its programs may wait for each other, which other launch options could keep them from doing"
    if usage.loads_bounds and not usage.is_portable:
        return "its results may depend on how it is launched, and it loads its sizes, so no check would cover them"
    if any(getattr(value, "is_cpu", False) and value.is_pinned() for value in launched.bound.values()):
        return "it is given memory of the host's, of which a copy on the GPU would be far faster"
    return next((f"it is launched with {name}" for name in _FINAL_OPTIONS if launched.options.get(name)), "")


def _against_its_own(checking: Checking) -> Checking:
    """A user may vouch for the configs that an author listed, but not for those that we make up."""
    is_off = checking.overrule and checking.overrule.off
    return checking._replace(reference=None, overrule=None if is_off else checking.overrule)
