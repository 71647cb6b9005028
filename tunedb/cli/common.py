"""Options and output that the commands share."""

import json
import logging
import sys
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from ..core import registry
from ..core.files import descriptor_of

NOTHING = "Nothing is tuned yet; `tunedb tune --quick` makes a start."

Db = Annotated[Path | None, typer.Option("--db", metavar="FILE", help="Use this database alone.")]
Gpu = Annotated[str | None, typer.Option("--gpu", metavar="NAME", help="A GPU such as H100. None is needed here.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Ops = Annotated[list[str] | None, typer.Argument(metavar="[OP]...", help="By default, all.", show_default=False)]
OnlyOps = Annotated[list[str] | None, typer.Option("--op", metavar="OP", help="Only this op; repeat for more.")]
WorkloadFile = Annotated[Path | None, typer.Option("--workload", metavar="FILE", help="Problems, as JSON Lines.")]
Replay = Annotated[
    Path | None,
    typer.Option("--replay", metavar="DIR", help="A folder from `record --replay`. It names code to import: trust it."),
]
Model = Annotated[
    str | None, typer.Option(metavar="CONFIG", help="A model's config.json, its folder, or a Hugging Face id.")
]
TensorParallel = Annotated[int | None, typer.Option(metavar="N", help="The GPUs that share the model.")]
Quantize = Annotated[str | None, typer.Option(metavar="int8|fp8|int4", help="As given to accelerate.")]
Dtype = Annotated[str | None, typer.Option(metavar="bf16|fp16|fp32", help="By default, the config's.")]
MaxBatch = Annotated[int | None, typer.Option(metavar="N", help="The model's largest batch; 8.")]
MaxContext = Annotated[int | None, typer.Option(metavar="N", help="Its longest sequence; 4096.")]
Device = Annotated[str | None, typer.Option(metavar="cpu|cuda:N", help="By default a GPU, or else the CPU.")]
Timeout = Annotated[float, typer.Option(metavar="SECONDS", help="When a candidate counts as hung.")]
PatchTriton = Annotated[bool, typer.Option("--patch-triton", help="Take over the program's triton.autotune kernels.")]
Force = Annotated[bool, typer.Option("--force", help="Write over an input, a database or other results.")]
Imports = Annotated[
    list[str] | None, typer.Option("--import", metavar="FILE", help="A .py file or a module that declares ops.")
]


def import_all(modules: list[str] | None) -> None:
    for module in modules or ():
        registry.import_ops(module)


def beside(out: Path | None) -> AbstractContextManager[object]:
    """While `out` is the standard output, what a command says of its work goes to stderr."""
    return redirect_stdout(sys.stderr) if out and descriptor_of(out) == 1 else nullcontext()


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, default=str))


class StderrHandler(logging.Handler):
    """Looks `sys.stderr` up each time, since a progress bar replaces it while it runs."""

    def emit(self, record: logging.LogRecord) -> None:
        from ..report.tables import plain

        print(f"{record.levelname.lower()}: {plain(record.getMessage())}", file=sys.stderr)
