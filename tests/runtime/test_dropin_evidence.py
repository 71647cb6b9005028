"""What counts against a kernel's config: writes beyond a view, sentinels, cancellation and earlier rejections."""

import pytest
import torch
import triton
import triton.language as tl
from dropin_helpers import failures, faulty, marks
from helpers import query
from plain_kernels import DEVICE, blocks, configs, scale, vectors

import tunedb
from tunedb.tuner.measure.judge import Expectation

pytestmark = marks

DOUBLE = {"reference": lambda named: {"y": 2 * named["x"]}}


@triton.jit
def unmasked(x, y, n, BLOCK: tl.constexpr):
    """Stores zeros past the end, unless BLOCK divides n."""
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + places, 2 * tl.load(x + places, places < n, 0.0))


@triton.jit
def summed(x, y, n, BLOCK: tl.constexpr, FAULT: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.sum(tl.load(x + places, places < n, 0.0))
    tl.atomic_add(y, 2 * total if FAULT == "doubled" else total)


def rejected_blocks(db):
    rows = query(db, "SELECT json_extract(config, '$.BLOCK') AS block, failure FROM timings WHERE failure NOT NULL")
    return {row["block"]: row["failure"] for row in rows}


@pytest.mark.parametrize(("options", "fill"), [({}, 0.0), (DOUBLE, 1.0)])
def test_a_store_past_a_view_is_an_overrun_even_in_the_majority(tuning, db, options, fill):
    x, buffer = vectors(72)[0], vectors(256, fill)[1]
    tunedb.autotune(configs(64, 128, 8), ["n"], **options)(unmasked)[blocks(72)](x, buffer[:72], 72)
    assert buffer.tolist() == (2 * x).tolist() + [fill] * 184
    assert rejected_blocks(db) == {64: "overrun", 128: "overrun"}


def test_configs_that_each_store_another_way_past_a_view_are_all_refused(tuning):
    x, buffer = vectors(72)[0], vectors(256, 1.0)[1]
    with pytest.raises(tunedb.TunedbError, match="wrote outside the view y"):
        tunedb.autotune(configs(64, 32, 16), ["n"], **DOUBLE)(unmasked)[blocks(72)](x, buffer[:72], 72)
    assert buffer.tolist() == [1.0] * 256


def test_configs_that_reach_beyond_a_view_alike_do_so_on_purpose(tuning, db):
    x, y = vectors(100)
    tunedb.autotune(faulty("half", "", ""), ["n"])(scale)[blocks(100)](x, y.view(10, 10)[:, 0], 100)
    assert torch.equal(y, 2 * x)
    assert failures(db).keys() == {"half"}


def test_a_patched_kernel_is_checked_where_neither_tunedb_nor_triton_can_tune_it(tmp_path):
    (tmp_path / "data").write_text("not a folder")
    with tunedb.patch_triton():
        kernel = triton.autotune(faulty("half", ""), ["n"])(scale)
    for n in (50, 70):
        x, y = vectors(n)
        kernel[blocks(n)](x, y, n)
        assert torch.equal(y, 2 * x)


@pytest.mark.parametrize("sentinels", [[-1e9], [-1e4] * 500, [1e9, torch.finfo().min]])
def test_sentinels_do_not_widen_the_tolerance(sentinels):
    values, sentinels = torch.linspace(-1, 1, 500), torch.tensor(sentinels)
    expectation = Expectation(torch.cat([values, sentinels]), 1e-3)
    assert expectation.compare(torch.cat([values * 1.01, sentinels])).failure == "wrong"
    assert expectation.compare(torch.cat([values + 1e-5, sentinels])).failure is None


@pytest.mark.parametrize("values", [[1e6] + [0] * 9, [1] + [1e-9] * 9, [1e6 / 3**power for power in range(30)]])
def test_the_peaks_of_sparse_and_heavy_tailed_outputs_are_no_sentinels(values):
    expected = torch.tensor(values)
    assert Expectation(expected, 1e-3).compare(expected + 1e-6 * values[0]).failure is None


@pytest.mark.parametrize("options", [{}, {"reference": lambda named: {"y": named["x"].sum()[None]}}])
def test_a_sum_that_cancels_rejects_only_the_wrong_config(tuning, db, options):
    x = torch.randn(300, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    x, y = x - x.mean(), vectors(1)[1]
    tunedb.autotune(faulty("", "", "", "doubled"), ["n"], **options)(summed)[blocks(300)](x, y, 300)
    assert y.item() == pytest.approx(0, abs=1e-4)
    assert failures(db) == {"doubled": "wrong"}


def block_at(n, *sizes):
    """The grid drops the tail, unless the block divides n."""
    kernel, (x, y) = tunedb.autotune(configs(*sizes), ["n"])(scale), vectors(n)
    kernel[lambda meta: (n // meta["BLOCK"],)](x, y, n)
    assert torch.equal(y, 2 * x)
    return kernel.best_config.kwargs["BLOCK"]


@pytest.mark.parametrize("on_miss", ["nearest", "tune"])
def test_a_wrong_config_cannot_vouch_for_itself_nor_another_repeat_its_result(tuning, on_miss):
    assert block_at(80, 64, 16) == 16
    tunedb.configure(on_miss=on_miss)
    with pytest.raises(tunedb.TunedbError, match="no config to compare with"):
        block_at(208, 64)
    with pytest.raises(tunedb.TunedbError, match=r"the result that .*BLOCK=64.* was rejected for"):
        block_at(80, 64, 32)


@pytest.mark.parametrize("on_miss", ["nearest", "tune"])
def test_another_database_does_not_clear_a_config(tuning, tmp_path, on_miss):
    assert block_at(80, 64, 16) == 16
    tunedb.configure(db=tmp_path / "other.db", on_miss=on_miss)
    assert block_at(80, 64, 16) == 16
    assert (tmp_path / "other.db").exists() == (on_miss == "tune")
