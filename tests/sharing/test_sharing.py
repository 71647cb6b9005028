"""Export, merge, diff, prune and verify."""

import csv
import getpass
import hashlib
import json
import lzma
import random
import socket
from dataclasses import replace
from pathlib import Path

import pytest
import toy_ops
from helpers import GEMM, H100, TESTS, VENDOR, cli, cli_json, new_run, query, run, shape, store, store_for, tiled

from tunedb import Database, DatabaseError, UsageError
from tunedb.core.records import Candidate, Measurement
from tunedb.core.shapes import problem_of
from tunedb.lookup import overrides
from tunedb.lookup.catalog import Catalog
from tunedb.report.evaluation import evaluate
from tunedb.sharing.exporting import digest_of, export
from tunedb.sharing.importing import merge
from tunedb.sharing.pruning import prune
from tunedb.store.writer import Writer
from tunedb_kernels.gemm.linear import op as linear

pytestmark = pytest.mark.sqlite

TARGETS = [H100, replace(H100, triton="3.7.0"), replace(H100, gpu="H200")]
ODD_TEXT = ['},{"stage"', "it's; DROP TABLE runs", "é\n\x1b[31m", None]


def scatter(rng, paths):
    """Overlapping databases that disagree wherever two copies can."""
    runs = [new_run() for _ in range(4)]
    for path in paths:
        traits = GEMM.traits | {"dtype": rng.choice([["bfloat16"], ["float16", "bfloat16"], ["bfloat16", "int8"]])}
        spec = replace(GEMM, traits=traits, sizes=GEMM.sizes | {"M": rng.choice(["pow2", [4, 8]])})
        with Writer(path) as writer:
            writer.declare(spec)
            for _ in range(12):
                job = replace(rng.choice(runs), sm_clock_mhz=rng.choice([None, 1, 2]), label=rng.choice(ODD_TEXT))
                rows = [
                    Measurement(c, "s", job, stage, rng.choice([1 / 3, 2, 1e-9, 5]), rng.choice([None, 0.1]), 16)
                    if rng.random() < 0.8
                    else Measurement(c, "s", job, stage, failure="wrong", reason=rng.choice(ODD_TEXT))
                    for c in rng.sample([VENDOR, *map(tiled, range(1, 5))], 3)
                    for stage in ("screen", "final")
                ]
                ending = {"finished": rng.random() < 0.8, "exhaustive": rng.random() < 0.5, "default": VENDOR}
                writer.add(problem_of(spec, shape(rng.choice([4, 9]))), rng.choice(TARGETS), job, rows, **ending)
        overrides.ban("gemm", rng.choice([None, shape(4)]), "tiled", db=path) if rng.random() < 0.3 else None


def choices(path):
    with Catalog(path) as database:
        return [database.lookup("gemm", shape(m), gpu) for m in (4, 9, 100) for gpu in ("H100", "H200")]


@pytest.mark.parametrize("seed", range(8))
def test_merging_is_idempotent_and_independent_of_order_and_grouping(tmp_path, seed):
    a, b, c, *merged = (tmp_path / f"{name}.db" for name in "abcwxyz")
    scatter(random.Random(seed), [a, b, c])
    merge(merged[0], [a, b, c])
    merge(merged[1], [c, a, b, a, c])
    merge(merged[2], [b, c])
    merge(merged[3], [a, merged[2]])
    merge(a, [a, merged[2]])
    same = [merged[0], merged[1], merged[3], a]
    assert len({digest_of(path) for path in same}) == 1
    assert digest_of(a) != digest_of(b)
    assert all(choices(path) == choices(a) for path in same)
    assert query(a, "PRAGMA foreign_key_check") == []


