"""`tunedb runs` and `tunedb revert`."""

import shutil
from dataclasses import replace
from itertools import permutations

import pytest
import toy_ops
from helpers import GEMM, H100, TESTS, VENDOR, cli, cli_json, new_run, query, shape, store, store_for, tiled

import tunedb
from tunedb import Database, UsageError
from tunedb.core.shapes import problem_of
from tunedb.lookup.catalog import Catalog
from tunedb.lookup.rejections import Viewpoint
from tunedb.report.gains import sections
from tunedb.runtime import devices
from tunedb.sharing.contents import add_to
from tunedb.sharing.exporting import digest_of, export
from tunedb.sharing.importing import merge
from tunedb.sharing.pruning import prune
from tunedb.store.reader import Reader
from tunedb.tuner.measure.op_case import OpCase
from tunedb.tuner.search.task import task_for

pytestmark = pytest.mark.sqlite

GOOD, BAD = "600d" * 8, "bad0" * 8


@pytest.fixture
def spoilt(db):
    store(db, shape(16), {VENDOR: 9, tiled(1): 2, tiled(2): 3}, run=replace(new_run(), uid=GOOD, label="release"))
    bad = replace(new_run(), uid=BAD, label="nightly", throttling="heat", other_processes=1)
    for m in (16, 64):
        store(db, shape(m), {VENDOR: 9, tiled(1): 8, tiled(3): 1}, run=bad)
    return db


def block(paths, m=16):
    with Database(paths) as database:
        return database.lookup("gemm", shape(m), "H100").config.get("BLOCK")


def test_a_run_is_found_reverted_brought_back_and_reverted_again(spoilt):
    bad, good = cli_json("runs", "--db", spoilt)
    assert [bad[name] for name in ("uid", "label", "gpus", "ops")] == [BAD, "nightly", ["H100 SXM"], ["gemm"]]
    assert [(run["problems"], run["decides"], run["measurements"]) for run in (bad, good)] == [(2, 2, 6), (1, 0, 3)]

    assert BAD in cli("revert", BAD[:6], "--db", spoilt).stdout
    assert "reverted; throttled by heat; shared the GPU" in cli("runs", "--db", spoilt).stdout
    assert [(run.reverted, run.decides) for run in tunedb.runs(spoilt)] == [(True, 0), (False, 1)]
    cli("revert", BAD, "--undo", "--db", spoilt)
    assert (block(spoilt), len(query(spoilt, "SELECT * FROM winners"))) == (3, 2)
    assert tunedb.revert(BAD, str(spoilt)) == [BAD]
    assert block(spoilt) == 1


def test_a_reverted_runs_rows_count_nowhere(spoilt, tmp_path):
    tunedb.revert(BAD, spoilt)
    assert 3 not in [block(spoilt, m) for m in (15, 16, 17, 64, 65)]
    assert [row["time_us"] for row in query(spoilt, "SELECT * FROM winners")] == [2]
    with Catalog(spoilt) as catalog:
        assert [row.result.time_us for section in sections(catalog, (), None, None) for row in section.rows] == [2]
    assert BAD not in export(tmp_path / "rows.csv", db=spoilt).path.read_text()


def test_tuning_does_a_reverted_runs_work_again(db):
    case, target = OpCase(toy_ops.limited.spec.problem({"n": 8})), devices.target_of(devices.pick("cpu"))
    store_for(case.op, db, "n=8", {c: {"stage": "screen", "failure": "wrong"} for c in case.candidates(target)})

    def missing():
        return task_for(case, target, *Reader(db).history(case.problem, target), quick=False).missing

    assert missing() == []
    tunedb.revert(tunedb.runs(db)[0].uid, db)
    assert missing() == case.candidates(target)


@pytest.mark.parametrize(
    ("rows", "holds"),
    [
        ([(GOOD, None), (BAD, "wrong")], False),  # it is checked before it is launched
        ([(GOOD, "wrong"), (BAD, None)], True),
        ([(GOOD, "wrong"), (BAD, "wrong")], True),
        ([(BAD, "wrong"), (GOOD, None)], None),
    ],
)
def test_a_reverted_run_lifts_no_rejection_and_its_own_only_calls_for_a_check(db, tmp_path, rows, holds):
    for uid, failure in rows:
        store(db, shape(16), {VENDOR: 9, tiled(1): {"time_us": 1, "failure": failure}}, run=replace(new_run(), uid=uid))
    tunedb.revert(BAD, db)
    for path in (db, export(tmp_path / "serving.db", db=db).path):
        with Catalog(path) as catalog:
            found = catalog.rejections.at(GEMM.problem(shape(16)), Viewpoint(H100)).get(tiled(1))
        assert (found.holds if found else None) == holds


