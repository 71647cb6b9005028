"""A persistent autotune database for GPU kernels, with a PyTorch dispatcher.

The names in `__all__` are the public interface. Each loads on first use, so `import tunedb` imports no torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from .database import Database
    from .errors import DatabaseError, MissError, TunedbError, UsageError
    from .records import Choice, Config, Problem, Target
    from .runtime.definition import op, space
    from .runtime.dropin.decorator import autotune
    from .runtime.dropin.patch import patch_triton
    from .runtime.plan import Plan
    from .runtime.serving import configure, stats
    from .tuner.job import tune
    from .tuner.warmup import warmup

__all__ = [
    "Choice",
    "Config",
    "Database",
    "DatabaseError",
    "MissError",
    "Plan",
    "Problem",
    "Target",
    "TunedbError",
    "UsageError",
    "autotune",
    "configure",
    "op",
    "patch_triton",
    "space",
    "stats",
    "tune",
    "warmup",
]

_HOMES = {
    "database": ["Database"],
    "errors": ["DatabaseError", "MissError", "TunedbError", "UsageError"],
    "records": ["Choice", "Config", "Problem", "Target"],
    "runtime.definition": ["op", "space"],
    "runtime.dropin.decorator": ["autotune"],
    "runtime.dropin.patch": ["patch_triton"],
    "runtime.plan": ["Plan"],
    "runtime.serving": ["configure", "stats"],
    "tuner.job": ["tune"],
    "tuner.warmup": ["warmup"],
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for home, names in _HOMES.items():
            if name in names:
                globals()[name] = getattr(import_module(f".{home}", __name__), name)
                return globals()[name]
        raise AttributeError(f"module 'tunedb' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