@pytest.mark.parametrize("seed", range(8))
def test_exports_round_trip_and_thinning_changes_no_choice(tmp_path, db, seed):
    scatter(random.Random(seed), [db])
    text, again, copy = tmp_path / "a.jsonl", tmp_path / "b.jsonl", tmp_path / "copy.db"
    digest = export(text, db=db).digest
    merge(copy, [text])
    assert export(again, db=copy).digest == export(tmp_path / "all.db", db=db, compact=False).digest == digest
    assert again.read_bytes() == text.read_bytes()
    assert digest == digest_of(db) == digest_of(text) == f"sha256:{hashlib.sha256(text.read_bytes()).hexdigest()}"
    rows = [sorted(map(str, query(path, "SELECT * FROM timings"))) for path in (db, copy)]
    assert rows[0] == rows[1]

    assert export(tmp_path / "serving.db", db=db).digest == digest_of(tmp_path / "serving.db")
    prune(copy, (), stale=False, losing=False, dry_run=False)
    assert choices(tmp_path / "serving.db") == choices(copy) == choices(db)


def test_the_last_final_wins_however_fast_another_clock_was(tmp_path, db):
    store(a := tmp_path / "a.db", shape(16), {tiled(1): 1, tiled(2): 2})
    store(b := tmp_path / "b.db", shape(16), {tiled(1): 30, tiled(2): 20}, run=replace(new_run(), label="later"))
    cli("merge", db, b, a)
    assert Database(db).lookup("gemm", shape(16), "H100").time_us == 20
    assert {row["label"] for row in query(db, "SELECT label FROM timings")} == {None, "later"}


def test_another_op_of_the_same_name_stops_the_whole_merge(tmp_path, db):
    store(db, shape(16), {VENDOR: 1})
    store(a := tmp_path / "a.db", shape(32), {VENDOR: 1})
    store(b := tmp_path / "b.db", shape(8), {VENDOR: 1}, spec=replace(GEMM, trait_defaults={"bias": True}))
    before = db.read_bytes()
    with pytest.raises(DatabaseError, match="trait default"):
        merge(db, [a, b])
    assert db.read_bytes() == before
    with pytest.raises(DatabaseError, match=r"new\.db holds an op gemm"):
        merge(tmp_path / "new.db", [a, b])


def test_every_cut_of_an_export_is_refused(tmp_path, db):
    store(db, shape(16), {VENDOR: 1, tiled(1): 2})
    whole = export(tmp_path / "a.jsonl", db=db).path.read_bytes()
    for end in [*range(0, len(whole) - 1, 37), *(n + 1 for n, byte in enumerate(whole[:-1]) if byte == ord("\n"))]:
        (tmp_path / "cut.jsonl").write_bytes(whole[:end])
        with pytest.raises(UsageError, match=r"cut\.jsonl"):
            merge(tmp_path / "new.db", [tmp_path / "cut.jsonl"])
    assert not (tmp_path / "new.db").exists()


def test_an_export_of_format_1_is_read(tmp_path, db):
    merge(db, [TESTS / "format-1.jsonl"])
    assert export(tmp_path / "again.jsonl", db=db).path.read_text() == (TESTS / "format-1.jsonl").read_text()
    assert Database(db).lookup("gemm", shape(16), "H100").time_us == 2


@pytest.mark.parametrize("exists", [False, True])
def test_a_kill_in_the_middle_of_a_merge_changes_nothing(tmp_path, db, exists):
    scatter(random.Random(0), [tmp_path / "in.db"])
    if exists:
        store(db, shape(16), {VENDOR: 1})
    before = exists and digest_of(db)
    program = """if True:
        import itertools, os, pathlib, sys
        from tunedb.sharing.importing import merge
        from tunedb.store import bulk
        bulk.SPILL_PAGES, put, calls = 1, bulk.BulkWriter._put, itertools.count()
        bulk.BulkWriter._put = lambda *args: os.kill(os.getpid(), 9) if next(calls) == 5 else put(*args)
        merge(pathlib.Path(sys.argv[1]), [pathlib.Path(sys.argv[2])])
    """
    run("-c", program, db, tmp_path / "in.db", expect=-9)
    assert (db.exists() and digest_of(db)) == before


