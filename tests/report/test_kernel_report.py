"""The report for a kernel's author: configs, knobs, the memory's speed, the program's time and the change to paste."""

import json
import re
from dataclasses import replace

import pytest
import triton
from helpers import H100, VENDOR, cli, cli_json, new_run, query, shape, store, tiled

from tunedb.core.kernel_names import GRID
from tunedb.core.records import BackendSpec, Candidate, Measurement, OpSpec, to_text
from tunedb.core.shapes import problem_of
from tunedb.lookup import overrides
from tunedb.report.results import JobReport, Result
from tunedb.sharing.exporting import export
from tunedb.sharing.importing import merge
from tunedb.store.writer import Writer
from tunedb.tuner.reports import with_kernel_times

HOSTILE = "</pre><img src=x onerror=\"document.title='ran'\">```\n|[b]*\x1b[2J"


def config(**knobs):
    return Candidate.of("triton", knobs)


def kernel(name, sizes, default, lineage):
    defaults = {"cuda": default}
    return OpSpec(
        name, dict.fromkeys(sizes, "pow2"), {"dtype": []}, {}, {"triton": BackendSpec()}, defaults, {}, lineage
    )


def at(n):
    return {"n": n, "grid.x": n // 16, "grid.y": 1, "grid.z": 1, "dtype": "float32"}


OWN, EIGHT, TWO = (config(num_warps=warps) for warps in (4, 8, 2))
CAPPED = config(num_warps=8, maxnreg=64)
FIRST, SECOND, NEW = (config(BLOCK=b, num_warps=4, num_ctas=1, num_stages=3) for b in (64, 128, 256))
PLAIN = kernel("rows.aaaaaaaa", ["n", *GRID], config(), "plain pow2")
LISTED = kernel("scale.bbbbbbbb", ["n"], FIRST, "listed")
WIDENED = kernel("scale.cccccccc", ["n", *GRID], config(), "listed pow2")


def tuned(db, spec, where, times, target=H100):
    """The first candidate is the default. Each value is a time, or a measurement's columns."""
    run = new_run()
    columns = {c: time if isinstance(time, dict) else {"time_us": time} for c, time in times.items()}
    rows = [Measurement(c, "source", run, **{"stage": "final", "samples": 16} | given) for c, given in columns.items()]
    with Writer(db) as writer:
        writer.declare(spec)
        writer.add(problem_of(spec, where), target, run, rows, finished=True, default=next(iter(times)))


def timed(time_us, registers, spills=0, **more):
    return {"time_us": time_us, "registers": registers, "spills": spills, "shared_bytes": 1024, **more}


def studied(db, *words):
    return cli_json("report", *words, "--db", db)["kernels"]


@pytest.fixture
def program(db, tmp_path):
    """A plain kernel on two problems, and an autotuned one with its two ops. Gives its workload."""
    look = timed(80, 64, 12, stage="screen")
    moved = {"moved_bytes": 67_000_000}
    tuned(db, PLAIN, at(4096), {OWN: timed(100, 255, 30, **moved), EIGHT: timed(40, 128, **moved), CAPPED: look})
    tuned(
        db, PLAIN, at(256), {OWN: 10, EIGHT: 8, TWO: {"stage": "screen", "failure": "resources", "reason": "too big"}}
    )
    tuned(db, LISTED, {"n": 512, "dtype": "float32"}, {FIRST: 90, SECOND: 30})
    tuned(db, WIDENED, at(512), {SECOND: 30, NEW: 20})
    calls = [(PLAIN, at(4096), 3), (PLAIN, at(256), 10), (PLAIN, at(1 << 20), 7), (WIDENED, at(512), 2)]
    calls.append((LISTED, {"n": 512, "dtype": "float32"}, 2))
    lines = [json.dumps({"op": spec.name, "shape": where, "count": count}) for spec, where, count in calls]
    (tmp_path / "calls.jsonl").write_text("\n".join(lines))
    return tmp_path / "calls.jsonl"


def test_each_problem_has_its_configs_and_the_share_of_the_memorys_speed(db, program):
    (study,) = studied(db, "rows")
    large, small = study["problems"]
    columns = "config", "time_us", "registers", "spills", "shared_bytes", "is_finalist", "is_default"
    assert [[trial[name] for name in columns] for trial in large["configs"]] == [
        [EIGHT.config, 40, 128, 0, 1024, True, False],
        [OWN.config, 100, 255, 30, 1024, True, True],
        [CAPPED.config, 80, 64, 12, 1024, False, False],
    ]
    assert large["memory"] == {"moved_bytes": 67_000_000, "gb_per_s": 1675, "peak_gb_per_s": 3350, "share": 0.5}
    assert (small["memory"], small["configs"][-1]["reason"]) == (None, "too big")
    knobs = {(k["knob"], k["value"]): (k["wins"], k["slowdown"]) for k in study["knobs"]}
    assert knobs == {
        ("maxnreg", None): (1, 1),
        ("maxnreg", 64): (0, 2),
        ("num_warps", 4): (0, pytest.approx((2.5 * 1.25) ** 0.5)),
        ("num_warps", 8): (2, 1),
    }


@pytest.mark.parametrize(
    ("gpu", "moved_bytes", "expected"), [("H100 SXM", 10**9, (None, None)), ("Z9", 10**7, (1000, None))]
)
def test_no_share_is_given_of_inputs_that_were_read_in_part_or_of_an_unknown_memory(db, gpu, moved_bytes, expected):
    tuned(db, PLAIN, at(256), {OWN: timed(10, 32, moved_bytes=moved_bytes)}, replace(H100, gpu=gpu))
    memory = studied(db)[0]["problems"][0]["memory"]
    assert (memory["gb_per_s"], memory["share"]) == expected


def test_the_programs_time_counts_an_autotuned_kernel_once_and_from_its_lists_winner(db, program):
    found = cli_json("report", "--db", db, "--workload", program)
    times = [(k["op"], k["launches"], k["other_launches"], k["before_us"], k["after_us"]) for k in found["program"]]
    assert times == [(PLAIN.name, 13, 7, 400, 200), (WIDENED.name, 2, 0, 60, 40)]
    assert found["workload"]["H100 SXM"]["default_us"] == 460
    results = [Result(spec.name, H100.gpu, {}, time_us=1) for spec in (PLAIN, LISTED, WIDENED)]
    job = with_kernel_times(JobReport(db, H100.gpu, 3, 9, results=results), program)
    assert [(k.op, k.before_us, k.after_us) for k in job.kernels] == [(op, a, b) for op, _, _, a, b in times]


def test_launches_with_other_constants_than_the_stored_ops_are_counted(db, tmp_path):
    tuned(db, replace(PLAIN, traits={"dtype": [], "SCALE": []}), at(256) | {"SCALE": 2}, {OWN: 10, EIGHT: 8})
    tuned(db, PLAIN, at(256), {OWN: 100, EIGHT: 40})
    (tmp_path / "calls").write_text(json.dumps({"op": PLAIN.name, "shape": at(256) | {"SCALE": 2}, "count": 3}))
    (time,) = cli_json("report", "--db", db, "--workload", tmp_path / "calls")["program"]
    assert (time["before_us"], time["after_us"]) == (30, 24)


def test_an_autotuned_kernel_that_was_recorded_before_its_list_was_tuned_is_counted(db, tmp_path):
    spec = replace(WIDENED, traits={"dtype": [], "BLOCK": [], "launch.options": []})
    chosen = at(512) | {"BLOCK": 128, "launch.options": "num_warps:4"}
    tuned(db, spec, chosen, {SECOND: 30, NEW: 20})
    recorded = chosen | {"BLOCK": 64, "grid.x": 64, "launch.options": "num_warps:8"}
    shapes = recorded, recorded | {"n": 4096}, recorded | {"dtype": "float16"}
    (tmp_path / "calls").write_text("\n".join(json.dumps({"op": spec.name, "shape": s, "count": 3}) for s in shapes))
    (time,) = cli_json("report", "--db", db, "--workload", tmp_path / "calls")["program"]
    assert (time["launches"], time["other_launches"], time["before_us"]) == (3, 6, 90)


def test_the_terminal_and_explain_show_it(db, program):
    text = cli("report", "--db", db, "--workload", program).stdout
    assert "15 launches take 240.0 µs after tuning, and 460.0 µs before: 1.92x." in text
    assert re.search(r"n=4096,grid.x=256 +40.00 +100.0 +2.50x +1,675 +50% +3 +num_warps=8", text)
    assert "The rest of each shape: grid.y=1, grid.z=1, dtype=float32" in text
    explained = cli("explain", "rows", "--shape", to_text(at(4096)), "--gpu", "H100", "--db", db).stdout
    for shown in (text, explained):
        assert re.search(r"num_warps=4 +100.0 +1.00x +255 +30 +1,024 +default", shown)
        assert re.search(r"maxnreg=64,num_warps=8 +~80.00 +1.25x +64 +12", shown)
        assert "    rows[grid](..., num_warps=8)\n" in shown


def test_the_pasted_configs_are_python_that_makes_the_winners(db, program):
    listed, widened = studied(db, "scale")
    assert listed["change"] is None
    (made,) = eval("[\n" + "\n".join(widened["change"]["code"]) + "\n]", {"triton": triton})
    assert made.all_kwargs() == NEW.config

    other = replace(LISTED, name="alone.dddddddd")
    for n, times in ((16, (1, 2, 3)), (512, (5, 6, 4))):
        tuned(db, other, {"n": n, "dtype": "float32"}, dict(zip((FIRST, SECOND, NEW), times, strict=True)))
    scope = {"triton": triton}
    exec("\n".join(studied(db, "alone")[0]["change"]["code"]), scope)
    assert [made.all_kwargs() for made in scope["configs"]] == [NEW.config, FIRST.config]


@pytest.mark.parametrize(
    ("small", "expected"),
    [
        ({OWN: 10, TWO: 5, EIGHT: 5.1}, ["# 2.21x", "rows[grid](..., num_warps=8)"]),
        ({OWN: 10, CAPPED: 5, EIGHT: 5.02}, ["# 2.23x", "rows[grid](..., num_warps=8)"]),
        ({OWN: 10, EIGHT: 20}, ["# 2.50x at n=4096,grid.x=256", "rows[grid](..., num_warps=8)"]),
        ({OWN: 10, EIGHT: {"failure": "wrong"}}, ["# 2.00x at n=4096,grid.x=256", "rows[grid](..., num_warps=16)"]),
    ],
)
def test_one_change_is_proposed_only_where_it_is_good_and_never_if_it_was_wrong_anywhere(db, small, expected):
    tuned(db, PLAIN, at(4096), {OWN: 100, EIGHT: 40, config(num_warps=16): 50})
    tuned(db, PLAIN, at(256), small)
    assert studied(db)[0]["change"]["code"] == expected


def test_a_banned_config_neither_wins_nor_is_proposed(db):
    tuned(db, PLAIN, at(4096), {OWN: 100, EIGHT: 40})
    overrides.ban(PLAIN.name, None, "triton", "num_warps=8", db=db)
    (study,) = studied(db)
    assert (study["change"], study["problems"][0]["time_us"]) == (None, 100)


def test_a_declared_op_shows_its_configs_when_asked(db):
    store(db, shape(16), {VENDOR: 40, tiled(16): timed(10, 99), tiled(32): 15})
    assert studied(db) == []
    assert re.search(r"tiled BLOCK=16 +10.00 +4.00x +99", cli("report", "--db", db, "--configs").stdout)


def test_the_new_columns_travel_in_an_export(db, program, tmp_path):
    merge(copy := tmp_path / "copy.db", [export(tmp_path / "all.jsonl", db=db).path])
    sql = "SELECT registers, spills, moved_bytes FROM timings WHERE registers NOT NULL ORDER BY registers"
    assert [[*row.values()] for row in query(copy, sql)] == [[64, 12, None], [128, 0, 67e6], [255, 30, 67e6]]


@pytest.fixture
def hostile(db):
    odd = config(**{HOSTILE: HOSTILE, "num_warps": 8})
    for name in (f"{HOSTILE}.a", "b.b"):
        spec = replace(PLAIN, name=name)
        tuned(db, spec, at(256) | {"dtype": HOSTILE}, {OWN: 9, odd: 3, TWO: {"failure": "error", "reason": HOSTILE}})
        tuned(db, spec, at(512), {OWN: 9, EIGHT: 3})
    return db


def test_names_stay_text_in_the_terminal_markdown_the_page_and_the_code(hostile, tmp_path):
    assert "\x1b" not in cli("report", "--db", hostile).stdout
    markdown = cli("report", "--db", hostile, "--markdown").stdout
    assert not re.search(r"[<\x1b]", re.sub(r"^(````+)python$.*?^\1$", "", markdown, flags=re.DOTALL | re.MULTILINE))
    cli("report", "--db", hostile, "--html", page := tmp_path / "report.html")
    shown = re.sub(r"<script.*?</script>", "", page.read_text(), flags=re.DOTALL)
    assert "<img" not in shown
    assert (shown.count("<pre>"), shown.count("<details")) == (2, 6)
