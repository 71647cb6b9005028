"""Rows reach every machine through a store, and only what is new travels."""

import getpass
import gzip
import hashlib
import os
import random
import shutil
import socket
import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest
from helpers import GEMM, H100, TESTS, cli, cli_json, new_run, query, shape, store, tiled
from store_helpers import H200, OTHER, batches, contents, fill, measurements_in, objects

import tunedb
from tunedb.core.records import Override, Revert
from tunedb.sharing.contents import add_to, items_in
from tunedb.sharing.exporting import digest_of, export
from tunedb.sharing.importing import merge
from tunedb.sharing.pruning import prune
from tunedb.sharing.remote import packing
from tunedb.store.writer import Writer


@pytest.fixture
def team(tmp_path):
    return tmp_path / "team"


@pytest.fixture
def mine(tmp_path):
    return tmp_path / "elsewhere" / "mine.db"


def test_the_commands_carry_a_database_whole_and_then_nothing(db, team, mine):
    fill(db, range(1, 6))
    fill(db, [1], target=H200)
    before = db.read_bytes()
    pushed = cli("push", team, "--db", db)
    assert "Pushed 24 measurements" in pushed.stdout and "%" in pushed.stderr
    assert db.read_bytes() == before
    assert [path.parent.name for path in objects(team)] == ["H100-SXM", "H200"]
    assert cli_json("pull", f"file://{team}", "--db", mine)["measurements"] == 24
    assert digest_of(mine) == digest_of(db)
    stored, pulled = contents(team), mine.read_bytes()
    assert "Nothing new" in cli("push", team, "--db", mine).stdout
    assert cli_json("pull", team, "--db", mine)["bytes"] == 0
    assert (contents(team), mine.read_bytes()) == (stored, pulled)


def test_an_object_is_an_export_that_is_named_by_its_hash(db, team, mine):
    fill(db, range(1, 6))
    tunedb.push(team, db)
    [path] = objects(team)
    assert path.name == f"{hashlib.sha256(path.read_bytes()).hexdigest()}.jsonl.gz"
    merge(mine, [path])
    assert digest_of(mine) == digest_of(db)


def test_the_first_format_of_a_store_is_read_and_its_keys_are_still_ours(team, mine):
    shutil.copytree(TESTS / "store-1", team)
    tunedb.pull(team, mine, strict=True)
    assert digest_of(mine) == digest_of(TESTS / "format-1.jsonl")
    mine.unlink()
    merge(mine, [TESTS / "format-1.jsonl"])
    assert tunedb.pull(team, mine).objects == 0


def test_by_default_only_the_users_own_database_is_pushed(db, team, monkeypatch):
    with pytest.raises(tunedb.DatabaseError, match="does not exist"):
        tunedb.push(team)
    fill(db, [1])
    monkeypatch.setenv("TUNEDB_DB", str(db))
    assert tunedb.push(team).measurements == 4


def test_of_a_run_that_has_grown_only_the_rest_travels(db, team, mine):
    run = replace(new_run(), sm_clock_mhz=1900)
    fill(db, range(1, 30), run)
    [last] = batches([300], run)
    add_to(db, [last._replace(rows=last.rows[:2], finished=False, default=None)])
    tunedb.push(team, db)
    tunedb.pull(team, mine)
    [first] = objects(team)
    fill(db, [300, 301], replace(run, sm_clock_mhz=1950, throttling="power cap"))
    assert tunedb.push(team, db).measurements == measurements_in({*objects(team)} - {first}) == 8
    assert tunedb.pull(team, mine).measurements == 6
    assert digest_of(mine) == digest_of(db)


def test_a_runs_record_travels_even_with_no_new_row(db, team, mine):
    run = fill(db, range(1, 30))
    tunedb.push(team, db)
    fill(db, [1], replace(run, throttling="heat"))
    assert tunedb.push(team, db).measurements == 4
    tunedb.pull(team, mine)
    assert digest_of(mine) == digest_of(db)


def test_an_earlier_copy_of_a_database_has_nothing_to_push(db, team, tmp_path):
    run = replace(new_run(), sm_clock_mhz=1900)
    [batch] = batches([1], run)
    add_to(db, [GEMM, batch._replace(rows=batch.rows[:2], finished=False, default=None)])
    shutil.copy(db, tmp_path / "earlier.db")
    fill(db, [1, 2], replace(run, sm_clock_mhz=1950))
    tunedb.push(team, db)
    assert tunedb.push(team, tmp_path / "earlier.db").objects == 0


