"""A replay folder: what a program called, with enough of each kernel's call to repeat it without the program.

replay.json     the format's version
workload.jsonl  every problem, and how often it was called
calls/          one JSON file for each kernel and bucket: how to repeat its first call, or why that cannot be done
data/           the arguments' bytes, each file named after its content
code/           copies of the scripts and single-file modules that define kernels
"""

import json
import logging
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from ..core import settings
from ..core.errors import UsageError
from ..core.files import scratch
from ..core.kernel_names import is_kernel, plain_name
from ..core.records import to_text
from . import workload

log = logging.getLogger("tunedb")

VERSION = 1
MARKER, WORKLOAD, CALLS, DATA, CODE = PARTS = "replay.json", "workload.jsonl", "calls", "data", "code"


class Recorded(NamedTuple):
    """One file of `calls/`."""

    folder: Path
    entry: dict[str, Any]

    @property
    def size(self) -> int:
        """Of its arguments, in bytes."""
        return sum(storage["bytes"] for storage in self.entry["storages"])

    def skip(self, reason: object) -> None:
        log.warning(
            "%s %s cannot be replayed: %s. Tune it inside the program, with `tunedb tune -- COMMAND`",
            *(self.entry["op"], to_text(self.entry["shape"]), reason),
        )


def is_folder(path: object) -> bool:
    return isinstance(path, str | os.PathLike) and Path(path).expanduser().is_dir()


def read(path: settings.PathLike, ops: Collection[str] = ()) -> tuple[list[workload.Line], list[Recorded]]:
    """The lines of declared ops, and the kernels' calls, costliest first. A kernel may be named without its suffix."""
    folder = settings.as_paths(path)[0]
    if not (folder / MARKER).is_file():
        raise UsageError(f"{path} is not a replay folder; make one with `tunedb record --replay DIR -- COMMAND`")
    if type(version := _object(folder / MARKER).get("replay")) is not int:
        raise UsageError(f"{folder / MARKER} gives {version!r} as its version, which is no whole number. Record again")
    if version != VERSION:
        raise UsageError(f"{path} is a replay folder of version {version}, and this tunedb reads {VERSION}; upgrade it")
    lines = workload.read(folder / WORKLOAD)
    counts = {(line.op, repr(line.shape)): line.count for line in lines}
    calls = [call for call in replayable(folder) if not ops or {*ops} & {(op := call.entry["op"]), plain_name(op)}]
    calls.sort(key=lambda call: -counts.get((call.entry["op"], repr(call.entry["shape"])), 1) * call.size)
    return [line for line in lines if not is_kernel(line.op) and (not ops or line.op in ops)], calls


def replayable(folder: Path) -> Iterator[Recorded]:
    """Each of the other calls is reported."""
    for file in sorted((folder / CALLS).glob("*.json")):
        match (call := Recorded(folder, _object(file))).entry:
            case {"op": str(), "shape": {}, "reason": reason}:
                call.skip(reason)
            case {"op": str(), "shape": {}, "storages": [*storages]} if all(map(_is_storage, storages)):
                yield call
            case _:
                raise UsageError(f"{file} is not a recorded call; record again")


def _is_storage(value: Any) -> bool:
    return isinstance(value, dict) and type(value.get("bytes")) is int and type(value.get("file")) is str


def _object(file: Path) -> dict[str, Any]:
    try:
        return dict(workload.parse_json(file.read_text(encoding="utf-8-sig")))
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise UsageError(f"cannot read {file}: {getattr(error, 'strerror', error)}. Record again") from error


@contextmanager
def drafting(folder: Path, force: bool) -> Iterator[Path]:
    """Gives a folder to record into. If that gets a workload, it replaces an earlier recording, and nothing else."""
    theirs = [name for name in PARTS if os.path.lexists(folder / name)]
    if theirs and not force and not (MARKER in theirs and _object(folder / MARKER).get("replay") == VERSION):
        raise UsageError(f"{folder} is not a replay folder, and has its own {theirs[0]}. Name another, or add --force")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot make the folder {folder}: {error.strerror}") from error
    with scratch(folder.absolute()) as draft:
        for name in (CALLS, DATA, CODE):
            (draft / name).mkdir()
        (draft / MARKER).write_text(json.dumps({"replay": VERSION}) + "\n")
        yield draft
        for name in PARTS if (draft / WORKLOAD).exists() else ():
            if os.path.lexists(folder / name):
                shutil.move(folder / name, draft / f"earlier-{name}")
            shutil.move(draft / name, folder / name)
