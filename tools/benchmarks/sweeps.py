"""What stored measurements show: of interpolation and its speed, of thinning, and of how well they hold up."""

import json
import lzma
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from statistics import geometric_mean, median, quantiles

from tunedb.core import registry
from tunedb.lookup.catalog import Catalog
from tunedb.report.evaluation import WAYS, evaluate
from tunedb.sharing.exporting import export

from ..build_seed import SEEDS
from . import random_shapes
from .results import print_table

SWEEPS = Path(__file__).parents[1] / "sweeps"


# Each database that predicts, and the one that has the true times.
PAIRS = [(seed, f"{seed[:4]}-{kind}") for kind in ("fresh", "random") for seed in ("h100-sxm", "h200")]
PAIRS += [("h100-sxm", "h100-inside"), ("h100-sxm", "h100-models"), ("h100-grid", "h100-between")]
PAIRS += [(name, name) for name in ("h100-column-sum", "h100-logsumexp", "h200-transpose")]
HELD_OUT = "h100-fresh", "h100-models", "h200-fresh", "h200-transpose"  # the weights are not fitted to these


def unpacked(folder: Path) -> dict[str, Path]:
    """The seeds and the sweeps, by name."""
    files = {seed.stem: seed for seed in SEEDS.glob("*.db")}
    for packed in SWEEPS.glob("*.db.xz"):
        (path := folder / packed.stem).write_bytes(lzma.decompress(packed.read_bytes()))
        files[path.stem] = path
    return files


def sweeps(folder: Path) -> None:
    """Regret on the sweeps in `tools/sweeps/`, and what it grows by in a serving database."""
    files = unpacked(folder)
    thinned = {known: export(folder / f"{known}-thinned.db", db=files[known]).path for known in dict(PAIRS)}
    rows = []
    for known, truth in PAIRS:
        measured = Catalog(files[truth])
        [whole], [thin] = (evaluate(Catalog(db), truth=measured) for db in (files[known], thinned[known]))
        regrets = ["{geomean:.3f}, {p95:.2f}, {worst:.2f}".format(**whole[way]) for way in WAYS]
        gain = "{geomean:.3f}x, {worst:.3f}x".format(**whole["gain"]) if whole["gain"] else ""
        loss = thin["interpolated"]["geomean"] / whole["interpolated"]["geomean"] - 1
        rows.append([f"{truth} from {known}", whole["problems"], *regrets, gain, f"{loss:.2%}"])
    columns = ["interpolated", "nearest winner", "default", "against the vendor", "lost by thinning"]
    print_table(["sweep", "problems", *columns], rows, 1)


def prediction(folder: Path) -> None:
    """The processor's time for a lookup of a random `linear` in the shipped databases, with its op imported."""
    registry.load("linear")
    rows = []
    for name, dtype in {"from its own rows": "bfloat16", "from borrowed rows": "float16"}.items():
        catalog = Catalog()
        first, later = ([s | {"dtype": dtype} for s in random_shapes.linear(300, seed)] for seed in (0, 1))
        for kind, shapes in {"as rows are first read": first, "in a warm process": later, "again": later}.items():
            times = []
            for shape in shapes:
                start = time.thread_time()
                catalog.lookup("linear", shape, "H100 SXM")
                times.append((time.thread_time() - start) * 1e3)
            rows.append([name, kind, f"{median(times):.2f}", f"{quantiles(times, n=20)[-1]:.2f}"])
    print_table(["a prediction", "when", "median ms", "p95 ms"], rows, 2)


def verify(folder: Path) -> None:
    """`tunedb verify` on the H100 seed's winners of `linear`."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "tunedb", "verify", "linear", "--db", str(SEEDS / "h100-sxm.db"), "--json"]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False).stdout  # 1 means a bad winner
    results, seconds = json.loads(printed), time.perf_counter() - start
    (folder / "verified.json").write_text(printed)
    drifts = [result["drift"] for result in results if result["drift"]]
    print(f"In {seconds:.0f} s:", ", ".join(f"{n} {name}" for name, n in Counter(r["status"] for r in results).items()))
    close = sum(abs(drift - 1) <= 0.02 for drift in drifts) / len(drifts)
    print(f"Today's time over the stored one: geomean {geometric_mean(drifts):.3f}, {close:.0%} within 2%,", end=" ")
    print(f"from {min(drifts):.2f} to {max(drifts):.2f}")
