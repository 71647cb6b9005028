"""Saving a kernel's call. Hooks, heuristics and the grid are run now, for every config, and their results are saved."""

import hashlib
import inspect
import json
import logging
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from torch.overrides import TorchFunctionMode

from ...core.files import NO_ROOM, write_whole
from ...core.records import Candidate
from ...lookup.buckets import bucket_of
from ...runtime import devices
from ...workloads.call_counts import report_loss
from ...workloads.replay_folder import CALLS, WIDENED
from ..call import KernelCall
from ..widening.call import Listing, WidenedCall
from ..widening.problems import Launched
from ..widening.space import (
    MAX_COMBINATIONS,
    STEP_COMBINATIONS,
    config_of,
    every_option,
    maker_of,
    nearest,
    with_options,
)
from .addresses import NotReplayable, address_of
from .reads import tensors_read
from .values import LAYOUT, Encoder

log = logging.getLogger("tunedb")

MAX_CALLS = 10_000  # in one folder


def record(call: KernelCall, autotuner: Any, folder: Path) -> None:
    """One call stands for its bucket. Nothing that goes wrong here may harm the program."""
    _record(_file_of(call, folder), call, partial(_entry, call, autotuner, folder), folder)


def record_widened(
    call: WidenedCall, listed: KernelCall | None, listing: Listing | None, folder: Path, replaces: bool
) -> Path | None:
    """Each size has a file of its own, which is given if this wrote it. `listed` is the same call among its list."""
    file = _file(folder, call.problem.op, call.problem.traits, call.problem.sizes)
    entry = partial(_widened_entry, call, listed, listing, folder)
    return file if _record(file, call, entry, folder, replaces) else None


def record_refusal(call: KernelCall, reason: str, folder: Path) -> None:
    def refuse() -> dict[str, Any]:
        raise NotReplayable(reason)

    _record(_file(folder, call.problem.op, call.problem.traits, call.problem.sizes), call, refuse, folder)


def note_time(file: Path, time_us: float) -> None:
    """How long a recorded launch lasted."""
    folder = file.parent.parent
    try:
        if WIDENED in (entry := json.loads(file.read_bytes())):
            entry[WIDENED]["time_us"] = time_us
            write_whole(file, json.dumps(entry).encode(), folder)
    except OSError as error:
        report_loss(folder, error)


def _file_of(call: KernelCall, folder: Path) -> Path:
    return _file(folder, call.problem.op, call.problem.traits, bucket_of(call.op.spec, call.problem))


def _file(folder: Path, op: str, *key: object) -> Path:
    return folder / CALLS / f"{op}-{hashlib.sha256(repr(key).encode()).hexdigest()[:12]}.json"


def _record(
    file: Path, call: KernelCall, entry: Callable[[], dict[str, Any]], folder: Path, replaces: bool = False
) -> bool:
    try:
        count = len([*file.parent.iterdir()])
        if count > MAX_CALLS or (not replaces and file.exists() and "storages" in json.loads(file.read_bytes())):
            return False
        write_whole(file, _saved(call, entry, count).encode(), folder)
    except OSError as error:
        report_loss(folder, error)
        return False
    return True


def _saved(call: KernelCall, entry: Callable[[], dict[str, Any]], count: int) -> str:
    """The call's file. An error's own words may hold a path or a value, so they go only to the log."""
    head = {"op": call.problem.op, "shape": call.problem.shape}
    try:
        if count == MAX_CALLS:
            raise NotReplayable(f"the folder has {MAX_CALLS:,} calls, and takes no more")
        return json.dumps(head | entry())
    except NotReplayable as error:
        return json.dumps(head | {"reason": str(error)})
    except Exception as error:
        if isinstance(error, OSError) and error.errno in NO_ROOM:
            raise
        log.warning("saving a call of %s raised %r", call.problem.op, error)
        return json.dumps(head | {"reason": f"saving it raised {type(error).__name__}"})


def _entry(call: KernelCall, autotuner: Any, folder: Path) -> dict[str, Any]:
    function, reference = call.identity.function, call.checking.reference
    encoder = Encoder(folder, call.casts_to_pointers)
    read: set[Hashable] = set()
    if devices.is_capturing():
        raise NotReplayable("its first call is inside a CUDA graph capture")
    if call.launcher.kernel.fn is not function:
        raise NotReplayable(f"a {type(call.launcher.kernel).__name__} lies between its autotuner and `triton.jit`")
    return {
        "kernel": address_of(call.launcher.kernel, function, folder),
        "source": call.identity.code.fingerprint,
        "naming": call.identity.naming._asdict(),
        "reference": reference and _address_of_reference(reference, autotuner, function, folder),
        "tolerance": call.checking.tolerance,
        "overrule": call.checking.overrule,
        "lineage": call.op.spec.lineage,
        "zeroed": [*call.checking.zeroed],
        "do_bench": bool(call.checking.do_bench),
        "args": [*map(encoder.encode, call.args)],
        "keywords": {name: encoder.encode(value) for name, value in call.keywords.items()},
        "configs": [_config(call, candidate, encoder, read) for candidate in call.configs],
        "storages": encoder.save_storages(read),
    }


