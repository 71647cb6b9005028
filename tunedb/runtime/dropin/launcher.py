"""Launching a kernel whose config is chosen, in less host time than Triton's own `run`."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from triton.runtime.autotuner import Heuristics

from ...errors import UsageError
from .. import adapter, devices
from ..adapter import Binary


@cache
def _arch(index: int) -> str:
    return devices.target_of(torch.device("cuda", index)).arch or ""


class Launcher:
    """For what lies under the decorator: a `@triton.jit` kernel, perhaps beneath `@triton.heuristics`.

    `keywords` are those of Triton's `run`, with `grid` and `warmup`, and are used up. Whatever is out of the ordinary
    is handed to that `run`.
    """

    def __init__(self, kernel: Any) -> None:
        self._names, self._heuristics = kernel.arg_names, []
        while type(kernel) is Heuristics:
            self._heuristics += kernel.values.items()
            kernel = kernel.fn
        self._kernel, self._direct = kernel, adapter.can_launch_directly(kernel)
        while hasattr(kernel.fn, "fn"):
            kernel = kernel.fn
        self.interpreted = adapter.is_interpreted(kernel)
        if self.interpreted:
            self.device_index = lambda: -1
        elif torch.cuda.is_available():
            torch.cuda.init()
            self.device_index, self._stream = adapter.current_gpu(), adapter.raw_stream()
        else:
            raise UsageError("a Triton kernel needs a GPU; on the CPU, TRITON_INTERPRET=1 runs it slowly for tests")

    def launch(self, index: int, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
        """On the current device, whose number is `index`. Gives the compiled kernel, as Triton does."""
        kernel = self._kernel
        if self._heuristics:
            self._apply_heuristics(args, keywords)
        if not self._direct or keywords["warmup"] or "ir_override" in keywords or adapter.is_watched(kernel):
            return kernel.run(*args, **keywords)
        grid, _ = keywords.pop("grid"), keywords.pop("warmup")
        binary, bound = adapter.specialise(kernel, _arch(index), args, keywords)
        launch, fixed, _, compiled = binary.load(index)
        sizes = [*(grid(bound) if callable(grid) else grid), 1, 1]
        launch(sizes[0], sizes[1], sizes[2], self._stream(index), *fixed, *bound.values())
        return compiled

    def binary(self, index: int, args: Sequence[Any], keywords: dict[str, Any]) -> Binary | None:
        """What `launch` would load, unless it would leave that to Triton."""
        if not self._direct or "ir_override" in keywords:
            return None
        self._apply_heuristics(args, keywords)
        del keywords["grid"], keywords["warmup"]
        return adapter.specialise(self._kernel, _arch(index), args, keywords)[0]

    def _apply_heuristics(self, args: Sequence[Any], keywords: dict[str, Any]) -> None:
        named = dict(zip(self._names, args, strict=False), **keywords)
        for name, heuristic in self._heuristics:
            keywords[name] = named[name] = heuristic(named)
