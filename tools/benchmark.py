"""Reproduce the figures in docs/benchmarks.md: `python -m tools.benchmark [SECTION...]`. Most need an NVIDIA GPU.

Their tables go into docs/benchmarks.jsonl, and the page is drawn again. On a machine with no checkout, set
BENCHMARK_RECORD to a file and BENCHMARK_COMMIT to the commit. The tables then go to that file alone, for `--merge`.
"""

import argparse
import inspect
import os
import tempfile
from pathlib import Path

from tunedb.runtime import devices

from .benchmarks import (
    attention,
    borrowing,
    calls,
    checkpoints,
    commands,
    dropin,
    engines,
    families,
    gemm,
    generation,
    languages,
    libraries,
    model,
    monitoring,
    multimodal,
    paged,
    quality,
    ragged,
    requests,
    sampling,
    search,
    sharing,
    stores,
    sweeps,
    torch_compile,
    tuning,
    tuning_loop,
    unseen,
    vllm_kernels,
    vllm_plugin,
    widened_launch,
    widened_libraries,
    widened_vllm,
)
from .benchmarks.results import Page
from .figures import data, page, recording

SECTIONS = {
    "tuning": tuning.tuning,
    "budget": search.budget,
    "dense": gemm.dense,
    "fused": gemm.fused,
    "humming": checkpoints.humming,
    "eight-bit": checkpoints.eight_bit,
    "packed-experts": checkpoints.experts,
    "attention": attention.attention,
    "decode": attention.decode,
    "ragged": ragged.ragged,
    "paged": paged.paged,
    "step": model.step,
    "short-request": generation.short_request,
    "vllm": vllm_plugin.plugin,
    "vllm-kernels": vllm_kernels.stored_races,
    "vllm-start": vllm_plugin.start_up,
    "sampling": sampling.added,
    "top-k-top-p": sampling.masking,
    "threads": generation.threads,
    "multimodal": multimodal.multimodal,
    "families": families.families,
    "torch-compile": torch_compile.torch_compile,
    "perplexity": quality.perplexity,
    "host": calls.host,
    "languages": languages.languages,
    "counting": monitoring.counting,
    "loop": tuning_loop.loop,
    "sweeps": sweeps.sweeps,
    "prediction": sweeps.prediction,
    "borrowing": borrowing.borrowing,
    "unseen": unseen.unseen,
    "regret": unseen.regret,
    "requests": requests.requests,
    "launch": dropin.launch,
    "fla": dropin.fla,
    "liger": dropin.liger,
    "libraries": libraries.libraries,
    "widen": widened_libraries.widen,
    "widen-launch": widened_launch.widened_launch,
    "widen-vllm": widened_vllm.widened_vllm,
    "engine-moe": engines.moe,
    "engine-fp8": engines.block_fp8,
    "commands": commands.commands,
    "sharing": sharing.sharing,
    "sharing-x10": sharing.ten_times,
    "store": stores.store,
    "store-x10": stores.ten_times,
    "store-minio": stores.on_minio,
}
ON_ANY_MACHINE = (
    "vllm-kernels",
    "perplexity",
    "sweeps",
    "prediction",
    "borrowing",
    "commands",
    "sharing",
    "sharing-x10",
    "store",
    "store-x10",
    "store-minio",
)


def _store(recorded: Path, unnamed: str | None = None) -> None:
    data.merge(recording.tables_in(recorded, SECTIONS, unnamed))
    page.redraw()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"{', '.join(SECTIONS)}; by default, all")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="leave the databases here")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write the results here, with plots")
    parser.add_argument("--merge", type=Path, metavar="FILE", help="run nothing, but take a recording's tables")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"no section is called {', '.join(sorted(unknown))}")
    if options.merge:
        if not options.merge.is_file():
            parser.error(f"there is no recording {options.merge}; {recording.FILE}=FILE makes one")
        _store(options.merge, *options.sections[:1])
        return
    if not devices.gpus() and not set(options.sections or SECTIONS) <= set(ON_ANY_MACHINE):
        parser.error(f"there is no GPU, and only these sections run without one: {', '.join(ON_ANY_MACHINE)}")
    printed = Page(options.html, ", ".join(recording.machine()))
    skipped = []
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_DATA_HOME"] = scratch  # so that only the shipped databases serve
        os.environ.pop("TUNEDB_DB", None)
        own = Path(scratch, "recording.jsonl")
        os.environ.setdefault(recording.FILE, str(own))
        os.environ.setdefault(recording.COMMIT, recording.head())
        for name in options.sections or SECTIONS:
            with printed.section(name, inspect.getdoc(SECTIONS[name]) or ""):
                try:
                    SECTIONS[name](options.keep or Path(scratch))
                except ModuleNotFoundError as error:  # a rival library, or transformers
                    print(f"Skipped: {error}")
                    skipped.append(name)
                finally:
                    if own.exists():
                        _store(own)
    if skipped:
        raise SystemExit(f"Skipped for want of a package: {', '.join(skipped)}")


if __name__ == "__main__":
    main()
