"""Whose rows may inform a choice: those of alike traits, and those of a sibling GPU."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain, repeat
from typing import NamedTuple

from ..core.kernel_names import ABSENT, is_kernel
from ..core.records import OpSpec, Target, Traits, Tuning, Value
from ..core.shapes import dtype_of
from ..predict.timings import Difference
from .staleness import same_gpu

RICHER = 2  # a lender counts only if it has over this many times the problems that the borrower, or its GPU, has


def trait_difference(spec: OpSpec, theirs: Traits, ours: Traits) -> Difference | None:
    """None if theirs may not lend. A trait's default borrows from no other value, whose gain may be a fusion's."""
    lender, borrower = ({**spec.trait_defaults, **dict(traits)} for traits in (theirs, ours))
    if lender.keys() != borrower.keys():
        return None
    roles, may_be_fused = [], False
    for name, value in borrower.items():
        if (other := lender[name]) == value:
            continue
        if is_kernel(spec.name) and (widths := _widths(value)) and widths == _widths(other):
            roles.append("other_dtype")
        elif is_kernel(spec.name) and name == ABSENT:
            roles.append("other_variant")
        elif value not in (alike := spec.alike.get(name, ())) or other not in alike:
            return None
        elif dtype_of(value):
            roles.append("other_dtype")
        elif name not in dict(ours):
            return None
        else:
            roles.append("other_variant" if name in dict(theirs) else "plainer")
            may_be_fused |= name in dict(theirs) and type(value) is not int  # a number is a size, and no fusion
    if may_be_fused and has_special_vendor(spec):
        return None
    return Difference(*map(roles.count, Difference._fields))


def has_special_vendor(spec: OpSpec) -> bool:
    """The vendor's default has a second back end beside it. That may fuse one variant, and void another's gain."""
    defaults = {candidate.backend for candidate in spec.defaults.values()}
    return defaults < {name for name, backend in spec.backends.items() if backend.vendor}


def _widths(value: Value) -> list[str]:
    """The bits of each dtype in a kernel's trait, such as `3xbfloat16+float32`. Only one, if all are the same."""
    widths: list[str] = []
    for part in str(value).split("+"):
        if not (found := re.fullmatch(r"(?:(\d{1,3})x)?(?:(?:b?float|u?int|fp|bf)(\d+)\w*|(bool))", part)):
            return []
        widths += [found[2] or found[3]] * int(found[1] or 1)
    return widths if len({*widths}) > 1 else widths[:1]


class Consulted(NamedTuple):
    """`closest` has the problems that differ least from the borrower, which may be its own. `wider` fills the gaps."""

    closest: Sequence[Tuning]
    wider: Sequence[Tuning]
    differences: dict[Tuning, Difference]


def consulted(
    spec: OpSpec, target: Target, traits: Traits, same: Iterable[Tuning], alike: Iterable[Tuning]
) -> Consulted:
    """From the tunings with these traits, and those with alike ones. Of several of one problem, the first counts."""
    lenders: dict[tuple[Traits, bool], dict[object, Tuning]] = defaultdict(dict)
    for theirs, tuning in chain(zip(repeat(traits), same), ((tuning.origin.traits, tuning) for tuning in alike)):
        lenders[theirs, not same_gpu(tuning.target, target)].setdefault(tuning.sizes, tuning)
    counts, found = Counter({theirs: len(points) for (theirs, lent), points in lenders.items() if not lent}), []
    for (theirs, lent), points in lenders.items():
        difference = (trait_difference(spec, theirs, traits) or Difference())._replace(other_gpu=lent)
        if not difference.size or len(points) > RICHER * max(counts[traits], counts[theirs] if lent else 0):
            found.append((difference, -len(points), repr(theirs), points.values()))
    found.sort(key=lambda lender: (lender[0].size, *lender[1:3]))
    differences = {tuning: difference for difference, *_, points in found for tuning in points}
    closest = [tuning for tuning, difference in differences.items() if difference.size == found[0][0].size]
    wider = {tuning.sizes: tuning for tuning in reversed([*differences][len(closest) :])}
    return Consulted(closest, [*wider.values()], differences)