def test_a_serving_database_is_small_and_interpolates_as_well(tmp_path, db):
    db.write_bytes(lzma.decompress((TESTS.parent / "tools/sweeps/h100-between.db.xz").read_bytes()))
    small = export(tmp_path / "serving.db", db=db)
    assert small.measurements < len(query(db, "SELECT 1 FROM measurements")) / 3
    [full], [thin] = (evaluate(Catalog(path), truth=Catalog(db)) for path in (db, small.path))
    assert thin["interpolated"]["geomean"] < 1.005 * full["interpolated"]["geomean"]
    assert cli_json("diff", db, small.path) == []

    before = db.read_bytes()
    assert cli_json("prune", "--losing", "--dry-run", "--db", db)["kept"] == small.measurements
    assert db.read_bytes() == before
    cli("prune", "--losing", "--db", db)
    assert digest_of(db) == small.digest
    assert db.stat().st_size < len(before) / 2


def test_a_problem_that_several_short_searches_tuned_is_thinned_like_any_other(tmp_path, db):
    for first in (1, 11, 21):
        screens = {tiled(block): {"stage": "screen", "time_us": block} for block in range(first, first + 10)}
        store(db, shape(16), screens | {VENDOR: 100})
    kept = query(export(tmp_path / "serving.db", db=db).path, "SELECT time_us FROM measurements ORDER BY 1")
    assert [row["time_us"] for row in kept] == [*range(1, 8), 100]


def test_prune_drops_replaced_rows_and_on_request_stale_ones(db):
    op, candidate = toy_ops.limited, Candidate.of("tuned", {"ms": 0.02})
    for n, changes in ((8, {}), (8, {}), (16, {"torch": "1.0"}), (32, {"gpu": "CPU elsewhere", "torch": "1.0"})):
        store_for(op, db, {"n": n}, {candidate: 1}, **changes)
    store(db, {"n": 64}, {candidate: 1}, spec=op.spec, sources={"tuned": "edited since"})
    assert prune(db, (), stale=False, losing=False, dry_run=False)["replaced"] == 1
    assert prune(db, (), stale=True, losing=False, dry_run=False)["stale"] == 2
    assert query(db, "SELECT json_extract(sizes, '$.n') AS n FROM problems ORDER BY n") == [{"n": 8}, {"n": 32}]
    assert len(query(db, "SELECT * FROM runs")) == 2


def test_filters_and_refusals_of_export(tmp_path, db):
    for target in TARGETS:
        store(db, shape(16), {VENDOR: 1}, target=target)
    store(db, shape(16), {VENDOR: 1}, spec=replace(GEMM, name="other"))
    out = tmp_path / "out.db"
    cli("export", out, "--db", db, "--gpu", "H200")
    assert [(row["op"], row["gpu"]) for row in cli_json("list", "--db", out)] == [("gemm", "H200")]
    cli("export", out, "--db", db, "--op", "other")
    before = out.read_bytes()
    for words, message in [
        ([out, "--op", "other", "--gpu", "H200"], "no rows are of that op and GPU"),
        ([db], "one of this command's own inputs"),
        ([tmp_path / "out.txt"], "give --format"),
        ([tmp_path / "no/out.db"], "folder that exists"),
        ([tmp_path / "folder", "--format", "vllm"], "there are none"),
    ]:
        assert message in cli("export", *words, "--db", db, expect=2).stderr
    assert (out.read_bytes(), {path.name for path in tmp_path.iterdir()}) == (before, {db.name, out.name})
    assert [row["op"] for row in query(out, "SELECT op FROM winners")] == ["other"]


@pytest.mark.parametrize("suffix", ["db", "jsonl", "csv"])
def test_an_export_names_no_host_user_or_home(tmp_path, db, monkeypatch, suffix):
    monkeypatch.setattr(socket, "gethostname", lambda: "node17.example")
    monkeypatch.setattr(getpass, "getuser", lambda: "someone")
    secrets = ["node17", "someone@node17", "/scratch/someone/x", str(Path.home() / "runs"), "/home/another"]
    store(db, shape(16), {VENDOR: 1, tiled(1): {"failure": "error"}})
    query(db, "UPDATE runs SET label = ?", "nightly " + " ".join(secrets))  # as an earlier release stored them
    query(db, "UPDATE measurements SET reason = ? WHERE failure NOT NULL", " ".join(secrets))
    content = export(tmp_path / f"out.{suffix}", db=db).path.read_bytes()
    assert b"nightly HOST USER@HOST /scratch/USER/x ~/runs ~" in content
    assert not any(secret.encode() in content for secret in secrets)


