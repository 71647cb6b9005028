"""What an op gives for tensors that hold no data, as while `torch.compile` traces it."""

import typing
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import torch

from ..core.errors import UsageError
from . import dynamo
from .op import Op


class Fake:
    def __init__(self, op: Op) -> None:
        self._op, self._probed = op, set[object]()
        self._returns = typing.get_type_hints(op.reference)["return"] is not type(None)

    def __call__(self, *args: Any) -> Any:
        op = self._op
        if dynamo.is_compiling() or torch.compiler.is_compiling():
            self._refuse_undeclared_writes(args)
            for name, arg in zip(op.parameters, args, strict=False):
                if name in op.mutates and arg is not None:
                    # Inductor may drop a written view's offset if that is symbolic, so the graph is tied to its value.
                    int(arg.storage_offset())
        if op.fake or not self._returns:
            return op.fake and op.fake(*args)
        result = op.reference(*args)
        return tuple(output.contiguous() for output in result) if isinstance(result, tuple) else result.contiguous()

    def _refuse_undeclared_writes(self, args: Sequence[Any]) -> None:
        """A compiled graph takes the op for pure, and would drop or move such a write."""
        kind = tuple(arg if isinstance(arg, bool | str | None) else ... for arg in args)  # what a reference branches on
        if kind not in self._probed:
            with ThreadPoolExecutor(1) as thread:  # a new thread is in none of the tracer's modes
                written = thread.submit(self._written, args).result()
            if undeclared := [name for name in written if name not in self._op.mutates]:
                raise UsageError(
                    f"{self._op.name} writes into {undeclared[0]} without declaring it, so a compiled graph would lose "
                    f"the write. Give tunedb.op mutates={written}"
                )
            self._probed.add(kind)

    def _written(self, args: Sequence[Any]) -> list[str]:
        """What the reference writes into, on meta tensors, as far as it gets without data."""

        def stand_in(arg: Any) -> Any:
            if isinstance(arg, torch.Tensor):
                return torch.empty([*map(dynamo.example, arg.shape)], dtype=arg.dtype, device="meta")
            return [*map(stand_in, arg)] if isinstance(arg, list | tuple) else dynamo.example(arg)

        stand_ins = [*map(stand_in, args)]
        with suppress(Exception):
            self._op.reference(*stand_ins)
        return [name for name, arg in zip(self._op.parameters, stand_ins, strict=False) if dynamo.was_written(arg)]
