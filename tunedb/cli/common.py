"""Options and output that the commands share."""

import json
import logging
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from ..core import registry
from ..core.errors import UsageError
from ..core.files import descriptor_of
from ..core.urls import refuse_url, without_credentials

NOTHING = "Nothing is tuned yet; `tunedb tune --quick` makes a start."


def _local(path: Path | None) -> Path | None:
    if path:
        refuse_url(path)
    return path


Db = Annotated[Path | None, typer.Option("--db", metavar="FILE", callback=_local, help="Use only this database.")]
Gpu = Annotated[
    str | None, typer.Option("--gpu", metavar="NAME", help="A GPU's name, such as H100. You need not have one.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Ops = Annotated[
    list[str] | None, typer.Argument(metavar="[OP]...", help="The ops. By default, all.", show_default=False)
]
OnlyOps = Annotated[list[str] | None, typer.Option("--op", metavar="OP", help="Only this op; repeat for more.")]
WorkloadFile = Annotated[
    Path | None,
    typer.Option("--workload", metavar="PATH", help="A file from `record`, or a folder from TUNEDB_RECORD."),
]
Replay = Annotated[
    Path | None,
    typer.Option(
        "--replay", metavar="DIR", help="A folder from `record --replay`. It runs code, so use only one you trust."
    ),
]
Model = Annotated[
    str | None, typer.Option(metavar="CONFIG", help="A model's config.json, its folder, or a Hugging Face id.")
]
TensorParallel = Annotated[int | None, typer.Option(metavar="N", help="How many GPUs share the model.")]
Quantize = Annotated[str | None, typer.Option(metavar="int8|fp8|int4", help="The model's `quantize` in accelerate.")]
Dtype = Annotated[str | None, typer.Option(metavar="bf16|fp16|fp32", help="The model's dtype, if not its config's.")]
MaxBatch = Annotated[int | None, typer.Option(metavar="N", help="The model's largest batch. 8 by default.")]
MaxContext = Annotated[int | None, typer.Option(metavar="N", help="The model's longest sequence. 4096 by default.")]
Device = Annotated[str | None, typer.Option(metavar="cpu|cuda:N", help="By default a GPU, or else the CPU.")]
Timeout = Annotated[float, typer.Option(metavar="SECONDS", help="Give up on a candidate after this long.")]
PatchTriton = Annotated[bool, typer.Option("--patch-triton", help="Take over the program's triton.autotune kernels.")]
Tolerances = Annotated[
    list[str] | None,
    typer.Option("--tolerance", metavar="KERNEL=0.02", help="Accept errors up to this size from that kernel."),
]
Ignored = Annotated[
    list[str] | None,
    typer.Option("--ignore", metavar="KERNEL=ARG,...", help="Do not check these arguments of that kernel."),
]
Unchecked = Annotated[
    list[str] | None, typer.Option("--no-check", metavar="KERNEL", help="Do not check that kernel's results.")
]
Configs = Annotated[
    bool, typer.Option("--configs", help="Show every config's time, registers and spills, for declared ops too.")
]
Force = Annotated[bool, typer.Option("--force", help="Write over an input, a database or other results.")]
Imports = Annotated[
    list[str] | None, typer.Option("--import", metavar="FILE", help="A .py file or a module that declares ops.")
]


def why_nothing(db: Path | None) -> str:
    """For a command that found no tuned problem."""
    from ..core.stamps import reverted_by
    from ..lookup.catalog import Catalog

    with Catalog(db, quiet=True) as catalog:
        stored = {uid for reader in catalog.readers for uid in reader.run_uids()}
        count = len(stored & reverted_by(catalog.reverts()))
    if not count:
        return NOTHING
    reverted = "1 run is" if count == 1 else f"{count:,} runs are"
    return f"No tuned problem counts here, and {reverted} reverted. See `tunedb runs`, and `tunedb revert UID --undo`."


def import_all(modules: list[str] | None) -> None:
    for module in modules or ():
        registry.import_ops(module)


def checks_of(tolerances: list[str] | None, ignored: list[str] | None, unchecked: list[str] | None) -> dict[str, Any]:
    """The three options as the `check` of `tunedb.tune`."""
    check: dict[str, Any] = defaultdict(dict)
    for text in tolerances or ():
        kernel, _, number = (part.strip() for part in text.partition("="))
        try:
            check[kernel]["tolerance"] = float(number[:-1]) / 100 if number.endswith("%") else float(number)
        except ValueError:
            raise UsageError(f"--tolerance {text} must be a kernel and a number, as in my_kernel=0.02") from None
    for text in ignored or ():
        kernel, _, names = text.partition("=")
        if not (listed := names.replace(",", " ").split()):
            raise UsageError(f"--ignore {text} must be a kernel and its arguments, as in my_kernel=partial_ptr")
        check[kernel.strip()].setdefault("ignore", []).extend(listed)
    return {**check, **dict.fromkeys(unchecked or (), False)}


def beside(out: Path | None) -> AbstractContextManager[object]:
    """While `out` is the standard output, what a command says of its work goes to stderr."""
    return redirect_stdout(sys.stderr) if out and descriptor_of(out) == 1 else nullcontext()


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, default=str))


class StderrHandler(logging.Handler):
    """Looks `sys.stderr` up each time, since a progress bar replaces it while it runs."""

    def emit(self, record: logging.LogRecord) -> None:
        from ..report.tables import plain

        message = without_credentials(record.getMessage(), sys.argv)
        print(f"{record.levelname.lower()}: {plain(message)}", file=sys.stderr)


class DiscreetGroup(TyperGroup):
    """The parser's errors quote the words that it did not expect, and one may be a URL with a password."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        with _discreet_errors():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        with _discreet_errors():
            return super().invoke(ctx)


@contextmanager
def _discreet_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # their class is Click's in some versions of Typer, and private in others
        if isinstance(message := vars(error).get("message"), str):
            vars(error)["message"] = without_credentials(message, sys.argv)
        raise
