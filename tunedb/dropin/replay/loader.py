"""Making a recorded call again. This imports the code that the folder names."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from ...core.checks import Overrule
from ...core.kernel_names import BACKEND
from ...core.records import Candidate
from ...lookup.catalog import Catalog
from ...workloads.replay_folder import Recorded
from ..call import Checking, KernelCall
from ..identity import Identity, Naming
from ..launcher import Launcher
from .addresses import NotReplayable, find
from .values import LAYOUT, decoder


@dataclass
class _Config:
    """In place of a `triton.Config`. Its knobs include what the heuristics gave."""

    knobs: Mapping[str, Any]
    pre_hook: Callable[[dict[str, Any]], None] | None

    def all_kwargs(self) -> dict[str, Any]:
        return dict(self.knobs)


def load(recorded: Recorded, device: torch.device) -> KernelCall:
    folder, entry = recorded
    kernel, decode = find(entry["kernel"], folder), decoder(folder, entry["storages"], device)
    identity = Identity(kernel.fn, Naming(**entry["naming"]), lambda: None)
    if identity.code.fingerprint != entry["source"]:
        raise NotReplayable("its code has changed since it was recorded")
    args, keywords = [*map(decode, entry["args"])], {name: decode(v) for name, v in entry["keywords"].items()}
    configs, grids = {}, {}
    for config in entry["configs"]:
        layouts = {name: [*map(decode, layout)] for name, layout in config["descriptors"].items()}
        hook = partial(_prepare, config["zeroed"], layouts) if layouts or config["zeroed"] else None
        candidate = Candidate.of(BACKEND, config["config"])
        configs[candidate] = _Config({name: decode(v) for name, v in config["knobs"].items()}, hook)
        grids[candidate] = tuple(config["grid"])
    op, problem = identity.problem(args, keywords, next(iter(configs)), Catalog([]))
    spec = replace(op.spec, name=entry["op"], lineage=entry.get("lineage", ""))
    op, problem = replace(op, spec=spec), replace(problem, op=entry["op"])
    reference = entry["reference"] and find(entry["reference"], folder)
    if hasattr(reference, "tunedb_options"):
        reference = reference.tunedb_options.checking.reference
    overrule = Overrule(*entry["overrule"]) if entry.get("overrule") else None
    checking = Checking(reference, entry["tolerance"], entry["zeroed"], overrule=overrule)
    return KernelCall(identity, op, problem, Launcher(kernel), args, keywords, configs, grids, checking)


def _prepare(zeroed: list[str], layouts: Mapping[str, list[Any]], named: dict[str, Any]) -> None:
    """What the hooks were seen to do."""
    for name in zeroed:
        named[name].zero_()
    for name, layout in layouts.items():
        vars(named[name]).update(zip(LAYOUT, layout, strict=True))
