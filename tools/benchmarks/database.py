"""Opening a large database. The times in it are made up; only its size matters. Needs no GPU."""

import json
import random
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from statistics import median

from tunedb.core.records import to_json

from .results import print_table

SEED = Path(__file__).parents[2] / "seeds" / "h100-sxm.db"
PROBLEMS, CANDIDATES = 4000, 250

_ASK = """
import json, re, sys, time
import tunedb
start = time.perf_counter()
tunedb.Database
imported = time.perf_counter()
choice = tunedb.Database(sys.argv[1]).lookup("linear", "M=24,N=4992,K=3008,dtype=bfloat16", gpu="H100")
done = time.perf_counter()
assert choice.match == "nearest" and "torch" not in sys.modules
peak = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
print(json.dumps([(imported - start) * 1e3, (done - imported) * 1e3, peak / 1024]))
"""


def _add_a_million(path: Path, op: str) -> None:
    """One op's rows, all with the same traits, which is the worst case for a lookup."""
    rng, traits = random.Random(0), to_json({"dtype": "bfloat16"})
    with closing(sqlite3.connect(path)) as db, db:
        db.execute(
            "INSERT OR IGNORE INTO ops SELECT ?, sizes, traits, trait_defaults, backends, defaults, alike FROM ops",
            (op,),
        )
        db.execute("INSERT OR IGNORE INTO candidates SELECT NULL, ?, backend, config, source FROM candidates", (op,))
        ids = [row for (row,) in db.execute("SELECT id FROM candidates WHERE op = ? LIMIT ?", (op, CANDIDATES))]
        for number in range(PROBLEMS):
            sizes = to_json(
                {"M": 2 ** (number % 10), "N": 512 * (1 + number // 10 % 20), "K": 512 * (1 + number // 200)}
            )
            problem = db.execute("INSERT INTO problems VALUES (NULL, ?, ?, ?)", (op, traits, sizes)).lastrowid
            db.execute("INSERT INTO tunings VALUES (?, 1, 1, NULL, 1)", (problem,))
            db.executemany(
                "INSERT INTO measurements VALUES (?, 1, 1, ?, ?, ?, 0.1, 16, NULL, 1024, 0.001, NULL, NULL)",
                [(problem, "screen" if place > 8 else "final", c, rng.uniform(10, 20)) for place, c in enumerate(ids)],
            )


def database(folder: Path) -> None:
    """A new process opens a database and interpolates one answer."""
    path, rows = folder / "large.db", []
    path.write_bytes(SEED.read_bytes())
    with closing(sqlite3.connect(path)) as db:
        db.executescript("DELETE FROM measurements; DELETE FROM tunings; DELETE FROM problems")
    for label, ops in (("1 million, of one op", ["linear"]), ("10 million, of ten ops", [f"op{i}" for i in range(9)])):
        for op in ops:
            _add_a_million(path, op)
        runs = [json.loads(subprocess.check_output([sys.executable, "-c", _ASK, path])) for _ in range(7)]
        rows.append([label, *(f"{median(column):.0f}" for column in zip(*runs, strict=True))])
    print_table(["measurements", "imports ms", "open and answer ms", "peak MB"], rows, 1)
