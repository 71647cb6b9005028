"""Which of several searches decides a problem, whatever the clocks say and however the rows came together."""

import random
from dataclasses import replace
from itertools import permutations

import pytest
import toy_gpus
import toy_ops
from helpers import GEMM, H100, VENDOR, new_run, query, shape, store, store_for, tiled

import tunedb
from tunedb import Database
from tunedb.core.records import Batch, Candidate, Measurement
from tunedb.core.stamps import ahead_of
from tunedb.core.winner import standing
from tunedb.formats.foreign import Hints
from tunedb.lookup import overrides
from tunedb.lookup.catalog import Catalog
from tunedb.report.results import listing
from tunedb.runtime import devices
from tunedb.sharing import thinning
from tunedb.sharing.contents import add_to
from tunedb.sharing.exporting import digest_of, export
from tunedb.sharing.importing import import_files, merge
from tunedb.sharing.pruning import prune

pytestmark = pytest.mark.sqlite

FUTURE = "2999-01-01T00:00:00.000000+00:00"
FULL = {VENDOR: 9, tiled(1): 2, tiled(2): 3}


def screens(count):
    return {tiled(100 + number): {"stage": "screen", "time_us": 50 + number} for number in range(count)}


def winner(path, m=16):
    """By lookup, by `tunedb list` and in the view, which must agree."""
    with Catalog(path) as catalog:
        choice = catalog.lookup("gemm", shape(m), "H100")
        [listed] = (result for result in listing(catalog) if result.shape["M"] == m)
    [row] = query(path, "SELECT backend, config FROM winners WHERE json_extract(sizes, '$.M') = ?", m)
    found = {Candidate.of(choice.backend, choice.config), Candidate.of(listed.backend, listed.config)}
    assert found == {Candidate(*row.values())}
    return found.pop()


@pytest.mark.parametrize(
    ("later", "flags", "expected"),
    [
        ({VENDOR: 9, tiled(3): 1}, {}, tiled(1)),
        ({VENDOR: 9, tiled(2): 5, tiled(3): 1}, {}, tiled(1)),  # a runner-up is not the winner
        ({VENDOR: 9, tiled(1): 5, tiled(3): 4}, {}, tiled(3)),
        ({VENDOR: 9, tiled(1): {"stage": "screen", "failure": "wrong"}, tiled(3): 4}, {}, tiled(3)),
        ({VENDOR: 9, tiled(3): 4}, {"exhaustive": True}, tiled(3)),
        ({VENDOR: 9, tiled(3): 4}, {"sources": {"tiled": "edited"}}, tiled(3)),
    ],
)
def test_a_smaller_search_displaces_an_exhaustive_one_only_by_answering_its_winner(tmp_path, later, flags, expected):
    store(full := tmp_path / "full.db", shape(16), FULL)
    store(quick := tmp_path / "quick.db", shape(16), later, **{"exhaustive": False} | flags)
    merge(quick, [full])
    assert winner(quick) == expected


@pytest.mark.parametrize(("later_screens", "expected"), [(20, tiled(1)), (41, tiled(3))])
def test_of_two_partial_searches_the_fuller_is_the_one_that_tried_more_even_once_thinned(
    tmp_path, db, later_screens, expected
):
    store(db, shape(16), screens(40) | FULL, exhaustive=False)
    thin = export(tmp_path / "thin.jsonl", db=db, compact=True)
    assert thin.measurements < 20
    store(
        later := tmp_path / "later.db", shape(16), screens(later_screens) | {VENDOR: 9, tiled(3): 1}, exhaustive=False
    )
    merge(later, [thin.path])
    assert winner(later) == expected

    before = digest_of(db)
    merge(db, [thin.path])
    assert digest_of(db) == before


def test_a_search_that_was_outranked_teaches_prediction_no_winner(db):
    store(db, shape(16), FULL)
    store(db, shape(16), {VENDOR: 9, tiled(3): 1}, exhaustive=False)
    assert [Database(db).lookup("gemm", shape(m), "H100").config for m in (15, 17)] == [tiled(1).config] * 2


