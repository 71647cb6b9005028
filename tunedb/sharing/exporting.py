"""`tunedb export` and `tunedb digest`."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path

from ..core import settings
from ..core.anonymity import anonymous
from ..core.errors import UsageError
from ..core.records import Batch, Item, OpSpec
from ..core.urls import refuse_url
from ..formats import jsonl, spreadsheet, vllm
from ..lookup.catalog import Catalog
from ..store.outputs import DATABASE, EXPORT, JSON, SPREADSHEET, Output
from ..store.reader import Reader
from . import replaceable
from .contents import Counts, Thin, items_of, write
from .importing import opened
from .narrowing import Loss, Narrowing
from .thinning import Contenders, apart, wrong_results

FORMATS = ("db", "jsonl", "csv", *vllm.ENGINES)
_SUFFIXES = {".db": "db", ".sqlite": "db", ".sqlite3": "db", ".jsonl": "jsonl", ".csv": "csv"}
_HOLDS = {"db": DATABASE, "jsonl": EXPORT, "csv": SPREADSHEET}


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
    force: bool = False,
) -> Exported:
    """`compact` is by default true of a database, and false of text."""
    refuse_url(out)
    kind = (kind or _SUFFIXES.get(out.suffix.lower(), "")).lower()
    if kind not in FORMATS:
        raise UsageError(f"cannot tell a format for {out}: give --format, as one of {', '.join(FORMATS)}")
    if max_configs is not None and (max_configs < 1 or compact is False or kind in vllm.ENGINES):
        raise UsageError("--max-configs takes a number from 1, and goes neither with --all nor with vllm or sglang")
    with Catalog(db or settings.layers()) as catalog:  # which are named, so that none is skipped
        names = [catalog.spec(op).name for op in ops]
        if kind in vllm.ENGINES:
            return _to_folder(catalog, out, kind, names, gpu, force)
        layers = catalog.readers
        expendable = partial(replaceable.database_is_expendable, layers) if kind == "db" else lambda _: True
        output = Output(out, _HOLDS[kind], [layer.path for layer in layers], force, expendable)
        return _to_file(layers, output, kind, names, gpu and catalog.target(gpu).gpu, compact, max_configs)


def _to_file(
    layers: Sequence[Reader],
    output: Output,
    kind: str,
    ops: Sequence[str],
    gpu: str | None,
    compact: bool | None,
    max_configs: int | None,
) -> Exported:
    counts, digest, losses = Counts(), _Digest(), list[Loss]()
    with output.writing() as draft, _as_one(layers, draft.parent) as reader:

        def thinner(spec: OpSpec) -> Thin:
            tunings = [t for t in reader.tunings(spec) if gpu in (None, t.target.gpu)]
            if max_configs is None:
                return apart(reader.reverted(), Contenders(spec, tunings).thin, wrong_results)
            losses.extend((narrowing := Narrowing(tunings, max_configs)).losses)
            return apart(reader.reverted(), narrowing.thin, wrong_results)

        thins = (kind == "db" or max_configs) if compact is None else compact
        stream = items_of(reader, ops, gpu, thinner if thins else None)
        if kind == "csv":  # which could not say that a run is reverted
            reverted = reader.reverted()
            stream = (item for item in stream if isinstance(item, Batch) and item.run.original not in reverted)
        items = counts.counting(anonymous(stream))
        if kind == "jsonl":
            with draft.open("w", encoding="ascii") as file:
                file.writelines(chain([jsonl.FIRST_LINE], map(digest.add, items), [jsonl.LAST_LINE]))
        elif kind == "db":
            write(draft, (item for item in items if digest.add(item)))
            replaceable.mark_database(draft)
        else:
            spreadsheet.write(items, draft)
        if not counts.measurements and (ops or gpu):
            raise UsageError("no rows are of that op and GPU; `tunedb list` shows what there is")
    return Exported(
        output.path,
        kind,
        counts.problems,
        counts.measurements,
        digest=None if kind == "csv" else digest.name(),
        losses=losses,
    )


def digest_of(path: Path) -> str:
    """The same for the same rows, in a database or as JSON Lines, in whatever order they were written."""
    digest = _Digest()
    with opened(path) as catalog:
        for item in items_of(catalog.readers[0]):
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
def _as_one(layers: Sequence[Reader], folder: Path) -> Iterator[Reader]:
    if len(layers) == 1:
        yield layers[0]
        return
    write(merged := folder / "merged", chain.from_iterable(map(items_of, layers)))
    with closing(Reader(merged)) as reader:
        yield reader


def _to_folder(catalog: Catalog, out: Path, kind: str, ops: Sequence[str], gpu: str | None, force: bool) -> Exported:
    known = vllm.MOE, vllm.BLOCK_FP8, *vllm.kernel_ops(kind)
    names = [op for op in known if op in (ops or catalog.op_names())]
    model = gpu and catalog.target(gpu).gpu
    tunings = [tuning for op in names for tuning in catalog.tunings(op) if model in (None, tuning.target.gpu)]
    if not (files := vllm.files(tunings, sglang=kind == "sglang", typed_gpu=gpu)):
        command = f"`tunedb tune --engine {kind} --model CONFIG`"
        if tunings:
            raise UsageError(f"too few batch sizes are tuned for any file. Run {command} again, to tune the rest")
        raise UsageError(
            f"only rows of {', '.join(known)} can be written for {kind}, and there are none. {command} makes them"
        )
    if out.exists() and not out.is_dir():
        raise UsageError(f"{out} is a file; these are written into a folder, under names of their own")
    outputs = {}
    for name, file in files.items():  # all are checked before any is written
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        expendable = partial(replaceable.config_file_is_expendable, file.stored)
        outputs[name] = Output(out / name, JSON, (), force, expendable).checked()
    for name, output in outputs.items():
        output.write(json.dumps(files[name].body, indent=4) + "\n")
        replaceable.mark_config_file(output.path)
    winners = sum(key.isdigit() for file in files.values() for key in file.body)
    return Exported(out, kind, winners, winners, files=[out / name for name in sorted(files)])
