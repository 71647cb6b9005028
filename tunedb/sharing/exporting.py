"""`tunedb export` and `tunedb digest`."""

import getpass
import hashlib
import json
import re
import socket
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain
from pathlib import Path

from ..database import Database
from ..errors import UsageError
from ..files import drafting, require_writable
from ..formats import jsonl, spreadsheet, vllm
from ..lookup.narrowing import Loss, Narrowing
from ..lookup.thinning import Contenders
from ..records import Batch, Item, OpSpec, Run
from ..store.reader import Reader
from .contents import Counts, Thin, items_in, items_of, write
from .importing import opened

FORMATS = ("db", "jsonl", "csv", "vllm", "sglang")
_SUFFIXES = {".db": "db", ".sqlite": "db", ".sqlite3": "db", ".jsonl": "jsonl", ".csv": "csv"}


@dataclass
class Exported:
    path: Path
    format: str
    problems: int
    measurements: int
    digest: str | None = None
    files: Sequence[Path] = ()
    losses: Sequence[Loss] = ()


def export(
    out: Path,
    *,
    db: Path | None = None,
    kind: str | None = None,
    ops: Sequence[str] = (),
    gpu: str | None = None,
    compact: bool | None = None,
    max_configs: int | None = None,
) -> Exported:
    """`compact` is by default true of a database, and false of text."""
    kind = (kind or _SUFFIXES.get(out.suffix.lower(), "")).lower()
    if kind not in FORMATS:
        raise UsageError(f"cannot tell a format for {out}: give --format, as one of {', '.join(FORMATS)}")
    if max_configs is not None and (max_configs < 1 or compact is False or kind in ("vllm", "sglang")):
        raise UsageError("--max-configs takes a number from 1, and goes neither with --all nor with vllm or sglang")
    with Database(db) as database:
        names, model = [database._spec(op).name for op in ops], gpu and database._target(gpu).gpu
        if kind in ("vllm", "sglang"):
            return _to_folder(database, out, kind, names, model)
        layers = [reader.path for reader in database._readers]
    require_writable(out, "the export")
    if out.exists() and any(map(out.samefile, layers)):
        raise UsageError(f"{out} is the database that is being exported; name another file, or use `tunedb prune`")
    if out.with_name(out.name + "-journal").exists():  # SQLite would roll it back into the new file
        raise UsageError(f"{out} is being written, or was when its writer died; run `tunedb doctor --db {out}` first")

    counts, digest, losses = Counts(), _Digest(), list[Loss]()
    with _as_one(layers) as reader, drafting(out) as draft:

        def thinner(spec: OpSpec) -> Thin:
            tunings = [t for t in reader.tunings(spec) if model in (None, t.target.gpu)]
            if max_configs is None:
                return Contenders(spec, tunings).thin
            losses.extend((narrowing := Narrowing(tunings, max_configs)).losses)
            return narrowing.thin

        thins = (kind == "db" or max_configs) if compact is None else compact
        items = counts.counting(_anonymous(items_of(reader, names, model, thinner if thins else None)))
        if kind == "jsonl":
            with draft.open("w", encoding="ascii") as file:
                file.writelines(chain([jsonl.FIRST_LINE], map(digest.add, items), [jsonl.LAST_LINE]))
        elif kind == "db":
            write(draft, (item for item in items if digest.add(item)))
        else:
            spreadsheet.write(items, draft)
        if not counts.measurements and (ops or gpu):
            raise UsageError("no rows are of that op and GPU; `tunedb list` shows what there is")
    return Exported(out, kind, **vars(counts), digest=None if kind == "csv" else digest.name(), losses=losses)


def digest_of(path: Path) -> str:
    """The same for the same rows, in a database or as JSON Lines, in whatever order they were written."""
    digest = _Digest()
    with opened(path) as database:
        for item in items_of(database._readers[0]):
            digest.add(item)
    return digest.name()


class _Digest:
    """The SHA-256 of the JSON Lines form, so `sha256sum` gives it too."""

    def __init__(self) -> None:
        self._hash = hashlib.sha256(jsonl.FIRST_LINE.encode())

    def add(self, item: Item) -> str:
        self._hash.update((text := jsonl.lines(item)).encode())
        return text

    def name(self) -> str:
        self._hash.update(jsonl.LAST_LINE.encode())
        return f"sha256:{self._hash.hexdigest()}"


@contextmanager
def _as_one(layers: Sequence[Path]) -> Iterator[Reader]:
    with tempfile.TemporaryDirectory(prefix="tunedb-") as folder:
        if len(layers) != 1:
            write(merged := Path(folder, "merged.db"), chain.from_iterable(map(items_in, layers)))
            layers = [merged]
        with closing(Reader(layers[0])) as reader:
            yield reader


def _to_folder(database: Database, out: Path, kind: str, ops: Sequence[str], gpu: str | None) -> Exported:
    names = [op for op in (vllm.MOE, vllm.BLOCK_FP8) if op in (ops or database._op_names())]
    tunings = [tuning for op in names for tuning in database._tunings(op) if gpu in (None, tuning.target.gpu)]
    if not (bodies := vllm.files(tunings, sglang=kind == "sglang")):
        raise UsageError(f"only rows of {vllm.MOE} and {vllm.BLOCK_FP8} can be written for {kind}, and there are none")
    if out.exists() and not out.is_dir():
        raise UsageError(f"{out} is a file; these are written into a folder, under names of their own")
    for name, body in bodies.items():
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        with drafting(out / name) as draft:
            draft.write_text(json.dumps(body, indent=4) + "\n")
    winners = sum(key.isdigit() for body in bodies.values() for key in body)
    return Exported(out, kind, winners, winners, files=[out / name for name in sorted(bodies)])


def _anonymous(items: Iterable[Item]) -> Iterator[Item]:
    """tunedb stores no host, user or home folder. But a person may type one into a label, or an error may quote one."""
    scrub = cache(_scrubber())

    @cache
    def run_of(run: Run) -> Run:
        return replace(run, label=scrub(run.label), revision=scrub(run.revision))

    for item in items:
        if isinstance(item, Batch):
            rows = [m._replace(reason=scrub(m.reason)) if m.reason else m for m in item.rows]
            item = item._replace(run=run_of(item.run), rows=rows)
        yield item


def _scrubber() -> Callable[[str | None], str | None]:
    words = [(socket.gethostname(), "HOST"), (socket.gethostname().partition(".")[0], "HOST")]
    with suppress(KeyError, OSError, RuntimeError):  # a container's user may have no name and no home
        words = [(str(Path.home()).rstrip("/"), "~"), *words, (getpass.getuser(), "USER")]
    rules = [(rf"(?<!\w){re.escape(word)}(?!\w)", stand_in) for word, stand_in in words if word]

    def scrub(text: str | None) -> str | None:
        for pattern, stand_in in [(r"(?<!\w)/(home|Users)/[^/\s]+", "~"), *rules]:
            text = text and re.sub(pattern, stand_in, text)
        return text

    return scrub