def test_ones_own_rows_are_not_fetched_back(db, team):
    fill(db, range(1, 60), configs=100)
    sent = tunedb.push(team, db).bytes
    done = tunedb.pull(team, db)
    assert (done.measurements, done.objects) == (0, 0) and done.bytes < sent / 4


@pytest.mark.parametrize("is_behind", [False, True])
def test_after_a_compaction_only_the_new_travels(db, team, mine, is_behind):
    for start in (1, 200):
        fill(db, range(start, start + 35), configs=100)
        tunedb.push(team, db)
    tunedb.pull(team, mine)
    if is_behind:
        fill(db, [1000])
        tunedb.push(team, db)
    assert tunedb.compact(team).written == 1
    [union] = objects(team)
    done = tunedb.pull(team, mine)
    assert done.measurements == 4 * is_behind and done.bytes < union.stat().st_size / 4
    assert digest_of(mine) == digest_of(db)
    assert tunedb.push(team, db).objects == tunedb.compact(team).replaced == tunedb.pull(team, mine).bytes == 0


def test_a_pruned_database_pushes_nothing_and_gets_its_rows_back(db, team, mine):
    run = new_run()
    rows = {tiled(n): {"time_us": 10 + n, "stage": "screen"} for n in range(2, 40)}
    store(db, shape(16), {tiled(1): 5} | rows, run=run)
    tunedb.push(team, db)
    tunedb.pull(team, mine)
    dropped = prune(mine, (), stale=False, losing=True, dry_run=False)["losing"]
    assert dropped > 0 and tunedb.push(team, mine).objects == 0
    assert tunedb.pull(team, mine).measurements == dropped
    assert digest_of(mine) == digest_of(db)


@pytest.mark.parametrize("change", ["deleted", "replaced", "restored", "edited", "exported"])
def test_a_database_that_changed_since_its_last_pull_is_made_whole(db, team, mine, tmp_path, change):
    fill(db, [1])
    tunedb.push(team, db)
    tunedb.pull(team, mine)
    shutil.copy(mine, tmp_path / "backup.db")
    fill(db, [2], spec=OTHER)
    tunedb.push(team, db)
    tunedb.pull(team, mine)
    if change == "edited":
        query(mine, "DELETE FROM measurements WHERE time_us = (SELECT max(time_us) FROM measurements)")
    elif change == "restored":
        shutil.copy(tmp_path / "backup.db", mine)
    elif change == "exported":
        export(tmp_path / "part.db", db=mine, ops=["other"])
        (tmp_path / "part.db").replace(mine)
    else:
        mine.unlink()
        if change == "replaced":
            Writer(mine).__exit__()
    tunedb.pull(team, mine)
    assert digest_of(mine) == digest_of(db)


@pytest.mark.parametrize("compacted", [False, True])
def test_a_pull_takes_one_gpu_or_op_and_later_the_rest(db, team, mine, tmp_path, compacted):
    for spec in (GEMM, OTHER):
        for target in (H100, H200):
            run = fill(db, [1, 2], spec=spec, target=target)
            tunedb.push(team, db)
    add_to(db, [Revert(run.uid, "2026", False), Override("ban", "other", None, None, "tiled", "{}")])
    tunedb.push(team, db)
    if compacted:
        tunedb.compact(team)
    tunedb.pull(team, mine, ops=["other"], gpu="NVIDIA H100 80GB HBM3")
    assert digest_of(mine) == export(tmp_path / "part.jsonl", db=db, ops=["other"], gpu="H100").digest
    assert tunedb.pull(team, mine, ops=["other"], gpu="h100").bytes == 0
    assert tunedb.pull(team, mine).measurements == 24
    assert digest_of(mine) == digest_of(db)
    with pytest.raises(tunedb.UsageError, match="no op called 'gem'; its ops are: gemm, other"):
        tunedb.pull(team, mine, ops=["gem"])
    with pytest.raises(tunedb.UsageError, match="H100 SXM, H200"):
        tunedb.pull(team, mine, gpu="Z9")


def test_a_push_takes_one_gpu_or_op(db, team):
    fill(db, [1])
    fill(db, [1, 2], target=H200)
    fill(db, [1, 2, 3], spec=OTHER, target=H200)
    assert tunedb.push(team, db, ops=["gemm"], gpu="H200").measurements == measurements_in(objects(team)) == 8


