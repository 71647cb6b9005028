"""Rows of alike traits, and of a sibling GPU."""

from dataclasses import replace

import pytest
from helpers import GEMM, H100, TESTS, VENDOR, cli, cli_json, query, shape, store, tiled

from tunedb import Database
from tunedb.core import registry
from tunedb.core.records import BackendSpec, Candidate, OpSpec
from tunedb.lookup.borrowing import trait_difference
from tunedb.lookup.catalog import Catalog
from tunedb.predict.timings import Difference
from tunedb.sharing.exporting import digest_of, export
from tunedb.sharing.importing import merge

pytestmark = pytest.mark.sqlite

ALIKE = replace(GEMM, alike={"dtype": ["bfloat16", "float16"], "bias": [False, True]})
SIBLING = replace(H100, gpu="H200")


def fill(db, times=None, sizes=(16, 32, 64, 128), target=H100, **traits):
    for m in sizes:
        store(db, shape(m, **traits), times or {tiled(16): 7, VENDOR: 10}, spec=ALIKE, target=target)


def fill_plain_linear(db, time):
    op = registry.load("linear")
    ours = next(c for c in op.candidates(op.spec.problem(shape(32)), H100) if c.backend == "triton")
    for m in (16, 32, 64, 128):
        store(db, shape(m), {ours: time, Candidate("cublas"): 10}, spec=op.spec)


def ask(db, where, gpu="H100"):
    choice = Database(db).lookup("gemm", where, gpu)
    return choice.config, choice.match, choice.stale


@pytest.mark.parametrize("traits", [{"dtype": "float16"}, {"bias": True}, {"dtype": "float16", "bias": True}])
def test_borrowed_rows_are_labelled_and_are_never_an_exact_match(db, traits):
    fill(db)
    assert ask(db, shape(32, **traits)) == ({"BLOCK": 16}, "nearest", ["traits"])
    assert Database(db).lookup("gemm", shape(32, **traits), "H100").time_us is None


def test_a_fusions_gain_is_not_lent_to_the_plain_op(db):
    fill(db, bias=True)
    assert ask(db, shape(32)) == ({}, "default", [])


def test_traits_with_enough_rows_of_their_own_borrow_none(db):
    fill(db)
    fill(db, {tiled(16): 12, VENDOR: 10}, (16, 64), dtype="float16")
    assert ask(db, shape(32, dtype="float16")) == ({}, "nearest", [])


def test_a_few_rows_of_ones_own_outweigh_many_borrowed_ones(db):
    fill(db, sizes=(8, 16, 32, 64, 128, 256))
    fill(db, {tiled(16): 13, VENDOR: 10}, (16, 64), dtype="float16")
    assert ask(db, shape(32, dtype="float16")) == ({}, "nearest", ["traits"])


def test_variants_lend_to_each_other_unless_the_vendor_may_fuse_one():
    spec = replace(GEMM, alike={"activation": [None, "relu", "gelu"]}, trait_defaults={"activation": None})
    relu, gelu = (("activation", "relu"),), (("activation", "gelu"),)
    assert trait_difference(spec, gelu, relu) == Difference(other_variant=1)
    fusing = replace(spec, backends={**spec.backends, "fused": BackendSpec(vendor=True)})
    assert [trait_difference(fusing, theirs, relu) for theirs in (gelu, ())] == [None, Difference(plainer=1)]


def test_head_sizes_that_are_padded_alike_lend_to_each_other():
    spec = registry.spec("attention")
    found = [trait_difference(spec, (("D", size),), (("D", 88),)) for size in (128, 64)]
    assert found == [Difference(other_variant=1), None]


