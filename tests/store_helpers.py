"""Databases to push, and a look at what a store holds."""

import gzip
import json
import random
from dataclasses import replace

from helpers import GEMM, H100, VENDOR, new_run, shape, tiled

from tunedb.core.records import Batch, Measurement
from tunedb.core.shapes import problem_of
from tunedb.sharing.contents import add_to

H200 = replace(H100, gpu="H200")
OTHER = replace(GEMM, name="other")


def batches(sizes, run, spec=GEMM, target=H100, configs=4):
    for size in sizes:
        rng = random.Random(size)
        candidates = [VENDOR, *map(tiled, range(1, configs))]
        rows = [Measurement(c, "source", run, "final", rng.uniform(5, 9), samples=16) for c in candidates]
        yield Batch(problem_of(spec, shape(16, size)), target, run, rows, True, VENDOR)


def fill(path, sizes, run=None, spec=GEMM, **options):
    """One run's tunings, with four measurements each."""
    run = run or new_run()
    add_to(path, [spec, *batches(sizes, run, spec, **options)])
    return run


def objects(store):
    return sorted(store.glob("*/*.jsonl.gz"))


def measurements_in(paths):
    lines = [json.loads(line) for path in paths for line in gzip.decompress(path.read_bytes()).splitlines()]
    return sum("stage" in line for line in lines)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
