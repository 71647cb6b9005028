"""Kill `tune`, `import` and `merge` at random moments while readers run: `python -m tools.faults`. Needs no GPU.

After each kill the file must be sound, hold every row that it held before or that a reader saw, and hold an import or a
merge whole or not at all. No reader may meet an error, and no process may be left.
"""

import argparse
import multiprocessing
import os
import random
import signal
import sqlite3
import subprocess
import sys
import tempfile
import time
import uuid
from collections import Counter
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import tunedb
from tunedb.formats.foreign import Hints
from tunedb.sharing.importing import import_files

TABLE = Hints("H100", "table", ("M",), (), None, ())
PROBLEMS, CONFIGS = 20, 100  # in each table
PAUSE_S = 1.0  # the longest between a reader's reads


def write_table(path: Path, number: int) -> Path:
    """Each has problems of its own."""
    sizes = range(number * PROBLEMS + 1, (number + 1) * PROBLEMS + 1)
    path.write_text("M,BLOCK,us\n" + "".join(f"{m},{c},{c + 1}\n" for m in sizes for c in range(CONFIGS)))
    return path


def command(kind: str, number: int, folder: Path, db: Path) -> list[str]:
    if kind == "tune":
        return [
            "tune",
            "softmax",
            "--shape",
            f"M=1..4096,N={number + 1},dtype=fp32",
            "--device",
            "cpu",
            "--db",
            str(db),
        ]
    table, other = write_table(folder / "table.csv", number), folder / "other.db"
    if kind == "import":
        return ["import", str(table), "--op", "table", "--sizes", "M", "--gpu", "H100", "--db", str(db)]
    other.unlink(missing_ok=True)
    import_files([table], other, TABLE)
    return ["merge", str(db), str(other)]


def connect(db: Path) -> closing[sqlite3.Connection]:
    return closing(sqlite3.connect(db, timeout=60))


def read_forever(db: Path, most_seen: Any, reads: Any, errors: Any) -> None:
    """As a serving process would, and it notes how many rows were committed."""
    while True:
        try:
            with tunedb.Database(db) as database:
                if (choice := database.lookup("table", {"M": 7}, gpu="H100")).config != {"BLOCK": 0}:
                    raise ValueError(f"the wrong choice, {choice}")
            with connect(db) as connection:
                [count] = connection.execute("SELECT count(*) FROM tunings").fetchone()
            with most_seen.get_lock():
                most_seen.value, reads.value = max(most_seen.value, count), reads.value + 1
        except Exception as error:
            errors.put(repr(error))
        time.sleep(random.uniform(0, PAUSE_S))


def rows_of(db: Path) -> tuple[set[int], int]:
    """The hash of every measurement, and the number of tunings, of a file that is found to be sound."""
    with connect(db) as connection:
        require(connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)], "the file is corrupt")
        require(not connection.execute("PRAGMA foreign_key_check").fetchall(), "a row refers to none")
        [tunings] = connection.execute("SELECT count(*) FROM tunings").fetchone()
        return set(map(hash, connection.execute("SELECT * FROM measurements"))), tunings


def is_running(marker: str) -> bool:
    for file in Path("/proc").glob("[0-9]*/environ"):
        with suppress(OSError):
            if marker.encode() in file.read_bytes():
                return True
    return False


def within(seconds: float, condition: Callable[[], bool]) -> bool:
    end = time.monotonic() + seconds
    while not (met := condition()) and time.monotonic() < end:
        time.sleep(0.001)
    return met


def require(fact: bool, otherwise: str) -> None:
    if not fact:
        raise SystemExit(f"FAILED: {otherwise}")


def run_and_kill(words: list[str], db: Path, rng: random.Random, span: float) -> tuple[bool, float]:
    """Half of the kills fall anywhere in `span`; the rest wait for a commit to begin, which chance would seldom hit.

    Gives whether it was killed, and for how long it ran.
    """
    marker, journal, started = uuid.uuid4().hex, Path(f"{db}-journal"), time.monotonic()
    quiet: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen([sys.executable, "-m", "tunedb", *words], env=os.environ | {"MARK": marker}, **quiet)
    if rng.random() < 0.5:
        within(rng.uniform(0, span), lambda: process.poll() is not None)
    else:
        within(600, lambda: process.poll() is not None or journal.exists())
        time.sleep(rng.expovariate(1 / 0.03))
    process.kill()
    status, ran = process.wait(), time.monotonic() - started
    require(status in (0, -signal.SIGKILL), f"tunedb {' '.join(words)} ended with status {status}")
    require(within(30, lambda: not is_running(marker)), f"tunedb {words[0]} left a process behind")
    return status != 0, ran


def campaign(folder: Path, kills: int, readers: int, seed: int) -> str:
    db, rng, kinds = folder / "shared.db", random.Random(seed), ["tune", "import", "merge"]
    import_files([write_table(folder / "table.csv", 0)], db, TABLE)
    most_seen, reads = multiprocessing.Value("q"), multiprocessing.Value("q")
    errors: Any = multiprocessing.SimpleQueue()
    for _ in range(readers):
        multiprocessing.Process(target=read_forever, args=(db, most_seen, reads, errors), daemon=True).start()
    (rows, _), killed, spans, number = rows_of(db), Counter[str](), dict.fromkeys(kinds, 1.0), 0
    in_transaction = 0
    while killed.total() < kills:
        kind, number = kinds[killed.total() % len(kinds)], number + 1
        was_killed, ran = run_and_kill(command(kind, number, folder, db), db, rng, 1.2 * spans[kind])
        killed[kind] += was_killed
        spans[kind] = max(spans[kind], ran) if was_killed else ran
        in_transaction += Path(f"{db}-journal").exists()
        seen, (after, tunings) = most_seen.value, rows_of(db)
        require(rows <= after and seen <= tunings, f"a committed row is lost after {kind}")
        whole = [PROBLEMS * CONFIGS, *[0] * was_killed]
        require(kind == "tune" or len(after - rows) in whole, f"{kind} left {len(after - rows)} of its rows")
        require(errors.empty(), f"a reader met {None if errors.empty() else errors.get()}")
        rows = after
    return (
        f"{kills} kills {dict(killed)}, at least {in_transaction} of them inside a transaction; "
        f"{reads.value:,} reads by {readers} readers; {len(rows):,} rows. "
        "No corrupt file, lost row, reader error or orphan."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("kills", 200), ("readers", 16), ("seed", 0)):
        parser.add_argument(f"--{name}", type=int, default=default)
    with tempfile.TemporaryDirectory() as folder:
        print(campaign(Path(folder), **vars(parser.parse_args())))


if __name__ == "__main__":
    main()
