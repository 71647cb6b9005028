"""Whether the check was right about a library's configs. The judge is what a whole pass gives, gradients included."""

import copy
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from triton.runtime.autotuner import Autotuner

import tunedb
from tunedb.core.kernel_names import plain_name
from tunedb.core.records import REJECTED, Candidate
from tunedb.dropin.identity import candidates_of
from tunedb.lookup.catalog import Catalog
from tunedb.lookup.ranking import standings
from tunedb.report.results import listing, tuned

from .library_passes import run

WRONG = 0.05  # of a tensor's norm; another order of rounding moves a pass by less
RIVALS = 2  # of a seeded fault


class Audit:
    """Make it before the passes first run, so that it sees the configs that each kernel is offered."""

    def __init__(self, passes: Sequence[str]) -> None:
        self._passes, self._is_halved = passes, False
        self._offered: dict[Any, dict[Candidate, Any]] = defaultdict(dict)
        self._faults: dict[str, list[dict[str, Any]]] = defaultdict(list)
        prune = Autotuner.prune_configs

        def noting(kernel: Any, keywords: dict[str, Any]) -> list[Any]:
            self._offered[kernel] |= candidates_of(configs := [*prune(kernel, keywords)])
            return configs

        Autotuner.prune_configs = noting

    def rejected(self, db: Path) -> list[tuple[str, bool]]:
        """Each config that the check rejected, and whether a pass does go wrong with it."""
        right, found = self._results(), []
        for tuning in tuned(Catalog(db)):
            for row in (row for row in standings(tuning).failed if row.failure in REJECTED):
                kernel = next(k for k in self._offered if k.base_fn.__name__ == plain_name(tuning.problem.op))
                chosen = dict(kernel.cache)
                kernel.cache.update(dict.fromkeys(chosen, self._offered[kernel][row.candidate]))
                error = self._error(right)
                kernel.cache.update(chosen)
                found.append((f"{tuning.problem} {row.candidate}: {row.reason}; moves by {error:.3g}", error > WRONG))
        return found

    def seeded(self, db: Path) -> tuple[int, list[tuple[str, bool]], float]:
        """Tunes anew, while each kernel's first config runs only half of its programs, and so is the fastest too.

        Gives the count of calls, those that it won (each with whether it warned), and how far the passes moved.
        """
        right = self._results()
        tunedb.configure(db=db)
        for kernel in self._offered:
            kernel.prune_configs = partial(self._with_a_fault, kernel, kernel.prune_configs)
            kernel._run, kernel._do_bench = partial(self._launch, kernel._run), None
        error, results = self._error(right), listing(Catalog(db))
        won = [(f"{r.op} {r.shape}", bool(r.doubts)) for r in results if r.config in self._faults[plain_name(r.op)]]
        return len(results), won, error

    def _with_a_fault(self, kernel: Any, prune: Callable[..., list[Any]], keywords: dict[str, Any]) -> list[Any]:
        configs = [copy.copy(config) for config in prune(keywords)[: 1 + RIVALS]]
        for place, config in enumerate(configs):
            config.pre_hook = partial(self._before, config.pre_hook, place == 0 and len(configs) > 1)
        self._faults[kernel.base_fn.__name__] += [c.config for c in candidates_of(configs[:1]) if configs[1:]]
        return configs

    def _before(self, hook: Any, is_halved: bool, arguments: dict[str, Any]) -> None:
        self._is_halved = is_halved
        if hook:
            hook(arguments)

    def _launch(self, launch: Callable[..., Any], grid: Any, *args: Any, **keywords: Any) -> Any:
        def halved(meta: dict[str, Any]) -> tuple[int, ...]:
            sizes = [*(grid(meta) if callable(grid) else grid)]
            sizes[sizes.index(max(sizes))] -= max(sizes) // 2 * self._is_halved
            return tuple(sizes)

        return launch(halved, *args, **keywords)

    def _results(self) -> list[torch.Tensor]:
        results = []
        for name in self._passes:
            run(name, seed=1)  # so that memory which a config leaves unwritten does not hold the right values
            results += [result.float() for result in run(name)]
        return results

    def _error(self, right: Sequence[torch.Tensor]) -> float:
        errors = [(a - b).norm() / b.norm().clamp_min(1e-30) for a, b in zip(self._results(), right, strict=True)]
        return torch.stack(errors).nan_to_num(torch.inf).max().item()
