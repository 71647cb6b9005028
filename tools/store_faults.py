"""Kill pushes, pulls and compactions of one store at random moments: `python -m tools.store_faults [--minio]`.

Each writer's run grows by a problem, and is pushed, again and again. Each pull must bring every row whose push had
ended when the pull began, and no command may fail or skip an object. In the end every database must have the digest of
the writers' rows merged. Needs no GPU.
"""

import argparse
import multiprocessing
import os
import random
import resource
import signal
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from multiprocessing.process import BaseProcess
from pathlib import Path

import fsspec

from tunedb import compact, pull, push
from tunedb.sharing.contents import add_to
from tunedb.sharing.exporting import digest_of
from tunedb.sharing.importing import merge
from tunedb.store.connection import connect

from .benchmarks.made_up_runs import CANDIDATES, made_up_run
from .faults import require, within
from .loopback import minio

PAUSE_S = {"push": 1.0, "pull": 0.5, "compact": 3.0}  # the longest between a member's commands
PUSHES_BETWEEN_KILLS = 3
STRIDE = 100_000  # between two writers' sizes

_fork = multiprocessing.get_context("fork")


class Team:
    """Its members are numbered, the writers first. They share no lock, since one may die at any moment."""

    def __init__(self, url: str, folder: Path, roles: list[str]) -> None:
        self.url, self.folder, self.roles = url, folder, roles
        self.ended = _fork.RawArray("q", len(roles))  # each member's commands
        self.is_busy = _fork.RawArray("b", len(roles))

    def db(self, member: int) -> Path:
        return self.folder / f"{member}.db"

    def members(self, role: str) -> list[int]:
        return [member for member, its_role in enumerate(self.roles) if its_role == role]

    def count(self, role: str) -> int:
        return sum(self.ended[member] for member in self.members(role))

    def start(self, member: int) -> BaseProcess:
        self.is_busy[member] = False
        process = _fork.Process(target=self._work, args=[member], daemon=True)
        process.start()
        return process

    def pull_and_check(self, db: Path) -> None:
        pushed = {
            writer * STRIDE + step for writer in self.members("push") for step in range(1, self.ended[writer] + 1)
        }
        pull(self.url, db, strict=True)
        sql = """SELECT json_extract(sizes, '$.M') FROM measurements JOIN problems ON id = problem_id
            GROUP BY id HAVING count(*) = ?"""
        with closing(connect(db, create=False)) as connection:
            lost = pushed - {size for (size,) in connection.execute(sql, [len(CANDIDATES)])}
        require(not lost, f"a pull lacks {len(lost)} problems that were pushed")

    def _work(self, member: int) -> None:
        role, db = self.roles[member], self.db(member)
        while True:
            time.sleep(random.uniform(0, PAUSE_S[role]))
            if role == "push":
                step = self.ended[member] + 1
                add_to(db, made_up_run(member, [member * STRIDE + step], clock_mhz=step))
            with self._busy(member):
                if role == "pull":
                    self.pull_and_check(db)
                else:
                    done = push(self.url, db) if role == "push" else compact(self.url)
                    require(not done.skipped, f"a {role} skipped {done.skipped}")

    @contextmanager
    def _busy(self, member: int) -> Iterator[None]:
        self.is_busy[member] = True
        yield
        self.ended[member] += 1
        self.is_busy[member] = False


def kill_at_random(team: Team, kills: int, rng: random.Random) -> Counter[str]:
    """Each kill falls inside a command."""
    processes = [team.start(member) for member in team.members("push")]
    killed = Counter[str]()

    def has_pushed(count: int) -> bool:
        require(all(process.is_alive() for process in processes), "a command failed")
        return team.count("push") >= count

    try:
        require(within(300, lambda: has_pushed(1)), "nothing is pushed")
        processes += [team.start(member) for member in range(len(processes), len(team.roles))]
        while killed.total() < kills or not team.count("compact"):
            time.sleep(rng.uniform(0, 0.1))
            busy = [member for member in range(len(processes)) if team.is_busy[member]]
            if has_pushed(killed.total() * PUSHES_BETWEEN_KILLS) and busy and killed.total() < kills:
                victim = rng.choice(busy)
                processes[victim].kill()
                processes[victim].join()
                require(processes[victim].exitcode == -signal.SIGKILL, "a command failed")
                killed[team.roles[victim]] += 1
                processes[victim] = team.start(victim)
    finally:
        for process in processes:
            process.kill()
            process.join()
    return killed


def campaign(url: str, folder: Path, kills: int, writers: int, readers: int, compactors: int, seed: int) -> str:
    team = Team(url, folder, ["push"] * writers + ["pull"] * readers + ["compact"] * compactors)
    killed = kill_at_random(team, kills, random.Random(seed))
    team.pull_and_check(folder / "after-the-kills.db")
    written = [db for db in map(team.db, team.members("push")) if db.exists()]
    merge(folder / "merged.db", written)
    for db in written:
        push(url, db)
    databases = [*map(team.db, range(writers + readers)), folder / "new.db"]
    for db in databases:
        team.pull_and_check(db)
    require({*map(digest_of, databases)} == {digest_of(folder / "merged.db")}, "the digests differ")
    return (
        f"{kills} kills {dict(killed)}; {team.count('push')} pushes by {writers} writers, {team.count('pull')} pulls "
        f"by {readers} readers, {team.count('compact')} compactions. No row lost, and every digest equal."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minio", action="store_true", help="on a MinIO that this starts, and not in a folder")
    for name, default in (("kills", 50), ("writers", 16), ("readers", 4), ("compactors", 2), ("seed", 0)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options, started = vars(parser.parse_args()), time.monotonic()
    on_minio = options.pop("minio")
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        os.environ["XDG_CACHE_HOME"] = f"{folder}/cache"
        if on_minio:
            os.environ.update(stack.enter_context(minio(Path(folder, "minio"))))
            fsspec.get_filesystem_class("s3")  # imported once, and not by each process that is forked
        print(campaign("s3://team/store" if on_minio else f"{folder}/store", Path(folder), **options))
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    print(f"{time.monotonic() - started:.0f} s, {sum(use.ru_utime + use.ru_stime for use in usages):.0f} s of CPU")


if __name__ == "__main__":
    main()
