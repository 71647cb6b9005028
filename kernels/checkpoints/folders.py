"""Replacing the model in a folder, so that the folder then has all of the new one, or is as it was.

The new files are written in a work folder inside it. Then the old ones move out, `config.json` first, and the new ones
move in, `config.json` last. So nothing ever loads a mixture of the two. Until the last step the work folder holds all
that is needed to go back, which the next save or load does if the process was killed.
"""

import fcntl
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tunedb import UsageError

WORK = ".tunedb-saving"
CONFIG = "config.json"
_WEIGHTS = re.compile(r"model(\.[^.]+?)?(-\d{5}-of-\d{5})?\.safetensors|model\.safetensors\.index(\.[^.]+)?\.json")
# Other libraries believe these before config.json, and they describe the weights that are replaced.
_DESCRIPTIONS = "quantize_config.json", "quant_config.json", "hf_quant_config.json"


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Gives an empty folder of the same name to save in. The folder's other files stay."""
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"cannot save a model in {folder}, which is a file. Give a folder")
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with _locked(folder):
            _go_back(folder)
            try:
                draft = _draft(folder)
                draft.mkdir(parents=True)
                yield draft
                _publish(folder)
            finally:
                _go_back(folder)
    except BaseException:
        for path in made:
            with suppress(OSError):
                path.rmdir()
        raise


def restore(folder: Path) -> None:
    """Undo a save that was killed as it moved the files."""
    if (folder / WORK / "old").is_dir():
        with _locked(folder):
            _go_back(folder)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """By a file, since a network file system does not lock a folder."""
    path = folder / f"{WORK}.lock"
    while True:
        with path.open("a") as lock:
            with suppress(OSError):  # some have no locks at all
                fcntl.flock(lock, fcntl.LOCK_EX)
            if os.fstat(lock.fileno()).st_nlink:  # or else its last holder has removed it
                try:
                    yield
                finally:
                    path.unlink(missing_ok=True)
                return


def _draft(folder: Path) -> Path:
    return folder / WORK / "new" / folder.resolve().name


def _publish(folder: Path) -> None:
    work, draft = folder / WORK, _draft(folder)
    new = _names(draft)
    replaced = _outdated(folder, draft) | {name for name in new if os.path.lexists(folder / name)}
    (work / "names").mkdir()
    for name in new:
        if (folder / name).is_dir():
            raise UsageError(f"cannot save {folder / name}, since that is a folder")
        _flush(draft / name)
        with suppress(FileNotFoundError, PermissionError):  # not every file system has modes
            shutil.copymode(folder / name, draft / name)
        (work / "names" / name).touch()
    (work / "old").mkdir()
    for name in _config_last(replaced)[::-1]:
        (folder / name).replace(work / "old" / name)
    for name in _config_last(new):
        (draft / name).replace(folder / name)
    with suppress(OSError):  # nor can every one flush a folder
        _flush(folder)
    (work / "old").replace(work / "replaced")


def _go_back(folder: Path) -> None:
    """It may itself be stopped at any step, and run again."""
    work = folder / WORK
    if (work / "old").is_dir():
        (draft,) = (work / "new").iterdir()  # the folder may have got another name since
        for name in _config_last(_names(work / "names"))[::-1]:
            if not (draft / name).exists():
                (folder / name).replace(draft / name)
        for name in _config_last(_names(work / "old")):
            (work / "old" / name).replace(folder / name)
        (work / "old").rmdir()
    shutil.rmtree(work, ignore_errors=True)


def _outdated(folder: Path, draft: Path) -> set[str]:
    """The files of the old weights. A reader would prefer some of them to the new ones, or take both."""
    written = {*_variants(draft).values()}
    if not written:  # as when only an adapter is saved
        return set()
    old = _variants(folder)
    others = sorted(name for name, variant in old.items() if variant not in written)
    if others and _quantization(folder) != _quantization(draft):
        raise UsageError(
            f"{folder / others[0]} is another variant, which the new {CONFIG} would not fit. Save elsewhere"
        )
    return (old.keys() - others) | {name for name in _DESCRIPTIONS if (folder / name).is_file()}


def _variants(folder: Path) -> dict[str, str | None]:
    matches = filter(None, map(_WEIGHTS.fullmatch, _names(folder)))
    return {match[0]: match[1] or match[3] for match in matches}


def _quantization(folder: Path) -> object:
    with suppress(FileNotFoundError, ValueError):
        return json.loads((folder / CONFIG).read_bytes()).get("quantization_config")
    return None


def _names(folder: Path) -> list[str]:
    return [path.name for path in folder.iterdir()]


def _config_last(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: (name == CONFIG, name))


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
