"""Making a recorded call again. This imports the code that the folder names."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ...core.checks import Overrule
from ...core.kernel_names import BACKEND
from ...core.records import Candidate
from ...lookup.catalog import Catalog
from ...workloads.replay_folder import WIDENED, Recorded
from ..call import Checking, KernelCall
from ..identity import Identity, Naming
from ..launcher import Launcher
from ..widening.call import Listing, Settled, WidenedCall, widened_call
from ..widening.problems import Problems
from ..widening.space import config_of, with_options
from .addresses import NotReplayable, find
from .values import LAYOUT, decoder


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
        configs[candidate] = config_of({name: decode(v) for name, v in config["knobs"].items()}, hook)
        grids[candidate] = tuple(config["grid"])
    reference = entry["reference"] and find(entry["reference"], folder)
    if hasattr(reference, "tunedb_options"):
        reference = reference.tunedb_options.checking.reference
    overrule = Overrule(*entry["overrule"]) if entry.get("overrule") else None
    checking = Checking(reference, entry["tolerance"], entry["zeroed"], overrule=overrule)
    op, problem = identity.problem(args, keywords, next(iter(configs)), Catalog([]))
    spec = replace(op.spec, name=entry["op"], lineage=entry.get("lineage", ""))
    op, problem = replace(op, spec=spec), replace(problem, op=entry["op"])
    call = KernelCall(identity, op, problem, Launcher(kernel), args, keywords, configs, grids, checking)
    return _widened(call, entry) if WIDENED in entry else call


def _widened(call: KernelCall, entry: Mapping[str, Any]) -> WidenedCall:
    """Its `own` config is the one that was launched, unless another has won among its list since."""
    widened, saved = entry[WIDENED], dict(zip(call.configs, entry["configs"], strict=True))
    own = Candidate.of(BACKEND, widened.get("own") or entry["configs"][0]["config"])
    if own not in saved:
        raise NotReplayable(f"its pruning did not keep {own}")
    pruned = {with_options(own, options) for options in saved[own].get("pruned", ())}
    combined = dict([*call.configs.items()][widened["listed"] or len(saved) :])
    args, given, config = call.args, dict(call.keywords), call.configs[own]

    def completed(candidate: Candidate, other: Any) -> tuple[dict[str, Any], Any]:
        return given | other.all_kwargs(), call.grids[candidate]

    listing = Listing(lambda: combined, lambda configs: configs.keys() - pruned, completed)
    problems = Problems(call.identity, call.launcher.kernel, widened["has_list"], call.op.spec.lineage)
    keywords = call.launcher.completed(args, given | config.all_kwargs(), call.grids[own], False, config.pre_hook)
    launch = Settled(args, given, keywords, call.grids[own])
    found = widened_call(problems, call.launcher, launch, config, lambda op: call.checking, listing, own)
    only = [Candidate.of(BACKEND, config) for config in widened["only"]] if "only" in widened else None
    return replace(found, only=only)


def _prepare(zeroed: list[str], layouts: Mapping[str, list[Any]], named: dict[str, Any]) -> None:
    """What the hooks were seen to do."""
    for name in zeroed:
        named[name].zero_()
    for name, layout in layouts.items():
        vars(named[name]).update(zip(LAYOUT, layout, strict=True))
