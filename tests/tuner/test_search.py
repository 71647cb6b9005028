"""Tuning within a budget, and keeping few configs."""

import itertools
import lzma
import random
from math import log
from statistics import geometric_mean

import pytest
import toy_gpus
from helpers import GEMM, H100, TESTS, VENDOR, cli, cli_json, query, shape, store, store_for, tiled

import tunedb
from tunedb import UsageError
from tunedb.core import registry
from tunedb.core.records import Candidate
from tunedb.core.shapes import problem_of
from tunedb.lookup.catalog import Catalog
from tunedb.lookup.ranking import standings
from tunedb.sharing.exporting import export
from tunedb.sharing.narrowing import choose
from tunedb.tuner.measure.op_case import OpCase
from tunedb.tuner.options import seconds_of
from tunedb.tuner.search.order import first_tries
from tunedb.tuner.search.priors import Priors
from tunedb.tuner.search.surrogate import Surrogate
from tunedb.tuner.search.task import task_for

BEST = {"A": 16, "B": 4}


def tried(db, n):
    sql = "SELECT config FROM timings WHERE stage = 'screen' AND json_extract(sizes, '$.n') = ? AND label = 'search'"
    return {row["config"] for row in query(db, sql, n)}


def search(db, sizes, budget, **options):
    return tunedb.tune("bowl", [f"n={n}" for n in sizes], db=db, device="cpu", budget=budget, label="search", **options)


def test_a_budget_too_small_for_all_goes_to_the_costliest_and_a_full_run_completes_it(db):
    words = ["tune", "bowl", "--import", "toy_gpus", "--device", "cpu", "--db", db, "--shape", "n=8", "--shape", "n=64"]
    assert "did not reach 1 of the 2 problems" in cli(*words, "--budget", "0.01s").stdout
    [listed] = cli_json("list", "--db", db)
    assert (listed["shape"], listed["exhaustive"]) == ({"n": 64}, False)
    assert "n=64 *" in cli("list", "--db", db).stdout
    already = len(query(db, "SELECT * FROM timings WHERE stage = 'screen'"))
    full = cli_json(*words)
    assert (full["timed"], [result["exhaustive"] for result in full["results"]]) == (62 - already, [True, True])


def test_another_short_run_starts_with_what_the_last_did_not_reach(db):
    reached = [[result.shape["n"] for result in search(db, [8, 64], 0.01).results] for _ in range(2)]
    assert reached == [[64], [64, 8]]


def test_a_budget_with_time_to_spare_tunes_exhaustively(db):
    report = search(db, [8], "1h")
    assert (report.timed, report.results[0].exhaustive) == (31, True)
    assert search(db, [8], "1h").timed == 0


@pytest.mark.parametrize(
    ("n", "elsewhere"), [(128, {}), (64, {"gpu": "CPU of another make"}), (64, {"torch": "2.0.0"})], ids=str
)
def test_a_search_first_tries_what_won_on_a_neighbour_another_gpu_or_an_older_stack(db, n, elsewhere):
    store_for(toy_gpus.bowl, db, {"n": n}, {Candidate.of("tuned", BEST): 1.0}, **elsewhere)
    [result] = search(db, [64], 0.01).results
    assert result.config == BEST
    assert Candidate.of("tuned", BEST).config_json in tried(db, 64)


def test_a_search_first_tries_the_config_most_like_an_imported_winner(db, tmp_path):
    (table := tmp_path / "theirs.csv").write_text("n,A,B,us\n64,17,4,1.0\n64,1,1,2.0\n")
    cli("import", table, "--op", "bowl", "--sizes", "n", "--knobs", "A,B", "--gpu", "CPU of another make", "--db", db)
    assert search(db, [64], 0.01).results[0].config == BEST


def test_on_a_measured_sweep_sixteen_looks_a_problem_come_within_two_percent_and_beat_random_ones(db, tmp_path):
    db.write_bytes(lzma.decompress((TESTS.parent / "tools/sweeps/h100-between.db.xz").read_bytes()))
    with Catalog(db) as truth:
        tunings, rng = sorted(truth.tunings("linear"), key=lambda t: -t.problem.work)[::2], random.Random(0)
        priors, ours, theirs = Priors(Catalog([]), {"linear": truth.spec("linear")}), [], []
        for tuning in tunings:
            times, seen = standings(tuning).times, {}
            surrogate = Surrogate(
                tuning.origin.spec, tuning.problem, H100, sorted(times), priors.neighbours(tuning.problem, H100)
            )
            while len(seen) < 16:
                candidate = next(c for c in [tuning.default, *surrogate.ranked()] if c not in seen)
                surrogate.observe(candidate, seen.setdefault(candidate, times[candidate]))
            priors.learn(tuning.problem, H100, seen)
            ours.append(min(seen.values()) / min(times.values()))
            theirs.append(min(map(times.get, [tuning.default, *rng.sample(sorted(times), 15)])) / min(times.values()))
    assert geometric_mean(ours) < min(1.02, geometric_mean(theirs) - 0.01)


