"""Runs a library's own launcher on a plan's tensors, to learn what it would launch. So its rules need no copy here."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from tunedb import Plan, UsageError


class Launch(NamedTuple):
    kernel: Any
    grid: Sequence[int]
    args: Sequence[Any]
    keywords: dict[str, Any]


class Recording(TorchFunctionMode):
    """Within it, meta tensors pass for the GPU's, and what the launcher allocates comes from the plan."""

    def __init__(self, plan: Plan | None = None) -> None:
        super().__init__()
        self._plan, self.launches = plan, list[Launch]()

    def wrap(self, kernel: Any) -> "_Recorded":
        return _Recorded(kernel, self.launches)

    def into_plan(self) -> None:
        assert self._plan
        for kernel, grid, args, keywords in self.launches:
            self._plan.launch(kernel, grid, *args, **keywords)

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        super().__exit__(kind, error, traceback)  # type: ignore[no-untyped-call]
        if isinstance(error, NameError | AttributeError | TypeError | ImportError):
            raise UsageError(
                f"this version of the engine cannot be tuned, since its code has changed: {error}"
            ) from error

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        keywords = kwargs or {}
        if function == torch.Tensor.device.__get__:
            return torch.device("cuda", 0)
        if self._plan and function in (torch.empty, torch.Tensor.new_empty):
            return self._plan.empty(args[-1], keywords["dtype"])
        return function(*args, **keywords | ({"device": "meta"} if "device" in keywords else {}))


class _Recorded:
    def __init__(self, kernel: Any, launches: list[Launch]) -> None:
        self._kernel, self._launches = kernel, launches

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        return partial(self._note, grid)

    def _note(self, grid: Any, /, *args: Any, **keywords: Any) -> None:
        named = dict(zip(self._kernel.arg_names, args, strict=False)) | keywords
        self._launches.append(Launch(self._kernel, grid(named) if callable(grid) else grid, args, keywords))