def test_a_user_or_host_whose_name_is_a_word_leaves_that_word_in_labels(tmp_path, db, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "gpu")
    monkeypatch.setattr(getpass, "getuser", lambda: "root")
    monkeypatch.setenv("HOME", "/root")
    store(db, shape(16), {VENDOR: 1}, run=replace(new_run(), label="root cause, gpu square/root; root@gpu:/root/x"))
    assert "root cause, gpu square/root; USER@HOST:~/x" in export(tmp_path / "out.jsonl", db=db).path.read_text()


def test_csv_cells_are_never_formulas(tmp_path, db):
    store(
        db,
        shape(16),
        {Candidate.of("=1+1", {"@a": 1}): 2.5},
        spec=replace(GEMM, name="-op"),
        target=replace(H100, gpu="+x"),
    )
    [row] = csv.DictReader(export(tmp_path / "out.csv", db=db).path.read_text().splitlines())
    assert [row[name] for name in ("op", "gpu", "backend", "config", "time_us")] == [
        "'-op",
        "'+x",
        "'=1+1",
        "'@a=1",
        "2.5",
    ]


def test_diff_shows_each_kind_of_change_and_fails_on_a_regression(tmp_path):
    a, b = tmp_path / "a.db", tmp_path / "b.db"
    noisy = {"time_us": 11, "spread_us": 4}
    later = {1: {tiled(1): 10.2}, 2: {tiled(2): 10}, 3: {tiled(1): 5}, 4: {tiled(1): noisy}, 5: {tiled(1): 12}}
    for m, times in later.items():
        store(a, shape(m), {VENDOR: 20, tiled(1): 10})
        store(b, shape(m), {VENDOR: 24, **times})
    store(b, shape(6), {VENDOR: 1})
    found = {row["shape"]["M"]: row for row in cli_json("diff", a, export(tmp_path / "b.jsonl", db=b).path)}
    assert {m: row["change"] for m, row in found.items()} == {2: "winner", 3: "faster", 5: "slower", 6: "added"}
    assert (found[5]["ratio"], found[5]["default_ratio"]) == (1.2, 1.2)
    assert "BLOCK=1 -> tiled BLOCK=2" in cli("diff", a, b, "--fail-on-regression", expect=1).stdout
    cli("diff", a, b, "--fail-on-regression", "--threshold", 25)
    assert "removed" in cli("diff", b, a, "--fail-on-regression", "--threshold", 200, expect=1).stdout


def test_verify_judges_each_winner_and_writes_nothing(db):
    def tuned(**config):
        return Candidate.of("tuned", config)

    store_for(toy_ops.faulty, db, {"n": 8}, {tuned(ms=2): 0.1}, torch="1.0")
    store_for(toy_ops.faulty, db, {"n": 16}, {tuned(fault="slightly off"): 1})
    store_for(toy_ops.faulty, db, {"n": 32}, {tuned(fault="not in the space"): 1})
    store_for(toy_ops.lengthy, db, {"n": 8}, {tuned(ms=31): 31_000})
    store(db, shape(16), {VENDOR: 1})
    before = db.read_bytes()
    done = cli("verify", "--db", db, "--import", "toy_ops", "--device", "cpu", "--json", expect=1)
    rows = json.loads(done.stdout)
    assert [row["status"] for row in rows] == ["drifted", "failed", "illegal", "slower than the default"]
    assert rows[0]["stale"] == ["torch"]
    assert rows[0]["time_us"] >= 2000
    assert "skipping 1 problems tuned on H100 SXM" in done.stderr
    assert db.read_bytes() == before


@pytest.mark.gpu
def test_verify_passes_a_good_winner_on_the_gpu(db):
    knobs = {"BLOCK_M": 16, "BLOCK_N": 32, "BLOCK_K": 128, "SPLIT_K": 1, "num_warps": 4, "num_stages": 6}
    store_for(linear, db, shape(16, 4096, 4096), {Candidate.of("triton_split_k", knobs): 1}, device="cuda")
    [row] = cli_json("verify", "--db", db, "--threshold", 50)
    assert (row["status"], row["stale"]) == ("drifted", [])
    assert row["drift"] == row["time_us"]
