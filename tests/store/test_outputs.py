"""What the commands write over, what they refuse to, and what stays of the file that was there."""

import json
import os
import resource
import shutil
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from counting import COUNTING
from helpers import TESTS, VENDOR, cli, environment, query, run, shape, store, tiled

from tunedb import DatabaseError, UsageError
from tunedb.core import settings
from tunedb.core.files import drafting
from tunedb.formats.foreign import Hints
from tunedb.lookup import overrides
from tunedb.sharing.exporting import digest_of, export
from tunedb.sharing.importing import import_files, merge
from tunedb.store.reader import Reader

pytestmark = pytest.mark.sqlite

RECORDED = f"{COUNTING}call('op', n=1); print('noise')"
UNTUNED = "GemmTunableOp_BFloat16_TN,tn_30_2_10_ld_10_10_30\n"


@pytest.fixture(autouse=True)
def rows(db, tmp_path):
    store(db, shape(16), {VENDOR: 1, tiled(1): 2})
    (tmp_path / "untuned.csv").write_text(UNTUNED)


def commands(out, db):
    return {
        "export": ["export", out, "--db", db, "--format", "jsonl"],
        "import": ["import", db.with_name("untuned.csv"), "--db", db, "-o", out],
        "record": ["record", "-o", out, "--", sys.executable, "-c", RECORDED],
        "report": ["report", "--db", db, "--html", out],
    }


def exported_and_then(change):
    def make(path, db):
        export(path, db=db)
        change(path)

    return make


KEPT = {
    "other rows": lambda path, db: store(path, shape(32), {VENDOR: 1}),
    "a newer version's": exported_and_then(lambda path: query(path, "PRAGMA user_version = 99")),
    "another program's": lambda path, db: query(path, "CREATE TABLE notes (text)"),
    "an export that was tuned into": exported_and_then(lambda path: store(path, shape(32), {VENDOR: 1})),
    "an export with a ban": exported_and_then(lambda path: overrides.ban("gemm", None, "tiled", db=path)),
    "an export with a table of notes": exported_and_then(lambda path: query(path, "CREATE TABLE notes (text)")),
    "a damaged one": lambda path, db: path.write_bytes(db.read_bytes()[:5000]),
    "not SQLite": lambda path, db: path.write_bytes(b"\0\0\0\0DUCK"),
    "JSON Lines": lambda path, db: export(path, db=db, kind="jsonl"),
}


@pytest.mark.parametrize("kind", KEPT)
def test_an_export_replaces_results_only_by_force(tmp_path, db, kind):
    KEPT[kind](out := tmp_path / "out.db", db)
    before = out.read_bytes()
    with pytest.raises(UsageError, match=r"out\.db is .*--force"):
        export(out, db=db)
    assert out.read_bytes() == before
    assert export(out, db=db, force=True).digest == digest_of(out)


def test_an_unchanged_export_gives_way_to_any_other_and_so_does_a_copy_of_the_rows(tmp_path, db):
    store(other := tmp_path / "other.db", shape(32), {VENDOR: 1})
    for suffix in ("db", "jsonl", "csv"):
        for source in (db, other, db):
            assert export(tmp_path / f"out.{suffix}", db=source).problems == 1
    export(unmarked := tmp_path / "unmarked.db", db=db, max_configs=1)
    query(unmarked, "DROP VIEW export")  # as the first release wrote them
    assert export(unmarked, db=db).measurements == 2


def test_text_exports_leave_a_table_of_timings_and_a_newer_export_alone(tmp_path, db):
    for name, text in {"sweep.csv": "M,us\n1,2\n", "new.jsonl": '{"tunedb":2}\n', "w.jsonl": '{"op": "a"}\n'}.items():
        (tmp_path / name).write_text(text)
        with pytest.raises(UsageError, match="--force"):
            export(tmp_path / name, db=db)


