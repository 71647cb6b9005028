"""A plain `@triton.jit` kernel under `patch_triton`. Its first launch decides what its `run` is from then on.

With no rows that is Triton's own, so the kernel pays nothing.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from types import SimpleNamespace
from typing import Any

from ..core.checks import Overrule
from ..runtime import dynamo, serving, triton_adapter
from .call import Checking, overrule_of
from .identity import Identity, Naming
from .launcher import Launch, Launcher
from .widened_kernel import WidenedKernel, has_widened_rows
from .widened_tuning import Author, is_wanted
from .widening.space import config_of

Stock = Callable[[Any], Callable[..., Any]]

_AS_GIVEN = config_of({})


class PlainKernel:
    """`stock` gives the kernel's `run` as Triton has it. `asked` comes from `tunedb.autotune(widen=True)`."""

    def __init__(
        self,
        kernel: Any,
        stock: Stock,
        overrules: Mapping[str, Overrule],
        name: str | None = None,
        asked: Checking | None = None,
    ) -> None:
        self.kernel, self._stock, self._name, self._overrules = kernel, stock, name, overrules
        self._is_asked, self._checking = asked is not None, asked or Checking()
        self._launches: dict[int, Launch] = {}
        self._is_released = False
        kernel.tunedb_plain, kernel.tunedb_traced = self, self.traced
        serving.remember_to_forget(self)
        self.clear()

    @classmethod
    def of(cls, kernel: Any, stock: Stock, overrules: Mapping[str, Overrule]) -> "PlainKernel":
        with serving.lock:
            return vars(kernel).get("tunedb_plain") or cls(kernel, stock, overrules)

    def __deepcopy__(self, copies: object) -> "PlainKernel":
        """A copy of the kernel is the same code, and shares its choices."""
        return self

    def clear(self) -> None:
        if not self._is_released:
            self.kernel.run = self.first

    def release(self) -> None:
        """Hand the kernel back to Triton."""
        self._is_released = True
        for name in ("run", "tunedb_plain", "tunedb_traced"):
            vars(self.kernel).pop(name, None)

    @property
    def is_widened(self) -> bool:
        return is_wanted(self._is_asked) or has_widened_rows(self._name or self.kernel.fn.__name__)

    @cached_property
    def _launcher(self) -> Launcher:
        return Launcher(self.kernel)

    @cached_property
    def _device(self) -> Callable[[], int]:
        return self._launcher.current_device()

    @cached_property
    def widened(self) -> WidenedKernel:
        def checking(op: str) -> Checking:
            return self._checking._replace(overrule=overrule_of(op, self._overrules))

        identity = Identity(self.kernel.fn, Naming(name=self._name), self._device)
        owner = self.kernel if self._is_asked else SimpleNamespace()
        return WidenedKernel(self._launcher, identity, Author(owner, checking, self._is_asked))

    @dynamo.hidden_from_dynamo
    def first(self, /, *args: Any, **keywords: Any) -> Any:
        run = self._stock(self.kernel)
        if not triton_adapter.own_launches.depth:
            with serving.lock:
                serving.catch_up()
                if self.is_widened:
                    run = self._routed(self.widened, run)
                if not (serving.is_provisional() or self._is_released):
                    self.kernel.run = run
        return run(*args, **keywords)

    def traced(
        self, args: Sequence[Any], keywords: Mapping[str, Any], configs: Sequence[Any], grids: Sequence[Any]
    ) -> tuple[Sequence[int], dict[str, Any]]:
        if not self.is_widened:
            return [0], {}
        return [0], self.widened.traced(self._device(), _AS_GIVEN, args, keywords, grids[0])

    def _routed(self, widened: WidenedKernel, stock: Callable[..., Any]) -> Callable[..., Any]:
        launches, device, ours = self._launches, self._device, triton_adapter.own_launches

        @dynamo.hidden_from_dynamo
        def run(*args: Any, grid: Any, warmup: bool, **keywords: Any) -> Any:
            if ours.depth:
                return stock(*args, grid=grid, warmup=warmup, **keywords)
            if (launch := launches.get(index := device())) is None:
                launch = launches[index] = widened.prepare(index, _AS_GIVEN)
            return launch(args, keywords, grid, warmup)

        return run
