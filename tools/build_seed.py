"""Rebuild this GPU's seed database, where vLLM is installed: `python -m tools.build_seed`."""

import argparse
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import tunedb
from tunedb.cli.progress import show_progress
from tunedb.core import registry
from tunedb.core.records import Problem, Target, Tuning
from tunedb.lookup.catalog import Catalog
from tunedb.lookup.ranking import standings
from tunedb.lookup.staleness import same_gpu, stale
from tunedb.report.results import newest
from tunedb.runtime import devices
from tunedb.sharing.exporting import export
from tunedb.sharing.importing import merge
from tunedb.sharing.loaded_digests import write_note
from tunedb.sharing.pruning import prune
from tunedb.workloads import models, workload
from tunedb_kernels.attention.call import HEAD_SIZES

from .models import CONFIGS, SHARDED

SEEDS = Path(__file__).parents[1] / "seeds"
RIVALS = "tunedb_kernels.vllm.rivals"  # vLLM's kernels, without whose times its plug-in takes little
MAX_BATCH, MAX_CONTEXT = 16, 16384
MAX_TOKENS = 8192  # of one call. Larger ones are slow to tune, and are won by the same candidates
QUANTISED_ROWS = (1, 4, 16, 32, 64, 256)
PADDED_BATCH = 4
HEADS = 32  # a norm of a head has so many rows for each token


def problems() -> list[Problem]:
    """Those that every seed holds: each op's grid in `seeds/`, and the models' calls."""
    lines = [line for op in sorted(registry.announced()) for line in workload.read(SEEDS / f"{op}.jsonl")]
    return [*dict.fromkeys([*_to_tune(lines), *filter(_is_worth_its_rows, _to_tune([*_calls_of_models()]))])]


def _to_tune(lines: Sequence[workload.Line]) -> list[Problem]:
    return workload.to_tune(workload.entry_of(line, registry.spec) for line in lines)


def _calls_of_models() -> Iterator[workload.Line]:
    for name, ranks in [*dict.fromkeys(CONFIGS, 1).items(), *SHARDED.items()]:
        for quantize in (None, "int4"):
            how = models.Serving(ranks, quantize, "bfloat16", MAX_BATCH, MAX_CONTEXT)
            yield from workload.read(models.workload_of(CONFIGS[name], how))


def _is_worth_its_rows(problem: Problem) -> bool:
    """A seed must stay small. What is left out is interpolated."""
    if problem.op == "attention":
        batch = 1 if problem["mask"] == "causal" else PADDED_BATCH
        return bool(problem["B"] == batch and batch * problem["L"] <= MAX_TOKENS)
    if problem.op in ("quant_linear", "quant_gated_linear"):
        return problem["M"] in QUANTISED_ROWS
    of_a_head = problem.op == "rms_norm" and problem["N"] in HEAD_SIZES
    return bool(problem.shape.get("M", 0) <= MAX_TOKENS * (HEADS if of_a_head else 1))


def untuned(wanted: Sequence[Problem], full: Path, gpu: str) -> list[Problem]:
    """Those of them, and of the file's own, that have no fresh final."""
    with Catalog(full) as catalog:
        here, tunings = catalog.target(gpu), (t for op in catalog.op_names() for t in catalog.tunings(op))
        last = {t.problem: t for t in newest(t for t in tunings if same_gpu(t.target, here)).values()}
        return [p for p in dict.fromkeys([*wanted, *last]) if p not in last or not _is_fresh(last[p], here)]


def _is_fresh(tuning: Tuning, here: Target) -> bool:
    """A loser counts unless its back end is gone, since an edited kernel may now win. Users' drivers differ anyway."""
    op, finalists = registry.load(tuning.problem.op), standings(tuning, finalists_only=True).ranked
    losers = [row for row in finalists[1:] if row.candidate.backend in op.spec.backends]
    return all(map(op.is_current, [*finalists[:1], *losers])) and {*stale(tuning.target, here)} <= {"driver"}


def build(
    wanted: Sequence[Problem], device: str, full: Path, folder: Path, budget: str | None, survey: str | None = None
) -> list[Problem]:
    """Tune into `full`, and write a seed named after its GPU. Gives the problems that the seed lacks."""
    gpu = devices.target_of(devices.pick(device)).gpu
    seed = folder / f"{gpu.lower().replace(' ', '-')}.db"
    merge(full, sorted({*folder.glob("*.db")} - {seed}))  # a search starts from what won on other GPUs

    def tune(**options: Any) -> None:
        with show_progress() as progress:
            if tunedb.tune(db=full, device=device, label="seed", progress=progress, **options).interrupted:
                raise SystemExit("interrupted; the seed is unchanged")

    if todo := untuned(wanted, full, gpu) if budget else wanted:
        tune(workload=[{"op": problem.op, "shape": problem.shape} for problem in todo], budget=budget)
    if survey:
        tune(budget=survey)
    return ship(wanted, full, seed, gpu)


def ship(wanted: Sequence[Problem], full: Path, seed: Path, gpu: str) -> list[Problem]:
    """Write the seed, and give what it lacks. Rows of earlier kernels stay for as long as they stand in for those."""
    export(seed, db=full, gpu=gpu, compact=True, force=True)
    if not (lacking := untuned(wanted, seed, gpu)):
        prune(seed, (), stale=True, losing=False, dry_run=False, any_stack=True)
    write_note(seed)
    return lacking


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--full", type=Path, metavar="FILE", help="keep every measurement here, and resume from it")
    parser.add_argument("--budget", metavar="TIME", help="search for this long, among the missing and stale problems")
    parser.add_argument("--survey", metavar="TIME", help="then spend this long on the problems that teach the most")
    options = parser.parse_args()
    registry.import_ops(RIVALS)
    with tempfile.TemporaryDirectory() as scratch:
        wanted, full = problems(), options.full or Path(scratch, "full.db")
        lacking = build(wanted, "cuda", full, SEEDS, options.budget, options.survey)
    print(f"{len(lacking)} problems are missing or stale")
    raise SystemExit(bool(lacking))


if __name__ == "__main__":
    main()
