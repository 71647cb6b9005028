"""What a pin or a ban covers, and how it and its removal travel."""

import shutil
from dataclasses import replace

import pytest
from helpers import H100, VENDOR, cli, cli_json, query, shape, store, tiled

from tunedb import Database, UsageError
from tunedb.lookup import overrides
from tunedb.sharing.exporting import digest_of, export
from tunedb.sharing.importing import merge

pytestmark = pytest.mark.sqlite


@pytest.fixture
def tuned(db):
    for m in (16, 1024):
        store(db, shape(m), {VENDOR: 90, tiled(16): 10, tiled(32): 30})
    return db


def blocks(paths, *sizes, gpu="H100", **traits):
    with Database(paths) as database:
        return [database.lookup("gemm", shape(m, **traits), gpu).config.get("BLOCK") for m in sizes]


def pinned(path, *sizes):
    with Database(path) as database:
        return [m for m in sizes if database.lookup("gemm", shape(m), "H100").match == "pinned"]


def test_a_ban_covers_its_bucket_and_its_row_serves_no_other_size(tuned):
    sizes = 8, 9, 15, 16, 17, 32
    assert blocks(tuned, *sizes) == [16] * 6
    overrides.ban("gemm", shape(12), gpu="H100", db=tuned)
    assert 16 not in blocks(tuned, *sizes)
    assert blocks(tuned, 16, 1000, 1024, 2048) == [32, 16, 16, 16]


def test_a_banned_row_is_not_lent_to_another_gpu(tuned):
    store(tuned, shape(16, dtype="float16"), {VENDOR: 1}, target=replace(H100, gpu="H200"))
    assert blocks(tuned, 16, gpu="H200") == [16]
    overrides.ban("gemm", shape(16), gpu="H100", db=tuned)
    assert blocks(tuned, 16, gpu="H200") == [32]


def test_a_ban_of_the_vendor_on_one_shape_leaves_it_to_the_sizes_that_were_not_tuned(db):
    store(db, shape(16), {VENDOR: 1, tiled(16): 10})
    overrides.ban("gemm", shape(16), gpu="H100", db=db)
    assert blocks(db, 15, 16, 4096) == [16, 16, None]


def test_a_ban_of_a_range_takes_the_choice_of_each_tuned_problem_in_it(db):
    for m, best in ((4, 1), (16, 2), (256, 2)):
        store(db, shape(m), {VENDOR: 90, tiled(best): 10, tiled(64): 20})
    words = ["ban", "gemm", "--shape", "M=1..100,N=64,K=64,dtype=bf16", "--gpu", "H100", "--db", db]
    assert [(ban["shape"]["M"], ban["config"]["BLOCK"]) for ban in cli_json(*words)] == [("1..100", 1), ("1..100", 2)]
    assert blocks(db, 4, 16, 256) == [64, 64, 2]
    assert "removed gemm M=1..100,N=64" in cli(*words, "--remove").stdout
    assert blocks(db, 4, 16, 256) == [1, 2, 2]


@pytest.mark.parametrize(
    ("m", "covered"), [(12, [9, 12, 16]), ("12..17", [12, 16, 17]), ("12..12", [12]), (range(1, 9), [8])]
)
def test_a_pin_covers_its_bucket_or_its_range_and_survives_an_export(tuned, tmp_path, m, covered):
    overrides.pin("gemm", shape(m), "tiled", "BLOCK=32", "H100", tuned)
    merge(copy := tmp_path / "copy.db", [export(tmp_path / "rows.jsonl", db=tuned).path])
    assert pinned(copy, 8, 9, 12, 16, 17, 18) == covered
    assert digest_of(copy) == digest_of(tuned)
    assert Database(copy).lookup("gemm", shape(covered[0], bias=True), "H100").match != "pinned"


def test_the_pin_of_the_very_size_serves_then_the_narrowest_then_the_latest(tuned):
    overrides.pin("gemm", shape(9), "vendor", gpu="H100", db=tuned)
    overrides.pin("gemm", shape(16), "tiled", "BLOCK=32", "H100", tuned)
    overrides.pin("gemm", shape("1..64"), "tiled", "BLOCK=16", "H100", tuned)
    assert blocks(tuned, 8, 9, 12, 16, 17) == [16, None, 32, 32, 16]
    overrides.lift("pin", "gemm", shape(16), None, "", None, tuned)
    assert blocks(tuned, 9, 16) == [None, None]
    overrides.lift("pin", "gemm", shape(12), None, "", None, tuned)
    assert blocks(tuned, 9, 16) == [16, 16]


@pytest.mark.parametrize("clock", ["right", "ahead"])
def test_a_removal_and_a_new_pin_travel_and_the_old_word_does_not_come_back(tuned, tmp_path, clock):
    overrides.ban("gemm", shape(16), "tiled", "BLOCK=16", db=tuned)
    overrides.pin("gemm", shape(1024), "vendor", gpu="H100", db=tuned)
    if clock == "ahead":
        query(tuned, "UPDATE overrides SET stamp = '2999-01-01T00:00:00.000000+00:00'")
    old = shutil.copy(tuned, tmp_path / "old.db")
    overrides.lift("ban", "gemm", shape(12), None, "", None, tuned)
    overrides.pin("gemm", shape(1024), "tiled", "BLOCK=32", "H100", tuned)
    assert blocks([old, tuned], 16, 1024) == [16, 32]

    merge(tuned, [old])
    merge(old, [export(tmp_path / "new.jsonl", db=tuned).path])
    assert digest_of(old) == digest_of(tuned)
    assert (blocks(old, 16, 1024), overrides.listing("ban", None, old)) == ([16, 32], [])
    overrides.ban("gemm", shape(16), "tiled", "BLOCK=16", db=old)
    merge(tuned, [old])
    assert blocks(tuned, 16) == [32]


@pytest.mark.parametrize(("m", "message"), [("64..1", "empty range"), ("1..", "not a size"), ("0..4", "not a size")])
def test_a_bad_range_is_refused(tuned, m, message):
    with pytest.raises(UsageError, match=message):
        overrides.ban("gemm", shape(m), "tiled", db=tuned)
