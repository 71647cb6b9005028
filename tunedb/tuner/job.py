"""`tunedb.tune`. This file imports no torch, so that the workers can start importing it at the same moment."""

import os
from collections.abc import Iterable, Mapping, Sequence

from ..core import settings
from ..core.checks import GivenChecks, overrules_of
from ..core.errors import UsageError
from ..core.shapes import Shape
from ..report.results import JobReport
from ..workloads import models, programs, replay_folder
from ..workloads import workload as workloads
from .engine_selection import selection_of, with_token_times
from .execute.processes import IN_CHILD
from .options import Options, Progress, no_progress, seconds_of, shard_of
from .reports import with_kernel_times
from .selection import Scope, select
from .start import tune_selection
from .supervisor import Program, tune_program, tune_recorded


def tune(
    ops: str | Iterable[str] = (),
    shapes: Shape | Iterable[Shape] = (),
    *,
    workload: workloads.Workload | None = None,
    command: Sequence[str] | None = None,
    patch_triton: bool = False,
    db: settings.PathLike | None = None,
    device: str | None = None,
    quick: bool = False,
    retune: bool = False,
    dry_run: bool = False,
    timeout: float = 60.0,
    label: str | None = None,
    progress: Progress | None = None,
    budget: float | str | None = None,
    ray: str | None = None,
    shard: str | tuple[int, int] | None = None,
    model: settings.PathLike | None = None,
    tensor_parallel: int | None = None,
    quantize: str | None = None,
    dtype: str | None = None,
    max_batch: int | None = None,
    max_context: int | None = None,
    replay: settings.PathLike | None = None,
    check: GivenChecks | None = None,
    engine: str | None = None,
    patch_inductor: bool = False,
    widen: bool = False,
) -> JobReport:
    """Check and time every legal candidate of `ops` on `shapes`, and store the results. Stored work is not repeated.

    ops: by default, every installed op that the shapes fit.
    shapes: mappings, or text such as `"M=16,N=4096,K=4096,dtype=bfloat16"`. By default, each op's examples; or, with
        a budget and no op, the problems that teach most about the GPU.
    workload: a file or a list of entries. Its problems are tuned costliest first; `ops` narrows it.
    command: a program and its arguments, in place of the three above. All that it calls is tuned.
    patch_triton, patch_inductor: run `command` as if it began with a call of the function of that name.
    widen: tune every Triton kernel of `command` or `replay`, plain ones too, beyond its author's choice.
    db: by default, the first writable database that is not shipped.
    device: `"cpu"`, `"cuda"` or `"cuda:1"`. By default every GPU, or else the CPU.
    quick: try a sample of each back end's configs. A later full run adds the rest.
    retune: measure again what is already stored.
    dry_run: only count and estimate.
    timeout: seconds after which a candidate counts as hung.
    progress: called with the fraction done and the problem in hand.
    budget: seconds, or text such as `"10m"`. Search for the best candidates in that time. A later run adds the rest.
    ray: the address of a Ray cluster to tune on, `"auto"`, or `"local"` to start one here.
    shard: `"I/N"` or `(I, N)`, with I from 0. Tune only that share of the problems.
    model: a `config.json`, its folder, or a Hugging Face id. What that model calls is added to the workload.
    tensor_parallel, quantize, dtype, max_batch, max_context: how the model will be run.
    replay: a folder from `tunedb record --replay`. It names code to import, so it must be one that you trust.
    check: overrules the check of the kernels that it names, as for `patch_triton`.
    engine: `"vllm"` or `"sglang"`. Tune that engine's own kernels for `model` or `shapes`, and what our plug-in calls.
    """
    if IN_CHILD in os.environ:
        raise UsageError("tune() was called inside one of its own workers")
    options = Options(
        db=db,
        device=device,
        quick=quick,
        retune=retune,
        dry_run=dry_run,
        timeout_s=timeout,
        label=label,
        progress=progress or no_progress,
        budget_s=None if budget is None else seconds_of(budget),
        ray=ray,
        shard=shard_of(shard),
        overrules=overrules_of(check),
        widen=widen,
    )
    serving = models.Serving(tensor_parallel, quantize, dtype, max_batch, max_context)
    serving.require(model)
    names = [ops] if isinstance(ops, str) else list(ops)
    listed = [shapes] if isinstance(shapes, str | Mapping) else list(shapes)
    scope = Scope(names, listed, workload, replay, model, serving)
    patches = programs.patches_of(patch_triton, patch_inductor, widen)

    if engine is not None and (patches or (workload, replay, command) != (None, None, None)):
        raise UsageError("--engine takes its problems from --model or --shape: give no workload, replay or command")
    if engine is not None:
        with selection_of(engine.lower(), scope, device) as selection:
            report = tune_selection(selection.overruled(options.overrules), options)
        return report if dry_run else with_token_times(report, engine.lower(), scope)
    if command is None:
        if widen and replay is None:
            raise UsageError("--widen is for a program or a replay folder: tunedb tune --widen -- python train.py")
        if patch_inductor or (patch_triton and not widen):
            flag = "--patch-inductor" if patch_inductor else "--patch-triton"
            raise UsageError(f"{flag} is for a program: tunedb tune {flag} -- python train.py")
        report = tune_selection(select(scope).overruled(options.overrules), options)
        if replay is None or dry_run:
            return report
        return with_kernel_times(report, settings.as_paths(replay)[0] / replay_folder.WORKLOAD)
    if scope.ops or scope.shapes or scope.has_files or device or dry_run:
        raise UsageError(
            "a command decides what is tuned: give it no op, shape, workload, replay, model, device or dry run"
        )
    if (options.budget_s and not widen) or ray is not None or shard is not None:
        raise UsageError(
            "--budget, --ray and --shard need the problems in advance: run `tunedb record --replay DIR -- COMMAND`, "
            "and tune with --replay DIR"
        )
    program = Program(command, patches)
    return tune_recorded(program, options) if options.budget_s else tune_program(program, options)
