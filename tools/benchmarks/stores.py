"""Pushing to a shared store, and pulling from it. Each command is a process of its own. Needs no GPU."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import tunedb
from tunedb.core import settings
from tunedb.core.records import Batch, Item
from tunedb.sharing.contents import add_to, items_in

from ..loopback import minio
from .made_up_runs import made_up_run
from .results import print_table
from .sharing import COSTS, cost_of


def store(folder: Path) -> None:
    """The H100's seed through a store in a folder, beside a merge of the same rows."""
    _seed(folder / "store", "team", 1)


def ten_times(folder: Path) -> None:
    """The same with the seed's problems tuned ten times, and then 100 and 1,000 small pushes."""
    _seed(folder / "store-x10", "team", 10)
    _pushes(folder / "pushes", "team")


def on_minio(folder: Path) -> None:
    """The seed, and then 100 and 1,000 small pushes, on a MinIO on the loopback address."""
    with minio(folder / "minio") as environment, patch.dict(os.environ, environment, XDG_CACHE_HOME=str(folder)):
        _seed(folder / "store-minio", "s3://team/seed", 1)
        _pushes(folder / "pushes-minio", "s3://team/pushes")


def _seed(folder: Path, url: str, times: int) -> None:
    [seed] = [path for path in settings.shipped_databases() if path.name == "h100-sxm.db"]
    count = sum(add_to(folder / "source.db", _retuned(seed, number)) for number in range(times))
    add_to(folder / "small.db", made_up_run(0, [1]))
    commands = {
        "push": f"push {url} --db source.db",
        "push again": f"push {url} --db source.db",
        "pull into a new file": f"pull {url} --db pulled.db",
        "pull again": f"pull {url} --db pulled.db",
        "push a small run": f"push {url} --db small.db",
        "pull that run": f"pull {url} --db pulled.db",
        "compact": f"compact {url}",
        "pull after the compaction": f"pull {url} --db pulled.db",
        "merge into a new file, with no store": "merge merged.db source.db",
    }
    rows = [[name, count, *cost_of(words, folder)] for name, words in commands.items()]
    print_table(["command", "measurements", *COSTS], rows, 1)


def _retuned(seed: Path, number: int) -> Iterator[Item]:
    for item in items_in(seed):
        if isinstance(item, Batch) and number:
            item = item._replace(run=replace(item.run, uid=f"{item.run.uid}-{number}"))
        yield item


def _pushes(folder: Path, url: str) -> None:
    """Each is a run that tunes one new problem, and one that all the runs tune."""
    rows, location = [], url if "://" in url else folder / url
    for number in range(1, 1001):
        (folder / "run.db").unlink(missing_ok=True)
        add_to(folder / "run.db", made_up_run(2 * number, [1, 1 + number]))
        if number not in (100, 1000):
            tunedb.push(location, folder / "run.db")
            continue
        commands = {
            "the last push": f"push {url} --db run.db",
            "pull into a new file": f"pull {url} --db {number}.db",
            "pull again": f"pull {url} --db {number}.db",
        }
        if number == 1000:
            commands |= {"compact": f"compact {url}", "pull that into a new file": f"pull {url} --db compact.db"}
        rows += [[name, number, *cost_of(words, folder)] for name, words in commands.items()]
    print_table(["small runs", "pushes", *COSTS], rows, 1)