def test_a_fuller_search_on_an_older_stack_does_not_block(db):
    store(db, shape(16), FULL, target=replace(H100, triton="3.5.0"))
    store(db, shape(16), {VENDOR: 9, tiled(3): 4}, exhaustive=False)
    with Catalog(db) as catalog:
        assert next(catalog.offers(GEMM.problem(shape(16)), H100)).candidate == tiled(3)


@pytest.mark.parametrize(
    ("ms", "source", "expected"), [(0.01, None, "tuned"), (7, None, "stock"), (0.01, "old", "stock")]
)
def test_with_the_code_at_hand_a_winner_that_is_stale_or_illegal_does_not_block(db, ms, source, expected):
    op, target = toy_ops.limited, devices.target_of(devices.pick("cpu"))
    sources = {name: op.source(name) for name in op.backends}
    times = {Candidate.of("tuned", {"ms": ms}): 1, Candidate.of("tuned", {"ms": 0.02}): 2}
    store(db, "n=8", times, spec=op.spec, target=target, sources={"tuned": source or sources["tuned"]})
    stock = {Candidate.of("stock", {"ms": 0}): 5}
    store(db, "n=8", stock, spec=op.spec, target=target, sources=sources, exhaustive=False)
    assert Database(db).lookup("limited", "n=8", "CPU").backend == expected


@pytest.mark.parametrize("where", [pytest.param("its own file", marks=pytest.mark.release), "a lower layer"])
def test_a_short_search_times_the_standing_winner_and_stands_over_a_wrong_clock_and_a_gone_winner(db, tmp_path, where):
    slow, gone = Candidate.of("tuned", {"A": 1, "B": 1}), Candidate.of("tuned", {"A": 3, "B": 3})
    team = db if where == "its own file" else tmp_path / "team.db"
    for n, candidate in ((8, slow), (64, gone)):
        store_for(toy_gpus.bowl, team, {"n": n}, {candidate: 1.0})
    query(team, "UPDATE runs SET started_at = ?", FUTURE)
    tunedb.configure(db=[db, team])
    for n in (8, 64):
        tunedb.tune("bowl", [f"n={n}"], device="cpu", budget=0.01, retune=True, label="short")
    merge(team, [db])

    finals = query(
        team, """SELECT config FROM timings WHERE stage = 'final' AND label = 'short' AND sizes = '{"n":8}'"""
    )
    assert {"config": slow.config_json} in finals
    assert query(team, "SELECT exhaustive FROM winners") == [{"exhaustive": 0}] * 2
    assert [(run.label, run.decides) for run in tunedb.runs(team)] == [("short", 1)] * 2 + [(None, 0)] * 2


def test_runs_that_saw_a_date_in_the_future_outrank_it_and_go_by_their_own_dates(tmp_path):
    store(ahead := tmp_path / "ahead.db", shape(16), FULL, run=replace(new_run(), started_at=FUTURE))
    files = [ahead]
    for block in (3, 4):  # neither sees the other
        merge(path := tmp_path / f"{block}.db", [ahead])
        store(path, shape(16), {tiled(block): 1})
        files.append(export(tmp_path / f"{block}.jsonl", db=path).path)
    merged = [merge(tmp_path / f"all{n}.db", order).db for n, order in enumerate(permutations(files))]
    assert {(winner(path), digest_of(path)) for path in merged} == {(tiled(4), digest_of(merged[0]))}
    assert [run.warnings for run in tunedb.runs(merged[0])] == [[], [], ["dated in the future"]]


def test_an_import_outranks_an_earlier_one_that_is_dated_in_the_future(tmp_path, db):
    for block in (16, 32):
        (table := tmp_path / f"{block}.csv").write_text(f"M,BLOCK,us\n16,{block},9\n")
        import_files([table], db, Hints("H100", "mine", ["M"], knobs=["BLOCK"]))
        if block == 16:
            query(db, "UPDATE runs SET started_at = ?", FUTURE)
    assert Database(db).lookup("mine", "M=16", "H100").config == {"BLOCK": 32}


