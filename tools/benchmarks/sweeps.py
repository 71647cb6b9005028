"""What stored measurements show: of interpolation, of its speed, and of thinning."""

import lzma
import random
import time
from pathlib import Path
from statistics import median, quantiles

from tunedb.core import registry
from tunedb.lookup.catalog import Catalog
from tunedb.report.evaluation import evaluate
from tunedb.sharing.exporting import export

from ..build_seed import SEEDS
from .results import print_table
from .unseen_shapes import size

SWEEPS = Path(__file__).parents[1] / "sweeps"


# Each database that predicts, and the one that has the true times.
PAIRS = [(seed, f"{seed[:4]}-{kind}") for kind in ("fresh", "random") for seed in ("h100-sxm", "h200")]
PAIRS += [("h100-sxm", f"h100-{kind}") for kind in ("inside", "models", "few-rows")]
PAIRS += [("h100-grid", "h100-between")]
PAIRS += [(name, name) for name in ("h100-column-sum", "h100-logsumexp", "h200-transpose")]
# The weights are not fitted to these.
HELD_OUT = "h100-fresh", "h100-models", "h100-few-rows", "h200-fresh", "h200-transpose"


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
        regrets = [*whole["interpolated"].values(), whole["nearest_winner"]["geomean"], whole["default"]["geomean"]]
        gains = [f"{gain:.3f}x" for gain in whole["gain"].values()] if whole["gain"] else ["", ""]
        loss = thin["interpolated"]["geomean"] / whole["interpolated"]["geomean"] - 1
        rows.append([truth, known, whole["problems"], *(f"{regret:.3f}" for regret in regrets), *gains, f"{loss:.2%}"])
    columns = ["problems", "regret", "p95 regret", "worst regret", "nearest winner's regret", "default's regret"]
    columns += ["against the vendor", "worst against the vendor", "lost by thinning"]
    print_table(["sweep", "from", *columns], rows, 2)


def _random_sizes(rng: random.Random) -> dict[str, object]:
    return {"M": size(rng, 1, 4096), "N": size(rng, 256, 20000, 64), "K": size(rng, 256, 15000, 64)}


def prediction(folder: Path) -> None:
    """The processor's time for a lookup of a random `linear` in the shipped databases, with its op imported."""
    registry.load("linear")
    rows = []
    for name, dtype in {"from its own rows": "bfloat16", "from borrowed rows": "float16"}.items():
        catalog, rng = Catalog(), random.Random(0)
        first, later = ([_random_sizes(rng) | {"dtype": dtype} for _ in range(300)] for _ in range(2))
        for kind, shapes in {"as rows are first read": first, "in a warm process": later, "again": later}.items():
            times = []
            for shape in shapes:
                start = time.thread_time()
                catalog.lookup("linear", shape, "H100 SXM")
                times.append((time.thread_time() - start) * 1e3)
            rows.append([name, kind, f"{median(times):.2f}", f"{quantiles(times, n=20)[-1]:.2f}"])
    print_table(["a prediction", "when", "median ms", "p95 ms"], rows, 2)
