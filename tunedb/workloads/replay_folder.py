"""A replay folder: what a program called, with enough of each kernel's call to repeat it without the program.

replay.json     the format's version, the files of the three folders that belong to the recording, and the code's hashes
workload.jsonl  every problem, and how often it was called
calls/          one JSON file for each kernel and bucket: how to repeat its first call, or why that cannot be done
data/           the arguments' bytes, each file named after its content
code/           what defines the kernels: excerpts of scripts and of single-file modules
"""

import filecmp
import hashlib
import json
import logging
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.util import decode_source
from pathlib import Path
from typing import Any, NamedTuple, TypeGuard

from ..core import settings
from ..core.errors import TunedbError, UsageError
from ..core.files import keep_a_copy, scratch
from ..core.kernel_names import is_kernel, plain_name
from ..core.records import to_text
from ..lookup.buckets import top
from ..store.outputs import is_recorded
from . import places, scripts, workload

log = logging.getLogger("tunedb")

VERSION = 1
MARKER, WORKLOAD, CALLS, DATA, CODE = PARTS = "replay.json", "workload.jsonl", "calls", "data", "code"
WIDENED = "widened"  # the part of a call that is to be tuned beyond its author's choice
BYTES_PER_US = 2e6  # for the time of a launch that was not timed
FOLDERS = DATA, CODE, CALLS  # a call comes after the files that it names

_DATA_NAME, _CALL_NAME = re.compile(r"[0-9a-f]{32}"), re.compile(r"[^.].*-[0-9a-f]{12}\.json")
_SCRIPT_NAME = re.compile(r"script_[0-9a-f]{12}\.py")


class Recorded(NamedTuple):
    """One file of `calls/`."""

    folder: Path
    entry: dict[str, Any]

    @property
    def size(self) -> int:
        """Of its arguments, in bytes."""
        return sum(storage["bytes"] for storage in self.entry["storages"])

    @property
    def name(self) -> dict[str, Any]:
        return {"op": self.entry["op"], "shape": self.entry["shape"]}

    @property
    def time_us(self) -> float:
        """Of one launch."""
        return float(self.entry.get(WIDENED, {}).get("time_us") or self.size / BYTES_PER_US)

    @property
    def spent_us(self) -> float:
        """By the program, in all the launches that this one stands for."""
        return float(self.entry.get("launches", 1) * self.time_us)

    @property
    def files(self) -> set[str]:
        """The data and the code that it names, by their paths in the folder."""
        data = {f"{DATA}/{storage['file']}" for storage in self.entry.get("storages", ())}
        copied = [address for address in _addresses(self.entry) if address["script"] or not address["package"]]
        return data | {f"{CODE}/{address['script'] or address['module'] + '.py'}" for address in copied}

    def widened(self, **more: object) -> "Recorded":
        """With `own`, the config to start from, or `only`, the configs to check in place of a search."""
        return self._replace(entry=self.entry | {WIDENED: self.entry.get(WIDENED, {}) | more})

    def skip(self, reason: object) -> None:
        log.warning(
            "%s %s cannot be replayed: %s. Tune it inside the program, with `tunedb tune -- COMMAND`",
            *(self.entry["op"], to_text(self.entry["shape"]), reason),
        )


def _addresses(value: Any) -> Iterator[dict[str, Any]]:
    """Each part of an entry that says where something is defined."""
    if isinstance(value, dict) and value.keys() >= {"module", "package", "path", "script", "name", "depth"}:
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _addresses(item)


