"""Public libraries' kernels under `patch_triton`, against the same under `triton.autotune`.

python -m tools.benchmarks.libraries stock|patched PASS...   prints each pass's time in Triton kernels
"""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from statistics import geometric_mean, median

import torch
import triton
from torch.profiler import ProfilerActivity, profile

import tunedb

from . import library_passes
from .results import print_table

REPEATS = 9


def libraries(folder: Path) -> None:
    """Device time in each installed library's Triton kernels. LIBRARIES=fla,gemlite chooses among them."""
    chosen = os.environ.get("LIBRARIES", ",".join(filter(find_spec, library_passes.LIBRARIES)))
    if not chosen:
        raise ModuleNotFoundError(f"none of {', '.join(library_passes.LIBRARIES)} is installed")
    os.environ["FLA_CACHE_RESULTS"] = "0"
    rows = []
    for library in chosen.split(","):
        passes, tuned = library_passes.LIBRARIES[library], folder / f"{library}.db"
        program = [sys.executable, "-m", library_passes.__name__, *passes]
        results = tunedb.tune(command=program, patch_triton=True, db=tuned).results
        stock, ours = _times("stock", passes), _times("patched", passes, TUNEDB_DB=str(tuned))
        empty = _times("patched", passes, TUNEDB_DB=str(folder / f"{library}-empty.db"))
        half = {"PASSES_DTYPE": "float16", "TUNEDB_DB": str(tuned)}
        races = (stock, ours), (stock, empty), (_times("stock", passes, **half), _times("patched", passes, **half))
        gains = [[theirs[name] / mine[name] for name in passes if mine[name]] for theirs, mine in races]
        cells = [f"{figure(gain):.2f}x" for gain in gains for figure in (geometric_mean, min)]
        unchecked = sum(result.check == "unchecked" for result in results)
        rows.append(
            [library, len(results), unchecked, sum(result.rejected_us is not None for result in results), *cells]
        )
        print(library, {name: [round(side[name], 1) for side in (stock, ours, empty)] for name in passes}, flush=True)
    columns = ["tuned", "worst", "empty database", "worst", "in float16", "worst"]
    print_table(["library", "calls", "unchecked", "with a rejected config", *columns], rows, 1)


def _times(side: str, passes: list[str], **variables: str) -> dict[str, float]:
    words = [sys.executable, "-m", __name__, side, *passes]
    done = subprocess.run(words, env=os.environ | variables, stdout=subprocess.PIPE, text=True, check=True)
    return dict(json.loads(done.stdout.splitlines()[-1]))


def main(side: str, *passes: str) -> None:
    if side == "patched":
        tunedb.patch_triton()
    kernels: set[str] = set()
    triton.knobs.runtime.kernel_load_start_hook.add(lambda module, function, name, *_: kernels.add(name))

    def once(name: str) -> float:
        with profile(activities=[ProfilerActivity.CUDA]) as profiled:
            library_passes.run(name)
            torch.cuda.synchronize()
        return float(sum(event.device_time_total for event in profiled.key_averages() if event.key in kernels))

    for name in passes:
        library_passes.run(name)
    print(json.dumps({name: median(once(name) for _ in range(REPEATS)) for name in passes}))


if __name__ == "__main__":
    main(*sys.argv[1:])
