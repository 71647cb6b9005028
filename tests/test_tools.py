"""The seed builder and the benchmark command, as far as they go without a GPU."""

import json
from dataclasses import replace

import pytest
from helpers import TESTS, query, run, store, store_for

from tunedb.core import registry
from tunedb.core.hardware import cpu_target
from tunedb.core.records import Candidate
from tunedb.lookup.catalog import Catalog
from tunedb.lookup.ranking import standings


def in_the_checkout(program):
    return json.loads(run("-c", program, cwd=TESTS.parent).stdout)


def test_a_seed_holds_one_gpus_rows_and_a_second_short_budget_adds_what_the_first_left(tmp_path):
    other = {"M": 1, "N": 64, "dtype": "float32"}
    store_for(registry.load("softmax"), tmp_path / "other.db", other, {Candidate("torch"): 1.0}, gpu="CPU of old")
    (full := tmp_path / "kept").mkdir()
    lacking = in_the_checkout(f"""if True:
        from pathlib import Path
        from tools.build_seed import build, registry
        wanted = [registry.load("softmax").spec.problem({other} | {{"M": m}}) for m in (1, 8)]
        arguments = wanted, "cpu", Path({str(full / "full.db")!r}), Path({str(tmp_path)!r}), "0.000001s"
        print([[problem["M"] for problem in build(*arguments)] for _ in range(2)])
    """)
    assert lacking == [[1], []]
    [seed] = tmp_path.glob("cpu-*.db")
    assert [row["gpu"] != "CPU of old" for row in query(seed, "SELECT gpu FROM winners")] == [True, True]


@pytest.mark.parametrize(("rows", "stage", "missing"), [([1], "screen", 0), ([1, 8], "screen", 1), ([], "final", 1)])
def test_a_seed_drops_the_rows_of_earlier_kernels_once_it_lacks_nothing(tmp_path, rows, stage, missing):
    op, shape = registry.load("softmax"), {"M": 1, "N": 64, "dtype": "float32"}
    times = {Candidate("torch"): 1.0, Candidate.of("triton", {"VALUES": 8}): {"time_us": 2.0, "stage": stage}}
    target, sources = replace(cpu_target(), driver="another"), {"torch": op.source("torch"), "triton": "earlier"}
    store(full := tmp_path / "full.db", shape, times, spec=op.spec, target=target, sources=sources)
    lacking = in_the_checkout(f"""if True:
        from pathlib import Path
        from tools.build_seed import registry, ship
        wanted = [registry.load("softmax").spec.problem({shape} | {{"M": m}}) for m in {rows}]
        print(len(ship(wanted, Path({str(full)!r}), Path({str(tmp_path / "seed.db")!r}), {target.gpu!r})))
    """)
    assert lacking == missing
    [tuning] = Catalog(tmp_path / "seed.db").tunings("softmax")
    assert [candidate.backend for candidate in standings(tuning).times] == ["torch", "triton"][: 1 + missing]


@pytest.mark.release
def test_the_seeds_problems_cover_every_op_in_both_16_bit_dtypes_and_each_has_a_candidate_on_an_h100():
    ops = in_the_checkout("""if True:
        import json
        from tools.build_seed import problems, registry
        from tunedb.core.hardware import find
        wanted, target = problems(), find("H100", [])
        assert all(registry.load(problem.op).default(problem, target) for problem in wanted)
        dtypes = "bfloat16", "float16"
        print(json.dumps([sorted({p.op for p in wanted if dtype in p.shape.values()}) for dtype in dtypes]))
    """)
    assert ops == [sorted(registry.announced())] * 2


@pytest.mark.release
@pytest.mark.parametrize(("seed", "gpu"), [("h100-sxm.db", "H100 SXM"), ("h200.db", "H200")])
def test_a_seed_has_a_fresh_winner_for_every_problem(seed, gpu):
    lacking = in_the_checkout(f"""if True:
        import json
        from tools.build_seed import SEEDS, problems, untuned
        print(json.dumps([str(p) for p in untuned(problems(), SEEDS / {seed!r}, {gpu!r})]))
    """)
    assert lacking == [], "a kernel changed: rebuild the seed with `python -m tools.build_seed`"


def test_a_plot_has_a_dot_for_each_ratio_and_none_for_other_cells():
    figure = in_the_checkout("""if True:
        from tools.benchmarks.results import plot
        assert plot(["shape", "µs"], [["4 x 4", "1.5"]], 1) is None
        rows = [["<b>", 16, "9.5", "1.25x", ""], ["gelu", 64, "3.0", "0.80x", "2.00x"]]
        print(plot(["fusion", "M", "µs", "eager", "compiled"], rows, 1).to_json())
    """)
    dots = {trace["name"]: (trace["x"], trace["y"]) for trace in figure["data"]}
    assert dots == {"eager": ([1.25, 0.8], [0, 1]), "compiled": ([2.0], [1])}
    assert figure["layout"]["yaxis"]["ticktext"] == ["&lt;b&gt;, 16", "gelu, 64"]
