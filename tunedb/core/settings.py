"""Every setting, and where databases are found."""

import json
import logging
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

from .errors import DatabaseError, UsageError
from .packages import files_in
from .urls import refuse_url, shown

PathLike = str | os.PathLike[str]
Paths = PathLike | Iterable[PathLike]

OnMiss = Literal["nearest", "default", "error", "tune"]

RECORD = "_TUNEDB_RECORD"  # set by `tunedb record` for the program that it runs
REPLAY = "_TUNEDB_REPLAY"  # and with --replay
JOB = "_TUNEDB_JOB"  # and by `tunedb tune -- COMMAND`
PATCHES = "_TUNEDB_PATCHES"  # and by --patch-triton, --widen and --patch-inductor

_configured: dict[str, Any] = {}  # what `tunedb.configure` set; it outranks the environment


class ProgramJob(NamedTuple):
    """What `tunedb tune -- COMMAND` tells the program's processes."""

    folder: str
    db: str
    quick: bool
    since: str | None  # when retuning: rows from before this moment do not count
    timeout_s: float
    label: str | None
    overrules: Mapping[str, Any]
    deadline: float | None = None  # by the wall clock
    only: Sequence[str] | None = None  # the plain names of the kernels to tune, if not all

    @property
    def traced(self) -> Path:
        """Exists once `torch.compile` has traced a kernel, which is then never launched in a way that tunes it."""
        return Path(self.folder, "traced")


class Policy(NamedTuple):
    on_miss: str | None  # None if the user has not set it
    disabled: bool
    batch_invariant: bool
    recording: Path | None
    replay: Path | None
    job: ProgramJob | None
    record_folder: Path | None  # `TUNEDB_RECORD`. Unlike `recording`, it changes nothing in how calls are served
    widens: bool  # whether every kernel that is tuned or recorded is so beyond its author's choice

    @property
    def strict(self) -> bool:
        return self.on_miss == "error" and not self.disabled and not self.batch_invariant

    @property
    def interpolates(self) -> bool:
        return self.on_miss in (None, "nearest", "tune")

    @property
    def tunes(self) -> bool:
        return self.on_miss == "tune" and not self.disabled and not self.batch_invariant

    @property
    def tunes_patched(self) -> bool:
        """Whether a patched kernel that has no usable row is tuned on the spot."""
        return self.on_miss is None and not (self.disabled or self.batch_invariant or self.recording)


def as_paths(paths: Paths) -> list[Path]:
    listed = [paths] if isinstance(paths, str | os.PathLike) else [*paths]
    for path in listed:
        refuse_url(path)
    return [Path(path).expanduser().absolute() for path in listed]


def change(values: Mapping[str, Any]) -> None:
    """Set these, all or none. None returns a setting to its environment variable."""
    checks: dict[str, Callable[[Any], Any]] = {"db": as_paths, "on_miss": _on_miss, "batch_invariant": bool}
    _configured.update({name: None if value is None else checks[name](value) for name, value in values.items()})
    policy.cache_clear()


@cache
def policy() -> Policy:
    """Read once: at the first call of an op, and again after each `tunedb.configure`."""
    invariant = _configured.get("batch_invariant")
    job = ProgramJob(*json.loads(os.environ[JOB])) if os.environ.get(JOB) else None
    variable = os.environ.get("TUNEDB_ON_MISS")
    on_miss = _configured.get("on_miss") or (_on_miss(variable, "TUNEDB_ON_MISS") if variable else None)
    return Policy(
        "tune" if job else on_miss,
        flag("TUNEDB_DISABLE"),
        flag("TUNEDB_BATCH_INVARIANT") if invariant is None else invariant,
        Path(os.environ[RECORD]) if os.environ.get(RECORD) else None,
        Path(os.environ[REPLAY]) if os.environ.get(REPLAY) else None,
        job,
        _record_folder(os.environ.get("TUNEDB_RECORD")),
        "widen" in os.environ.get(PATCHES, "").split(),
    )


def _record_folder(name: str | None) -> Path | None:
    """Nothing about it may stop a call."""
    if not name:
        return None
    try:
        refuse_url(name)
        return Path(name).expanduser().absolute()
    except (UsageError, RuntimeError, OSError):
        logging.getLogger("tunedb").warning("TUNEDB_RECORD=%s is no local folder, so nothing is recorded", shown(name))
        return None


def is_batch_invariant() -> bool:
    """Whether the ops now run in batch-invariant mode. A CUDA graph keeps the mode in which it was captured."""
    return policy().batch_invariant


def is_on_in_vllm() -> bool:
    return flag("TUNEDB_VLLM") and not flag("TUNEDB_DISABLE")


def _on_miss(value: object, name: str = "on_miss") -> str:
    if (word := str(value).strip().lower()) not in get_args(OnMiss):
        raise UsageError(f"{name}={value} is not a miss policy; use one of {', '.join(get_args(OnMiss))}")
    return word


def flag(name: str) -> bool:
    word = os.environ.get(name, "").strip().lower()
    if word not in ("", "0", "false", "no", "off", "1", "true", "yes", "on"):
        raise UsageError(f"{name}={word} is neither on nor off; use 1 or 0")
    return word in ("1", "true", "yes", "on")


def named_databases() -> list[Path]:
    if _configured.get("db") is not None:
        return list(_configured["db"])
    listed = os.environ.get("TUNEDB_DB", "")
    if url := re.search(r"\w+://.*", listed):  # the colons would part it, and its password, into paths
        refuse_url(url[0])
    return as_paths(filter(None, listed.split(os.pathsep)))


def user_database() -> Path | None:
    """None for a user with no home, as in many containers."""
    from platformdirs import user_data_path

    try:
        return (user_data_path("tunedb") / "tunedb.db").expanduser()  # an older platformdirs leaves the `~` in
    except RuntimeError:
        return None


def shipped_databases() -> list[Path]:
    return shipped("databases", "*.db")


def shipped(group: str, pattern: str) -> list[Path]:
    """Those files in each package that an entry point of `tunedb.<group>` names. The package is not run."""
    from importlib.metadata import entry_points

    points = sorted(entry_points(group=f"tunedb.{group}"), key=lambda point: point.name)
    return [path for point in points for path in files_in(point.module, pattern)]


def layers() -> list[Path]:
    """The databases to read, strongest first."""
    own = user_database()
    user = [own] if own and os.path.isfile(own) else []  # noqa: PTH113 (Path.is_file can raise)
    tuning = [Path(job.db)] if (job := policy().job) else []
    found = dict.fromkeys([*tuning, *named_databases(), *user, *shipped_databases()])
    return [path for path in found if not policy().tunes or os.access(path, os.F_OK)]  # the first miss creates it


def writable_database() -> Path:
    """The first layer that can be written and is not shipped."""
    shipped = {path.resolve() for path in shipped_databases()}
    own = user_database()
    for path in filter(None, [*named_databases(), own]):
        folder = next(parent for parent in path.parents if os.access(parent, os.F_OK))
        can_write = os.access(folder, os.W_OK) and (os.access(path, os.W_OK) or not os.access(path, os.F_OK))
        if can_write and path.resolve() not in shipped:
            return path
    last_resort = f"not even {own}" if own else "and this user has no home folder"
    raise DatabaseError(f"no database can be written, {last_resort}: name one with --db or TUNEDB_DB")


def revision() -> str | None:
    """The source revision to record, for trees that are not git checkouts."""
    return os.environ.get("TUNEDB_REVISION")