@pytest.mark.parametrize(
    ("traits", "time", "backend"),
    [
        ({"bias": True, "activation": "relu"}, 12, "cublaslt"),
        ({"bias": True, "activation": "relu"}, 6, "triton"),
        ({"bias": True, "activation": "gelu"}, 12, "cublas"),
        ({"dtype": "float16"}, 12, "cublas"),
    ],
)
def test_a_vendors_fusion_takes_the_place_of_the_default_that_plain_rows_choose(db, traits, time, backend):
    fill_plain_linear(db, time)
    assert Database(db).lookup("linear", shape(32, **traits), "H100").backend == backend


def test_a_vendors_fusion_is_explained_without_an_import_and_can_be_banned(db):
    fill_plain_linear(db, 12)
    explain = ["explain", "linear", "--shape", "M=32,N=64,K=64,dtype=bf16,bias=true,activation=relu", "--gpu", "H100"]
    chosen = cli_json(*explain, "--db", db, cold=True)
    assert [chosen[key] for key in ("backend", "match", "check")] == ["cublaslt", "nearest", "unchecked"]
    cli("ban", "linear", "--backend", "cublaslt", "--db", db)
    assert cli_json(*explain, "--db", db)["backend"] == "cublas"


@pytest.mark.parametrize(
    ("theirs", "ours", "lends"),
    [
        ("bfloat16", "float16", True),
        ("3xbfloat16+float32", "3xfloat16+float32", True),
        ("bfloat16", "2xfloat16+bfloat16", True),
        ("float8_e4m3fn+bool", "int8+bool", True),
        ("bfloat16", "float32", False),
        ("3xbfloat16+float32", "2xfloat16+2xfloat32", False),
        ("any", "float16", False),
        ("forward", "backward", False),
    ],
)
def test_a_kernel_borrows_between_dtypes_of_one_width(theirs, ours, lends):
    spec = OpSpec("add.0123abcd", {"n": "exact"}, {"dtype": []})
    assert (trait_difference(spec, (("dtype", theirs),), (("dtype", ours),)) is not None) == lends


@pytest.mark.parametrize(("time", "config"), [(7, {"BLOCK": 16}), (9.85, {})])
def test_a_siblings_narrow_win_is_not_taken_on_trust(db, time, config):
    fill(db, {tiled(16): time, VENDOR: 10}, target=SIBLING)
    assert ask(db, shape(32), "H200") == ({"BLOCK": 16}, "exact", [])
    assert ask(db, shape(32), "H100 SXM") == (config, "exact", ["gpu"])


def test_a_sibling_fills_the_gaps_of_a_gpu_with_few_rows(db):
    fill(db, sizes=(512, 1024, 2048, 8192), target=SIBLING)
    fill(db, sizes=(1,))
    assert ask(db, shape(4096), "H100 SXM") == ({"BLOCK": 16}, "nearest", ["gpu"])


@pytest.mark.parametrize("suffix", [".db", ".jsonl"])
def test_what_is_alike_survives_an_export_and_a_merge_with_an_older_file(db, tmp_path, suffix):
    fill(db)
    store(older := tmp_path / "older.db", shape(256), {tiled(16): 7, VENDOR: 10})
    assert query(older, "SELECT alike FROM ops") == [{"alike": "{}"}]
    sent = export(tmp_path / f"sent{suffix}", db=db).path
    merge(tmp_path / "other way.db", [sent, older])
    merge(older, [sent])
    assert Catalog(older).spec("gemm").alike == ALIKE.alike
    assert digest_of(older) == digest_of(tmp_path / "other way.db")


def test_the_seeds_serve_float16_and_a_fusion_that_they_lack():
    database = Database(TESTS.parent / "seeds/h100-sxm.db")
    for traits in ("dtype=fp16", "dtype=fp16,bias=true,activation=gelu", "dtype=bf16,activation=relu"):
        choice = database.lookup("linear", f"M=8,N=3072,K=3072,{traits}", "H100")
        assert (choice.backend.startswith(("triton", "gluon")), choice.match) == (True, "nearest")
        assert {*choice.stale} - {"source"} == {"traits"}  # a release checks that the seeds are of today's source
