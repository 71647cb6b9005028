"""A problem's finalists are timed at the bottom of its bucket too."""

import shutil

import bucket_ops  # noqa: F401
import pytest
from helpers import cli, cli_json, query

import tunedb
from tunedb.sharing.exporting import digest_of, export
from tunedb.sharing.importing import merge

TOP, BOTTOM = {"m": 16, "n": 128}, {"m": 5, "n": 65}


def tune(op, db, shapes=TOP, **options):
    return tunedb.tune(op, shapes, db=db, device="cpu", **options)


def winners(db):
    """By sizes: the winner's name, and whether it is a bottom's."""
    sql = """SELECT json_extract(sizes, '$.m') AS m, json_extract(sizes, '$.n') AS n,
        json_extract(config, '$.name') AS name, is_bottom FROM winners"""
    return {(row["m"], row["n"]): (row["name"], row["is_bottom"]) for row in query(db, sql)}


def finals_at_the_bottom(db):
    return len(query(db, "SELECT * FROM tunings WHERE is_bottom"))


@pytest.fixture(scope="module")
def first_job(tmp_path_factory):
    return tune("crossing", tmp_path_factory.mktemp("crossing") / "tuned.db")


@pytest.fixture
def tuned(first_job, db):
    return shutil.copy(first_job.db, db)


def test_each_end_of_a_bucket_gets_its_own_winner_with_every_size_lowered(tuned):
    assert winners(tuned) == {(16, 128): ("top", False), (5, 65): ("bottom", True)}
    choices = [tunedb.Database(tuned).lookup("crossing", shape, "cpu") for shape in (TOP, BOTTOM)]
    assert [(choice.match, choice.backend) for choice in choices] == [("exact", "top"), ("exact", "bottom")]
    timed = query(tuned, "SELECT backend, stage FROM timings WHERE json_extract(sizes, '$.n') = 65 ORDER BY backend")
    assert timed == [{"backend": name, "stage": "final"} for name in ("bottom", "stock", "top")]


def test_reports_show_only_what_was_asked_for(first_job, tuned):
    assert (first_job.problems, first_job.candidates, first_job.timed) == (1, 4, 4)
    assert [result.shape for result in first_job.results] == [TOP]
    assert [row["shape"] for row in cli_json("list", "--db", tuned)] == [TOP]
    listed = cli_json("list", "--bottoms", "--db", tuned)
    assert [(row["shape"], row["is_bottom"]) for row in listed] == [(BOTTOM, True), (TOP, False)]
    assert "m=5" not in cli("report", "--db", tuned).stdout


def test_a_rerun_adds_a_missing_bottom_and_nothing_else(tuned):
    before = tuned.read_bytes()
    assert tune("crossing", tuned).timed == 0
    assert tuned.read_bytes() == before
    query(tuned, "DELETE FROM measurements WHERE problem_id IN (SELECT problem_id FROM tunings WHERE is_bottom)")
    query(tuned, "DELETE FROM tunings WHERE is_bottom")
    assert tune("crossing", tuned).timed == 0
    assert (len(query(tuned, "SELECT * FROM tunings")), winners(tuned)[5, 65]) == (2, ("bottom", True))


def test_an_edit_or_a_retune_times_the_bottom_again(tuned):
    query(tuned, "UPDATE candidates SET source = 'before the edit' WHERE backend = 'bottom'")
    tune("crossing", tuned)
    assert finals_at_the_bottom(tuned) == 2
    tune("crossing", tuned, retune=True)
    assert finals_at_the_bottom(tuned) == 3


def test_a_bottom_can_be_tuned_in_full_later_and_is_then_left_alone(tuned):
    report = tune("crossing", tuned, BOTTOM)
    assert (report.timed, report.results[0].exhaustive, report.results[0].is_bottom) == (4, True, False)
    tune("crossing", tuned, retune=True)
    assert winners(tuned)[5, 65] == ("bottom", False)
    assert [row["shape"] for row in cli_json("list", "--db", tuned)] == [BOTTOM, TOP]


def test_a_jobs_problems_in_one_bucket_share_a_bottom_unless_it_is_one_of_them(db):
    tune("crossing", db, ["m=1,n=128", "m=1,n=100", "m=1,n=64", "m=1,n=33"])
    assert [sizes for sizes, (_, is_bottom) in winners(db).items() if is_bottom] == [(1, 65)]
    assert finals_at_the_bottom(db) == 1


def test_a_budget_with_room_covers_the_bottom(db):
    tune("crossing", db, budget="5m")
    assert winners(db)[5, 65] == ("bottom", True)


def test_the_bottom_is_the_smallest_size_that_the_op_makes_arguments_for(db):
    tune("paged", db)
    assert winners(db)[5, 80] == ("bottom", True)


def test_a_finalist_that_is_illegal_at_the_bottom_gives_its_place_to_the_next_best(db):
    tune("aligned", db)
    assert winners(db) == {(16, 128): ("top", False), (5, 65): ("bottom", True)}
    assert query(db, "SELECT * FROM timings WHERE failure NOT NULL") == []


def test_finalists_that_fail_only_at_the_bottom_are_stored_named_and_not_tried_again(db, caplog):
    tune("ragged", db)
    failures = query(db, "SELECT backend, failure, sizes FROM timings WHERE failure NOT NULL ORDER BY backend")
    assert [(row["backend"], row["failure"]) for row in failures] == [("fatal", "crash"), ("unmasked", "wrong")]
    assert {row["sizes"] for row in failures} == {'{"m":5,"n":65}'}
    assert winners(db)[5, 65] == ("bottom", True)
    assert "m=5,n=65: unmasked name=unmasked failed (wrong)" in caplog.text
    before = db.read_bytes()
    tune("ragged", db)
    assert db.read_bytes() == before


def test_a_reference_that_fails_at_the_bottom_costs_only_the_bottom(db, caplog):
    assert tune("fussy", db).results[0].backend == "top"
    assert winners(db) == {(16, 128): ("top", False)}
    assert "not timed at the bottom of its bucket" in caplog.text


def test_a_bottom_stays_one_through_an_export_and_a_merge(tuned, tmp_path):
    for name in ("out.jsonl", "out.db"):
        merge(copy := tmp_path / f"from-{name}.db", [export(tmp_path / name, db=tuned).path])
        assert (winners(copy), digest_of(copy)) == (winners(tuned), digest_of(tuned))


def test_verify_names_a_bottom_only_if_its_winner_is_bad(tuned):
    words = "verify", "--db", tuned, "--import", "bucket_ops", "--device", "cpu"
    assert [row["shape"] for row in cli_json(*words)] == [TOP]
    query(tuned, """UPDATE candidates SET config = '{"name":"gone"}' WHERE backend = 'bottom'""")
    bottom, _ = cli_json(*words, expect=1)
    assert (bottom["shape"], bottom["status"]) == (BOTTOM, "illegal")