def data_name(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def is_folder(path: object) -> TypeGuard[str | os.PathLike[str]]:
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
    calls = [call for call in replayable(folder) if not ops or {*ops} & {(op := call.entry["op"]), plain_name(op)}]
    sizes = {call.entry["op"]: call.entry[WIDENED]["sizes"] for call in calls if WIDENED in call.entry}
    counts: dict[str, float] = defaultdict(float)
    for line in lines:
        counts[_bucket(line.op, line.shape, sizes)] += line.count
    for call in calls:
        call.entry["launches"] = counts.get(_bucket(call.entry["op"], call.entry["shape"], sizes), 1)
    calls.sort(key=lambda call: -call.spent_us)
    return [line for line in lines if not is_kernel(line.op) and (not ops or line.op in ops)], calls


def _bucket(op: str, shape: Any, sizes: Mapping[str, Collection[str]]) -> str:
    """`sizes` has those of each widened kernel."""
    if op in sizes and isinstance(shape, Mapping):
        shape = {name: top("pow2", v) if name in sizes[op] and type(v) is int else v for name, v in shape.items()}
    return repr((op, shape))


def not_saved(folder: Path) -> set[str]:
    """The kernels that have a call which cannot be replayed."""
    entries = (_call(folder, file).entry for file in _call_files(folder))
    return {plain_name(entry["op"]) for entry in entries if "reason" in entry}


def replayable(folder: Path) -> Iterator[Recorded]:
    """Each of the other calls is reported."""
    for file in _call_files(folder):
        if "reason" in (call := _call(folder, file)).entry:
            call.skip(call.entry["reason"])
        else:
            yield call


def _call_files(folder: Path) -> list[Path]:
    """Where the folder does not list them, all but the hidden ones, which macOS and editors leave."""
    if (listed := _listed(folder)) is None:
        return sorted((folder / CALLS).glob("[!.]*.json"))
    files = [folder / name for name in sorted(listed) if name.startswith(f"{CALLS}/")]
    if missing := [file for file in files if not file.exists()]:
        log.warning("%d of the recorded calls are missing, such as %s", len(missing), missing[0])
    return [file for file in files if file.exists()]


def _listed(folder: Path) -> set[str] | None:
    listed = _object(folder / MARKER).get("files")
    return {*map(str, listed)} if isinstance(listed, list) else None


def _call(folder: Path, file: Path) -> Recorded:
    match entry := _object(file):
        case {"op": str(), "shape": {}, "storages": [*storages]} if all(map(_is_storage, storages)):
            if WIDENED in entry and not _is_widening(entry[WIDENED]):
                raise UsageError(f"{file} is not a recorded call; record again")
            return Recorded(folder, entry)
        case {"op": str(), "shape": {}, "reason": str()} if "storages" not in entry:
            return Recorded(folder, entry)
    raise UsageError(f"{file} is not a recorded call; record again")


def _is_widening(value: Any) -> bool:
    match value:
        case {"sizes": list(), "has_list": bool(), "listed": int(), "chosen_by": None | {}}:
            return isinstance(value.get("time_us", 0), int | float)
    return False


def _is_storage(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    return type(value.get("bytes")) is int and bool(_DATA_NAME.fullmatch(str(value.get("file"))))


def _object(file: Path) -> dict[str, Any]:
    try:
        return dict(workload.parse_json(file.read_text(encoding="utf-8-sig")))
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise UsageError(f"cannot read {file}: {getattr(error, 'strerror', error)}. Record again") from error


def modules_in(folder: Path) -> list[str]:
    """The recording's code, any of which a call may import."""
    return [name for name in _recorded_files(folder) if name.startswith(f"{CODE}/")]


def holds_a_recording(folder: Path) -> bool:
    try:
        return _object(folder / MARKER).get("replay") == VERSION
    except UsageError:
        return False


@contextmanager
def drafting(folder: Path, force: bool) -> Iterator[Path]:
    """Gives a folder to record into. If that gets a workload, it replaces an earlier recording, and nothing else."""
    _require_room(folder, force)
    is_new = not folder.exists()
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot make the folder {folder}: {error.strerror}") from error
    try:
        with scratch(folder.absolute()) as draft:
            for name in FOLDERS:
                (draft / name).mkdir()
            yield draft
            if (draft / WORKLOAD).exists():
                _publish(draft, folder, _finished(draft))
    except OSError as error:
        raise TunedbError(f"cannot write {folder}: {error.strerror}") from error
    finally:
        if is_new:
            with suppress(OSError):  # unless it has got a recording
                folder.rmdir()


def _require_room(folder: Path, force: bool) -> None:
    theirs = [name for name in PARTS if os.path.lexists(folder / name)]
    for name in theirs:
        part, kind = folder / name, "folder" if name in FOLDERS else "file"
        if part.is_symlink() or not (part.is_dir() if name in FOLDERS else part.is_file()):
            raise UsageError(f"{part} is in the way, since it is not a plain {kind}. Record into another folder")
    if theirs and not force and not holds_a_recording(folder):
        raise UsageError(
            f"{folder} is not a replay folder, and has its own {', '.join(theirs)}. "
            "Name another, or add --force to record beside what is there"
        )


def _finished(draft: Path) -> list[str]:
    """Takes the paths out of the calls, and out of the code what no call needs. Gives the files that count."""
    files, needed = set[str](), defaultdict[str, set[str]](set)
    for file in (draft / CALLS).iterdir():
        call = _call(draft, file)
        for address in _addresses(call.entry):
            if address["path"]:
                address |= {"path": None, "place": places.name_of(address["path"])}
            if address["script"] or not address["package"]:
                needed[address["script"] or f"{address['module']}.py"].add(address["name"].partition(".")[0])
        file.write_text(json.dumps(call.entry))
        files |= {f"{CALLS}/{file.name}", *call.files}
    for name, text in _excerpts(draft / CODE, needed).items():
        (draft / CODE / name).write_text(text, encoding="utf-8")
    return [name for part in FOLDERS for name in sorted(files) if name.startswith(f"{part}/")]


def _excerpts(code: Path, needed: dict[str, set[str]]) -> dict[str, str]:
    """Of each file, what the calls need, and what the other excerpts import from it."""
    whole = {name: decode_source((code / name).read_bytes()) for name in needed}
    while True:
        texts = {name: scripts.excerpt(whole[name], needed[name], not _SCRIPT_NAME.fullmatch(name)) for name in needed}
        more = {
            name: names.union(*(scripts.taken_from(name.removesuffix(".py"), text) for text in texts.values()))
            for name, names in needed.items()
        }
        if more == needed:
            return texts
        needed = more


def _publish(draft: Path, folder: Path, files: list[str]) -> None:
    """File by file, and the earlier ones go last, so that the folder can be replayed wherever this is cut short."""
    earlier = _recorded_files(folder)
    for name in [name for name in files if name not in earlier and os.path.lexists(folder / name)]:
        if name.startswith(f"{CODE}/"):  # the others are named by a hash, so no one else's file has their name
            if not filecmp.cmp(draft / name, folder / name, shallow=False):
                raise TunedbError(f"{folder / name} is in the way of a module of that name. Record into another folder")
            files.remove(name)
    hashes = {name: data_name((draft / name).read_bytes()) for name in files if name.startswith(f"{CODE}/")}
    (draft / MARKER).write_text(json.dumps({"replay": VERSION, "files": files, "hashes": hashes}) + "\n")
    if earlier and isinstance(written := _object(folder / MARKER).get("hashes"), dict):
        for name in sorted(earlier & written.keys()):
            if data_name((folder / name).read_bytes()) != written[name]:
                keep_a_copy(folder / name)
    if (folder / WORKLOAD).exists() and not is_recorded(folder / WORKLOAD):
        keep_a_copy(folder / WORKLOAD)
    if (folder / MARKER).exists() and not holds_a_recording(folder):
        keep_a_copy(folder / MARKER)
    for name in FOLDERS:
        (folder / name).mkdir(0o700, exist_ok=True)
    for name in (*files, WORKLOAD, MARKER):
        (draft / name).chmod(0o600)
        shutil.move(draft / name, folder / name)
    for name in earlier.difference(files):
        (folder / name).unlink(missing_ok=True)


def _recorded_files(folder: Path) -> set[str]:
    """Those in its three folders that tunedb wrote. Where they are not listed, its calls and what those name."""
    if not holds_a_recording(folder):
        return set()
    if (names := _listed(folder)) is None:
        names = set()
        for file in _call_files(folder):
            if _CALL_NAME.fullmatch(file.name):
                names.add(f"{CALLS}/{file.name}")
                with suppress(UsageError):
                    names |= _call(folder, file).files
    # A name that leads anywhere else is not followed.
    return names & {f"{part}/{file.name}" for part in FOLDERS for file in (folder / part).glob("*") if file.is_file()}
