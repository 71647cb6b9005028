"""Tuning public libraries' kernels from a replay folder, against tuning them inside their program."""

import os
import pickle
import shutil
import sys
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

import tunedb
from tunedb.core.records import Candidate
from tunedb.lookup.catalog import Catalog
from tunedb.report.regret import summarise
from tunedb.report.results import JobReport
from tunedb.runtime import devices
from tunedb.tuner.measure.case import Case
from tunedb.tuner.measure.replay_case import cases_of
from tunedb.workloads import call_counts, replay_folder

from .results import print_table
from .timers import interleaved

PROGRAM = [sys.executable, "-m", "tools.benchmarks.library_passes"]
INSIDE = "inside the program, warm cache"
SHARE = 0.195  # a search overruns its budget a little, and must stay within a fifth


def replay(folder: Path) -> None:
    """Needs `pip install fla-core liger-kernel`. A cold cache holds only what recording compiled: each default."""
    recording, cache, spare = folder / "replay", folder / "cache", folder / "cold-cache"
    runs: dict[str, JobReport] = {}

    def tune(name: str, **options: Any) -> float:
        """With `--keep`, a later run carries on from here."""
        if not (kept := folder / f"{len(runs)}.replay.pickle").exists():
            kept.write_bytes(pickle.dumps(tunedb.tune(db=kept.with_suffix(".db"), **options)))
        runs[name] = report = pickle.loads(kept.read_bytes())
        print(f"{name}: {report.seconds:.0f} s from start to end", flush=True)
        return float(report.gpu_seconds or report.seconds)

    with patch.dict(os.environ, TRITON_CACHE_DIR=str(cache), FLA_CACHE_RESULTS="0"):
        if not spare.exists():
            if call_counts.record([*PROGRAM, "--parallel"], None, recording, patches=["triton"])[0]:
                raise SystemExit("a library failed while it was recorded")
            shutil.copytree(cache, spare)
        print(f"The folder has {sum(file.stat().st_size for file in recording.glob('*/*')) >> 20} MiB", flush=True)
        cold = tune("replay, cold cache", replay=recording)
        with patch.dict(os.environ, TRITON_CACHE_DIR=str(spare)):
            tune("replay in a fifth of that, cold cache", replay=recording, budget=SHARE * cold)
        warm = tune(INSIDE, command=PROGRAM, patch_triton=True)
        tune("replay in a fifth of that, warm cache", replay=recording, budget=SHARE * warm)
        catalogs = {name: Catalog(report.db) for name, report in runs.items()} | {"the default": Catalog([])}
        ratios = {case.problem: _race(case, catalogs) for case in cases_of(replay_folder.read(recording)[1])}
    rows = []
    for name in catalogs:
        spent: list[object] = [""] * 3
        if report := runs.get(name):
            tuned = sum(result.backend is not None for result in report.results)
            spent = [f"{report.gpu_seconds or report.seconds:.1f}", report.timed, tuned]
        rows.append([name, *spent, *(f"{x:.3f}" for x in summarise([ratio[name] for ratio in ratios.values()]) or ())])
    print_table([f"{runs[INSIDE].problems} problems", "s", "configs", "tuned", "geomean", "p95", "worst"], rows, 1)
    for problem, ratio in ratios.items():
        if losses := {name: round(x, 2) for name, x in ratio.items() if x > 1.05 and name in runs}:
            print(f"{problem.op}: {losses}")


def _race(case: Case, catalogs: dict[str, Catalog]) -> dict[str, float]:
    """The time of what each database serves, over that of the winner from inside the program."""
    harness = case.open(device := devices.pick(None))

    def runs(candidate: Candidate) -> bool:
        try:
            with harness.launched(candidate):
                return True
        except Exception:
            return False

    offers = {name: case.offers(devices.target_of(device), catalog) for name, catalog in catalogs.items()}
    chosen = {name: next(o.candidate for o in ladder if runs(o.candidate)) for name, ladder in offers.items()}
    clock, launches = harness.clock, min(4, harness.clock.most_launches)
    with torch.no_grad():
        samplers = {str(c): clock.sampler(harness.bind(c), launches) for c in chosen.values()}
        times = interleaved({key: partial(lambda sample: min(sample(2)), s) for key, s in samplers.items()}, rounds=9)
    return {name: times[str(candidate)] / times[str(chosen[INSIDE])] for name, candidate in chosen.items()}