@pytest.mark.parametrize(
    ("choice", "lacking"),
    [
        ({"gpu": "H100"}, "H100 SXM"),
        ({"ops": ["gemm", "other"]}, "other"),
        ({"ops": ["gemm"], "gpu": "H100"}, "gemm on H100 SXM"),
    ],
)
def test_a_push_of_what_the_database_lacks_is_an_error(db, team, choice, lacking):
    run = fill(db, [1], target=H200)
    add_to(db, [OTHER, Revert(run.uid, "2026", False), Override("ban", "gemm", None, None, "tiled", "{}")])
    with pytest.raises(tunedb.UsageError, match=f"has no rows of {lacking};"):
        tunedb.push(team, db, **choice)
    assert not team.exists()


def test_a_file_that_is_past_a_release_is_told_the_way_back(db, team, mine):
    fill(db, [1])
    tunedb.push(team, db)
    released = digest_of(db)
    fill(db, [2])
    with pytest.raises(tunedb.TunedbError, match="give --db a new file"):
        tunedb.pull(team, db, digest=released)
    assert tunedb.pull(team, mine, digest=released).measurements == 4


def test_a_pull_is_held_to_a_digest(db, team, mine, tmp_path):
    fill(db, [1])
    tunedb.push(team, db)
    reviewed = digest_of(db)
    assert reviewed in cli("pull", team, "--db", mine, "--digest", reviewed).stdout
    fill(db, [2])
    tunedb.push(team, db)
    before = mine.read_bytes()
    assert tunedb.pull(team, mine, digest=reviewed).measurements == 0
    assert digest_of(db) in cli("pull", team, "--db", tmp_path / "new.db", "--digest", reviewed, expect=1).stderr
    with pytest.raises(tunedb.TunedbError, match="nothing was changed"):
        tunedb.pull(team, mine, digest="0" * 64)
    with pytest.raises(tunedb.UsageError, match="not a digest"):
        tunedb.pull(team, mine, digest="")
    assert mine.read_bytes() == before and not (tmp_path / "new.db").exists()
    assert tunedb.pull(team, mine, digest=digest_of(db)).measurements == 4
    assert digest_of(mine) == digest_of(db)


def test_a_database_has_the_digest_of_its_push_and_its_export_on_any_machine(db, team, mine, tmp_path, monkeypatch):
    text = f"ci /home/alice/jobs/7 {getpass.getuser()}@{socket.gethostname()} /opt/app/x"
    times = {tiled(1): 5, tiled(2): {"failure": "error", "reason": text}}
    store(db, shape(16), times, run=replace(new_run(), label=text, revision=text))
    assert tunedb.runs(db)[0].label == "ci ~/jobs/7 USER@HOST /opt/app/x"
    digest = digest_of(db)
    assert export(tmp_path / "all.jsonl", db=db).digest == digest
    tunedb.push(team, db)
    monkeypatch.setattr(getpass, "getuser", lambda: "app")
    assert tunedb.pull(team, mine, digest=digest).measurements == 2


def test_what_an_earlier_release_stored_unscrubbed_is_pushed_scrubbed_once(db, team, mine, tmp_path, caplog):
    label = f"{getpass.getuser()}@{socket.gethostname()} /home/alice/run"
    store(db, shape(16), {tiled(1): 5, tiled(2): {"failure": "error"}})
    query(db, "UPDATE runs SET label = ?", label)
    query(db, "UPDATE measurements SET reason = ? WHERE failure NOT NULL", label)
    tunedb.push(team, db)
    assert "For their digest, pull them" in caplog.text
    text = gzip.decompress(objects(team)[0].read_bytes()).decode()
    assert text.count("USER@HOST ~/run") == 2 and "alice" not in text
    before = digest_of(db)
    assert tunedb.push(team, db).objects == tunedb.pull(team, db).objects == 0
    tunedb.pull(team, mine)
    assert (digest_of(db), digest_of(mine)) == (before, export(tmp_path / "all.jsonl", db=db).digest)


