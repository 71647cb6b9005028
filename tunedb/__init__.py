"""A persistent autotune database for GPU kernels, with a PyTorch dispatcher.

The names in `__all__` are the public interface. Each loads on first use, so `import tunedb` imports no torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .core import callbacks as _callbacks
from .core.version import __version__ as __version__

if TYPE_CHECKING:
    from .core.errors import DatabaseError, MissError, TunedbError, UsageError
    from .core.records import Choice, Config, Problem, Target
    from .core.settings import is_batch_invariant
    from .dropin.decorator import autotune
    from .dropin.patch import patch_triton
    from .integrations.inductor.backend import patch_inductor
    from .lookup.database import Database
    from .lookup.reverts import revert
    from .report.runs import RunSummary, runs
    from .runtime.cuda_kernel import CudaKernel
    from .runtime.definition import op
    from .runtime.metrics import metrics
    from .runtime.op import space
    from .runtime.plan import Plan
    from .runtime.serving import configure
    from .sharing.remote.compacting import compact
    from .sharing.remote.pulling import pull
    from .sharing.remote.pushing import push
    from .tuner.job import tune
    from .tuner.warmup import warmup
    from .workloads.quantization import LayerScheme, Quantization
    from .workloads.tally import stats

__all__ = [
    "Choice",
    "Config",
    "CudaKernel",
    "Database",
    "DatabaseError",
    "LayerScheme",
    "MissError",
    "Plan",
    "Problem",
    "Quantization",
    "RunSummary",
    "Target",
    "TunedbError",
    "UsageError",
    "autotune",
    "compact",
    "configure",
    "is_batch_invariant",
    "metrics",
    "op",
    "patch_inductor",
    "patch_triton",
    "pull",
    "push",
    "revert",
    "runs",
    "space",
    "stats",
    "tune",
    "warmup",
]

_HOMES = {
    "integrations.inductor.backend": ["patch_inductor"],
    "lookup.database": ["Database"],
    "lookup.reverts": ["revert"],
    "report.runs": ["RunSummary", "runs"],
    "core.errors": ["DatabaseError", "MissError", "TunedbError", "UsageError"],
    "core.records": ["Choice", "Config", "Problem", "Target"],
    "core.settings": ["is_batch_invariant"],
    "runtime.cuda_kernel": ["CudaKernel"],
    "runtime.definition": ["op"],
    "dropin.decorator": ["autotune"],
    "dropin.patch": ["patch_triton"],
    "runtime.metrics": ["metrics"],
    "runtime.op": ["space"],
    "runtime.plan": ["Plan"],
    "runtime.serving": ["configure"],
    "sharing.remote.compacting": ["compact"],
    "sharing.remote.pulling": ["pull"],
    "sharing.remote.pushing": ["push"],
    "tuner.job": ["tune"],
    "tuner.warmup": ["warmup"],
    "workloads.quantization": ["LayerScheme", "Quantization"],
    "workloads.tally": ["stats"],
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for home, names in _HOMES.items():
            if name in names:
                globals()[name] = getattr(import_module(f".{home}", __name__), name)
                return globals()[name]
        raise AttributeError(f"module 'tunedb' has no attribute {name!r}")


def _tune_now(*what: Any) -> int:
    from .tuner.on_demand import tune_now

    return tune_now(*what)


def _check_now(*what: Any) -> Any:
    from .tuner.spot_check import check_now

    return check_now(*what)


_callbacks.tune_now = _tune_now
_callbacks.check_now = _check_now


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