@pytest.mark.parametrize(
    ("text", "seconds"), [("10m", 600), ("10 min", 600), ("1H30M", 5400), ("45", 45), ("1.5h", 5400), (0.5, 0.5)]
)
def test_a_budget_as_people_type_it(text, seconds):
    assert seconds_of(text) == seconds


@pytest.mark.parametrize("text", ["", "0", "-5m", "ten", "10ms", "1h30", "nan", "inf", "10m1h", "1:30"])
def test_a_budget_that_is_no_length_of_time_is_refused(text):
    with pytest.raises(UsageError, match="write it as 45s, 10m or 1h30m"):
        tunedb.tune("linear", budget=text)


@pytest.fixture
def specialists(db):
    """Each problem has its own winner, and BLOCK=5 is nearly as good on all but the last."""
    for m in (1, 2, 4):
        store(db, shape(m), {VENDOR: 20.0, tiled(m): 10.0, tiled(5): {"stage": "screen", "time_us": 10.5}})
    store(db, shape(8), {VENDOR: 10.0, tiled(5): 13.0})
    store(db, shape(8, dtype="float16"), {VENDOR: 20.0, tiled(7): 10.0})
    return db


@pytest.mark.parametrize("name", ["few.db", "few.jsonl"])
def test_an_export_keeps_the_configs_that_lose_least_and_says_how_much(specialists, tmp_path, name):
    done = cli_json("export", tmp_path / name, "--db", specialists, "--max-configs", 2)
    [loss, _] = done["losses"]
    assert (loss["problems"], loss["winners"], loss["configs"], loss["dropped"]) == (4, 4, 2, 0)
    assert (loss["geomean"], loss["worst"]) == pytest.approx((1.05**0.75, 1.05))
    cli("merge", few := tmp_path / "merged.db", tmp_path / name)
    served = [(row["config"], row["time_us"]) for row in cli_json("list", "--db", few)]
    assert served == [*[({"BLOCK": 5}, 10.5)] * 3, ({}, 10.0), ({"BLOCK": 7}, 10.0)]
    assert tunedb.Database(few).lookup(GEMM.name, shape(3, n=70), gpu="H100").config == {"BLOCK": 5}

    before = cli_json("list", "--db", specialists)
    cli("merge", specialists, few)
    assert cli_json("list", "--db", specialists) == before


def test_a_problem_with_no_kept_config_is_dropped_and_counted(db, tmp_path):
    for m in (1, 2, 4):
        store(db, shape(m), {tiled(min(m, 2)): 10.0})
    [loss] = export(out := tmp_path / "one.db", db=db, max_configs=1).losses
    assert (loss.dropped, [row["shape"]["M"] for row in cli_json("list", "--db", out)]) == (1, [2, 4])
    assert "from 1" in cli("export", out, "--db", db, "--max-configs", 0, expect=2).stderr


def test_the_kept_configs_are_all_but_the_best_set():
    rng = random.Random(0)
    for _ in range(30):
        rows = [sorted((rng.uniform(1, 1.5), tiled(block)) for block in range(7)) for _ in range(9)]
        tables = [{c: log(time / row[0][0]) for time, c in row} for row in rows]
        losses = {
            frozenset(kept): sum(min(map(table.get, kept)) for table in tables) / len(tables)
            for kept in itertools.combinations(tables[0], 3)
        }
        assert losses[frozenset(choose(tables, 3))] <= min(losses.values()) + 0.01


@pytest.mark.parametrize("budget", [None, "1h"])
def test_a_damaged_layer_does_not_stop_tuning(tmp_path, monkeypatch, budget):
    (damaged := tmp_path / "damaged.db").write_bytes(b"not a database" * 100)
    monkeypatch.setattr("tunedb.core.settings.shipped_databases", lambda: [damaged])
    report = tunedb.tune("bowl", ["n=8"], device="cpu", quick=True, budget=budget)
    assert [bool(result.backend) for result in report.results] == [True]


def test_even_the_shortest_search_tries_every_vendor():
    problem = problem_of(registry.spec("linear"), "M=16,N=64,K=64,dtype=bf16,bias=true,activation=relu")
    task = task_for(OpCase(problem), H100, [], [], quick=False)
    assert first_tries(task, []) == [Candidate("cublas"), Candidate("cublaslt")]
