"""A tiled candidate's lead holds only where its last wave is about as full as where that lead was found."""

import pytest
from helpers import H100, shape, store

from tunedb import Database
from tunedb.core import registry
from tunedb.core.records import Candidate
from tunedb.lookup.catalog import Catalog
from tunedb.tuner.warmup import _op_cases
from tunedb.workloads import workload

pytestmark = pytest.mark.sqlite

KNOBS = {"BLOCK_M": 128, "BLOCK_N": 256, "BLOCK_K": 64, "GROUP_M": 8, "num_warps": 8, "num_stages": 4}
FUSED = {"N": 8192, "K": 4096, "bias": True, "activation": "gelu"}


def fill(db, sizes, ours):
    times = {Candidate.of("triton_tma", KNOBS): ours, Candidate("cublas_triton"): 82, Candidate("cublas"): 100}
    for m in sizes:
        store(db, shape(m) | FUSED, times, spec=registry.load("linear").spec)


def backends(db, *sizes):
    return [Database(db).lookup("linear", shape(m) | FUSED, "H100").backend for m in sizes]


@pytest.mark.parametrize("tuned", [[1536], [512, 1024, 2048, 3072, 4096]], ids=["bucket", "nearest"])
def test_a_nearly_empty_last_wave_gives_way_to_an_untiled_rival(db, tuned):
    fill(db, tuned, 70)
    assert backends(db, 1536, 1500, 1063) == ["triton_tma", "triton_tma", "cublas_triton"]


def test_a_large_lead_survives_it(db):
    fill(db, [1536], 55)
    assert backends(db, 1063) == ["triton_tma"]


def test_a_warm_up_reaches_the_rival(db):
    fill(db, [1536], 70)
    lines = workload.read([{"op": "linear", "shape": shape("1025..1536") | FUSED}])
    cases = _op_cases([workload.entry_of(line, registry.spec) for line in lines], H100, catalog := Catalog(db))
    assert {next(case.offers(H100, catalog)).candidate.backend for case in cases} == {"triton_tma", "cublas_triton"}