@pytest.mark.parametrize("command", ["export", "import", "record", "report"])
def test_no_command_turns_a_database_into_text_unless_forced(tmp_path, db, command):
    shutil.copy(db, other := tmp_path / "other.db")
    for out in (db, other):
        assert "--force" in cli(*commands(out, db)[command], expect=2).stderr
    assert db.read_bytes() == other.read_bytes()
    name, *rest = commands(other, db)[command]
    cli(name, "--force", *rest)
    cli(name, *rest)  # over its own earlier output
    assert other.read_bytes()[:1] in b"{<"


@pytest.mark.parametrize(
    ("command", "text"),
    [
        ("export", "print('my script')\n"),
        ("report", "<!doctype html><title>My site</title>"),
        ("import", '# by hand\n{"op": "linear", "shape": {"M": 1}, "count": 1}\n'),
        ("record", '{"op": "linear", "shape": {"M": "1..64"}, "count": 1}\n'),
    ],
)
def test_text_that_someone_typed_is_kept_beside_what_replaces_it(tmp_path, db, command, text):
    (folder := tmp_path / "out").mkdir()
    (out := folder / "file").write_text(text)
    out.chmod(0o600)
    assert "is kept in file.~1~" in cli(*commands(out, db)[command]).stderr
    cli(*commands(out, db)[command])
    [copy] = {*folder.iterdir()} - {out}
    assert (copy.read_text(), copy.stat().st_mode & 0o777) == (text, 0o600)
    assert out.read_text() != text


def test_no_command_replaces_a_file_that_it_reads(tmp_path, db):
    (script := tmp_path / "train.py").write_text(RECORDED)
    (calls := tmp_path / "calls.txt").write_text('{"op": "gemm", "shape": "M=16,N=64,K=64,dtype=bf16"}')
    (link := tmp_path / "link").symlink_to(tmp_path / "untuned.csv")
    for words in (
        ["record", "-o", script, "--", sys.executable, script],
        ["report", "--db", db, "--workload", calls, "--html", calls],
        ["import", tmp_path, "--db", db, "-o", link],
    ):
        assert "one of this command's own inputs" in cli(*words, expect=2).stderr


def test_an_engines_config_file_gives_way_only_if_nothing_is_lost(tmp_path, db):
    (theirs := tmp_path / "configs/E=8,N=64,device_name=NVIDIA_H200.json").parent.mkdir()
    theirs.write_text('{"1": {"BLOCK_SIZE_M": 16}}')
    import_files([theirs], db, Hints())
    for _ in range(2):
        assert export(theirs.parent, db=db, kind="vllm").files == [theirs]
    theirs.write_text('{"1": {"BLOCK_SIZE_M": 16}, "64": {"BLOCK_SIZE_M": 64}}')
    with pytest.raises(UsageError, match="results that would be lost"):
        export(theirs.parent, db=db, kind="vllm")
    export(theirs.parent, db=db, kind="vllm", force=True)
    assert [*json.loads(theirs.read_text())] == ["1"]


@pytest.mark.parametrize("kind", ["db", "jsonl"])
def test_links_a_mode_and_a_pipe_survive(tmp_path, db, kind):
    real, soft, hard, pipe = (tmp_path / f"{name}.{kind}" for name in ("real", "soft", "hard", "pipe"))
    soft.symlink_to(real.name)
    export(soft, db=db)
    real.chmod(0o600)
    for m in (32, 64):
        store(db, shape(m), {VENDOR: 1})
        assert export(soft, db=db).digest == digest_of(real)
        assert (soft.is_symlink(), real.stat().st_mode & 0o777) == (True, 0o600)
        hard.exists() or hard.hardlink_to(real)
    assert hard.samefile(real)
    os.mkfifo(pipe)
    with ThreadPoolExecutor(1) as thread:
        read = thread.submit(pipe.read_bytes)
        export(pipe, db=db)
    (copy := tmp_path / f"copy.{kind}").write_bytes(read.result())
    content = digest_of if kind == "db" else Path.read_bytes  # a database's unused bytes may differ
    assert (pipe.is_fifo(), content(copy)) == (True, content(real))


