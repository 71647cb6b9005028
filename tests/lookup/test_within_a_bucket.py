"""A bucket's winner is evidence for the other sizes of its bucket, and serves unjudged only between two of its wins."""

from dataclasses import replace

import pytest
from helpers import GEMM, H100, TESTS, VENDOR, new_run, shape, store, tiled

from tunedb import Database
from tunedb.core import registry
from tunedb.core.records import BackendSpec, Batch, Candidate, Measurement
from tunedb.core.shapes import problem_of
from tunedb.lookup.buckets import stand_ins
from tunedb.lookup.catalog import Catalog
from tunedb.store.writer import Writer
from tunedb.tuner.warmup import _op_cases
from tunedb.workloads import workload

pytestmark = pytest.mark.sqlite

SEED = TESTS.parent / "seeds/h100-sxm.db"
KNOBS = {"BLOCK_M": 128, "BLOCK_N": 256, "BLOCK_K": 64, "GROUP_M": 8, "num_warps": 8, "num_stages": 4}
FUSED = {"N": 8192, "K": 4096, "bias": True, "activation": "gelu"}


def fill(db, sizes, ours):
    times = {Candidate.of("triton_tma", KNOBS): ours, Candidate("cublas_triton"): 82, Candidate("cublas"): 100}
    for m in sizes:
        store(db, shape(m) | FUSED, times, spec=registry.load("linear").spec)


def backends(db, *sizes):
    return [Database(db).lookup("linear", shape(m) | FUSED, "H100").backend for m in sizes]


def first(db, m, **options):
    offer = next(Catalog(db).offers(problem_of(GEMM, shape(m)), H100, **options))
    return offer.candidate, offer.match


@pytest.mark.parametrize("tuned", [[1536], [512, 1024, 2048, 3072, 4096]], ids=["bucket", "nearest"])
def test_a_nearly_empty_last_wave_gives_way_to_an_untiled_rival(db, tuned):
    fill(db, tuned, 70)
    assert backends(db, 1536, 1500, 1063) == ["triton_tma", "triton_tma", "cublas_triton"]


def test_a_large_lead_survives_it(db):
    fill(db, [1536], 50)
    assert backends(db, 1063) == ["triton_tma"]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_descriptors_do_not_serve_a_last_tile_of_two_rows_on_a_narrow_lead(dtype):
    choices = [Database(SEED).lookup("linear", shape(m, 3072, 2048, dtype), "H100") for m in (130, 192)]
    assert choices[0].backend != "triton_tma"
    if dtype == "bfloat16":
        assert [(choice.backend, choice.match) for choice in choices] == [("cublas", "bucket"), ("triton_tma", "exact")]


@pytest.mark.parametrize("interpolate", [True, False])
def test_a_narrow_win_at_the_top_alone_is_not_trusted_below_and_that_is_no_miss(db, interpolate):
    store(db, shape(128), {tiled(64): 9.85, VENDOR: 10})
    assert [first(db, m, interpolate=interpolate) for m in (128, 70)] == [(tiled(64), "exact"), (VENDOR, "bucket")]


@pytest.mark.parametrize(("at_80", "between"), [({tiled(64): 9.85}, tiled(64)), ({tiled(64): 10.5}, VENDOR)])
def test_a_win_on_both_sides_is_trusted_between_them_only(db, at_80, between):
    store(db, shape(128), {tiled(64): 9.85, VENDOR: 10})
    store(db, shape(80), at_80 | {VENDOR: 10})
    assert [first(db, m) for m in (100, 70)] == [(between, "bucket"), (VENDOR, "bucket")]


def test_a_tie_on_one_side_counts_as_a_win(db):
    store(db, shape(128), {tiled(64): 9.85, VENDOR: 10})
    store(db, shape(65), {tiled(64): 10.02, VENDOR: 10})
    assert first(db, 100) == (tiled(64), "bucket")


@pytest.mark.parametrize(("roams", "chosen"), [(True, tiled(16)), (False, VENDOR)])
def test_another_buckets_candidate_serves_only_if_its_back_end_allows_that(db, roams, chosen):
    spec = replace(GEMM, backends={**GEMM.backends, "tiled": BackendSpec(tiles={"M": "BLOCK"}, interpolate=roams)})
    for m in (16, 32, 64, 256):
        store(db, shape(m), {tiled(16): 5, VENDOR: 10}, spec=spec)
    store(db, shape(128), {tiled(128): 12, VENDOR: 10}, spec=spec)
    assert first(db, 66) == (chosen, "bucket")


def test_a_size_and_its_stand_in_have_the_same_tiles():
    spec = registry.spec("linear")
    for m in range(1, 8193):
        asked, *fixed = stand_ins(spec, (m, 1000, 1001))
        assert fixed == [1000, 1001]
        for tile in (16, 32, 64, 128, 256):
            if 32 * tile > m:
                assert (-(-asked // tile), asked % tile == 0) == (-(-m // tile), m % tile == 0)


def test_a_warm_up_reaches_every_choice_of_a_range():
    catalog, weight = Catalog(SEED), {"N": 2048, "K": 2048}
    lines = workload.read([{"op": "linear", "shape": shape("1..1100") | weight}])
    cases = _op_cases([workload.entry_of(line, registry.spec) for line in lines], H100, catalog)
    problems = (problem_of(registry.spec("linear"), shape(m) | weight) for m in range(1, 1101))
    served = {next(catalog.offers(problem, H100)).candidate for problem in problems}
    assert {next(case.offers(H100, catalog)).candidate for case in cases} == served


def test_a_bottom_speaks_for_its_own_bucket_alone_and_is_held_out_with_its_top(db):
    store(db, shape(128), {tiled(64): 7, VENDOR: 10})
    run = new_run()
    rows = [Measurement(c, "source", run, "final", us, samples=6) for c, us in {tiled(64): 14, VENDOR: 10}.items()]
    with Writer(db) as writer:
        writer.add_all([Batch(problem_of(GEMM, shape(65)), H100, run, rows, default=VENDOR, is_bottom=True)])
    store(db, shape(32), {tiled(64): 7, VENDOR: 10})
    ladder = Catalog(db).ladder(top := problem_of(GEMM, shape(128)), H100)
    assert first(db, 66) == (VENDOR, "bucket")
    assert [tuning.sizes[0] for tuning in next(ladder.offers(problem_of(GEMM, shape(64)))).basis] == [32, 128]
    assert [tuning.sizes[0] for tuning in next(ladder.offers(top, hold_out=True)).basis] == [32]
