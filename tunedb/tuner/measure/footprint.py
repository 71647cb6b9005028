"""What a kernel's config writes, and what it means if two configs write different things."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from .arena import BITS, Arena, differences
from .judge import STEPS, Expectation, over_tolerance, widened

NOISE_LAUNCHES, NOISE_MARGIN = 6, 3  # so many more launches size the noise, and results may differ by so many times it
MAX_NOISE = 1 / 8  # the order of a sum explains no more than this
OTHER_EXTENT = 1 / 16  # where only changed elements can be counted, a smaller difference of counts may be chance
FLIPS = (3, 5, 7, 11, 13)  # none is a multiple of another, so a scaled input of zeros does not match its output

STRAYS = "reads outside its arguments, and gives NaN if that memory holds any"

Launch = Callable[[Callable[[], None]], AbstractContextManager[object]]  # of what to do just before the kernel runs
Kind = Literal["same", "zeros", "shorter", "longer", "layout", "different", "unsteady"]


class Written(NamedTuple):
    """What one config leaves in one tensor. If it also reads the tensor, `extent` has only what changed."""

    content: Tensor
    extent: Tensor
    is_read: bool = True
    noise: float = 0.0  # the largest error between two launches
    strays: bool = False  # whether it has NaN that came from outside the arguments


Footprint = Mapping[str, Written]


class Finding(NamedTuple):
    """How one config's content of a tensor stands to another's. `zeros`: the same, but one leaves zeros unwritten."""

    kind: Kind
    error: float = 0.0
    detail: str = ""
    skips: bool = False  # of `zeros`: whether this config is the one that writes fewer

    @property
    def agrees(self) -> bool:
        return self.kind in ("same", "zeros")


class Observer:
    """Values come from a launch on the arguments as they came. Poison only shows the extent: a config may add into
    what another overwrites. Integers are never poisoned, since they may be locks or indices.
    """

    def __init__(self, arena: Arena, ignored: Collection[str]) -> None:
        self._arena, self._ignored = arena, ignored
        self._floats = [name for name, t in arena.before.items() if t.dtype in STEPS and 0 not in t.stride()]
        self._outputs: set[str] | None = None

    def observe(self, launch: Launch) -> Footprint | None:
        """None if it writes outside its arguments."""
        arena = self._arena
        if self._outputs is None:
            with self._nudged(), launch(lambda: None):
                self._outputs = {*arena.written()}
        with launch(lambda: None):
            if arena.overrun():
                return None
            self._outputs.update(arena.written())
            contents = {n: t.clone() for n, t in arena.after.items() if n in self._outputs and n not in self._ignored}
        footprint = {name: self._probed(launch, name, contents) for name in contents}
        return self._with_noise(launch, self._with_strays(launch, footprint))

    def untouched(self, name: str) -> Written:
        before = self._arena.before[name]
        return Written(before, torch.zeros_like(before, dtype=torch.bool))

    @contextmanager
    def _nudged(self) -> Iterator[None]:
        """`torch.empty` may hand out memory that holds the result. With their last bits flipped, such outputs show."""

        def flip(place: int, name: str) -> None:
            tensor = self._arena.before[name]
            bits = tensor.view(BITS[tensor.element_size()])
            bits.bitwise_xor_(tensor.isfinite().to(bits.dtype).mul_(FLIPS[place % len(FLIPS)]))

        flipped = []
        try:
            for item in enumerate(self._floats):
                flip(*item)
                flipped.append(item)
            yield
        finally:
            for item in reversed(flipped):
                flip(*item)

    def _probed(self, launch: Launch, name: str, contents: Mapping[str, Tensor]) -> Written:
        after, content, changed = self._arena.after, contents[name], list[Tensor]()
        if name not in self._floats:
            return Written(content, differences(content, self._arena.before[name]))

        def poison() -> None:  # after the hooks, which may zero it
            changed.append(differences(content, after[name]))
            after[name].fill_(torch.nan)

        with launch(poison):
            poisoned = after[name].isnan()
            spread = [
                (after[n].isnan() & ~contents[n].isnan()).any() for n in contents if n != name and n in self._floats
            ]
            is_read = torch.stack([(poisoned & changed[0] & ~content.isnan()).any(), *spread]).any()
            return Written(content, changed[0] | ~poisoned, bool(is_read))

    def _with_strays(self, launch: Launch, footprint: dict[str, Written]) -> dict[str, Written]:
        """The guard bands hold NaN. An unmasked load brings that into a sum, even if it is multiplied by zero."""
        lost = {name: written.content.isnan() for name, written in footprint.items() if name in self._floats}
        if not any(places.any() for places in lost.values()):
            return footprint
        with launch(self._arena.clear_guards):
            healed = [name for name, places in lost.items() if (places & ~self._arena.after[name].isnan()).any()]
        return footprint | {name: footprint[name]._replace(strays=True) for name in healed}

    def _with_noise(self, launch: Launch, footprint: dict[str, Written]) -> Footprint:
        for _ in range(NOISE_LAUNCHES if footprint else 0):
            with launch(lambda: None):
                for name, written in footprint.items():
                    if differences(again := self._arena.after[name], written.content).any():
                        noise = Expectation(written.content, 0, written.extent).errors(again).max().item()
                        footprint[name] = written._replace(noise=max(noise, written.noise))
            if not any(written.noise for written in footprint.values()):
                break
        return footprint


def noisy_limit(tolerance: float, ours: Written, theirs: Written) -> float:
    """Noise excuses a config that adds into the tensor, or any if both have some. Otherwise it shows a race."""
    excused = [a.noise for a, b in ((ours, theirs), (theirs, ours)) if (a.is_read or b.noise) and a.noise <= MAX_NOISE]
    return tolerance + NOISE_MARGIN * max(excused, default=0.0)


def compare(ours: Written, theirs: Written, limit: float, is_elementwise: bool) -> Finding:
    """An `is_elementwise` output has the shape of an input, so it holds no partial sums."""
    if ours.strays != theirs.strays:  # as with a dropped tail, no majority makes that right
        who = "it" if ours.strays else "the config that it is compared with"
        return Finding("shorter" if ours.strays else "longer", detail=f"{who} {STRAYS}")
    if ours.noise > limit:
        return Finding("unsteady", ours.noise, f"it differs by {ours.noise:.3g} from launch to launch")
    if theirs.noise > limit:
        return Finding("different", theirs.noise, "the config that it is compared with differs from launch to launch")
    same_extent = torch.equal(ours.extent, theirs.extent)
    if same_extent and not differences(ours.content, theirs.content).any():
        return Finding("same")
    errors = Expectation(theirs.content, limit, theirs.extent).errors(ours.content)
    wrong, error = errors > limit, errors.masked_fill_(~(ours.extent & theirs.extent), 0).max().item()
    lacking, extra = _left_out(ours, theirs, wrong), _left_out(theirs, ours, wrong)
    counts = int(ours.extent.count_nonzero()), int(theirs.extent.count_nonzero())
    extents = f"it writes {counts[0]} elements, where another config writes {counts[1]}"
    is_exact = not (ours.is_read or theirs.is_read)
    if not lacking and not extra:
        if error > limit:
            return Finding("different", error, over_tolerance(error, limit))
        if is_exact and not same_extent:
            return Finding("zeros", error, skips=counts[0] < counts[1])
        return Finding("same", error)
    if not min(counts):  # a workspace, unless it is an input that one of them spoils
        return Finding("different" if (ours if counts[0] else theirs).is_read else "layout", detail=extents)
    if (error <= limit or (is_elementwise and is_exact)) and not (lacking and extra):
        return Finding("shorter" if lacking else "longer", error, extents)
    if is_exact or abs(counts[0] - counts[1]) > OTHER_EXTENT * max(counts):
        return Finding("layout", error, extents)
    return Finding("different", error, over_tolerance(error, limit))


def has_same_total(ours: Written, theirs: Written, limit: float) -> bool:
    """As partial sums have, and one list in two orders. A workspace that only ours uses has nothing to match."""
    if not theirs.extent.any():
        return True
    values = [widened(side.content)[side.extent].double() for side in (ours, theirs)]
    scale = max(part.abs().sum().item() for part in values)
    return bool((values[0].sum() - values[1].sum()).abs() <= limit * scale)


def _left_out(config: Written, other: Written, wrong: Tensor) -> bool:
    """Whether it skips elements that the other writes. Skipping zeros is right, where the caller has put zeros."""
    return bool(
        (other.extent & ~config.extent & (wrong if config.is_read else wrong | (widened(other.content) != 0))).any()
    )
