"""Routing other people's kernels through tunedb.

Triton's `Autotuner` is patched, not its decorator: libraries also subclass it, or import the decorator by name. This
file imports no torch, since it may run at the end of `import triton`.
"""

from functools import cache, wraps
from typing import Any, Self

from triton.runtime.autotuner import Autotuner


class Patch:
    """Call `undo`, or use it in a `with`. Kernels that were decorated in the meantime stay with tunedb."""

    def __init__(self) -> None:
        self._active = True

    def undo(self) -> None:
        global _patches
        _patches -= self._active
        self._active = False
        if not _patches:
            Autotuner.__init__ = _stock_init

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


_stock_init, _patches = Autotuner.__init__, 0


def patch_triton() -> Patch:
    """From now on, `@triton.autotune` and subclasses of its `Autotuner` act as `@tunedb.autotune`.

    Call it before importing the library whose kernels it is for. It lasts until every call's result is undone.
    """
    global _patches
    _patches += 1
    Autotuner.__init__ = _routing_init
    return Patch()


@wraps(_stock_init)
def _routing_init(self: Any, *args: Any, **keywords: Any) -> None:
    from .kernel import Kernel

    if isinstance(self, Kernel):
        _stock_init(self, *args, **keywords)
    else:
        self.__class__ = Kernel if type(self) is Autotuner else _beneath(self.__class__, Kernel)
        Kernel.__init__(self, *args, **keywords)


@cache
def _beneath(subclass: type, kernel: type) -> type:
    """The library's class, with ours in the place of `Autotuner`: its `super().run` then comes to tunedb."""
    return type(subclass.__name__, (subclass, kernel), {"__module__": subclass.__module__})
