"""Commands that only read."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from .common import Configs, Db, Gpu, Imports, Json, Ops, import_all, print_json, why_nothing

SAMPLE = 1000  # problems, which `evaluate` predicts in a few seconds


def list_problems(
    ops: Ops = None,
    db: Db = None,
    gpu: Gpu = None,
    bottoms: Annotated[
        bool, typer.Option("--bottoms", help="Also list the bottom of each bucket, where its finalists were timed too.")
    ] = False,
    as_json: Json = False,
) -> None:
    """List the tuned problems and their winners."""
    from ..lookup.catalog import Catalog
    from ..report.results import listing

    with Catalog(db) as catalog:
        results = listing(catalog, ops or (), gpu, bottoms)
    if as_json:
        print_json([asdict(result) for result in results])
    elif results:
        from ..report.tables import print_results

        print_results(results)
    else:
        print(why_nothing(db), file=sys.stderr)


def explain(
    op: Annotated[str, typer.Argument(metavar="OP", help="An op, or a kernel's name.")],
    shape: Annotated[str, typer.Option(metavar="M=1,N=4096,...", help="The sizes and traits.")],
    gpu: Gpu = None,
    db: Db = None,
    live: Annotated[
        bool, typer.Option("--live", help="Import the op, to apply its constraints and notice edited source.")
    ] = False,
    configs: Configs = False,
    imports: Imports = None,
    as_json: Json = False,
) -> None:
    """Show what would be launched for a shape, and why."""
    from ..core import registry
    from ..lookup.catalog import Catalog
    from ..report import explanation

    import_all(imports)
    if live:
        registry.load(op)
    with Catalog(db) as catalog:
        found, study = explanation.explain(catalog, op, shape, gpu, configs)
        others = sorted({target.gpu for target in catalog.stored_targets()} - {found["gpu"]})
    if as_json:
        print_json(found | {"kernel": study and study.as_json()})
        return
    from ..report import blocks, study_text
    from ..report.tables import plain, print_explanation

    print_explanation(found)
    if study:
        blocks.print_blocks(study_text.details(study, is_brief=not configs))
    if found["match"] == "default" and gpu is None and others:
        print(plain(f"That is for this machine. --gpu asks about another: {', '.join(others)}."), file=sys.stderr)


def doctor(db: Db = None, imports: Imports = None, as_json: Json = False) -> None:
    """Check the installation, the ops and the databases."""
    from ..report.tables import say
    from .doctor import examine

    import_all(imports)
    findings = examine([db] if db else None)
    if as_json:
        print_json([finding._asdict() for finding in findings])
    else:
        for finding in findings:
            say(f"{finding.status:8}{finding.subject:9} {finding.detail}")
    raise typer.Exit(int(any(finding.status == "error" for finding in findings)))


def evaluate(
    ops: Ops = None,
    db: Db = None,
    gpu: Gpu = None,
    on: Annotated[Path | None, typer.Option(metavar="FILE", help="Predict this database's problems instead.")] = None,
    whole: Annotated[
        bool, typer.Option("--all", help=f"Predict every problem, even where there are over {SAMPLE:,}.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Measure interpolation: leave each tuned problem out, and predict it from the rest.

    Of a large database, it takes a sample, which is the same each time.
    """
    from ..lookup.catalog import Catalog
    from ..report import evaluation, tables

    with Catalog(db) as catalog, Catalog(on or []) as other:
        reports = evaluation.evaluate(catalog, ops or (), gpu, other if on else None, None if whole else SAMPLE)
    if as_json:
        print_json(reports)
    elif not reports:
        print(why_nothing(db), file=sys.stderr)
    else:
        tables.print_evaluations(reports)
