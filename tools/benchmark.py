"""Reproduce the figures in docs/benchmarks.md: `python -m tools.benchmark [SECTION...]`. Most need an NVIDIA GPU."""

import argparse
import inspect
import os
import tempfile
from pathlib import Path

from tunedb.runtime import devices

from . import (
    bench_attention,
    bench_calls,
    bench_crew,
    bench_database,
    bench_dropin,
    bench_gemm,
    bench_model,
    bench_quality,
    bench_rows,
    bench_search,
    bench_serving,
    bench_sharing,
    bench_sweeps,
    bench_tuning,
)
from .results import Page

SECTIONS = {
    "tuning": bench_tuning.tuning,
    "budget": bench_search.budget,
    "device": bench_calls.device,
    "dense": bench_gemm.dense,
    "fused": bench_gemm.fused,
    "compiled": bench_gemm.compiled,
    "mixed": bench_gemm.mixed,
    "quantised": bench_gemm.quantised,
    "gemlite": bench_gemm.gemlite,
    "moe": bench_gemm.moe,
    "attention": bench_attention.attention,
    "decode": bench_attention.decode,
    "rows": bench_rows.rows,
    "model": bench_model.model,
    "model-compiled": bench_model.compiled,
    "perplexity": bench_quality.perplexity,
    "host": bench_calls.host,
    "sweeps": bench_sweeps.sweeps,
    "regret": bench_serving.regret,
    "other-op": bench_serving.other_op,
    "first-call": bench_serving.first_call,
    "lengths": bench_serving.lengths,
    "launch": bench_dropin.launch,
    "fla": bench_dropin.fla,
    "liger": bench_dropin.liger,
    "crew": bench_crew.crew,
    "database": bench_database.database,
    "sharing": bench_sharing.sharing,
    "sharing-x10": bench_sharing.ten_times,
    "verify": bench_sweeps.verify,
}
ON_ANY_MACHINE = ("perplexity", "sweeps", "crew", "database", "sharing", "sharing-x10")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"{', '.join(SECTIONS)}; by default, all")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="leave the databases here")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write the results here, with plots")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"no section is called {', '.join(sorted(unknown))}")
    target = devices.target_of(devices.pick(None))
    if target.device == "cpu" and not set(options.sections or SECTIONS) <= set(ON_ANY_MACHINE):
        parser.error(f"there is no GPU, and only these sections run without one: {', '.join(ON_ANY_MACHINE)}")
    stack = f"driver {target.driver}, {target.runtime}, Triton {target.triton}, " * (target.device != "cpu")
    page, skipped = Page(options.html, f"{target.gpu}, {stack}torch {target.torch}"), []
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_DATA_HOME"] = scratch  # so that only the shipped databases serve
        os.environ.pop("TUNEDB_DB", None)
        for name in options.sections or SECTIONS:
            with page.section(name, inspect.getdoc(SECTIONS[name]) or ""):
                try:
                    SECTIONS[name](options.keep or Path(scratch))
                except ModuleNotFoundError as error:  # a rival library, or transformers
                    print(f"Skipped: {error}")
                    skipped.append(name)
    if skipped:
        raise SystemExit(f"Skipped for want of a package: {', '.join(skipped)}")


if __name__ == "__main__":
    main()
