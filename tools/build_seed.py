"""Rebuild this GPU's seed database: `python -m tools.build_seed`. It takes about seven minutes on an H100."""

import argparse
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import tunedb
from tunedb.cli.tuning import show_progress
from tunedb.lookup.interpolation import SHORTLIST

SEEDS = Path(__file__).parents[1] / "seeds"
RIVALS = 16  # a row is kept if its candidate is on the shortlist of one of this many nearest problems


def trim(full: Path, folder: Path) -> Path:
    """Write a seed named after its GPU, less the screens that no prediction would consult."""
    with tunedb.Database(full) as database:
        [target] = database._stored_targets()
        wanted = []
        for tuning in (tuning for op in database._op_names() for tuning in database._tunings(op)):
            problem, ladder = tuning.problem, database._ladder(tuning.problem, target)
            key = problem.stored.values()
            for _, rival in ladder.interpolator.nearest(tuning.sizes, RIVALS):
                wanted += [(*key, *row.candidate) for row in ladder.standings(rival).ranked[:SHORTLIST]]
    path = folder / f"{target.gpu.lower().replace(' ', '-')}.db"
    draft = path.with_suffix(".draft")
    with closing(sqlite3.connect(full)) as source, closing(sqlite3.connect(":memory:", isolation_level=None)) as seed:
        source.backup(seed)
        seed.execute("CREATE TEMP TABLE wanted (op TEXT, traits TEXT, sizes TEXT, backend TEXT, config TEXT)")
        seed.executemany("INSERT INTO wanted VALUES (?, ?, ?, ?, ?)", wanted)
        seed.executescript("""
            CREATE TEMP TABLE kept (problem INTEGER, candidate INTEGER, PRIMARY KEY (problem, candidate));
            INSERT OR IGNORE INTO kept SELECT p.id, c.id FROM wanted
                CROSS JOIN problems p USING (op, traits, sizes) CROSS JOIN candidates c USING (op, backend, config);
            DELETE FROM measurements WHERE stage = 'screen' AND failure IS NULL
                AND NOT EXISTS (SELECT 1 FROM kept WHERE problem = problem_id AND candidate = candidate_id);
        """)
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
