"""`tunedb tune`."""

import signal
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from ..core.errors import TunedbError
from .common import (
    Db,
    Dtype,
    Ignored,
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
    Timeout,
    Tolerances,
    Unchecked,
    WorkloadFile,
    checks_of,
    import_all,
    print_json,
)
from .progress import show_progress


class WithProgram(TyperCommand):
    """Keeps what follows `--` apart from the ops; the parser would join them."""

    def parse_args(self, context: Any, args: list[str]) -> list[str]:
        if "--" in args:
            place = args.index("--")
            args, context.meta["command"] = args[:place], args[place + 1 :]
        return super().parse_args(context, args)

    def collect_usage_pieces(self, context: Any) -> list[str]:
        return [*super().collect_usage_pieces(context), "[-- COMMAND...]"]


def tune(
    context: typer.Context,
    ops: Ops = None,
    shapes: Annotated[
        list[str] | None,
        typer.Option(
            "--shape", metavar="M=1,N=4096,...", help="A shape; repeat for more. By default, the op's examples."
        ),
    ] = None,
    workload: WorkloadFile = None,
    replay: Replay = None,
    model: Model = None,
    engine: Annotated[
        str | None,
        typer.Option(
            metavar="vllm|sglang", help="Tune that engine's own kernels, and for vLLM all that the plug-in calls."
        ),
    ] = None,
    tensor_parallel: TensorParallel = None,
    quantize: Quantize = None,
    dtype: Dtype = None,
    max_batch: MaxBatch = None,
    max_context: MaxContext = None,
    patch_triton: PatchTriton = False,
    patch_inductor: Annotated[
        bool, typer.Option("--patch-inductor", help="Also tune what the program compiles with torch.compile.")
    ] = False,
    widen: Annotated[
        bool, typer.Option("--widen", help="Tune every Triton kernel, plain ones too, beyond its author's choice.")
    ] = False,
    tolerances: Tolerances = None,
    ignored: Ignored = None,
    unchecked: Unchecked = None,
    db: Db = None,
    quick: Annotated[bool, typer.Option("--quick", help="Try a sample of the candidates.")] = False,
    retune: Annotated[bool, typer.Option("--retune", help="Measure again what is already stored.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only count the work, and estimate its time.")] = False,
    budget: Annotated[str | None, typer.Option(metavar="10m", help="Search for the best within this time.")] = None,
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Tune on a Ray cluster; `local` starts one.")
    ] = None,
    shard: Annotated[
        str | None, typer.Option(metavar="I/N", help="Tune one share of the job; I counts from 0.")
    ] = None,
    device: Annotated[
        str | None, typer.Option(metavar="cpu|cuda:N", help="By default every GPU, or else the CPU.")
    ] = None,
    timeout: Timeout = 60.0,
    label: Annotated[str | None, typer.Option(metavar="TEXT", help="A note to store with the run.")] = None,
    imports: Imports = None,
    as_json: Json = False,
) -> None:
    """Check and time every candidate, and store the results. A rerun does only what is missing or stale.

    With `-- COMMAND`, run that program and tune all that it calls. For a new GPU, give `--budget 5m` alone.
    """
    from ..tuner import job

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a batch scheduler's warning saves like Ctrl-C
    import_all(imports)
    command = context.meta.get("command")
    try:
        # A program's own output would tear a bar, and would spoil the JSON.
        with show_progress(lines=bool(command)) as progress, redirect_stdout(sys.stderr if as_json else sys.stdout):
            report = job.tune(
                ops or (),
                shapes or (),
                workload=workload,
                replay=replay,
                command=command,
                patch_triton=patch_triton,
                patch_inductor=patch_inductor,
                widen=widen,
                db=db,
                device=device,
                quick=quick,
                retune=retune,
                dry_run=dry_run,
                timeout=timeout,
                label=label,
                progress=progress,
                budget=budget,
                ray=ray,
                shard=shard,
                model=model,
                tensor_parallel=tensor_parallel,
                quantize=quantize,
                dtype=dtype,
                max_batch=max_batch,
                max_context=max_context,
                check=checks_of(tolerances, ignored, unchecked),
                engine=engine,
            )
    except KeyboardInterrupt:
        raise TunedbError("interrupted") from None

    from ..report import blocks, study_text
    from ..report.tables import print_estimate, print_job

    if as_json:
        print_json(asdict(report))
    else:
        (print_estimate if dry_run else print_job)(report)
        blocks.print_blocks(study_text.job(report.kernels, str(report.db)))
    if report.interrupted:
        raise TunedbError("interrupted; what was finished is saved, and the same command carries on from there")
    if command and report.status:
        raise TunedbError(f"{command[0]} ended with status {report.status}; what it reached before that is tuned")
    if lost := sum(result.backend is None for result in report.results):
        raise TunedbError(f"no candidate passed for {lost} of the problems; a warning or the view `timings` says why")
