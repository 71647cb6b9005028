"""Routing other people's kernels through tunedb.

Triton's `Autotuner` is patched, not its decorator: libraries also subclass it, or import the decorator by name. This
file imports neither torch nor Triton at its top, since `--patch-triton` imports it from inside `import triton`.
"""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any, Self

from ..core.checks import GivenChecks, Overrules, overrules_of

_patches: dict["Patch", Overrules] = {}


class Patch:
    """Call `undo`, or use it in a `with`. Kernels that were decorated in the meantime stay with tunedb."""

    def __init__(self, autotuner: Any, overrules: Overrules) -> None:
        self._autotuner = autotuner
        if not _patches:
            autotuner.__init__ = _routing(autotuner)
        _patches[self] = overrules

    def undo(self) -> None:
        if _patches.keys() == {self}:
            self._autotuner.__init__ = self._autotuner.__init__.__wrapped__
        _patches.pop(self, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def patch_triton(check: GivenChecks | None = None) -> Patch:
    """From now on, `@triton.autotune` and subclasses of its `Autotuner` act as `@tunedb.autotune`.

    Call it before importing the library whose kernels it is for. It lasts until every call's result is undone.

    check: overrules how the configs of the kernels that it names are checked when they are tuned. A kernel gets
        `{"tolerance": 0.02}`, `{"ignore": ["an_argument"]}`, both, or False for no check.
    """
    from triton.runtime.autotuner import Autotuner

    return Patch(Autotuner, overrules_of(check))


def _routing(autotuner: Any) -> Callable[..., None]:
    stock = autotuner.__init__

    @wraps(stock)
    def __init__(self: Any, *args: Any, **keywords: Any) -> None:
        from .kernel import Kernel, KernelOptions

        if isinstance(self, Kernel):
            stock(self, *args, **keywords)
        else:
            self.__class__ = Kernel if type(self) is autotuner else _beneath(self.__class__, Kernel)
            Kernel.__init__(self, *args, **keywords)
            overrules = {name: overrule for given in _patches.values() for name, overrule in given.items()}
            self.tunedb_options = KernelOptions(overrules=overrules, is_patched=True)

    return __init__


@cache
def _beneath(subclass: type, kernel: type) -> type:
    """The library's class, with ours in the place of `Autotuner`: its `super().run` then comes to tunedb."""
    return type(subclass.__name__, (subclass, kernel), {"__module__": subclass.__module__})
