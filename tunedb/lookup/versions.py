"""An edit makes a kernel a new op. These are the ops that a later version has replaced."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from itertools import combinations

from ..core.kernel_names import is_kernel, plain_name
from ..core.records import OpSpec
from ..store.reader import Reader


def kin(spec: OpSpec) -> tuple[str, frozenset[str]]:
    """What the versions of a kernel have in common. So may two kernels that only share a name."""
    return plain_name(spec.name) or spec.name, frozenset(spec.sizes)


def last_tuned(readers: Sequence[Reader], spec: OpSpec) -> str:
    return max((t.run.stamp for reader in readers for t in reader.tunings(spec) if not t.run.origin), default="")


def successors(readers: Sequence[Reader], ops: Iterable[str], vouched: Collection[str] = ()) -> dict[str, str]:
    """For each of these that is an earlier version of another: the one of its lineage that was tuned last.

    A `vouched` op is taken to be of any lineage. Version 0.1 stored none, and a kernel that moves gets another.
    """
    groups = defaultdict(list)
    for op in filter(is_kernel, ops):
        if specs := [spec for reader in readers if (spec := reader.spec(op))]:
            groups[kin(specs[0])].append(max(specs, key=lambda spec: spec.lineage))
    found = {}
    for specs in (specs for specs in groups.values() if specs[1:]):
        for spec, later in combinations(sorted(specs, key=lambda spec: last_tuned(readers, spec)), 2):
            if later.lineage and (spec.lineage == later.lineage or spec.name in vouched):
                found[spec.name] = later.name
    return found
