"""The database file."""

import lzma
import subprocess
import sys

import pytest
from helpers import GEMM, TESTS, VENDOR, environment, query, run, shape, store, tiled

from tunedb import Database, DatabaseError
from tunedb.core.records import OpSpec
from tunedb.lookup.catalog import Catalog
from tunedb.store import schema
from tunedb.store.writer import Writer

pytestmark = pytest.mark.sqlite


def test_a_finished_database_is_one_labelled_file(db):
    store(db, shape(16), {VENDOR: 4, tiled(16): 2})
    assert [path.name for path in db.parent.iterdir()] == [db.name]
    assert db.read_bytes()[68:72] == b"TUNE"
    assert query(db, "PRAGMA user_version") == [{"user_version": 3}]
    assert query(db, "PRAGMA foreign_key_check") == []
    assert query(
        db, "SELECT op, gpu, json_extract(sizes, '$.M') AS m, backend, config, time_us, gain FROM winners"
    ) == [
        {
            "op": "gemm",
            "gpu": "H100 SXM",
            "m": 16,
            "backend": "tiled",
            "config": '{"BLOCK":16}',
            "time_us": 2,
            "gain": 2,
        }
    ]


def test_a_file_of_format_1_migrates_to_what_a_new_file_is(db, tmp_path):
    """A released migration must never be edited, or files that users hold would differ from new ones."""
    old = tmp_path / "old.db"
    old.write_bytes(lzma.decompress((TESTS.parent / "tools/sweeps/h100-logsumexp.db.xz").read_bytes()))
    with Writer(old) as first, Writer(db) as second:
        first.declare(GEMM)
        second.declare(GEMM)
        assert query(old, "SELECT sql FROM sqlite_master") == query(db, "SELECT sql FROM sqlite_master")
    assert len(query(old, "SELECT * FROM winners")) == 56


def newer(path):
    store(path, shape(16), {VENDOR: 4})
    query(path, "PRAGMA user_version = 99")


def foreign_in_wal_mode(path):
    query(path, "PRAGMA journal_mode = WAL")
    query(path, "CREATE TABLE notes (text)")


@pytest.mark.parametrize("opener", [Database, Writer])
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (newer, "has format version 99.*Upgrade tunedb"),
        (lambda path: query(path, "CREATE TABLE notes (text)"), "is not a tunedb database"),
        (foreign_in_wal_mode, "is not a tunedb database"),
        (lambda path: query(path, "PRAGMA application_id = 7"), "is not a tunedb database"),
        (lambda path: path.write_text("M,N,K\n1,2,3\n"), "is not a tunedb database"),
        (lambda path: path.write_text("\n"), "is not a tunedb database"),
    ],
)
def test_a_file_that_is_not_ours_to_read_is_refused_and_untouched(db, opener, make, message):
    make(db)
    before = db.read_bytes()
    with pytest.raises(DatabaseError, match=f"{db} {message}"):
        opener(db)
    assert (db.read_bytes(), list(db.parent.iterdir())) == (before, [db])


def test_reading_creates_nothing_and_an_empty_file_is_an_empty_database(db):
    with pytest.raises(DatabaseError, match="does not exist"):
        Database(db)
    db.touch()
    assert Catalog(db).op_names() == []
    assert db.stat().st_size == 0


def test_a_path_with_characters_that_mean_something_in_a_uri_works(tmp_path):
    path = tmp_path / "a b?mode=ro#%41é" / "it's.db"
    store(path, shape(16), {tiled(16): 2})
    assert Database(path).lookup("gemm", shape(16), "H100").match == "exact"


def test_an_older_file_is_read_unchanged_and_migrated_by_a_writer(db, monkeypatch):
    store(db, shape(16), {tiled(16): 2})
    before = db.read_bytes()
    monkeypatch.setattr(schema, "MIGRATIONS", (*schema.MIGRATIONS, ("UPDATE measurements SET time_us = time_us * 10",)))
    assert Database(db).lookup("gemm", shape(16), "H100").time_us == 20
    assert db.read_bytes() == before
    for _ in range(2):
        with Writer(db):
            assert query(db, "SELECT time_us, user_version FROM winners, pragma_user_version") == [
                {"time_us": 20, "user_version": 4}
            ]


def test_a_migration_that_fails_changes_nothing(db, monkeypatch):
    store(db, shape(16), {tiled(16): 2})
    before = db.read_bytes()
    monkeypatch.setattr(schema, "MIGRATIONS", (*schema.MIGRATIONS, ("DROP TABLE runs", "not SQL")))
    with pytest.raises(DatabaseError):
        Writer(db)
    assert db.read_bytes() == before


def test_another_op_of_the_same_name_cannot_overwrite_the_stored_one(db):
    store(db, shape(16), {tiled(16): 2})
    with pytest.raises(DatabaseError, match="holds another op called gemm"), Writer(db) as writer:
        writer.declare(OpSpec("gemm", {"rows": "exact"}, {}))


def test_an_op_that_gains_a_trait_keeps_its_rows(db):
    store(db, shape(16), {tiled(16): 2})
    traits, defaults = GEMM.traits | {"activation": [None, "relu"]}, GEMM.trait_defaults | {"activation": None}
    with Writer(db) as writer:
        writer.declare(OpSpec("gemm", GEMM.sizes, traits, defaults, GEMM.backends, GEMM.defaults))
    matches = [Database(db).lookup("gemm", shape(16, activation=value), "H100").match for value in (None, "relu")]
    assert matches == ["exact", "default"]


def test_eight_processes_create_write_and_read_one_file_at_once(db):
    program = """if True:
        import sys
        from pathlib import Path
        from helpers import *
        print(flush=True), input()
        for m in range(1, 11):
            store(Path(sys.argv[1]), shape(m, n=int(sys.argv[2])), {VENDOR: 4, tiled(16): 2})
            assert tunedb.Database(sys.argv[1]).lookup("gemm", shape(m, n=int(sys.argv[2])), "H100").match == "exact"
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": environment()}
    writers = [subprocess.Popen([sys.executable, "-c", program, db, str(n)], **pipes) for n in range(1, 9)]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        print(file=open(writer.stdin.fileno(), "w", closefd=False), flush=True)  # noqa: SIM115
    assert [writer.communicate()[0] or writer.returncode for writer in writers] == [0] * 8
    counts = "SELECT (SELECT count(*) FROM winners) w, (SELECT count(*) FROM targets) t, count(*) c FROM candidates"
    assert query(db, counts) == [{"w": 80, "t": 1, "c": 2}]


def test_a_writer_killed_in_mid_commit_costs_a_reader_nothing(db):
    store(db, shape(16), {tiled(16): 2})
    program = """if True:
        import os, sqlite3, sys
        db = sqlite3.connect(sys.argv[1])
        db.execute("PRAGMA cache_size = 1")
        db.execute("UPDATE measurements SET time_us = 99, reason = hex(zeroblob(500000))")
        os._exit(0)
    """
    run("-c", program, db)
    assert db.with_name(db.name + "-journal").exists()
    assert Database(db).lookup("gemm", shape(16), "H100").time_us == 2


def test_a_full_disk_is_named_and_the_earlier_rows_stay(db):
    store(db, shape(16), {tiled(16): 2})
    with Writer(db) as writer, pytest.raises(DatabaseError, match="the disk is full"):
        writer._db.execute("PRAGMA max_page_count = 1")
        writer.declare(OpSpec("large", {}, {"name": ["x" * 100_000]}))
    assert Catalog(db).op_names() == ["gemm"]
