"""A workload's budget goes to the largest expected gains over what is served now."""

import json

import pytest
import toy_ops
from helpers import H100, cli, store

import tunedb
from tunedb.core.shapes import problem_of
from tunedb.lookup import overrides
from tunedb.lookup.catalog import Catalog
from tunedb.report.tables import print_job
from tunedb.runtime import devices
from tunedb.tuner.measure.op_case import OpCase
from tunedb.tuner.search import prospects
from tunedb.tuner.search.budget import Budget
from tunedb.tuner.search.order import first_tries
from tunedb.tuner.search.priors import Priors
from tunedb.tuner.search.task import task_for

CPU = devices.target_of(devices.pick("cpu"))
WIDE = [*toy_ops.wide.every_candidate()]


def tasks_of(op, shapes, target=CPU):
    return [task_for(OpCase(problem_of(op.spec, shape)), target, [], [], quick=False) for shape in shapes]


def ranked(catalog, op, tasks, calls, chained=()):
    counts = {task.case.problem: count for task, count in zip(tasks, calls, strict=True)}
    return prospects.prospects_of(tasks, counts, chained, catalog, Priors(catalog, {op.name: op.spec}))


def test_a_gain_is_calls_times_time_times_what_is_left_to_find(db):
    op, every = toy_ops.wide, {candidate: 100 + place for place, candidate in enumerate(WIDE)}
    sources = {name: op.source(name) for name in op.backends}
    store(db, "n=8", every, spec=op.spec, target=CPU, sources=sources, exhaustive=True)
    store(db, "n=1024", {WIDE[0]: 5000, WIDE[7]: 4000}, spec=op.spec, target=CPU, sources=sources, exhaustive=False)
    overrides.pin("wide", "n=64", "tuned", "ms=3.0", db=db)
    tasks = tasks_of(op, ["n=8", "n=64", "n=1024", "n=2048", "n=65536"])
    with Catalog(db) as catalog:
        found = ranked(catalog, op, tasks, [10**9, 10**9, 1000, 10**6, 1])
        settled, pinned = problems = [task.case.problem for task in tasks[:2]]
        in_a_chain = ranked(catalog, op, tasks[:2], [1, 1], problems)
    assert in_a_chain[settled].saving_s > in_a_chain[pinned].saving_s == 0
    by_size = {problem["n"]: prospect for problem, prospect in found.items()}
    assert [*by_size][:2] == [2048, 1024]
    assert by_size[8].saving_s == by_size[64].saving_s == 0
    assert (by_size[1024].time_us, by_size[1024].served.candidate) == (4000, WIDE[7])
    assert 0 < by_size[1024].improvement < 1
    assert by_size[1024].saving_s == pytest.approx(1000 * 4000e-6 * by_size[1024].improvement)
    ordered = prospects.in_order(tasks, found)
    assert [task.case.problem["n"] for task in ordered][:3] == [2048, 1024, 65536]
    assert WIDE[7] in first_tries(ordered[1], [])
    assert ordered[1].rivals == [WIDE[7]]


def test_a_decoding_step_outweighs_a_prompt_with_more_arithmetic():
    from tunedb_kernels.gemm.linear import op

    tasks = tasks_of(op, [f"M={m},N=5000,K=3072,dtype=bfloat16" for m in (2048, 1)], H100)
    with Catalog() as seeds:
        step, prompt = ranked(seeds, op, tasks, [1, 200]).values()
    assert step.calls == 200
    assert 8 < step.time_us < 25  # it reads 31 MB
    assert 70 < prompt.time_us < 140  # 63 GFLOP


def test_shares_follow_the_savings_and_a_fifth_is_kept_for_the_tail():
    tasks = tasks_of(toy_ops.wide, ["n=1", "n=2", "n=4"])
    budget = Budget(3000, Priors(Catalog([]), {"wide": toy_ops.wide.spec}))

    def shares(*savings):
        budget.plan(tasks, CPU, 1, {task.case.problem: saving for task, saving in zip(tasks, savings, strict=False)})
        found = []
        for task in tasks:
            found.append(budget.share(task, CPU, 1).seconds / budget.left)
            budget.hear(task.case.problem, CPU, None, done=True)
        return found

    assert shares() == pytest.approx([1 / 3, 1 / 2, 1], rel=0.01)
    assert shares(9, 1, 0) == pytest.approx([3 / 4, 1, 1], rel=0.01)
    assert shares(9, 1, 1e-12) == pytest.approx([3 / 5, 1 / 2, 1], rel=0.01)


@pytest.fixture
def recorded(tmp_path):
    (folder := tmp_path / "calls").mkdir()
    for file, counts in enumerate([{4096: 1, 8: 10**6}, {64: 400, 4096: 1}, {64: 600, 2**40: 1}]):
        lines = ({"op": "growing", "shape": {"n": n}, "count": count} for n, count in counts.items())
        (folder / f"calls-{file}.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    return folder


def test_the_shortest_budget_goes_to_the_hottest_miss_and_reports_what_it_found(recorded, db, tmp_path, capsys, caplog):
    op, team = toy_ops.growing, tmp_path / "team.db"
    times = {candidate: 9000 + place for place, candidate in enumerate(op.every_candidate())}
    store(team, "n=8", times, spec=op.spec, target=CPU, sources={n: op.source(n) for n in op.backends}, exhaustive=True)
    tunedb.configure(db=team)
    report = tunedb.tune(workload=recorded, budget=0.001, db=db, device="cpu")
    assert [result.shape for result in report.results] == [{"n": 64}]
    assert "skipping a problem: growing n=1099511627776 does not fit" in caplog.text
    gains = [saving for saving in report.gains if saving.shape["n"] < 2**40]
    assert [(s.shape["n"], s.calls, s.match) for s in gains] == [
        (64, 1000, "nearest"),
        (4096, 2, "nearest"),
        (8, 10**6, "exact"),
    ]
    assert [saving.found_s is None for saving in gains] == [False, True, True]
    print_job(report)
    assert "The largest expected gains over what is served now" in capsys.readouterr().out


def test_a_dry_run_lists_the_gains_and_tunes_nothing(recorded, db):
    words = "tune", "--workload", recorded, "--budget", "1m", "--import", "toy_ops", "--device", "cpu", "--db", db
    lines = cli(*words, "--dry-run").stdout.splitlines()
    assert [line.split()[1] for line in lines if line.startswith("growing")][1:] == ["n=8", "n=64", "n=4096"]
    assert not db.exists()
