"""Finalists are timed again between their neighbours, where a workload says which those are."""

import shutil

import chain_ops  # noqa: F401
import pytest
from helpers import query

import tunedb
from tunedb.core import registry
from tunedb.core.records import Problem
from tunedb.sharing.exporting import export
from tunedb.sharing.importing import merge
from tunedb.workloads import record_folder, workload
from tunedb.workloads.tally import Call, Capture, Tally, settle

SHAPE = {"n": 8}


def calls(*ops):
    return [{"op": op, "shape": SHAPE} for op in ops]


def tune(lines, db, **options):
    return tunedb.tune(workload=lines, db=db, device="cpu", **options)


def winner(db, op):
    return tunedb.Database(db).lookup(op, SHAPE, "cpu").backend


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return tune(calls("chain_lead", "chain_crowded"), tmp_path_factory.mktemp("alone") / "tuned.db").db


def test_a_winner_that_loses_beside_its_neighbour_gives_way_and_stays_displaced(alone, db, tmp_path):
    assert winner(alone, "chain_crowded") == "greedy"
    shutil.copy(alone, db)
    report = tune([{"chain": calls("chain_lead", "chain_crowded")}], db)
    assert report.timed == 0
    assert {result.op: result.backend for result in report.results} == {
        "chain_lead": "plain",
        "chain_crowded": "steady",
    }
    assert query(db, "SELECT backend FROM winners WHERE op = 'chain_crowded'") == [{"backend": "steady"}]

    own = "SELECT time_us FROM timings WHERE backend = 'steady' AND stage = 'final'"
    assert query(db, own) == 2 * query(alone, own)

    tune(calls("chain_crowded"), db)
    thinned = export(tmp_path / "thinned.db", db=db).path
    merge(tmp_path / "merged.db", [thinned, alone])
    assert {winner(path, "chain_crowded") for path in (db, thinned, tmp_path / "merged.db")} == {"steady"}


def test_kernels_that_gain_only_together_are_found_within_a_budget(db):
    tune([{"chain": calls("chain_left", "chain_right")}], db, budget=20)
    assert [winner(db, op) for op in ("chain_left", "chain_right")] == ["narrow", "narrow"]


@pytest.mark.release
def test_a_chain_that_crashes_costs_no_winner_and_not_the_next_chain(db, caplog):
    tune(
        [{"chain": calls("chain_lead", "chain_fatal"), "count": 2}, {"chain": calls("chain_lead", "chain_crowded")}], db
    )
    assert [winner(db, op) for op in ("chain_fatal", "chain_crowded")] == ["greedy", "steady"]
    assert "keeps its winners, since it failed: the process ended with SIGABRT" in caplog.text


def test_a_short_chain_is_taken_whole_though_its_middle_repeats():
    ops = ["chain_lead", "chain_left", "chain_left", "chain_right"]
    assert [line.op for line in workload.of_ops([{"chain": calls(*ops)}])] == ops


def test_a_chain_that_has_lost_a_call_is_left_out():
    lines = workload.of_ops(
        [{"chain": calls("chain_lead", "chain_crowded", "chain_left")}], ["chain_crowded", "chain_left"]
    )
    assert [line.op for line in lines] == ["chain_crowded", "chain_left"]
    assert workload.chains_of(lines, registry.spec) == []


def test_every_call_of_a_long_chain_is_tuned_and_read_though_only_a_stretch_is_chained():
    many = [{"op": "linear", "shape": f"M=1,N={8 * i},K=8,dtype=bf16"} for i in range(1, 31)]
    lines = workload.of_ops([{"chain": many}])
    assert len(workload.to_tune(workload.entry_of(line, registry.spec) for line in lines)) == 30
    assert [len(chain) for chain in workload.chains_of(lines, registry.spec)] == [15]
    with pytest.raises(tunedb.UsageError, match="call 31"):
        workload.of_ops([{"chain": [*many, "junk"]}])


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ({"chain": calls("chain_lead")}, "entry 1: a chain is a list of two calls or more"),
        ({"chain": "chain_lead"}, "a chain is a list"),
        ({"chain": calls("chain_lead", "chain_left"), "op": "chain_lead"}, "only a count besides"),
        (
            {"chain": [*calls("chain_lead"), {"chain": calls("chain_left", "chain_right")}]},
            "call 2: expected an object",
        ),
        (
            {"chain": [*calls("chain_lead"), {"op": "chain_left", "shape": {"n": "1..4"}}]},
            "call 2: n=1..4 is not a size",
        ),
    ],
)
def test_a_malformed_chain_is_refused_by_its_place(line, complaint):
    with pytest.raises(tunedb.UsageError, match=complaint):
        workload.chains_of(workload.of_ops([line]), registry.spec)


def test_a_graph_is_recorded_as_one_layer_in_order_and_no_call_counts_twice(tmp_path, monkeypatch):
    layer = ["chain_lead", "chain_left", "chain_lead", "chain_right"]
    monkeypatch.setenv("TUNEDB_RECORD", str(tmp_path))
    tunedb.configure()
    plans = {op: Tally({Call(Problem(op, (("n", 8),), ()), "default"): 1}) for op in (*layer, "chain_crowded")}
    capture = Capture(lambda: True)
    for op in [*layer * 8, "chain_crowded"]:
        plans[op].count()
    graph = capture.end()
    for _ in range(2):  # the second save reads the first one's file
        graph.count()
        settle()
        record_folder.keepers.pop(tmp_path).close()

    counts = {line.op: line.count for line in workload.read(tmp_path)}
    assert counts == {"chain_lead": 32, "chain_left": 16, "chain_right": 16, "chain_crowded": 2}
    lines = workload.of_ops(tmp_path)
    assert [[problem.op for problem in chain] for chain in workload.chains_of(lines, registry.spec)] == [layer]
    assert {line.chain.weight for line in lines if line.chain} == {2}
