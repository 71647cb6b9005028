"""The `--patch` options put this folder on `PYTHONPATH`, so every Python process of the program runs this first.

It waits for the process to import what is to be patched: one that never does pays nothing.
"""

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import ModuleType
from typing import Any

_MODULES = {"triton": "triton", "inductor": "torch._inductor.compile_fx"}


class _AfterImport:
    def __init__(self, patch: str) -> None:
        self._patch, self._finding = patch, False

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != _MODULES[self._patch] or self._finding:
            return None
        self._finding = True
        try:
            spec = find_spec(name)
        finally:
            self._finding = False
        if spec and spec.loader:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                import tunedb

                getattr(tunedb, f"patch_{self._patch}")()

            loader.exec_module = execute_and_patch
        return spec


def patch_after_import(patches: list[str]) -> None:
    sys.meta_path[:0] = [_AfterImport(patch) for patch in _MODULES if patch in patches]


def _run_the_one_that_this_hides() -> None:
    here = Path(__file__).parent
    spec = PathFinder.find_spec("sitecustomize", [folder for folder in sys.path if Path(folder) != here])
    if spec and spec.loader:
        spec.loader.exec_module(module_from_spec(spec))


if __name__ == "sitecustomize":
    patch_after_import(os.environ.get("_TUNEDB_PATCHES", "").split())
    _run_the_one_that_this_hides()
