"""What users stored with a release. Exports, replay folders and saved models are tested beside their code."""

import lzma
from dataclasses import replace

import pytest
from helpers import GEMM, H100, TESTS, cli_json, shape, store, tiled

import tunedb
from tunedb import Database
from tunedb.core import registry
from tunedb.core.records import BackendSpec, Candidate
from tunedb.core.shapes import problem_of
from tunedb.lookup import overrides
from tunedb.sharing.exporting import digest_of, export
from tunedb.sharing.importing import merge
from tunedb.store.writer import Writer
from tunedb.workloads import workload


@pytest.mark.sqlite
@pytest.mark.parametrize("is_written_to", [False, True])
def test_a_database_of_format_1_opens_whole(db, tmp_path, is_written_to):
    """The file holds the rows of `format-1.jsonl`."""
    old = tmp_path / "old.db"
    old.write_bytes(lzma.decompress((TESTS / "format-1.db.xz").read_bytes()))
    if is_written_to:
        with Writer(old):
            pass
    choice = Database(old).lookup("gemm", shape(16), "H100")
    assert (choice.backend, choice.config, choice.time_us) == ("tiled", tiled(16).config, 2)
    merge(db, [TESTS / "format-1.jsonl"])
    expected = export(tmp_path / "new.jsonl", db=db).path.read_text()
    assert export(tmp_path / "old.jsonl", db=old).path.read_text() == expected


@pytest.mark.sqlite
@pytest.mark.parametrize("is_written_to", [False, True])
def test_a_database_of_format_2_opens_whole(db, is_written_to):
    """It has a quick search after a full one at M=16, a ban at 64, and a pin at 200."""
    db.write_bytes(content := lzma.decompress((TESTS / "format-2.db.xz").read_bytes()))
    if is_written_to:
        with Writer(db):
            pass
    assert digest_of(db) == "sha256:173facdcbd1e9f01dda3e365e4e8e756417527dea60ebdd17688a78c2c8cbaf1"
    choices = [Database(db).lookup("gemm", shape(m), "H100") for m in (16, 40, 64, 200, 256)]
    assert [choice.config.get("BLOCK") for choice in choices] == [16, 16, 16, None, 32]
    assert [run.uid for run in tunedb.runs(db)] == ["run-2", "run-1"]
    assert (db.read_bytes() != content) == is_written_to


@pytest.mark.sqlite
def test_a_database_of_format_3_and_its_export_open_whole(db, tmp_path):
    """They have a reverted run, one that follows a wrong clock, a pin of a range, and a ban that was lifted."""
    old, text = tmp_path / "old.db", TESTS / "format-1-reverts.jsonl"
    old.write_bytes(lzma.decompress((TESTS / "format-3.db.xz").read_bytes()))
    merge(db, [text])
    for path in (old, db):
        assert export(tmp_path / "again.jsonl", db=path).path.read_text() == text.read_text()
        choices = [Database(path).lookup("gemm", shape(m), "H100") for m in (16, 64, 100, 200)]
        assert [choice.config.get("BLOCK") for choice in choices] == [32, 16, None, None]


def test_a_workload_of_format_1_opens_whole():
    entries = [workload.entry_of(line, lambda _: GEMM) for line in workload.read(TESTS / "workload-1.jsonl")]
    counts = {problem: entry.count for entry in entries for problem in entry.every_problem()}
    ranged = {problem_of(GEMM, shape(m, n, dtype="float16", bias=True)): 32 for m in (1, 2) for n in (64, 128)}
    assert counts == {problem_of(GEMM, shape(16)): 3, **ranged, problem_of(GEMM, shape(1, 256)): 1}


@pytest.mark.parametrize("override", [None, overrides.pin, overrides.ban])
def test_rows_pins_and_bans_of_a_back_end_that_is_gone_are_passed_over(db, monkeypatch, override):
    op, sizes = registry.load("decode_attention"), "B=1,Hq=32,Hkv=8,S=1024,D=128,dtype=bfloat16"
    gone = Candidate.of("triton_vector", {"BLOCK_S": 32, "SPLITS": 0, "num_warps": 8, "num_stages": 1})
    kept = op.candidates(problem_of(op.spec, sizes), H100)[1]
    released = replace(op.spec, backends={**op.spec.backends, gone.backend: BackendSpec()})
    store(db, sizes, {gone: 1.0, kept: 2.0}, spec=released, sources={kept.backend: op.source(kept.backend)})
    if override:
        with monkeypatch.context() as patch:
            patch.delitem(registry.declared, op.name)
            override(op.name, sizes, gone.backend, gpu="H100", db=db)
    for spec in (released, op.spec):  # the second, once today's code has tuned into the file
        with Writer(db) as writer:
            writer.declare(spec)
        choice = Database(db).lookup(op.name, sizes, "H100")
        assert (choice.backend, choice.config, choice.match) == (kept.backend, kept.config, "exact")
    assert [found["status"] for found in cli_json("doctor", "--db", db) if "problem on" in found["detail"]] == ["ok"]
