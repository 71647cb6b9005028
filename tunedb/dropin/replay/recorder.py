"""Saving a kernel's call. Hooks, heuristics and the grid are run now, for every config, and their results are saved."""

import hashlib
import inspect
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch.overrides import TorchFunctionMode

from ...core.files import NO_ROOM, write_whole
from ...core.records import Candidate
from ...lookup.buckets import bucket_of
from ...runtime import devices
from ...workloads.call_counts import report_loss
from ...workloads.replay_folder import CALLS
from ..call import KernelCall
from .addresses import NotReplayable, address_of
from .reads import tensors_read
from .values import LAYOUT, Encoder

log = logging.getLogger("tunedb")

MAX_CALLS = 10_000  # in one folder


def record(call: KernelCall, autotuner: Any, folder: Path) -> None:
    """One call stands for its bucket. Nothing that goes wrong here may harm the program."""
    problem = call.problem
    name = hashlib.sha256(repr((problem.traits, bucket_of(call.op.spec, problem))).encode()).hexdigest()[:12]
    file = folder / CALLS / f"{problem.op}-{name}.json"
    try:
        count = len([*file.parent.iterdir()])
        if count > MAX_CALLS or (file.exists() and "storages" in json.loads(file.read_bytes())):
            return
        write_whole(file, _saved(call, autotuner, folder, count).encode(), folder)
    except OSError as error:
        report_loss(folder, error)


def _saved(call: KernelCall, autotuner: Any, folder: Path, count: int) -> str:
    """The call's file. An error's own words may hold a path or a value, so they go only to the log."""
    head = {"op": call.problem.op, "shape": call.problem.shape}
    try:
        if count == MAX_CALLS:
            raise NotReplayable(f"the folder has {MAX_CALLS:,} calls, and takes no more")
        return json.dumps(head | _entry(call, autotuner, folder))
    except NotReplayable as error:
        return json.dumps(head | {"reason": str(error)})
    except Exception as error:
        if isinstance(error, OSError) and error.errno in NO_ROOM:
            raise
        log.warning("saving a call of %s raised %r", call.problem.op, error)
        return json.dumps(head | {"reason": f"saving it raised {type(error).__name__}"})


def _entry(call: KernelCall, autotuner: Any, folder: Path) -> dict[str, Any]:
    function, encoder, reference = call.identity.function, Encoder(folder), call.checking.reference
    read: set[int] = set()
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


def _address_of_reference(reference: Any, autotuner: Any, function: Any, folder: Path) -> dict[str, Any]:
    """Its own; or, for one with no name such as a lambda, that of the autotuner which holds it."""
    for value, near in ((reference, reference), (autotuner, function), (autotuner, reference)):
        with suppress(NotReplayable, AttributeError):
            return address_of(value, near, folder)
    raise NotReplayable("its `reference` is not defined at the top level of a module")


def _config(call: KernelCall, candidate: Candidate, encoder: Encoder, read: set[int]) -> dict[str, Any]:
    """Adds to `read` the id of each tensor whose content, as it came, this config may read."""
    config, grid, arguments = call.configs[candidate], call.grids[candidate], call.arguments
    keywords = {**call.keywords, **config.all_kwargs()}
    with _Zeroing(arguments) as hooks:
        for hook in filter(None, (config.pre_hook, call.checking.pre_hook)):
            hook(call.launcher.named(call.args, keywords, grid))
    call.launcher.completed(call.args, keywords, grid, False, None)
    signature = inspect.signature(call.identity.function)
    bound = signature.bind(*call.args, **{name: keywords[name] for name in signature.parameters if name in keywords})
    bound.apply_defaults()
    if callable(grid):
        grid = grid(bound.arguments)
    zeroed = {id(arguments.get(name)) for name in (*hooks.zeroed, *call.checking.zeroed)}
    read |= tensors_read(call.identity.function, bound.arguments) - zeroed
    descriptors = {name: value for name, value in arguments.items() if hasattr(value, "block_shape")}
    return {
        "config": candidate.config,
        "knobs": {n: encoder.encode(v) for n, v in keywords.items() if v is not call.keywords.get(n, ...)},
        "grid": [*map(int, grid)],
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
