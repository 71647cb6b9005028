"""Saving a kernel's call. Hooks, heuristics and the grid are run now, for every config, and their results are saved."""

import hashlib
import inspect
import json
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ....core.records import Candidate
from ....lookup.buckets import bucket_of
from ....workloads.replay_folder import CALLS
from ..call import KernelCall
from .addresses import NotReplayable, address_of
from .values import LAYOUT, Encoder

MAX_CALLS = 10_000  # in one folder


def record(call: KernelCall, autotuner: Any, folder: Path) -> None:
    """One call stands for its bucket. Nothing that goes wrong here may harm the program."""
    problem = call.problem
    name = hashlib.sha256(repr((problem.traits, bucket_of(call.op.spec, problem))).encode()).hexdigest()[:12]
    file = folder / CALLS / f"{problem.op}-{name}.json"
    with suppress(OSError):  # a process may outlive its recording
        if (count := len([*file.parent.iterdir()])) > MAX_CALLS or (
            file.exists() and "storages" in json.loads(file.read_bytes())
        ):
            return
        try:
            if count == MAX_CALLS:
                raise NotReplayable(f"the folder has {MAX_CALLS:,} calls, and takes no more")
            entry = _entry(call, autotuner, folder)
        except Exception as error:
            entry = {"reason": str(error) if isinstance(error, NotReplayable) else f"saving it raised {error!r}"}
        (draft := folder / f"draft-{os.getpid()}").write_text(
            json.dumps({"op": problem.op, "shape": problem.shape} | entry)
        )
        draft.replace(file)


def _entry(call: KernelCall, autotuner: Any, folder: Path) -> dict[str, Any]:
    function, encoder, reference = call.identity.function, Encoder(folder), call.checking.reference
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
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
        "configs": [_config(call, candidate, encoder) for candidate in call.configs],
        "storages": encoder.save_storages(),
    }


def _address_of_reference(reference: Any, autotuner: Any, function: Any, folder: Path) -> dict[str, Any]:
    """Its own; or, for one with no name such as a lambda, that of the autotuner which holds it."""
    for value, near in ((reference, reference), (autotuner, function), (autotuner, reference)):
        with suppress(NotReplayable, AttributeError):
            return address_of(value, near, folder)
    raise NotReplayable("its `reference` is not defined at the top level of a module")


def _config(call: KernelCall, candidate: Candidate, encoder: Encoder) -> dict[str, Any]:
    config, grid, arguments = call.configs[candidate], call.grids[candidate], call.arguments
    keywords = {**call.keywords, **config.all_kwargs()}
    with _Zeroing(arguments) as hooks:
        for hook in filter(None, (config.pre_hook, call.checking.pre_hook)):
            hook(call.launcher.named(call.args, keywords, grid))
    call.launcher.completed(call.args, keywords, grid, False, None)
    if callable(grid):
        signature = inspect.signature(call.identity.function)
        bound = signature.bind(
            *call.args, **{name: keywords[name] for name in signature.parameters if name in keywords}
        )
        bound.apply_defaults()
        grid = grid(bound.arguments)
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
