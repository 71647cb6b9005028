"""Routing other people's kernels through tunedb.

Triton's classes are patched, not its decorators: libraries also subclass them, or import the decorators by name. This
file imports neither torch nor Triton at its top, since `--patch-triton` imports it from inside `import triton`.
"""

import threading
from collections.abc import Callable
from functools import cache, partial, wraps
from types import MethodType
from typing import TYPE_CHECKING, Any, Self
from weakref import WeakSet, WeakValueDictionary

from ..core.checks import GivenChecks, Overrules, overrules_of
from ..startup.sitecustomize import after_import

if TYPE_CHECKING:
    from .plain import PlainKernel

Method = Callable[..., Any]

_lock = threading.RLock()
_patches: dict["Patch", Overrules] = {}
_methods: dict[tuple[type, str], Method] = {}  # ours, by where they were put
_defined: "WeakValueDictionary[int, Any]" = WeakValueDictionary()  # the plain kernels made meanwhile, by their ids
_borrowed: "WeakSet[PlainKernel]" = WeakSet()  # plain kernels that are older than the patch, and go back at its end


class Patch:
    """Call `undo`, or use it in a `with`. Kernels that were decorated in the meantime stay with tunedb."""

    def __init__(self, overrules: Overrules) -> None:
        with _lock:
            _install()
            _patches[self] = overrules

    def undo(self) -> None:
        with _lock:
            overrules = _patches.pop(self, {})
            if not _patches:
                _uninstall(overrules)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def patch_triton(check: GivenChecks | None = None) -> Patch:
    """From now on, `@triton.autotune` and subclasses of its `Autotuner` act as `@tunedb.autotune`.

    Call it before importing the library whose kernels it is for. Any kernel that was tuned with `--widen`, a plain
    `@triton.jit` one too, is served even if it was defined earlier. It lasts until every call's result is undone.

    check: overrules how the configs of the kernels that it names are checked when they are tuned. A kernel gets
        `{"tolerance": 0.02}`, `{"ignore": ["an_argument"]}`, both, or False for no check.
    """
    return Patch(overrules_of(check))


def stock_run(kernel: Any) -> Method:
    """A plain kernel's `run` with no detour through us, unless someone has patched its class over ours."""
    run = type(kernel).run
    is_ours = _methods.get((type(kernel), "run")) == run
    return MethodType(run.__wrapped__ if is_ours else run, kernel)


def _install() -> None:
    from triton.runtime.autotuner import Autotuner
    from triton.runtime.interpreter import InterpretedFunction
    from triton.runtime.jit import JITFunction

    wrappers = {(Autotuner, "__init__"): _routing, (Autotuner, "run"): _adopting}
    for kind in (JITFunction, InterpretedFunction):
        wrappers |= {(kind, "__init__"): _noting, (kind, "run"): _watching}
    follow_tracing()
    JITFunction.tunedb_traced = _watch_a_trace
    for (kind, name), wrapper in wrappers.items():
        if (kind, name) not in _methods:
            stock = getattr(kind, name)
            _methods[kind, name] = wraps(stock)(wrapper(kind, stock))
            setattr(kind, name, _methods[kind, name])


def _uninstall(overrules: Overrules) -> None:
    """A method that someone has wrapped in turn stays, and does nothing."""
    from triton.runtime.jit import JITFunction

    if "tunedb_traced" in vars(JITFunction):
        del JITFunction.tunedb_traced
    for (kind, name), ours in [*_methods.items()]:
        if getattr(kind, name) is ours:
            setattr(kind, name, _methods.pop((kind, name)).__wrapped__)  # type: ignore[attr-defined]
    while _borrowed:
        _borrowed.pop().release()
    while _defined:
        if "run" not in vars(kernel := _defined.popitem()[1]):
            kernel.run = partial(_first_launch, kernel, overrules)
            kernel.tunedb_traced = partial(_first_trace, kernel, overrules)


def _overrules() -> Overrules:
    return {name: overrule for given in [*_patches.values()] for name, overrule in given.items()}


def _routing(kind: type, stock: Method) -> Method:
    def __init__(self: Any, *args: Any, **keywords: Any) -> None:
        from .kernel import Kernel, KernelOptions

        if isinstance(self, Kernel) or not _patches:
            stock(self, *args, **keywords)
        else:
            self.__class__ = Kernel if type(self) is kind else _beneath(self.__class__, Kernel)
            Kernel.__init__(self, *args, **keywords)
            self.tunedb_options = KernelOptions(overrules=_overrules(), is_patched=True)

    return __init__


def _adopting(kind: type, stock: Method) -> Method:
    """An autotuner that is older than the patch is ours only if it has widened rows, or is to get them."""

    def run(self: Any, /, *args: Any, **keywords: Any) -> Any:
        if _patches and not hasattr(self, "tunedb_options"):
            from .kernel import Kernel, KernelOptions

            ours = Kernel if type(self) is kind else _beneath(self.__class__, Kernel)
            if Kernel.adopt(self, ours, KernelOptions(overrules=_overrules(), is_patched=True)):
                return Kernel.run(self, *args, **keywords)
        return stock(self, *args, **keywords)

    return run


def _noting(kind: type, stock: Method) -> Method:
    """The kernel itself is not changed, since Inductor pickles those that it writes."""

    def __init__(self: Any, *args: Any, **keywords: Any) -> None:
        stock(self, *args, **keywords)
        if _patches and type(self) is kind:
            with _lock:
                _defined[id(self)] = self

    return __init__


def _watching(kind: type, stock: Method) -> Method:
    """A subclass, as Gluon's is, may mean anything by a launch's options."""

    def run(self: Any, /, *args: Any, **keywords: Any) -> Any:
        if not _patches or type(self) is not kind or "run" in vars(self):
            return stock(self, *args, **keywords)
        return _taken(self).first(*args, **keywords)

    return run


def _watch_a_trace(kernel: Any, args: Any, keywords: Any, configs: Any, grids: Any) -> Any:
    if "run" in vars(kernel) or "tunedb_traced" not in vars(type(kernel)):
        return [0], {}
    return _taken(kernel).traced(args, keywords, configs, grids)


def _taken(kernel: Any) -> "PlainKernel":
    plain = _plain(kernel, _overrules())
    with _lock:
        if id(kernel) not in _defined:
            _borrowed.add(plain)
    return plain


def _plain(kernel: Any, overrules: Overrules) -> "PlainKernel":
    from .plain import PlainKernel

    return PlainKernel.of(kernel, stock_run, overrules)


def _first_launch(kernel: Any, overrules: Overrules, /, *args: Any, **keywords: Any) -> Any:
    return _plain(kernel, overrules).first(*args, **keywords)


def _first_trace(kernel: Any, overrules: Overrules, /, *launch: Any) -> Any:
    return _plain(kernel, overrules).traced(*launch)


@cache
def follow_tracing() -> None:
    """A plain kernel has nothing that a tracer reads first, so the hook waits for the tracer's import."""

    def hook() -> None:
        from ..runtime import dynamo

        dynamo.steer_traced_launches()

    after_import("torch._higher_order_ops.triton_kernel_wrap", hook)


@cache
def _beneath(subclass: type, kernel: type) -> type:
    """The library's class, with ours in the place of `Autotuner`: its `super().run` then comes to tunedb."""
    return type(subclass.__name__, (subclass, kernel), {"__module__": subclass.__module__})