@pytest.mark.parametrize("command", ["export", "import", "record"])
def test_the_standard_output_gets_the_file_and_nothing_else(tmp_path, db, command):
    cli(*commands(tmp_path / "file", db)[command])
    expected, words = (tmp_path / "file").read_text(), commands("/dev/stdout", db)[command]
    assert cli(*words).stdout == expected
    (log := tmp_path / "log").write_text("before\n")
    with log.open("a") as appended:
        subprocess.run([sys.executable, "-m", "tunedb", *words], stdout=appended, env=environment(), check=True)
    assert log.read_text() == "before\n" + expected


def test_a_layer_that_cannot_be_read_fails_an_export(tmp_path, db, monkeypatch):
    monkeypatch.setenv("TUNEDB_DB", str(db))
    monkeypatch.setattr(settings, "shipped_databases", list)
    monkeypatch.setitem(Reader.__init__.__kwdefaults__, "wait_s", 0.05)
    with closing(sqlite3.connect(db, isolation_level=None)) as other:
        other.execute("BEGIN EXCLUSIVE")
        with pytest.raises(DatabaseError, match=r"tuned\.db is locked"):
            export(tmp_path / "out.jsonl")
    db.write_text("not a database at all")
    with pytest.raises(DatabaseError, match=r"tuned\.db is not a tunedb database"):
        export(tmp_path / "out.jsonl")
    assert not (tmp_path / "out.jsonl").exists()


@pytest.mark.parametrize("name", ["e.jsonl", "e.csv", "e.db", "e.html"])
@pytest.mark.parametrize("layered", [False, True])
def test_a_full_disk_is_one_message_that_names_the_file(tmp_path, db, name, layered):
    (folder := tmp_path / "out").mkdir()
    (out := folder / name).write_text("old")
    words = ["report", "gemm", "--html", out] if name == "e.html" else ["export", out]
    words += [] if layered else ["--db", db if name == "e.html" else TESTS.parent / "seeds/h200.db"]
    words += ["--all"] if name == "e.db" else []

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (80 << 10, 80 << 10))

    [message] = cli(*words, expect=1, preexec_fn=limit, env={"TUNEDB_DB": db}).stderr.splitlines()
    assert str(out) in message
    assert ([*folder.iterdir()], out.read_text()) == ([out], "old")


def test_a_full_standard_output_is_one_message(db):
    with open("/dev/full", "w") as full:  # noqa: PTH123
        words = [sys.executable, "-m", "tunedb", "list", "--json", "--db", db]
        done = subprocess.run(words, stdout=full, stderr=subprocess.PIPE, text=True, env=environment())
    assert (done.returncode, done.stderr) == (1, "error: cannot write the output: No space left on device\n")


def test_what_a_killed_export_left_is_cleared_by_the_next_but_not_what_a_living_one_holds(tmp_path, db):
    (folder := tmp_path / "out").mkdir()
    program = """if True:
        import os, pathlib, sys
        from tunedb.sharing import exporting
        exporting._Digest.add = lambda *_: os.kill(os.getpid(), 9)
        exporting.export(pathlib.Path(sys.argv[1]), db=pathlib.Path(sys.argv[2]))
    """
    run("-c", program, folder / "e.db", db, expect=-9)
    assert [*folder.iterdir()]
    with drafting(folder / "other") as draft:
        draft.write_text("meanwhile")
        export(folder / "e.db", db=db)
    assert sorted(path.name for path in folder.iterdir()) == ["e.db", "other"]


def test_a_merge_writes_through_a_link_to_a_file_that_is_not_there_yet(tmp_path, db):
    (link := tmp_path / "link.db").symlink_to("new.db")
    merge(link, [db])
    assert link.is_symlink()
    assert digest_of(tmp_path / "new.db") == digest_of(db)
