"""Commands that prepare a deployment: record what it calls, override choices, and compile ahead."""

import sys
from pathlib import Path
from shlex import quote
from typing import Annotated

import typer

from ..core.errors import TunedbError, UsageError
from ..report.amounts import many
from .common import (
    Db,
    Dtype,
    Force,
    Gpu,
    Imports,
    Json,
    MaxBatch,
    MaxContext,
    Model,
    Ops,
    PatchTriton,
    Quantize,
    Replay,
    TensorParallel,
    WorkloadFile,
    beside,
    import_all,
    print_json,
)


def record(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="The program, and its arguments.")],
    out: Annotated[Path | None, typer.Option("--out", "-o", metavar="FILE", help="The workload to write.")] = None,
    replay: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Also save kernels' arguments, to tune them without the program.")
    ] = None,
    patch_triton: PatchTriton = False,
    widen: Annotated[
        bool, typer.Option("--widen", help="Also every plain triton.jit kernel, to tune beyond its author's choice.")
    ] = False,
    force: Force = False,
) -> None:
    """Run a program, and write the problems that it and its child processes call."""
    from ..workloads import call_counts, programs, replay_folder

    if not (outputs := " and ".join(map(str, filter(None, (out, replay))))):
        raise UsageError("say where to record: -o FILE for a workload, or --replay DIR for kernels' calls too")
    with beside(out):
        status, calls, loss, kept = call_counts.record(
            command, out, replay, programs.patches_of(patch_triton, widen=widen), force
        )
    ending = f"{command[0]} ended with status {status}"
    if loss:
        ending += f", and some of its calls could not be saved ({loss})"
    if not calls and loss:
        raise TunedbError(f"{ending}; {outputs} was not written")
    if not calls:
        hint = "" if status else programs.hint(programs.patches_of(patch_triton, widen=widen), ["triton", "widen"])
        raise TunedbError(f"{ending} and called no tunedb op or kernel; {outputs} was not written{hint}")
    if kept:
        raise TunedbError(
            f"{ending}, so nothing was written, and {' and '.join(map(str, kept))} stayed as before. "
            "To keep the part that such a run reaches, record under a new name"
        )
    print(f"Recorded {many(calls.total(), 'call')} of {many(len(calls), 'problem')} in {outputs}", file=sys.stderr)
    if replay:
        count = len([*replay_folder.replayable(replay)])
        way = f"tunedb tune --replay {quote(str(replay))}"
        print(f"{many(count, 'call')} of kernels can be replayed. Run: {way}", file=sys.stderr)
    if status or loss:
        raise TunedbError(f"{ending}, so the workload may be incomplete")


def compile_ahead(
    out: Annotated[Path, typer.Option("--out", "-o", metavar="DIR", help="Serve with TRITON_CACHE_DIR set to this.")],
    ops: Ops = None,
    gpu: Gpu = None,
    workload: WorkloadFile = None,
    replay: Replay = None,
    model: Model = None,
    tensor_parallel: TensorParallel = None,
    quantize: Quantize = None,
    dtype: Dtype = None,
    max_batch: MaxBatch = None,
    max_context: MaxContext = None,
    db: Db = None,
    imports: Imports = None,
    as_json: Json = False,
) -> None:
    """Build the kernel cache for a workload or a model, or for all that is tuned. It needs no GPU."""
    from ..tuner import warmup
    from ..tuner.selection import Scope
    from ..workloads.models import Serving

    import_all(imports)
    how = Serving(tensor_parallel, quantize, dtype, max_batch, max_context)
    scope = Scope(ops or (), workload=workload, replay=replay, model=model, serving=how)
    built = warmup.compile_ahead(scope, gpu, db, out)
    if as_json:
        print_json(built)
    else:
        binaries = many(built["binaries"], "binary", "binaries")
        print(f"{binaries} for {built['gpu']} in {built['folder']}; {built['compiled']} new")


def override(
    context: typer.Context,
    op: Annotated[str | None, typer.Argument(metavar="[OP]", help="With nothing else, list.")] = None,
    shape: Annotated[
        str | None, typer.Option(metavar="M=1..64,N=4096,...", help="A size covers its bucket, and a range itself.")
    ] = None,
    backend: Annotated[str | None, typer.Option(metavar="NAME", help="By default, the one that is chosen now.")] = None,
    config: Annotated[str, typer.Option(metavar="KNOB=VALUE,...", help="Some or all of the knobs.")] = "",
    gpu: Gpu = None,
    remove: Annotated[bool, typer.Option("--remove", help="Remove the matching ones, and add none.")] = False,
    db: Db = None,
    imports: Imports = None,
    as_json: Json = False,
) -> None:
    """Both `pin` and `ban`."""
    from ..lookup import overrides
    from ..report.tables import say

    import_all(imports)
    kind = context.command.name or ""
    if not (shape or backend or config or remove):
        verb, found = kind, overrides.listing(kind, op, db)
    elif op is None:
        raise UsageError(f"name the op: tunedb {kind} OP ...")
    elif remove:
        verb, found = "removed", overrides.lift(kind, op, shape, backend, config, gpu, db)
    elif kind == "ban":
        verb, found = "banned", overrides.ban(op, shape, backend, config, gpu, db)
    elif shape is None:
        raise UsageError("a pin needs a --shape, whose sizes may be ranges")
    else:
        verb, found = "pinned", [overrides.pin(op, shape, backend, config, gpu, db)]
    if as_json:
        rows = [(o.op, o.gpu, o.shape, o.backend, o.candidate.config) for o in found]
        print_json([dict(zip(("op", "gpu", "shape", "backend", "config"), row, strict=True)) for row in rows])
    else:
        for entry in found:
            say(f"{verb} {entry}")