def test_a_revert_and_a_ban_and_their_undoing_travel(db, team, mine, tmp_path):
    def served(path):
        with tunedb.Database(path) as database:
            return database.lookup("gemm", shape(16), gpu="H100").config["BLOCK"]

    store(db, shape(16), {tiled(1): 5, tiled(2): 6, tiled(3): 7})
    store(db, shape(16), {tiled(1): 7, tiled(2): 5, tiled(3): 6}, run=(bad := new_run()))
    ban = "ban", "gemm", "--backend", "tiled", "--config", "BLOCK=2"
    steps = [(("revert", bad.uid), 1), (("revert", bad.uid, "--undo"), 2), (ban, 3), ((*ban, "--remove"), 2)]
    for number, (words, block) in enumerate(steps):
        cli(*words, "--db", db)
        assert tunedb.push(team, db).decisions == 1
        tunedb.compact(team)
        assert tunedb.pull(team, mine).decisions == 1 and served(mine) == block
        shutil.copy(mine, tmp_path / f"{number}.db")
    assert not any(tunedb.push(team, tmp_path / f"{number}.db").objects for number in range(4))


def test_an_op_with_no_rows_and_a_changed_declaration_travel(db, team, mine):
    fill(db, [1])
    add_to(db, [OTHER])
    tunedb.push(team, db)
    add_to(db, [replace(GEMM, traits={**GEMM.traits, "fused": [False, True]})])
    assert tunedb.push(team, db).objects == 1
    tunedb.compact(team)
    tunedb.pull(team, mine)
    assert digest_of(mine) == digest_of(db)


def test_a_large_push_is_split_and_rows_that_pack_very_well_are_no_bomb(db, team, mine, monkeypatch):
    monkeypatch.setattr(packing, "OBJECT_TEXT", 10 << 20)
    run = new_run()
    failed = [
        batch._replace(rows=[m._replace(failure="error", reason="x" * 16000) for m in batch.rows], finished=False)
        for batch in batches(range(1, 20), run, configs=40)
    ]
    add_to(db, [GEMM, *(batch._replace(default=None) for batch in failed)])
    monkeypatch.setattr("tunedb.sharing.remote.keys.anonymous", iter)  # which is slow on such texts
    assert tunedb.push(team, db).objects == 2
    assert tunedb.pull(team, mine, strict=True).measurements == 19 * 40


def test_a_push_does_not_hold_up_a_job_that_is_tuning(db, team):
    def write_meanwhile(done, step):
        with closing(sqlite3.connect(db, timeout=0)) as connection, connection:
            connection.execute("UPDATE runs SET label = ?", [step])

    fill(db, [1])
    assert tunedb.push(team, db, progress=write_meanwhile).measurements == 4


def test_a_teams_folder_stays_open_to_the_team(db, team):
    fill(db, [1])
    team.mkdir()
    team.chmod(0o2770)
    umask = os.umask(0o077)
    try:
        tunedb.push(team, db)
    finally:
        os.umask(umask)
    [path] = objects(team)
    assert (path.parent.stat().st_mode & 0o7777, path.stat().st_mode & 0o777) == (0o2770, 0o640)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.release) for seed in range(1, 12))])
def test_any_order_of_tuning_pushing_pulling_and_compacting_ends_in_the_union(team, tmp_path, seed):
    rng, everything, runs = random.Random(seed), tmp_path / "everything.db", [new_run() for _ in range(4)]
    machines = [tmp_path / f"{number}.db" for number in range(3)]
    for path in machines:
        fill(path, [1], runs[0])
    tunedb.push(team, machines[0])
    for step in range(30):
        path, action = rng.choice(machines), rng.choice(["tune", "tune", "push", "push", "pull", "compact"])
        if action == "tune":
            run = replace(rng.choice(runs), sm_clock_mhz=rng.randrange(9))
            options = {"target": rng.choice([H100, H200]), "configs": rng.randrange(1, 5)}
            fill(path, rng.sample(range(1, 6), 2), run, rng.choice([GEMM, OTHER]), **options)
            add_to(path, [Revert(run.uid, f"{step:02}", rng.random() < 0.5)])
        elif action == "compact":
            tunedb.compact(team)
        else:
            getattr(tunedb, action)(team, path)
    for path in machines:
        add_to(everything, items_in(path))
        tunedb.push(team, path)
    for path in [*machines, tmp_path / "new.db"]:
        tunedb.pull(team, path, strict=True)
        assert digest_of(path) == digest_of(everything)
    tunedb.push(team, everything)  # a run's latest record may have reached only one of its GPUs' folders
    assert not any(tunedb.push(team, path).objects for path in machines)
