"""Predicting from how a back end's programs fill the GPU, and from neighbours that do not repeat each other."""

import lzma
from dataclasses import replace
from math import ceil

import numpy as np
import pytest
from helpers import GEMM, H100, TESTS, VENDOR, shape, store, tiled

from tunedb.core.records import BackendSpec, Candidate, OpSpec
from tunedb.lookup.buckets import stretch
from tunedb.lookup.catalog import Catalog
from tunedb.predict.features import Features, Fit
from tunedb.predict.neighbours import Neighbourhood
from tunedb.report.regret import Judge

GRID = BackendSpec(steps={"S": "BLOCK"}, splits={"S": "SPLITS"}, smallest={"B": 1, "S": 64})
DECODE = OpSpec("decode", {"B": "pow2", "S": "pow2"}, {}, backends={"split": GRID})


def split(count):
    return Candidate.of("split", {"BLOCK": 64, "SPLITS": count, "num_stages": 3})


@pytest.mark.parametrize(("count", "keys", "programs"), [(4, 4096, 48), (0, 4096, 264), (0, 128, 24)])
def test_a_fixed_tile_counts_towards_the_programs_and_a_split_of_0_fills_a_wave(count, keys, programs):

    features = Features(DECODE, [])
    tilings = np.array([features.of_config(split(count), 100_000).tiling], float)
    fit = Fit(*features.fit(tilings, np.array([[12, keys, 132, 232_448]], float)))
    assert np.exp(fit.programs[0]) * 132 == pytest.approx(programs)


def test_a_size_with_a_fixed_tile_is_predicted_for_itself_and_not_for_its_bucket():
    assert [stretch(DECODE, "B", size) for size in (11, 100)] == [range(11, 12), range(97, 101)]
    assert stretch(DECODE, "S", 700) == range(513, 1025)


@pytest.mark.parametrize(("batch", "count"), [(22, 6), (44, 3), (26, 5)])
def test_a_split_count_is_chosen_for_the_calls_own_batch(db, batch, count):
    for tuned in (8, 16, 64, 128):
        times = {split(n): ceil(tuned * n / 132) * (ceil(240 / n) + 4) for n in range(1, 7)}
        rows = {candidate: {"time_us": time, "shared_bytes": 200_000} for candidate, time in times.items()}
        store(db, {"B": tuned, "S": 16384}, rows, spec=DECODE)
    assert Catalog(db).lookup("decode", {"B": batch, "S": 16384}, H100.gpu).config["SPLITS"] == count


def test_the_buckets_of_one_weight_do_not_crowd_out_other_weights(db):
    shapes = [*(shape(m, 4096, 4096) for m in (1, 2, 4)), shape(1, 6144, 4096), shape(1, 4096, 8192)]
    for where in shapes:
        store(db, where, {tiled(16): 8, VENDOR: 10})
    spec = replace(GEMM, backends={"tiled": BackendSpec(tiles={"M": "BLOCK"}, smallest={"M": 16})})
    points = Neighbourhood(spec, Catalog(db).tunings("gemm"))
    assert {tuning.sizes[1:] for tuning in points.nearest((1, 4608, 4608), 3)} == {(4096, 4096)}
    assert len({tuning.sizes[1:] for tuning in points.around((1, 4608, 4608), 3)}) == 3


def test_products_of_few_rows_hardly_ever_lose_to_cublas(db):
    db.write_bytes(lzma.decompress((TESTS.parent / "tools/sweeps/h100-few-rows.db.xz").read_bytes()))
    seed, truths = Catalog(TESTS.parent / "seeds/h100-sxm.db"), Catalog(db).tunings("linear")
    assert len(truths) == 260
    timed = [t for t in truths if next(seed.legal_offers(t.problem, t.target)).candidate.backend != "gluon_few_rows"]
    found = [Judge(seed.ladder(truth.problem, truth.target)).regrets(truth) for truth in timed]
    assert len(found) > 130  # the sweep has no times of that back end
    assert sum(row.vendor / row.interpolated < 0.96 for row in found) <= 4
    assert min(row.vendor / row.interpolated for row in found) > 0.93
