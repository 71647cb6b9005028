"""A pickled model names each class by its module. These are the modules that releases 0.1 and 0.2 had them in."""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

_MOVED = {
    "generating": "generation.generate",
    "lean": "layers.lean",
    "modules": "layers.overlays",
    "quantized": "layers.quantized",
    "recognition": "layers.recognition",
    "rope_patch": "layers.rotary",
    "saving": "checkpoints.saving",
}
_PICKLED = "Tuned", "Quantized", "Norm", "FeedForward", "_blank", "save_pretrained"  # how the names begin


class _FormerModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        """Tools that look through `sys.modules` ask for other names, which must not import `transformers`."""
        if not name.startswith(_PICKLED):
            raise AttributeError(name)
        package, _, former = self.__name__.rpartition(".")
        return getattr(import_module(f"{package}.{_MOVED[former]}"), name)


def add_former_modules() -> None:
    for former in _MOVED:
        name = f"{__package__}.{former}"
        sys.modules[name] = _FormerModule(name)