def test_a_stamp_sorts_after_all_that_its_writer_saw_whatever_the_clocks():
    rng, stamps = random.Random(0), []
    for _ in range(300):
        moment = f"{rng.randint(1970, 2100)}-01-01T00:00:00.000000+00:00"
        seen = rng.sample(stamps, min(len(stamps), rng.randint(0, 5)))
        stamps.append(f"{ahead_of(moment, seen)} {moment}".lstrip())
        assert all(stamps[-1] > other for other in seen)


def searched(rng, m=16, failures=0.0):
    """One run's search of a few of five configs, which a clock may have dated anywhere."""
    run = replace(new_run(), uid=f"{rng.getrandbits(64):x}", started_at=f"20{rng.randint(10, 25)}")
    source, entrants = rng.choice("aaaaab"), rng.sample([*map(tiled, range(1, 6))], rng.randint(1, 4))
    rows = [Measurement(c, source, run, "final", rng.choice([1, 2, 3, 4]), None, 16) for c in entrants]
    rows += [
        Measurement(c, source, run, "screen", 60 + n, None, 1) for n, c in enumerate(screens(rng.choice([0, 2, 20])))
    ]
    rows = [row._replace(time_us=None, failure="error") if rng.random() < failures else row for row in rows]
    ending = {"exhaustive": rng.random() < 0.15, "is_bottom": rng.random() < 0.1, "tried": rng.choice([0, 0, 30])}
    excused = (tiled(rng.randint(1, 5)),) if rng.random() < 0.1 else ()
    return Batch(GEMM.problem(shape(m)), H100, run, rows, excused=excused, **ending)


def decisive(batches):
    finals = [batch.final for batch in batches if batch.finished]
    return standing(finals, lambda: [row for batch in batches for row in batch.rows]).run


def test_dropping_what_was_replaced_changes_the_outcome_of_no_later_merge():
    rng, dropped, upheld = random.Random(0), 0, 0
    for _ in range(1000):
        ours, theirs = ([searched(rng, failures=0.1) for _ in range(rng.randint(low, 5))] for low in (1, 0))
        kept, expected = thinning.current(ours), decisive(ours + theirs)
        assert decisive([*theirs, *kept]) == decisive([*kept, *thinning.current(theirs)]) == expected
        dropped += sum(batch.finished for batch in kept) < len(ours)
        upheld += expected != max((batch.run for batch in ours + theirs), key=lambda run: run.age)
    assert min(dropped, upheld) > 200


@pytest.mark.parametrize("seed", range(4))
def test_merging_ignores_order_repeats_thinning_and_pruning(tmp_path, seed):
    rng, sizes = random.Random(seed), [2**power for power in range(1, 9)]
    files, thinned = [tmp_path / f"{name}.db" for name in "abc"], []
    for path in files:
        add_to(path, [GEMM, *(searched(rng, m) for m in sizes for _ in range(3))])
        tunedb.revert([run.uid for run in rng.sample(tunedb.runs(path), 3)], path)
        for _ in range(2):
            overrides.ban("gemm", shape(rng.choice([2, 4])), "tiled", "BLOCK=1", db=path)
        if rng.random() < 0.5:
            overrides.lift("ban", "gemm", None, "tiled", "", None, path)
        merge(pruned := path.with_suffix(".pruned"), [path])
        prune(pruned, (), stale=False, losing=rng.random() < 0.5, dry_run=False)
        thinned.append([pruned, export(path.with_suffix(".jsonl"), db=path, compact=True).path])

    def merged(name, inputs):
        path = merge(tmp_path / f"{name}.db", rng.sample(inputs, len(inputs))).db
        view = query(path, "SELECT sizes, config, time_us, started_at FROM winners ORDER BY sizes")
        with Database(path) as database:
            return digest_of(path), view, [database.lookup("gemm", shape(m), "H100") for m in sizes[2:]]

    whole = merged("whole", files)
    assert merged("repeats", [*files, *files, *(path for pair in thinned for path in pair)]) == whole
    parts = [rng.choice(pair) for pair in thinned]
    thin = merged("thin", parts)
    assert thin[0] != whole[0]
    assert thin[1:] == whole[1:]
    assert merged("thin again", [*parts, parts[0]]) == thin
