"""`TUNEDB_RECORD`: a folder of workloads, to which running processes add their calls.

A thread of each process does all that touches the disk. Once a second it locks whichever of a few files is free, and
replaces it by one with the new counts added. So no file belongs to a process, and restarts leave nothing behind.
"""

import faulthandler
import fcntl
import json
import logging
import os
import re
import signal
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from math import prod
from multiprocessing import current_process
from multiprocessing.util import Finalize
from pathlib import Path

from ..core import registry
from ..core.errors import TunedbError
from ..core.files import drafting
from ..lookup.buckets import top

log = logging.getLogger("tunedb")

SAVE_EVERY_S = 1.0
EXIT_WAIT_S = 3.0  # for the last save, on a disk that may never answer
FILES = 16  # more than the first are made only when processes save at the same moment
MAX_LINES = 4096  # in a file, and in a process that cannot save
MAX_BYTES = 8192 * MAX_LINES

_LINE = re.compile(r'^(\{"op": ".*", "shape": \{.*\}|\{"chain": \[.*\]), "count": (\d{1,17})\}$', re.MULTILINE)


class Keeper:
    """One process's part in a folder. `settle()` hands it the latest calls, through `add`."""

    def __init__(self, folder: Path, settle: Callable[[], None]) -> None:
        self.folder, self._settle = folder, settle
        self.failures = 0
        self._is_failing = False
        self._unsaved: Counter[str] = Counter()
        self._lock, self._ending = threading.RLock(), threading.Event()
        self._thread = threading.Thread(target=self._keep, name="tunedb-record", daemon=True)

    def start(self) -> None:
        try:
            self._thread.start()
            Finalize(None, self.close, exitpriority=0)  # unlike `atexit`, it also runs in multiprocessing's children
            if "PoolWorker" in current_process().name and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
                _before_sigterm(self.close)  # which is how `with Pool()` ends its workers, however well they did
        except (RuntimeError, OSError) as error:
            self._fail(error)

    def add(self, line: str, count: int) -> None:
        """`line` is a problem's or a chain's JSON, without its count."""
        self._hold({line: count})

    def close(self) -> None:
        self._ending.set()
        self._thread.join(EXIT_WAIT_S)

    def _keep(self) -> None:
        while not self._ending.wait(SAVE_EVERY_S):
            self._save()
        self._save()

    def _save(self) -> None:
        self._settle()
        with self._lock:
            calls, self._unsaved = self._unsaved, Counter()
        if not calls:
            return
        try:
            _add_to_folder(self.folder, calls)
            self._is_failing = False
        except (OSError, TunedbError) as error:
            self._hold(calls)
            self._fail(error)

    def _hold(self, calls: dict[str, int]) -> None:
        with self._lock:
            self._unsaved.update(calls)
            self._unsaved = bounded(self._unsaved)

    def _fail(self, error: Exception) -> None:
        self.failures += 1
        if not self._is_failing:
            log.warning("cannot record into %s: %s. The program runs on, and keeps its counts", self.folder, error)
        self._is_failing = True


keepers: dict[Path, Keeper] = {}
os.register_at_fork(after_in_child=keepers.clear)


def keeper(folder: Path, settle: Callable[[], None]) -> Keeper:
    if folder not in keepers:
        keepers[folder] = Keeper(folder, settle)
        keepers[folder].start()
    return keepers[folder]


def _before_sigterm(function: Callable[[], None]) -> None:
    """The signal then ends the process as ever.

    A handler in Python would wait for the main thread, which may be stuck in a library. That of `faulthandler` is in C,
    and its write to a pipe wakes another thread.
    """
    reading, writing = os.pipe()
    os.set_blocking(writing, False)

    def wait() -> None:
        os.read(reading, 1)
        faulthandler.unregister(signal.SIGTERM)
        function()
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=wait, name="tunedb-sigterm", daemon=True).start()
    faulthandler.register(signal.SIGTERM, writing)
    os.register_at_fork(after_in_child=lambda: faulthandler.unregister(signal.SIGTERM))


def bounded(calls: Counter[str]) -> Counter[str]:
    """Past the limit, rare problems count for the most called of their bucket. Then the lightest are dropped."""
    if len(calls) <= MAX_LINES:
        return calls
    room = MAX_LINES // 2  # so that this is seldom needed
    buckets, work = defaultdict(list), {}
    for line, _ in calls.most_common():
        bucket, work[line] = _bucket_and_work(line)
        buckets[bucket].append(line)
    each = max(1, room // len(buckets))
    kept: Counter[str] = Counter()
    for lines in buckets.values():
        kept.update({line: calls[line] for line in lines[:each]})
        kept[lines[0]] += sum(calls[line] for line in lines[each:])
    heaviest = sorted(kept, key=lambda line: -kept[line] * work[line])[:room]
    return Counter({line: kept[line] for line in heaviest})


def _bucket_and_work(line: str) -> tuple[str, int]:
    """Where the op is not known here, each of its problems is a bucket. So is each chain."""
    try:
        entry = json.loads(line)
    except ValueError:
        return line, 0
    if "chain" in entry:
        return line, sum(_bucket_and_work(json.dumps(call))[1] for call in entry["chain"])
    op, shape = entry["op"], entry["shape"]
    sizes = {name: value for name, value in shape.items() if type(value) is int and value > 0}
    rules = registry.declared[op].spec.sizes if op in registry.declared else {}
    tops = {name: top(rules.get(name, "exact"), size) for name, size in sizes.items()}
    return f"{op} {shape | tops}", prod(sizes.values())


def _add_to_folder(folder: Path, calls: Counter[str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    files = [folder / f"calls-{number}.jsonl" for number in range(FILES)]
    for file in files:
        with suppress(BlockingIOError, PermissionError, FileExistsError):
            _add_to_file(file, calls, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
    _add_to_file(files[os.getpid() % FILES], calls, fcntl.LOCK_EX)


def _add_to_file(file: Path, calls: Counter[str], how: int) -> None:
    with _locked(file.with_name(f".{file.stem}.lock"), how):
        total = _counts_in(file)
        total.update(calls)
        text = "".join([f'{line[:-1]}, "count": {count}}}\n' for line, count in bounded(total).most_common()])
        with drafting(file, Path.replace) as draft:
            draft.write_text(text, encoding="utf-8")


def _counts_in(file: Path) -> Counter[str]:
    """A file that holds anything but what this module writes is refused, and so left as it is."""
    try:
        with file.open(encoding="utf-8", errors="replace") as opened:
            text = opened.read(MAX_BYTES)
    except FileNotFoundError:
        return Counter()
    counts = Counter({f"{start}}}": int(count) for start, count in _LINE.findall(text)})
    if len(counts) != len(text.splitlines()) or len(text) == MAX_BYTES:
        raise FileExistsError(f"tunedb did not write {file.name}")
    return counts


@contextmanager
def _locked(path: Path, how: int) -> Iterator[None]:
    """On a file system without locks, two saves at one moment lose the second's worth of calls in one of them."""
    with path.open("a") as lock:
        try:
            fcntl.flock(lock, how)
        except BlockingIOError:
            raise
        except OSError:
            pass
        try:
            yield
        finally:
            with suppress(OSError):  # a child that was forked meanwhile has the file open too
                fcntl.flock(lock, fcntl.LOCK_UN)
