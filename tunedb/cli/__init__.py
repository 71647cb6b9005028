"""The command line: thin commands over the Python API. Each imports what it needs, so that all start quickly."""

import errno
import io
import logging
import os
import sys
from typing import Annotated

import typer

from ..core.errors import TunedbError, UsageError
from ..core.files import NO_ROOM
from ..core.version import __version__
from . import deploying, reading, remote, reporting, runs, sharing, tuning
from .common import DiscreetGroup, StderrHandler

app = typer.Typer(
    cls=DiscreetGroup, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)
app.command("tune", cls=tuning.WithProgram)(tuning.tune)
app.command("list")(reading.list_problems)
app.command("explain")(reading.explain)
app.command("evaluate")(reading.evaluate)
app.command("record", context_settings={"allow_interspersed_args": False})(deploying.record)
app.command("compile")(deploying.compile_ahead)
app.command("pin", help="Always serve a shape's bucket, or a range, with a given candidate.")(deploying.override)
app.command("ban", help="Never serve a candidate or a back end; the next best takes over.")(deploying.override)
app.command("runs")(runs.runs)
app.command("revert")(runs.revert)
app.command("export")(sharing.export)
app.command("import")(sharing.import_files)
app.command("merge")(sharing.merge)
app.command("push")(remote.push)
app.command("pull")(remote.pull)
app.command("compact")(remote.compact)
app.command("prune")(sharing.prune)
app.command("digest")(sharing.digest)
app.command("diff")(reporting.diff)
app.command("verify")(reporting.verify)
app.command("report")(reporting.report)
app.command("doctor")(reading.doctor)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"tunedb {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Tune GPU kernels once, keep the results in SQLite, and look them up at run time."""


def main() -> None:
    log = logging.getLogger("tunedb")
    log.addHandler(StderrHandler())
    log.propagate = False
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name, or the sign µ, may lie outside the locale's characters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        try:
            app(prog_name="tunedb")
        finally:
            sys.stdout.flush()
    except TunedbError as error:
        log.error("%s", error)
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python would flush it again as it exits, and fail again
        if error.errno in NO_ROOM:
            log.error("cannot write %s: %s", error.filename or "the output", error.strerror)
        elif error.errno != errno.EPIPE:  # which only says that its reader has had enough
            log.error("%s", error)
        sys.exit(1)
