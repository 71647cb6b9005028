"""Commands that judge a database: against another, against this machine, and against no tuning."""

import sys
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from ..core.checks import overrules_of
from ..core.errors import TunedbError, UsageError
from .common import (
    Configs,
    Db,
    Device,
    Force,
    Gpu,
    Ignored,
    Imports,
    Json,
    OnlyOps,
    Ops,
    Replay,
    Timeout,
    Tolerances,
    Unchecked,
    WorkloadFile,
    beside,
    checks_of,
    import_all,
    print_json,
    why_nothing,
)
from .progress import show_progress

Threshold = Annotated[float, typer.Option(metavar="PERCENT", min=0, help="Ignore changes of time below this.")]
Markdown = Annotated[bool, typer.Option("--markdown", help="Print Markdown.")]


def diff(
    before: Annotated[Path, typer.Argument(metavar="A", help="A database, or a JSON Lines export.")],
    after: Annotated[Path, typer.Argument(metavar="B", help="The later one.")],
    fail: Annotated[
        bool, typer.Option("--fail-on-regression", help="Exit with 1 if B is slower on a problem, or lacks one.")
    ] = False,
    threshold: Threshold = 5.0,
    ops: OnlyOps = None,
    gpu: Gpu = None,
    markdown: Markdown = False,
    as_json: Json = False,
) -> None:
    """Show how what is served changed from A to B: by tuning, pins, bans and reverts."""
    from ..report import change_text
    from ..report.changes import between
    from ..sharing.importing import opened

    _require_one_format(markdown, as_json)
    with opened(before) as a, opened(after) as b:
        found = between(a, b, threshold / 100, ops or [], gpu)
    if as_json:
        print_json(change_text.as_json(found))
    elif markdown:
        print(change_text.markdown(found, before.name, after.name))
    else:
        change_text.print_terminal(found)
    if fail and (count := sum(change.is_regression for change in found.changes)):
        raise TunedbError(f"{count} problems are slower by over {threshold:g}% in {after}, or are gone from it")


def verify(
    ops: Ops = None,
    db: Db = None,
    replay: Replay = None,
    tolerances: Tolerances = None,
    ignored: Ignored = None,
    unchecked: Unchecked = None,
    threshold: Threshold = 10.0,
    fail_on_drift: Annotated[
        bool, typer.Option("--fail-on-drift", help="Exit with 1 also if a time has moved by over the threshold.")
    ] = False,
    device: Device = None,
    timeout: Timeout = 60.0,
    imports: Imports = None,
    as_json: Json = False,
) -> None:
    """Check and time each winner again on this machine, beside the default. Nothing is written."""
    from ..core.records import to_text
    from ..report.tables import micros, print_table, say, times
    from ..tuner.options import Options
    from ..tuner.verify import verify

    import_all(imports)
    with show_progress() as progress:
        overrules = overrules_of(checks_of(tolerances, ignored, unchecked))
        options = Options(db, device, timeout_s=timeout, progress=progress, overrules=overrules)
        results = verify(ops or (), replay, threshold / 100, options)
    if as_json:
        print_json([asdict(result) for result in results])
    else:
        rows = [
            [
                *(r.status, r.op, to_text(r.shape), r.backend),
                *(micros(r.stored_us), micros(r.time_us), times(r.drift), micros(r.default_us), times(r.gain)),
                r.reason or (f"stale: {', '.join(r.stale)}" if r.stale else ""),
            ]
            for r in results
        ]
        columns = ["status", "op", "shape", "winner", "stored µs", "now µs", "drift", "default µs", "gain", ""]
        print_table(columns, rows, 4, tail=True)
        say(", ".join(f"{count} {status}" for status, count in Counter(r.status for r in results).items()))
    if bad := sum(result.is_bad for result in results):
        raise TunedbError(
            f"{bad} of {len(results)} winners did not hold up; give those shapes to `tunedb tune --retune`"
        )
    if fail_on_drift and (drifted := sum(result.status == "drifted" for result in results)):
        raise TunedbError(
            f"{drifted} of {len(results)} winners have drifted by over {threshold:g}% from their stored times. "
            "If this machine is sound, give those shapes to `tunedb tune --retune`"
        )


def report(
    ops: Ops = None,
    db: Db = None,
    gpu: Gpu = None,
    workload: WorkloadFile = None,
    configs: Configs = False,
    markdown: Markdown = False,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write one page, with charts.")] = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Show what tuning bought. With a workload, weigh each problem by its calls.

    A Triton kernel also gets its configs' registers and spills, each knob's best value, and the change to paste.
    """
    from ..lookup.catalog import Catalog
    from ..report import gain_text, gains, studies
    from ..report.kernel_times import kernel_times
    from ..store.outputs import PAGE, Output

    _require_one_format(markdown, as_json)
    with Catalog(db) as catalog:
        inputs = [*filter(None, [workload]), *(reader.path for reader in catalog.readers)]
        output = html and Output(html, PAGE, inputs, force).checked()
        found = gains.sections(catalog, ops or (), gpu, workload)
        studied = studies.studies(catalog, found, of_any_op=configs)
        if output:
            from ..report.page import page

            output.write(page(found, studied))
            print(f"Wrote {html}", file=sys.stderr)
    with beside(html):
        if as_json:
            print_json(
                {
                    "sections": [section.as_json() for section in found],
                    "workload": gains.totals(found),
                    "kernels": [study.as_json() for study in studied],
                    "program": [*map(asdict, kernel_times(studied))],
                }
            )
        elif not found:
            print(why_nothing(db), file=sys.stderr)
        elif markdown:
            print(gain_text.markdown(found, studied, is_brief=not configs))
        elif not html:
            gain_text.print_terminal(found, studied, is_brief=not configs)


def _require_one_format(markdown: bool, as_json: bool) -> None:
    if markdown and as_json:
        raise UsageError("give --markdown or --json, not both")
