"""The `--patch` options put this folder on `PYTHONPATH`, so every Python process of the program runs this first.

It waits for the process to import what is to be patched: one that never does pays nothing.
"""

import os
import sys
from collections.abc import Callable
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import ModuleType
from typing import Any

_MODULES = {"triton": "triton", "inductor": "torch._inductor.compile_fx"}


class _AfterImport:
    def __init__(self, module: str, then: Callable[[], object]) -> None:
        self._module, self._then, self._finding = module, then, False

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != self._module or self._finding:
            return None
        self._finding = True
        try:
            spec = find_spec(name)
        finally:
            self._finding = False
        if spec and spec.loader:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_go_on(module: ModuleType) -> None:
                execute(module)
                self._then()

            loader.exec_module = execute_and_go_on
        return spec


def after_import(module: str, then: Callable[[], object]) -> None:
    if module in sys.modules:
        then()
    else:
        sys.meta_path.insert(0, _AfterImport(module, then))


def patch_after_import(patches: list[str]) -> None:
    for patch, module in _MODULES.items():
        if patch in patches:
            after_import(module, partial(_patch, patch))


def _patch(name: str) -> None:
    import tunedb

    getattr(tunedb, f"patch_{name}")()


def _run_the_one_that_this_hides() -> None:
    here = Path(__file__).parent
    spec = PathFinder.find_spec("sitecustomize", [folder for folder in sys.path if Path(folder) != here])
    if spec and spec.loader:
        spec.loader.exec_module(module_from_spec(spec))


if __name__ == "sitecustomize":
    patch_after_import(os.environ.get("_TUNEDB_PATCHES", "").split())
    _run_the_one_that_this_hides()
