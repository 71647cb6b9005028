"""Rebuild this GPU's seed database: `python -m tools.build_seed`. It takes about twenty minutes on an H100."""

import argparse
import tempfile
from pathlib import Path

import tunedb
from tunedb.cli.tuning import show_progress
from tunedb.sharing.exporting import export

SEEDS = Path(__file__).parents[1] / "seeds"


def trim(full: Path, folder: Path) -> Path:
    """Write a seed named after its GPU."""
    with tunedb.Database(full) as database:
        [gpu] = {target.gpu for target in database._stored_targets()}
    return export(folder / f"{gpu.lower().replace(' ', '-')}.db", db=full, compact=True).path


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
