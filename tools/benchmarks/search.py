"""What a budgeted search finds in a tenth of an exhaustive tuning's time."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

import tunedb
from tunedb.core import settings
from tunedb.core.records import Candidate
from tunedb.lookup.catalog import Catalog
from tunedb.report.regret import summarise
from tunedb.runtime import devices
from tunedb.sharing.exporting import export
from tunedb.tuner.search import order
from tunedb_kernels import linear

from .gemm import LLAMA
from .results import print_table
from .timers import Replay, interleaved, operands

WORKLOAD = [{"op": "linear", "shape": {"M": "1..4096", "N": n, "K": k, "dtype": "bfloat16"}} for n, k in LLAMA]


class _AtRandom:
    def __init__(
        self, spec: object, problem: object, target: object, candidates: Sequence[Candidate], _: object
    ) -> None:
        self._order = random.sample(candidates, len(candidates))

    def observe(self, *_: object) -> None:
        pass

    assume = observe

    def ranked(self) -> list[Candidate]:
        return self._order


@contextmanager
def _random_search() -> Iterator[None]:
    """The default first, as always, and then any candidate; with the same shares of time and the same finals."""
    random.seed(0)
    with patch.object(order, "Surrogate", _AtRandom), patch.object(order, "WINNERS", 0):
        yield


def budget(folder: Path) -> None:
    """Llama-3-8B's projections in every bucket of M: from nothing, and from another GPU's seed if one is shipped."""
    here = devices.target_of(devices.pick(None)).gpu
    options: dict[str, Any] = {"workload": WORKLOAD, "device": "cuda"}
    full = tunedb.tune(db=folder / "exhaustive.db", retune=True, **options)
    if full.compiled:  # waiting for the compiler is not the GPU's time
        full = tunedb.tune(db=full.db, retune=True, **options)
    runs = {"exhaustive": full}
    others = sorted({target.gpu for target in Catalog().stored_targets()} - {here})
    for name in ["search from nothing", *(f"search from the {gpu}'s seed" for gpu in others), "random search"]:
        (db := folder / f"{len(runs)}.budget.db").unlink(missing_ok=True)
        for gpu in others:
            if gpu in name:
                export(db, gpu=gpu, ops=["linear"])
        with _random_search() if name == "random search" else nullcontext():
            runs[name] = tunedb.tune(db=db, budget=0.098 * full.gpu_seconds, **options)

    ratios: dict[str, list[float]] = {name: [] for name in [*runs, "the default"]}
    with patch.object(settings, "shipped_databases", list):
        layers = {name: [report.db] for name, report in runs.items()} | {"the default": list[Path]()}
        databases = {name: tunedb.Database(paths) for name, paths in layers.items()}
        for shape in (result.shape for result in full.results):
            sets, replays, chosen = operands(shape), {}, dict[str, Candidate]()
            for name, database in databases.items():
                choice = database.lookup("linear", shape)
                if (key := chosen.setdefault(name, Candidate.of(choice.backend, choice.config))) not in replays:
                    tunedb.configure(db=layers[name])
                    replays[key] = Replay(linear, sets)
            times = interleaved({str(key): replay.time_us for key, replay in replays.items()}, rounds=5)
            for name, key in chosen.items():
                ratios[name].append(times[str(key)] / times[str(chosen["exhaustive"])])
    rows = []
    for name, values in ratios.items():
        spent = (
            [f"{runs[name].gpu_seconds:.1f}", runs[name].timed, len(runs[name].results)] if name in runs else [""] * 3
        )
        rows.append([name, *spent, *(f"{ratio:.3f}" for ratio in summarise(values) or ())])
    print_table([f"{full.problems} problems", "GPU s", "candidates", "reached", "geomean", "p95", "worst"], rows, 1)
