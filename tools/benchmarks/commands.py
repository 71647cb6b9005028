"""What each command that needs no GPU costs, on a small database and on a large one."""

import json
import shutil
from pathlib import Path

from tunedb.lookup.catalog import Catalog
from tunedb.sharing.exporting import export

from ..build_seed import SEEDS
from .results import print_table
from .sharing import cost_of

SHAPE = "softmax --shape M=24,N=5000,dtype=bfloat16 --gpu H100"
COMMANDS = {
    "--version": "--version",
    "doctor": "doctor --db a.db",
    "list": "list --db a.db",
    "explain": f"explain {SHAPE} --db a.db",
    "explain --live": f"explain {SHAPE} --live --db a.db",
    "evaluate": "evaluate --db a.db",
    "report": "report --db a.db",
    "report --workload": "report --workload calls.jsonl --db a.db",
    "report --configs": "report --configs --db a.db",
    "report --html": "report --html page.html --db a.db",
    "runs": "runs --db a.db",
    "digest": "digest a.db",
    "merge": "merge b.db a.db",
    "export": "export serving.db --db a.db",
    "export --max-configs": "export few.db --max-configs 4 --db a.db",
    "pin": f"pin {SHAPE} --backend torch --db b.db",
    "ban": f"ban {SHAPE} --backend triton --db b.db",
    "revert": "revert RUN --db b.db",
    "diff": "diff a.db b.db",
    "prune --losing": "prune --losing --db b.db",
}


def commands(folder: Path) -> None:
    """Each command in a process of its own: on the H100's seed, and on its rows of `softmax` alone."""
    small, large = folder / "commands-small", folder / "commands-large"
    for place in (small, large):
        place.mkdir()
    export(small / "a.db", db=SEEDS / "h100-sxm.db", ops=["softmax"])
    shutil.copyfile(SEEDS / "h100-sxm.db", large / "a.db")
    runs = {place: _prepare(place) for place in (small, large)}
    rows = []
    for name, words in COMMANDS.items():
        (_, small_s, _), (_, large_s, peak) = (cost_of(words.replace("RUN", run), place) for place, run in runs.items())
        rows.append([name, small_s, large_s, peak])
    print_table(["command", "one op, CPU s", "the seed, CPU s", "the seed, peak MB"], rows, 1)


def _prepare(folder: Path) -> str:
    """Writes a workload that calls each tuned problem, and gives the uid of a run."""
    with Catalog(folder / "a.db") as catalog:
        tunings = [tuning for op in catalog.op_names() for tuning in catalog.tunings(op)]
    lines = [json.dumps({"op": tuning.problem.op, "shape": tuning.problem.shape}) for tuning in tunings]
    (folder / "calls.jsonl").write_text("\n".join(lines))
    return tunings[0].run.uid
