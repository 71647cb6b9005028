"""`--patch-triton` puts this folder on `PYTHONPATH`, so every Python process of the program runs this first.

It waits for the process to import Triton: one that never does pays nothing.
"""

import sys
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import ModuleType
from typing import Any


class _AfterTriton:
    def __init__(self) -> None:
        self._finding = False

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != "triton" or self._finding:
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

                tunedb.patch_triton()

            loader.exec_module = execute_and_patch
        return spec


def _run_the_one_that_this_hides() -> None:
    here = Path(__file__).parent
    spec = PathFinder.find_spec("sitecustomize", [folder for folder in sys.path if Path(folder) != here])
    if spec and spec.loader:
        spec.loader.exec_module(module_from_spec(spec))


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _AfterTriton())
    _run_the_one_that_this_hides()
