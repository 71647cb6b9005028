"""Launching a kernel whose config is chosen, in less host time than Triton's own `run`."""

from collections.abc import Callable, Mapping, Sequence
from types import FunctionType
from typing import Any

from triton.runtime.autotuner import Heuristics

from ..runtime import devices, triton_adapter
from ..runtime.triton_adapter import Binary, Loaded

Keywords = dict[str, Any]
Launch = Callable[[Sequence[Any], Keywords, Any, bool], Any]  # of the arguments, `grid` and `warmup`; gives the kernel
# Gives every argument by name, what tells one binary from another, and the keywords if anything was added to them.
Bind = Callable[[Sequence[Any], Keywords, Any], tuple[Keywords, object, Keywords | None]]


def _with_defaults(function: Any, values: Keywords) -> Any:
    """A copy that need not be passed these, which saves a fifth of a launch's time in Python.

    Any other parameter with no default gets `...`, which no loaded binary matches.
    """
    if not values:
        return function
    code, own = function.__code__, function.__defaults__ or ()
    defaults = (...,) * (code.co_argcount - len(own)) + own
    copy = FunctionType(code, function.__globals__, None, tuple(map(values.get, code.co_varnames, defaults)))
    copy.__kwdefaults__ = (function.__kwdefaults__ or {}) | values
    return copy


class Launcher:
    """For what lies under the decorator: a `@triton.jit` kernel, perhaps beneath `@triton.heuristics`.

    Whatever is out of the ordinary is handed to Triton's own `run`.
    """

    def __init__(self, kernel: Any) -> None:
        self._names, self._heuristics = kernel.arg_names, []
        while type(kernel) is Heuristics:
            self._heuristics += kernel.values.items()
            kernel = kernel.fn
        self.kernel, self._direct = kernel, triton_adapter.can_launch_directly(kernel)

    def current_device(self) -> Callable[[], int]:
        """Gives the number of the GPU that a launch would use, or -1 under the interpreter."""
        kernel = self.kernel
        while hasattr(kernel.fn, "fn"):
            kernel = kernel.fn
        if triton_adapter.is_interpreted(kernel):
            return lambda: -1
        devices.start()
        return devices.current_gpu()

    def binder(self, index: int, config: Any) -> Bind:
        """Of a launch with this config. It runs the hook and the heuristics."""
        knobs, hook = config.all_kwargs(), config.pre_hook
        elaborate = hook or self._heuristics
        bind = _with_defaults(triton_adapter.binder(self.kernel, devices.target_at(index).arch or ""), knobs)

        def bound(args: Sequence[Any], keywords: Keywords, grid: Any) -> tuple[Keywords, object, Keywords | None]:
            completed = self.completed(args, dict(**keywords, **knobs), grid, False, hook) if elaborate else None
            arguments, specialisation, options = bind(*args, **(completed or keywords))
            if not options:
                return arguments, tuple(specialisation), completed
            try:
                return arguments, (*specialisation, frozenset(options.items())), completed
            except TypeError:  # an option such as `extern_libs` is a dict
                return arguments, (*specialisation, repr(options)), completed

        return bound

    def prepare(self, index: int, config: Any) -> Launch:
        """Launches with this config on the current device, whose number is `index`."""
        kernel, knobs, hook = self.kernel, config.all_kwargs(), config.pre_hook

        def through_triton(args: Sequence[Any], keywords: Keywords, grid: Any, warmup: bool) -> Any:
            keywords = self.completed(args, dict(**keywords, **knobs), grid, warmup, hook)
            with triton_adapter.own_launches:
                return kernel.run(*args, grid=grid, warmup=warmup, **keywords)

        if not self._direct or "ir_override" in knobs:
            return through_triton
        arch, bind = devices.target_at(index).arch or "", self.binder(index, config)
        stream, is_watched = devices.raw_stream(), triton_adapter.is_watched
        loaded: dict[object, Loaded] = {}

        def directly(args: Sequence[Any], keywords: Keywords, grid: Any, warmup: bool) -> Any:
            if warmup or is_watched(kernel):
                return through_triton(args, keywords, grid, warmup)
            bound, key, completed = bind(args, keywords, grid)
            if (found := loaded.get(key)) is None:
                completed = completed or dict(**keywords, **knobs)
                if not triton_adapter.can_launch_directly(kernel):  # a hook on compiling has been set since
                    with triton_adapter.own_launches:
                        return kernel.run(*args, grid=grid, warmup=False, **completed)
                found = loaded[key] = triton_adapter.specialise(kernel, arch, args, completed)[0].load(index)
            if callable(grid):
                grid = grid(bound)
            axes = len(grid)
            y, z = grid[1] if axes > 1 else 1, grid[2] if axes > 2 else 1
            found.launch(grid[0], y, z, stream(index), *found.fixed, *bound.values())
            return found.compiled

        return directly

    def binaries(self, arch: str, config: Any, args: Sequence[Any], keywords: Keywords, grid: Any) -> list[Binary]:
        """What a launch would load, unless it would leave that to Triton."""
        keywords = keywords | config.all_kwargs()
        if not self._direct or "ir_override" in keywords:
            return []
        # The hook runs too, since it may set a descriptor's block shape.
        self.completed(args, keywords, grid, False, config.pre_hook)
        return [triton_adapter.specialise(self.kernel, arch, args, keywords)[0]]

    def named(self, args: Sequence[Any], keywords: Mapping[str, Any], grid: Any, warmup: bool = False) -> Keywords:
        """The arguments as hooks and heuristics take them."""
        return dict(zip(self._names, args, strict=False), grid=grid, warmup=warmup, **keywords)

    def completed(self, args: Sequence[Any], keywords: Keywords, grid: Any, warmup: bool, hook: Any) -> Keywords:
        """Run the config's `pre_hook`, then add what the heuristics give."""
        named = dict(zip(self._names, args, strict=False), grid=grid, warmup=warmup, **keywords)  # `named`, in line
        if hook:
            hook(dict(named))
        for name, heuristic in self._heuristics:
            keywords[name] = named[name] = heuristic(named)
        return keywords