def _widened_entry(
    call: WidenedCall, listed: KernelCall | None, listing: Listing | None, folder: Path
) -> dict[str, Any]:
    """Which of a list's configs will win is not known yet, so it holds what lies around each of them."""
    starts, saved_call = {call.own: call.configs.written[call.own]}, KernelCall(**_as_settled(call))
    if listed and listing:
        starts |= listed.configs
        combined = listing.combinations()
        kept = [*listing.kept(combined)] if combined else []
        near = dict.fromkeys(c for start in starts for c in nearest(start, kept)[:STEP_COMBINATIONS])
        configs = starts | {c: combined[c] for c in islice(near, MAX_COMBINATIONS) if _has_grid(listed, combined[c])}
        grids = dict.fromkeys(configs, next(iter(listed.grids.values())))
        saved_call = replace(listed, op=call.op, configs=configs, grids=grids, checking=call.checking)
    entry = _entry(saved_call, None, folder)
    if listing:
        options = every_option(maker_of(devices.target_at(call.launcher.current_device()())))
        for saved, (start, config) in zip(entry["configs"], starts.items(), strict=False):
            varied = {with_options(start, o): config_of(config.all_kwargs() | o, config.pre_hook) for o in options}
            left = {*listing.kept(varied)}
            saved["pruned"] = [changed for changed in options if with_options(start, changed) not in left]
    parent = _file_of(listed, folder) if listed else None
    chooser = json.loads(parent.read_bytes()) if parent and parent.exists() else {}
    entry[WIDENED] = {
        "sizes": [*call.op.spec.sizes],
        "has_list": listing is not None,
        "listed": len(starts),
        "chosen_by": {name: chooser[name] for name in ("op", "shape")} if "storages" in chooser else None,
    }
    return entry


def _as_settled(call: WidenedCall) -> dict[str, Any]:
    """With the program's own config alone."""
    parts = {field.name: getattr(call, field.name) for field in fields(KernelCall)}
    return parts | {"configs": {call.own: call.configs[call.own]}}


def _has_grid(call: KernelCall, config: Any) -> bool:
    """The author's heuristics and grid may raise for a config that was never listed."""
    grid, signature = next(iter(call.grids.values())), inspect.signature(call.identity.function)
    with suppress(Exception):
        keywords = call.launcher.completed(call.args, {**call.keywords, **config.all_kwargs()}, grid, False, None)
        return bool(Launched.of(signature, call.args, keywords, grid).grid)
    return False


def _address_of_reference(reference: Any, autotuner: Any, function: Any, folder: Path) -> dict[str, Any]:
    """Its own; or, for one with no name such as a lambda, that of the autotuner which holds it."""
    for value, near in ((reference, reference), (autotuner, function), (autotuner, reference)):
        with suppress(NotReplayable, AttributeError):
            return address_of(value, near, folder)
    raise NotReplayable("its `reference` is not defined at the top level of a module")


def _config(call: KernelCall, candidate: Candidate, encoder: Encoder, read: set[Hashable]) -> dict[str, Any]:
    """Adds to `read` the id of each tensor whose content, as it came, this config may read."""
    config, grid, arguments = call.configs[candidate], call.grids[candidate], call.arguments
    keywords = {**call.keywords, **config.all_kwargs()}
    with _Zeroing(arguments) as hooks:
        for hook in filter(None, (config.pre_hook, call.checking.pre_hook)):
            hook(call.launcher.named(call.args, keywords, grid))
    call.launcher.completed(call.args, keywords, grid, False, None)
    launched = Launched.of(inspect.signature(call.identity.function), call.args, keywords, grid)
    zeroed = {id(arguments.get(name)) for name in (*hooks.zeroed, *call.checking.zeroed)}
    read |= tensors_read(call.identity.function, launched.bound) - zeroed
    descriptors = {name: value for name, value in arguments.items() if hasattr(value, "block_shape")}
    return {
        "config": candidate.config,
        "knobs": {n: encoder.encode(v) for n, v in keywords.items() if v is not call.keywords.get(n, ...)},
        "grid": [*launched.grid],
        "zeroed": hooks.zeroed,
        "descriptors": {
            name: [encoder.encode(getattr(d, field)) for field in LAYOUT] for name, d in descriptors.items()
        },
    }


class _Zeroing(TorchFunctionMode):
    """Notes which arguments a hook would zero, and lets it write nothing."""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self._names, self.zeroed = {id(value): name for name, value in arguments.items()}, list[str]()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        if (name == "zero_" or (name == "fill_" and args[1] == 0)) and id(args[0]) in self._names:
            self.zeroed.append(self._names[id(args[0])])
            return args[0]
        if name == "__setitem__" or (name.endswith("_") and not name.endswith("__")) or kwargs.get("out") is not None:
            raise NotReplayable(f"a `pre_hook` writes to a tensor, with {name}")
        return func(*args, **kwargs)
