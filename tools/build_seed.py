"""Rebuild this GPU's seed database: `python -m tools.build_seed`. It takes about six minutes on an H100."""

import argparse
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import tunedb
from tunedb.cli.tuning import show_progress

SEEDS = Path(__file__).parents[1] / "seeds"
KEEP = 64  # candidates for each problem; interpolation gains nothing from slower ones

_TRIM = """
DELETE FROM measurements WHERE (problem_id, target_id, run_id, stage, candidate_id) IN (
    SELECT problem_id, target_id, run_id, stage, candidate_id FROM (
        SELECT *, rank() OVER (PARTITION BY problem_id, target_id ORDER BY time_us) AS place
        FROM measurements WHERE stage = 'screen' AND failure IS NULL
    ) WHERE place > ?
)"""


def trim(full: Path, folder: Path, keep: int = KEEP) -> Path:
    """Copy the finalists, the failures and the fastest screens into a seed that is named after its GPU."""
    with closing(sqlite3.connect(full)) as source, closing(sqlite3.connect(":memory:", isolation_level=None)) as seed:
        source.backup(seed)
        seed.execute(_TRIM, (keep,))
        seed.execute("DELETE FROM candidates WHERE id NOT IN (SELECT candidate_id FROM measurements)")
        [(gpu,)] = seed.execute("SELECT DISTINCT gpu FROM targets")
        path = folder / f"{gpu.lower().replace(' ', '-')}.db"
        draft = path.with_suffix(".draft")
        seed.execute("VACUUM INTO ?", (str(draft),))
    return draft.replace(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--full", type=Path, metavar="FILE", help="keep every measurement here, and resume from it")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, show_progress() as progress:
        full = options.full or Path(scratch, "full.db")
        for workload in sorted(SEEDS.glob("*.jsonl")):
            if tunedb.tune(workload=workload, db=full, device="cuda", label="seed", progress=progress).interrupted:
                raise SystemExit("interrupted; the seed is unchanged")
        print(trim(full, SEEDS))


if __name__ == "__main__":
    main()
