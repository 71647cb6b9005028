"""Hopper's kernels for many rows by packed weights. They are in Gluon, which no interpreter runs."""

import pytest
import torch
import truths
from test_kernels import DEVICE, GPU, HALF, each, random, run, seeded  # noqa: F401
from truths import assert_close

from tunedb.core.records import Candidate
from tunedb_kernels.moe.experts import expert_by_expert, uneven_routing
from tunedb_kernels.quant import packing

HOPPER = GPU and torch.cuda.get_device_capability() == (9, 0)
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not HOPPER, reason="needs Hopper")]

STREAM_K = Candidate("gluon_stream_k")
FORMS = [("int4_g128", HALF), ("int4_g32", torch.float16), ("fp8", HALF), ("fp8_block", HALF), ("int8_g64", HALF)]
# Between them: every tile, every way to share the steps, short tiles, and ragged ends of M, N and K.
SIZES = [(40, 72, 128), (100, 520, 8208), (300, 1032, 1040), (700, 7176, 2576), (50, 28680, 1040), (2350, 4104, 528)]


def weight(form, n, k):
    with torch.device(DEVICE):
        return truths.packed(form, n, k)


@each(("form", "half"), FORMS)
def test_programs_that_share_tiles_give_the_same_right_result_each_time(form, half):
    for m, n, k in SIZES if form == "int4_g128" else SIZES[:3]:
        w, x = weight(form, n, k), random(m, k + 8, dtype=half)[:, 8:]
        bias = random(n, dtype=half) if m % 100 else None
        y = run("quant_linear", STREAM_K, x, w.data, w.scales, bias)
        assert_close(y, truths.quant_linear(x, w, bias), half, 4)
        assert torch.equal(run("quant_linear", STREAM_K, x, w.data, w.scales, bias), y)


def test_sums_beyond_the_range_of_float16_may_cancel_between_programs():
    w = weight("int4_g32", 128, 4096)
    data, scales = torch.cat([w.data, w.data], 1), torch.cat([w.scales, w.scales]) * 64
    x = random(64, 4096, dtype=torch.float16, scale=2000)
    assert (x.float() @ packing.unpack(w.data, w.scales * 64, 4096, torch.float32).T).abs().max() > 2e5
    y = run("quant_linear", STREAM_K, torch.cat([x, -x], 1), data, scales)
    assert y.abs().max() < 20


def test_a_row_that_is_not_finite_spoils_no_other():
    w, x = weight("int4_g128", 520, 8208), random(100, 8208)
    expected = run("quant_linear", STREAM_K, x, w.data, w.scales)
    x[99] = torch.nan
    y = run("quant_linear", STREAM_K, x, w.data, w.scales)
    assert y[99].isnan().all()
    assert torch.equal(y[:99], expected[:99])


@each("form", ["int4_g128", "fp8_block"])
def test_gate_and_up_may_be_the_halves_of_one_weight(form):
    for m, n, k in (700, 2048, 1040), (60, 384, 4096):
        w, x = weight(form, 2 * n, k), random(m, k)
        (gate, up), (of_gate, of_up) = w.data.chunk(2), w.scales.chunk(2, 0 if form == "fp8_block" else 1)
        both = truths.quant_linear(x, w, None)
        y = run("quant_gated_linear", STREAM_K, x, gate, of_gate, up, of_up, "silu", False)
        assert_close(y, truths.ACTIVATIONS["silu"](both[:, :n]) * both[:, n:], HALF, 12)


@each(
    ("form", "height", "half"),
    [
        ("int4_g128", 128, HALF),
        ("int4_g128", 64, HALF),
        ("fp8", 128, HALF),
        ("fp8_block", 128, HALF),
        ("int4_g32", 64, torch.float16),
        ("int8_g64", 64, HALF),
    ],
)
def test_experts_with_many_rows_with_none_and_pairs_that_name_no_expert(form, height, half):
    candidate = Candidate.of("gluon", {"BLOCK_SIZE_M": height, "BLOCK_SIZE_N": 256, "BLOCK_SIZE_K": 128})
    for m, e, n, k in (700, 12, 192, 448), (2500, 12, 384, 1024), (3, 12, 64, 64):
        w1, w2, x = weight(form, e * 2 * n, k), weight(form, e * k, n), random(m, k, dtype=half)
        weights, ids = uneven_routing(m, e, 3, x.device)
        ids[ids == 5], ids[1, 0] = -1, e
        first, second = (w.dequantize(torch.float64).unflatten(0, (e, -1)) for w in (w1, w2))
        expected = expert_by_expert(x.double(), e, first.__getitem__, second.__getitem__, weights, ids, "silu")
        packed = w1.data, w1.scales, w2.data, w2.scales
        assert_close(run("quant_moe", candidate, x, *packed, weights, ids, "silu"), expected, half, 12)
        assert not run("quant_moe", candidate, x, *packed, weights, torch.full_like(ids, -1), "silu").any()
