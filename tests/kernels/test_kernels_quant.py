"""The kernels for each form of packed weight: on the GPU, or else under Triton's interpreter."""

import pytest
import torch
import truths
from linear_cases import TILED
from test_kernels import DEVICE, GPU, HALF, HALVES, INT4, INT4_CHANGES, TMA, UNFUSED, each, random, run
from truths import assert_close

from tunedb.core.records import Candidate
from tunedb_kernels.quant import rounding

pytestmark = [pytest.mark.gpu, pytest.mark.interpretable]
TILES = [INT4 | change for change in INT4_CHANGES]


def weight(form, n, k):
    return truths.packed(form, n, k).to(DEVICE)


@each("form", ["int8_g32", "int8_g128", "fp8_g64", "fp8_block"])
@each("candidate", [*(Candidate.of("triton_groups", tile) for tile in TILES), UNFUSED])
def test_8_bit_weights_in_groups_and_blocks(candidate, form):
    for half, (n, k) in zip([HALF, torch.float16], [(133, 300), (256, 256)], strict=True):
        w, x, bias = weight(form, n, k), random(19, k, dtype=half), random(n, dtype=half)
        y = run("quant_linear", candidate, x, w.data, w.scales, bias)
        assert_close(y, truths.quant_linear(x, w, bias), half, 4)


@pytest.mark.skipif(not GPU or torch.cuda.get_device_capability() != (9, 0), reason="needs Hopper")
@each("form", ["int4_g32", "int4_g128", "int8", "fp8"])
@each("tile", [(128, 256, 1, True), (256, 128, 1, False), (64, 128, 2, True), (64, 256, 4, False)])
def test_groups_of_warps_that_take_turns(tile, form):
    config = dict(zip(("BLOCK_M", "BLOCK_N", "SPLIT_K", "TURNS"), tile, strict=True)) | {"BLOCK_K": 128}
    for half, (m, n, k) in zip(HALVES, [(2300, 4104, 1040), (130, 72, 512)], strict=True):
        w, x = weight(form, n, k), random(2, m, k + 8, dtype=half)[..., 8:]
        bias = random(n, dtype=half) if half == HALF else None
        y = run("quant_linear", Candidate.of("gluon", config), x, w.data, w.scales, bias)
        assert_close(y, truths.quant_linear(x, w, bias), half, 4)


ROUNDING = [(c._replace(backend=f"{c.backend}_rounded"), form) for c in (TILED, TMA) for form in ("int8", "fp8")]
ROUNDING += [(Candidate("cublaslt"), "fp8"), (Candidate("cublaslt_blocks"), "fp8_block")] * GPU


@each(("candidate", "form"), ROUNDING)
def test_rounding_x_loses_only_what_8_bits_must(candidate, form):
    if GPU and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    w, x, bias = weight(form, 256, 512), random(3, 7, 512), random(256)
    x[0, 1], x[0, 2] = 0, x[0, 2] * 100

    def product():
        return run("quant_linear", candidate, x, w.data, w.scales, bias, None, None, True)

    exact = truths.quant_linear(x, w, bias)
    # The interpreter rounds to fp8 wrongly where the mantissa carries.
    limit = 0.015 if form == "int8" else 0.04 if GPU else 0.2
    assert ((product() - exact).norm(dim=-1) <= limit * exact.norm(dim=-1)).all()
    x[0, 2] = x[0, 3]
    rounding.make_exact(x.view(-1, 512), w.form)
    assert_close(product(), truths.quant_linear(x, w, bias), HALF, 4)
    x[1, 1, 5] = torch.nan
    assert product().isnan().all(-1).nonzero().tolist() == [[1, 1]]


@each("form", ["int4_g128", "int4_g32", "int8", "fp8", "fp8_block"])
@each("tile", TILES[:2] + [INT4 | {"BLOCK_M": 128}] * GPU)
def test_gate_and_up_in_one_kernel(tile, form):
    x, gate, up = random(2, 9, 300), weight(form, 133, 300), weight(form, 133, 300)
    y = run("quant_gated_linear", Candidate.of("triton", tile), x, gate.data, gate.scales, up.data, up.scales, "gelu")
    assert_close(y, truths.gated_linear(x, gate.dequantize(), up.dequantize(), "gelu"), HALF, 8)


@each("half", HALVES)
@each("form", ["int4_g64", "int4_g128", "int8", "fp8", "fp8_block"])
@each(("rows", "shares"), [(16, 1), (16, 2), *[(128, 1)] * GPU])
def test_packed_experts(rows, shares, form, half):
    e, (n, k) = 3, (128, 256) if form in ("fp8_block", "int4_g128") else (72, 136)
    x, _, _, weights, ids = truths.moe_arguments((2, 9), e, n, k, 2, dtype=half, device=DEVICE)
    ids[0, :2], w1, w2 = -1, weight(form, e * 2 * n, k), weight(form, e * k, n)
    tile = {"BLOCK_SIZE_M": rows, "BLOCK_SIZE_N": 128, "BLOCK_SIZE_K": 128, "GROUP_SIZE_M": 16}
    tile |= {"num_warps": 4, "num_stages": 3}
    candidate = (
        Candidate.of("triton_split_k", tile | {"SPLIT_K": shares}) if shares > 1 else Candidate.of("triton", tile)
    )
    y = run("quant_moe", candidate, x, w1.data, w1.scales, w2.data, w2.scales, weights, ids)
    assert_close(y, truths.moe(x, w1.dequantize().view(e, -1, k), w2.dequantize().view(e, k, n), weights, ids), half, 8)
