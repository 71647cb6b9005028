"""A call from a replay folder, as a case."""

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import triton

from ...core.records import Target
from ...dropin.replay.addresses import NotReplayable
from ...dropin.replay.loader import load
from ...lookup.catalog import Catalog
from ...lookup.ranking import standings
from ...report.results import newest
from ...runtime.plan import META
from ...workloads.replay_folder import WIDENED, Recorded, modules_in
from .case import Case, Harness, Packed
from .kernel_case import KernelCase, KernelHarness

log = logging.getLogger("tunedb")


class ReplayCase(KernelCase):
    def __init__(self, recorded: Recorded) -> None:
        self.recorded = recorded
        super().__init__(load(recorded, META), recorded.size)

    def __reduce__(self) -> tuple[Any, ...]:
        return ReplayCase, (self.recorded,)

    def open(self, device: torch.device) -> Harness:
        # The program had an allocator, if its kernel makes tensor descriptors.
        triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device=device))
        return KernelHarness(load(self.recorded, device), device)

    def packed(self) -> Packed:
        folder, entry = self.recorded
        names = [*self.recorded.files, *modules_in(folder)]
        return partial(_unpacked, entry, {Path(name): (folder / name).read_bytes() for name in names})


def _unpacked(entry: dict[str, Any], files: Mapping[Path, bytes], folder: Path) -> Case:
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
    return ReplayCase(Recorded(folder, entry))


def as_tuned(calls: Sequence[Recorded], catalog: Catalog, target: Target | None = None) -> list[Recorded]:
    """A widened call of a kernel with a list starts from each config that has won there, on this target or on any."""
    found = []
    for call in calls:
        chosen_by = call.entry.get(WIDENED, {}).get("chosen_by")
        tunings = catalog.tunings(chosen_by["op"]) if chosen_by and chosen_by["op"] in catalog.op_names() else []
        tunings = [
            t for t in tunings if t.problem.shape == chosen_by["shape"] and (not target or t.target.gpu == target.gpu)
        ]
        winners = {row.candidate for t in newest(tunings).values() for row in standings(t).ranked[:1]}
        found += [call.widened(own=winner.config) for winner in sorted(winners)] or [call]
    return found


def cases_of(calls: Sequence[Recorded]) -> list[ReplayCase]:
    """Each call whose code can be had here. The others are reported."""
    cases = []
    for recorded in calls:
        try:
            cases.append(ReplayCase(recorded))
        except (Exception, SystemExit) as error:  # importing may do anything
            recorded.skip(error if isinstance(error, NotReplayable) else f"loading it raised {error!r}")
    if own := sum(bool(recorded.entry.get("do_bench")) for recorded in calls):
        log.warning("%d of the calls have a `do_bench` of their own, and are timed by tunedb's clock instead", own)
    return cases