def test_a_revert_and_its_undoing_travel_in_any_order_even_ahead_of_the_run(spoilt, tmp_path, monkeypatch):
    monkeypatch.setenv("TUNEDB_DB", str(spoilt))
    words, files = tmp_path / "words.db", [spoilt]
    add_to(words, [])
    for number, undo in enumerate([False, True, False]):
        tunedb.revert(BAD, words, undo=undo)
        if number == 0:
            query(words, "UPDATE reverts SET stamp = '2999-01-01T00:00:00.000000+00:00'")
        files.append(export(tmp_path / f"{number}.jsonl", db=words).path)
    assert tunedb.runs(words) == [tunedb.RunSummary(BAD, reverted=True)]

    for count, expected in ((2, 1), (3, 3), (4, 1)):
        digests = set()
        for number, order in enumerate([*permutations(files[:count])][:: count - 1][-4:]):
            for file in order:
                merge(path := tmp_path / f"{count}-{number}.db", [file])
            assert block(path) == expected
            assert query(path, "SELECT config FROM winners")[0]["config"] == tiled(expected).config_json
            digests.add(digest_of(path))
        assert len(digests) == 1


def test_a_run_of_a_shipped_database_is_reverted_from_the_users_own():
    seed, sizes = TESTS.parent / "seeds/h100-sxm.db", "M=16,N=4096,K=4096,dtype=bfloat16"
    before = seed.stat().st_mtime_ns

    def deciding():
        with Catalog() as catalog:
            offer = next(catalog.offers(problem_of(catalog.spec("linear"), sizes), H100))
            return [tuning.run.uid for tuning in offer.basis]

    [uid] = deciding()
    tunedb.revert(uid)
    assert uid not in deciding()
    tunedb.revert(uid, undo=True)
    assert (deciding(), seed.stat().st_mtime_ns) == ([uid], before)


def test_an_open_database_never_sees_a_run_without_the_revert_that_came_with_it(spoilt, tmp_path):
    store(mine := tmp_path / "mine.db", shape(1, 128), {VENDOR: 1})
    tunedb.revert(BAD, spoilt)
    with Database(mine) as database:
        merge(mine, [spoilt])
        assert database.lookup("gemm", shape(16), "H100").config == {"BLOCK": 1}


def test_a_revert_covers_what_was_narrowed_from_its_run(spoilt, tmp_path):
    narrow = export(tmp_path / "narrow.db", db=spoilt, max_configs=1).path
    tunedb.revert(BAD, spoilt)
    assert block([narrow, spoilt]) == 1
    assert tunedb.revert(tunedb.runs(narrow)[0].uid, narrow) == [BAD]
    assert query(narrow, "SELECT * FROM winners") == []


def test_pruning_keeps_a_reverted_run_and_what_it_had_replaced(spoilt, tmp_path):
    tunedb.revert(BAD, spoilt)
    assert prune(spoilt, (), stale=False, losing=False, dry_run=False)["replaced"] == 0
    serving = export(tmp_path / "serving.db", db=spoilt, ops=["gemm"], gpu="H100").path
    assert [(run.uid, run.reverted, run.measurements) for run in tunedb.runs(serving)] == [
        (GOOD, False, 3),
        (BAD, True, 0),
    ]
    tunedb.revert(BAD, spoilt, undo=True)
    assert block(spoilt) == 3


def test_pruning_heeds_the_reverts_of_other_layers(spoilt, tmp_path):
    tunedb.configure(db=spoilt)
    add_to(team := tmp_path / "team.db", [])
    tunedb.revert(BAD, team)
    tunedb.configure(db=[spoilt, team])
    assert prune(None, (), stale=False, losing=False, dry_run=False)["replaced"] == 0
    assert block([spoilt, team]) == 1


def test_an_export_does_not_replace_a_database_whose_revert_is_nowhere_else(spoilt, tmp_path):
    tunedb.revert(BAD, copy := shutil.copy(spoilt, tmp_path / "copy.db"))
    with pytest.raises(UsageError, match="--force"):
        export(copy, db=spoilt)


@pytest.mark.parametrize(
    ("uids", "undo", "message"),
    [
        ([BAD, "f" * 32], False, "no run has"),
        ("", False, "no run has"),
        ("ba", False, "too short"),
        (BAD, True, "not reverted"),
    ],
)
def test_a_wrong_uid_changes_nothing(spoilt, uids, undo, message):
    before = spoilt.read_bytes()
    with pytest.raises(UsageError, match=message):
        tunedb.revert(uids, spoilt, undo=undo)
    assert spoilt.read_bytes() == before


def test_a_revert_makes_no_file_and_takes_another_layers_run_only_by_its_whole_uid(spoilt, tmp_path):
    other, env = tmp_path / "other.db", {"TUNEDB_DB": spoilt}
    assert "does not exist" in cli("revert", BAD, "--db", other, env=env, expect=2).stderr
    assert not other.exists()
    add_to(other, [])
    assert "no run has" in cli("revert", BAD[:6], "--db", other, env=env, expect=2).stderr
    assert cli("revert", BAD, "--db", other, env=env).stdout == f"Reverted the run {BAD} of {spoilt}.\n"


@pytest.mark.parametrize("command", ["list", "report"])
def test_a_database_whose_runs_are_all_reverted_says_so(spoilt, command):
    tunedb.revert([GOOD, BAD], spoilt)
    assert "2 runs are reverted" in cli(command, "--db", spoilt).stderr
