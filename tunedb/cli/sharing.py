"""Commands that move rows between files."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..core.errors import UsageError
from ..report.amounts import many
from .common import Db, Force, Gpu, Imports, Json, OnlyOps, Ops, beside, import_all, print_json

if TYPE_CHECKING:
    from ..sharing.exporting import Exported
    from ..sharing.importing import Imported


def export(
    out: Annotated[Path, typer.Argument(metavar="OUT", help="A file; for vllm and sglang, a folder.")],
    kind: Annotated[
        str | None, typer.Option("--format", metavar="db|jsonl|csv|vllm|sglang", help="By default, OUT's suffix.")
    ] = None,
    compact: Annotated[
        bool | None,
        typer.Option("--compact/--all", help="Only what serving needs, or every row. By default a db is compact."),
    ] = None,
    max_configs: Annotated[
        int | None, typer.Option(metavar="N", help="Keep the N configs of each op and traits that lose least.")
    ] = None,
    ops: OnlyOps = None,
    gpu: Gpu = None,
    db: Db = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Write a serving database, JSON Lines, CSV, or the config files of vLLM or SGLang."""
    from ..sharing import exporting

    done = exporting.export(
        out, db=db, kind=kind, ops=ops or (), gpu=gpu, compact=compact, max_configs=max_configs, force=force
    )
    with beside(out):
        _print_exported(done, as_json)


def _print_exported(done: "Exported", as_json: bool) -> None:
    from ..report.tables import print_losses, say

    if as_json:
        print_json(asdict(done))
    elif done.files:
        for file in done.files:
            say(str(file))
    else:
        if done.losses:
            print_losses(done.losses)
        say(f"Wrote {many(done.measurements, 'measurement')} of {many(done.problems, 'problem')} to {done.path}")
        if done.digest:
            say(done.digest)


def import_files(
    paths: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Files or folders.")],
    gpu: Annotated[str | None, typer.Option(metavar="NAME", help="The GPU, for files that do not name theirs.")] = None,
    op: Annotated[
        str | None, typer.Option(metavar="NAME", help="The op of a table, or a new name for a kernel.")
    ] = None,
    sizes: Annotated[str, typer.Option(metavar="M,N,K", help="A table's columns that are sizes.")] = "",
    traits: Annotated[str, typer.Option(metavar="dtype,...", help="Its columns that must match exactly.")] = "",
    knobs: Annotated[str, typer.Option(metavar="A,B,...", help="Its columns that are knobs of the config.")] = "",
    ignore: Annotated[
        str, typer.Option(metavar="A,B,...", help="Columns to leave out, such as a repeat's number.")
    ] = "",
    where: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN=VALUE", help="Read only such rows of a table; repeat for more.")
    ] = None,
    time: Annotated[str | None, typer.Option(metavar="COLUMN[:UNIT]", help="By default, `us` or `ms`.")] = None,
    keys: Annotated[str, typer.Option(metavar="A,B,...", help="The key arguments of a Triton kernel.")] = "",
    out: Annotated[
        Path | None,
        typer.Option("--out", "-o", metavar="FILE", help="Where to write an untuned TunableOp file's workload."),
    ] = None,
    db: Db = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Add other tools' tuning files, tables of timings, or exports. The format is recognised."""
    from ..core import settings
    from ..formats.foreign import Hints
    from ..sharing import importing
    from ..store.outputs import WORKLOAD, Output
    from ..workloads.workload import as_text

    db = db or settings.writable_database()
    output = out and Output(out, WORKLOAD, [db, *importing.files_under(paths)], force).checked()
    hints = Hints(
        gpu, op, _names(sizes), _names(traits), time, _names(keys), _names(knobs), _names(ignore), _cells(where or [])
    )
    done = importing.import_files(paths, db, hints)
    if done.workload and output:
        output.write(as_text(done.workload))
        print(f"Wrote a workload of {many(len(done.workload), 'problem')} to {out}", file=sys.stderr)
    if done.workload and not out and not as_json:
        print(as_text(done.workload), end="")
    else:
        with beside(out):
            _print_imported(done, as_json)


def merge(
    out: Annotated[Path, typer.Argument(metavar="OUT", help="The database to add to. It may be new.")],
    inputs: Annotated[list[Path], typer.Argument(metavar="IN...", help="Databases, or JSON Lines exports.")],
    as_json: Json = False,
) -> None:
    """Join databases. The result does not depend on their order, or on merging one twice."""
    from ..sharing import importing

    _print_imported(importing.merge(out, inputs), as_json)


def prune(
    ops: Ops = None,
    stale: Annotated[bool, typer.Option("--stale", help="Also drop what is stale on this machine.")] = False,
    losing: Annotated[bool, typer.Option("--losing", help="Also drop what serving does not need.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only count.")] = False,
    db: Db = None,
    imports: Imports = None,
    as_json: Json = False,
) -> None:
    """Drop the measurements that a later run has replaced."""
    from ..report.tables import say
    from ..sharing import pruning

    import_all(imports)
    done = pruning.prune(db, ops or (), stale=stale, losing=losing, dry_run=dry_run)
    if as_json:
        print_json(done)
    else:
        verb = "Would drop" if dry_run else "Dropped"
        say(
            verb
            + " {replaced} replaced, {stale} stale and {losing} losing measurements; {kept} stay in {db}".format(**done)
        )


def digest(
    path: Annotated[Path, typer.Argument(metavar="FILE", help="A database, or a JSON Lines export.")],
    as_json: Json = False,
) -> None:
    """Print the name of a database's content, which is the same in any copy of its rows."""
    from ..sharing import exporting

    name = exporting.digest_of(path)
    print_json({"digest": name}) if as_json else print(name)


def _names(text: str) -> list[str]:
    return [*dict.fromkeys(name.strip() for name in text.split(",") if name.strip())]


def _cells(pairs: list[str]) -> dict[str, str]:
    cells: dict[str, str] = {}
    for pair in pairs:
        column, equals, value = pair.partition("=")
        if not equals or column in cells:
            raise UsageError(f"--where takes a column and its one value, as in status=PASS, and not {pair!r}")
        cells[column] = value
    return cells


def _print_imported(done: "Imported", as_json: bool) -> None:
    from ..report.tables import print_table, say

    if as_json:
        print_json(asdict(done))
    elif files := [file for file in done.files if file["measurements"]]:
        rows = [[file["file"].name, file["format"], file["problems"], file["measurements"]] for file in files]
        print_table(["file", "format", "problems", "measurements"], rows, 2)
        for file in files:
            if roles := [f"{role}: {', '.join(names)}" for role, names in file.get("columns", {}).items() if names]:
                say(f"Columns of {file['file'].name}. {'; '.join(roles)}")
        say(f"Database: {done.db}")
