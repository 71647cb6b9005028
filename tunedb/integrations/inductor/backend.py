"""The two ways in: `torch.compile(backend="tunedb")`, and `patch_inductor` for programs that compile by themselves."""

import hashlib
import logging
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, Self, TypeVar

from torch import Tensor
from torch.fx import Graph, GraphModule

from ...core import registry, settings
from ...core.errors import TunedbError
from ...core.version import __version__
from ...runtime import serving
from . import adapter, generated, graph_pass, padding, row_masks, swaps

log = logging.getLogger("tunedb")

T = TypeVar("T")


class FromDatabase(adapter.Policy):
    def __init__(self) -> None:
        for op in swaps.OPS:  # a graph from Inductor's cache may call them
            registry.load(op)

    def key(self) -> str | None:
        if (policy := settings.policy()).job:
            return None
        code = sorted(Path(__file__).parent.glob("*.py"))  # a graph that other code has rewritten is not to serve
        try:
            files = [path for path in (*code, *settings.layers()) if path.is_file()]
            content = _digest(*((path, path.stat().st_size, path.stat().st_mtime_ns) for path in files))
        except OSError:  # a database that cannot be read is skipped, and a graph made without it is not kept
            return None
        return repr([__version__, policy[:3], adapter.convolves_in_tf32(), content])

    def rewrite_program(self, module: GraphModule) -> None:
        if not settings.policy().disabled:
            _or_inductors(row_masks.rewrite, module)

    def rewrite_graph(self, graph: Graph) -> str | None:
        return _or_inductors(graph_pass.rewrite, graph)

    def rewrite_kernel(self, source: str) -> str | None:
        return _or_inductors(generated.rewrite, source)

    def stand_in(self, source: str) -> object | None:
        return _or_inductors(generated.stand_in, source)

    def should_pad(self, a: Tensor, b: Tensor) -> bool | None:
        return _or_inductors(padding.should_pad, a, b)


@lru_cache(maxsize=1)
def _digest(*files: tuple[Path, int, int]) -> str:
    """Of their content, so that a copy of Inductor's cache still serves beside a copy of the databases."""
    serving.reread()  # what is cached under this key must come from these rows
    digest = hashlib.sha256()
    for path, *_ in files:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def _or_inductors(answer: Callable[..., T], *question: Any) -> T | None:
    try:
        return answer(*question)
    except TunedbError:
        raise
    except Exception as error:  # Inductor's graphs and sources are private too
        log.debug("%s failed", answer.__name__, exc_info=True)
        adapter.give_way(error)
        return None


def tunedb(
    graph: GraphModule, inputs: Sequence[Any], mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Any:
    """The back end. `torch.compile` finds it by its entry point."""
    return adapter.compile_graph(graph, inputs, mode, options, FromDatabase())


tunedb.reset = adapter.reset  # type: ignore[attr-defined]


class Patch:
    """Call `undo`, or use it in a `with`. What was compiled in the meantime stays as it is."""

    def __init__(self) -> None:
        self._policy = FromDatabase()
        if adapter.install():
            adapter.everywhere.append(self._policy)

    def undo(self) -> None:
        if self._policy in adapter.everywhere:
            adapter.everywhere.remove(self._policy)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def patch_inductor() -> Patch:
    """From now on, whatever Inductor compiles is as under `torch.compile(backend="tunedb")`, AOTInductor included."""
    return Patch()
