"""`tunedb.autotune` itself: its arguments, and what is wrong with them."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import triton

from ..core.errors import UsageError
from ..core.records import Buckets, is_buckets
from ..runtime import triton_adapter
from .call import Checking, Reference
from .identity import Naming
from .kernel import Kernel, KernelOptions
from .patch import follow_tracing, stock_run
from .plain import PlainKernel
from .replay.addresses import layers

_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg", "pre_hook", "ir_override")


def autotune(
    configs: Iterable[Any] = (),
    key: Sequence[str] = (),
    prune_configs_by: Mapping[str, Any] | None = None,
    reset_to_zero: Sequence[str] | None = None,
    restore_value: Sequence[str] | None = None,
    pre_hook: Callable[..., Any] | None = None,
    post_hook: Callable[..., Any] | None = None,
    warmup: int | None = None,
    rep: int | None = None,
    use_cuda_graph: bool = False,
    do_bench: Callable[..., Any] | None = None,
    cache_results: bool = False,
    *,
    buckets: Mapping[str, Buckets] | None = None,
    interpolate: bool = True,
    default: Any = None,
    reference: Reference | None = None,
    tolerance: float | None = None,
    name: str | None = None,
    widen: bool = False,
) -> Callable[[Any], Any]:
    """`triton.autotune`, with each config looked up instead of benchmarked. The arguments before `*` are Triton's.

    configs: each a `triton.Config`, or a dict of knobs and launch options, such as `tunedb.space` gives.
    buckets: for keys that are sizes: `"pow2"`, or a rising list of upper edges. By default each value is its own.
    interpolate: with False, a config serves only the keys or buckets that it was tuned for.
    default: which of `configs` serves where nothing is tuned; a dict may give only some knobs. By default, the first
        that fits.
    reference: takes a dict of the arguments by name, and gives `{name: right content}` for those that the kernel
        writes. Without it, the result that most configs agree on counts as right.
    tolerance: the largest error of a right result, in place of the bound that follows the dtypes.
    name: the kernel's name in databases. With it, an edited kernel keeps its rows, labelled stale.
    widen: also tune it beyond its list, as `--widen` does. With no configs it stays a plain kernel, and needs no key.
    """
    listed = [_config(config) for config in configs or ()]
    wanted = dict(default or {}) if isinstance(default, Mapping | None) else _config(default).all_kwargs()
    rules = {size: rule if isinstance(rule, str) else list(rule) for size, rule in (buckets or {}).items()}
    if isinstance(key, str):
        raise UsageError(f"key={key!r} must be a list of argument names: write [{key!r}]")
    for size, rule in rules.items():
        if size not in key or not is_buckets(rule):
            raise UsageError(
                f"buckets={{{size!r}: {rule!r}}}: give a key, and 'exact', 'pow2' or a rising list of sizes"
            )
    if wanted and not any(wanted.items() <= config.all_kwargs().items() for config in listed):
        raise UsageError(f"the default {wanted} is not one of the configs")
    if tolerance is not None and not tolerance >= 0:
        raise UsageError(f"tolerance={tolerance} must be 0 or more")
    if name is not None and not re.fullmatch(r"[\w.-]+", name):
        raise UsageError(f"name={name!r} may hold only letters, digits, '_', '.' and '-'")

    def decorate(fn: Any) -> Any:
        if not hasattr(fn, "arg_names"):
            raise UsageError(f"@tunedb.autotune goes above @triton.jit, but it was given {fn!r}")
        plain = [layer for layer in layers(fn) if hasattr(layer, "arg_names")][-1]
        if widen and not triton_adapter.is_plain(plain):
            raise UsageError(f"widen=True is for what @triton.jit makes, and not for a {type(plain).__name__}")
        if widen and not listed:
            PlainKernel(plain, stock_run, {}, name, Checking(tolerance=tolerance, do_bench=do_bench))
            follow_tracing()
            return fn
        hooks = pre_hook, post_hook, prune_configs_by, warmup, rep, use_cuda_graph, do_bench, cache_results
        kernel = Kernel(fn, fn.arg_names, listed, key, reset_to_zero, restore_value, *hooks)
        naming = Naming((), name, rules, interpolate)
        kernel.tunedb_options = KernelOptions(naming, wanted, Checking(reference, tolerance), widen=widen)
        return kernel

    return decorate


def _config(config: Any) -> Any:
    if isinstance(config, Mapping):
        knobs = {name: value for name, value in config.items() if name not in _OPTIONS}
        return triton.Config(knobs, **{name: config[name] for name in _OPTIONS if name in config})
    if not isinstance(config, triton.Config):
        raise UsageError(f"a config must be a triton.Config or a dict, not {config!r}")
    return config
