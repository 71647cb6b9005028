"""What a job says that it saved."""

import pytest
from helpers import GEMM, H100, VENDOR, shape, store, tiled

from tunedb.lookup.catalog import Catalog
from tunedb.lookup.offers import Offer
from tunedb.tuner.search.prospects import Prospect


def test_a_saving_is_a_share_of_the_measured_time_however_low_the_estimate_was(db):
    store(db, shape(16), {VENDOR: 500, tiled(1): 200})
    with Catalog(db) as catalog:
        [tuning] = catalog.tunings(GEMM.name)
        saving = Prospect(1000, Offer(VENDOR, "default"), 100, 0.2).reported(tuning.problem, H100, tuning)
    assert (saving.time_us, saving.expected_s, saving.found_s) == pytest.approx((500, 0.1, 0.3))
