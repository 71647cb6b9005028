"""Reproduce the figures in docs/benchmarks.md: `python -m tools.benchmark [SECTION...]`. Needs an NVIDIA GPU."""

import argparse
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
    bench_rows,
    bench_search,
    bench_serving,
    bench_sharing,
    bench_tuning,
)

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
    "host": bench_calls.host,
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
}
ON_ANY_MACHINE = ("crew", "database", "sharing", "sharing-x10")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"{', '.join(SECTIONS)}; by default, all")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="leave the databases here")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"no section is called {', '.join(sorted(unknown))}")
    target = devices.target_of(devices.pick(None))
    if target.device == "cpu" and not set(options.sections or SECTIONS) <= set(ON_ANY_MACHINE):
        parser.error(f"there is no GPU, and only these sections run without one: {', '.join(ON_ANY_MACHINE)}")
    print(f"{target.gpu}, driver {target.driver}, {target.runtime}, torch {target.torch}, Triton {target.triton}")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_DATA_HOME"] = scratch  # so that only the shipped databases serve
        os.environ.pop("TUNEDB_DB", None)
        for name in options.sections or SECTIONS:
            print(f"\n== {name}: {SECTIONS[name].__doc__}", flush=True)
            SECTIONS[name](options.keep or Path(scratch))


if __name__ == "__main__":
    main()
