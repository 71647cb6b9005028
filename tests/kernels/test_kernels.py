"""Each Triton back end of the built-in ops on awkward calls: on the GPU, or else under Triton's interpreter."""

import itertools
from functools import partial

import pytest
import torch
import truths
from linear_cases import SPLIT, TILE, TILED, UNSPLIT, assert_right, cases, launch
from truths import E4M3, E5M2, assert_close

from tunedb.core import registry
from tunedb.core.records import Candidate
from tunedb_kernels import quantize
from tunedb_kernels.moe import routing

pytestmark = [pytest.mark.gpu, pytest.mark.interpretable]
GPU = torch.cuda.is_available()
DEVICE, HALF = ("cuda", torch.bfloat16) if GPU else ("cpu", torch.float16)  # the interpreter cannot multiply bfloat16
HALVES = [torch.bfloat16, torch.float16] if GPU else [torch.float16]
random = partial(truths.random, dtype=HALF, device=DEVICE)

WIDE = TILE | {"BLOCK_M": 64, "BLOCK_N": 64}  # from 64 rows, Hopper uses other instructions
TMA = Candidate.of("triton_tma", WIDE | {"GROUP_M": 2})
WIDE_SPLIT = Candidate.of("triton_split_k", TILE | {"BLOCK_N": 64, "SPLIT_K": 2})
UNFUSED = Candidate("cublas_triton")
each = partial(pytest.mark.parametrize, ids=lambda value: str(value).removeprefix("torch."))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def run(op, candidate, *args):
    if GPU and candidate.backend == "triton_tma" and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs Hopper")
    return launch(candidate, args, registry.load(op))


@each("dtype", [HALF, torch.float32])
@each("candidate", [TILED, UNSPLIT, SPLIT])
def test_linear_takes_any_strides_and_sizes(candidate, dtype):
    for args in cases(dtype, DEVICE).values():
        assert_right(run("linear", candidate, *args), *args)


def test_the_hopper_back_end_takes_any_aligned_call():
    for name, args in cases(HALF, DEVICE).items():
        if name not in ("odd sizes", "K a multiple of four", "misaligned"):
            assert_right(run("linear", TMA, *args), *args)


@each("candidate", [TILED, UNSPLIT, SPLIT, TMA, UNFUSED])
def test_every_epilogue(candidate):
    n = 72 if candidate == TMA else 75
    x, w = random(2, 35, 264), random(n, 264, scale=0.1)
    for activation, extras in zip(truths.ACTIVATIONS, itertools.cycle([True, False])):
        args = x, w, random(n) if extras else None, activation, random(35, 2, n).transpose(0, 1) if extras else None
        assert_close(run("linear", candidate, *args), truths.linear(*args), HALF, 4)


@each("activation", ["relu", "gelu", "gelu_tanh", "silu"])
def test_activations_hold_to_fp32_precision_and_keep_nan(activation):
    z = torch.cat(
        [torch.linspace(-12, 12, 1201), torch.tensor([-torch.inf, -1e30, -200, 200, 1e30, torch.inf, torch.nan])]
    )
    one, w = torch.ones(1, 1, device=DEVICE), z[:, None].to(DEVICE)
    y, expected = run("linear", TILED, one, w, None, activation)[0].cpu(), truths.ACTIVATIONS[activation](z.double())
    expected[-2] = torch.inf
    torch.testing.assert_close(y.double(), expected, rtol=2e-6, atol=3e-7, equal_nan=True)


@each("candidate", [TILED, UNSPLIT, SPLIT, TMA, UNFUSED])
def test_gated_linear(candidate):
    n, k = (40, 264) if candidate == TMA else (37, 267)
    x, both = random(3, 23, k), random(2 * n, k, scale=0.06)
    for args in [(x, *both.chunk(2), "silu"), (x, both[:n], both[n:].T.contiguous().T, "gelu")]:
        assert_close(run("gated_linear", candidate, *args), truths.gated_linear(*args), HALF, 6)


@each("half", HALVES)
@each("narrow", [torch.int8, E4M3, E5M2])
def test_every_8_bit_value_is_widened_exactly(narrow, half):
    values, one = (
        torch.arange(256, device=DEVICE).to(torch.uint8).view(narrow),
        torch.ones(1, 1, device=DEVICE).to(half),
    )
    for candidate in (WIDE_SPLIT, UNFUSED):
        assert_close(run("matmul", candidate, one, values[None]), values[None].double(), half, 0)


@each("narrow", [torch.int8, E4M3, E5M2])
@each("candidate", [TILED, WIDE_SPLIT, TMA, UNFUSED])
def test_matmul_with_the_narrow_operand_on_either_side_in_every_layout(candidate, narrow):
    m, n, k = (80, 48, 144) if candidate == TMA else (19, 37, 147)
    for left, a_order, b_order in itertools.product([True, False], "nt", "nt"):
        if narrow == torch.int8 or a_order != b_order:
            a_type, b_type = (narrow, HALF) if left else (HALF, narrow)
            a = random(m, k, dtype=a_type) if a_order == "n" else random(k, m, dtype=a_type).T
            b = random(k, n, dtype=b_type) if b_order == "n" else random(n, k, dtype=b_type).T
            assert_close(run("matmul", candidate, a, b), truths.matmul(a, b), HALF)


@each("candidate", [TILED, WIDE_SPLIT, TMA, UNFUSED])
def test_matmul_broadcasts_as_pytorch_does(candidate):
    shapes = [
        ((3, 24, 144), (3, 144, 16)),
        ((24, 144), (3, 144, 16)),
        ((2, 1, 8, 144), (3, 144, 16)),
        ((2, 3, 8, 144), (144, 16)),
        ((1, 8, 144), (1, 1, 144, 16)),
        ((144,), (2, 144, 16)),
        *([((2, 5, 144), (144,)), ((144,), (144,))] if candidate != TMA else []),
    ]
    pairs = [(random(*a), random(*b, dtype=torch.int8)) for a, b in shapes]
    for a, b in [*pairs, (random(3, 144, 16, dtype=torch.int8).mT, random(144, 24))]:
        assert_close(run("matmul", candidate, a, b), truths.matmul(a, b), HALF)


@each("candidate", [TILED, WIDE_SPLIT, TMA])
def test_matmul_of_like_types(candidate):
    pairs = [(HALF, HALF, HALF), (torch.int8, torch.int8, torch.int32)]
    pairs += [(E4M3, E4M3, torch.bfloat16), (E5M2, E4M3, torch.bfloat16)]
    for a_type, b_type, result in pairs:
        a, b = random(70, 272, dtype=a_type), random(40, 272, dtype=b_type).T
        assert_close(run("matmul", candidate, a, b), truths.matmul(a, b), result)


@each("scheme", ["int8", "fp8"])
@each("candidate", [TILED, UNSPLIT, WIDE_SPLIT, TMA, UNFUSED])
def test_8_bit_weights(candidate, scheme):
    n, k = (72, 272) if candidate == TMA else (75, 275)
    w, bias = quantize(random(n, k) * random(n, 1) / 16, scheme), random(n)
    calls = [(random(3, 7, k), bias, None), (random(k), None, None)]
    if scheme == "fp8":
        scales = [None, torch.rand(3, 7, device=DEVICE) + 0.5, torch.tensor(0.25, device=DEVICE)]
        calls += [(random(3, 7, k, dtype=E4M3), bias, scale) for scale in scales]
    for x, bias, x_scale in calls:
        y = run("quant_linear", candidate, x, w.data, w.scales, bias, x_scale, HALF)
        assert_close(y, truths.quant_linear(x, w, bias, x_scale), HALF, 4)


INT4 = {"BLOCK_M": 16, "BLOCK_N": 64, "BLOCK_K": 128, "SPLIT_K": 1, "num_warps": 4, "num_stages": 3}
INT4_CHANGES = [{}, {"BLOCK_N": 128, "SPLIT_K": 2}, {"BLOCK_M": 128}]


@each("group_size", [32, 64, 128])
@each("candidate", [*(Candidate.of("triton_int4", INT4 | change) for change in INT4_CHANGES), UNFUSED])
def test_int4_weights_with_a_short_last_group(candidate, group_size):
    for half, (n, k), zero_points in zip([HALF, torch.float16], [(133, 300), (64, 256)], [True, False], strict=True):
        w = quantize((random(n, k) + 0.5) * random(n, 1) / 16, "int4", group_size, zero_points=zero_points)
        for x, bias in [(random(19, k, dtype=half), random(n, dtype=half)), (random(k, 2, dtype=half).T, None)]:
            y = run("quant_linear", candidate, x, w.data, w.scales, bias)
            assert_close(y, truths.quant_linear(x, w, bias), half, 4)


def experts(backend, rows):
    tile = {"BLOCK_SIZE_M": rows, "BLOCK_SIZE_N": 128, "BLOCK_SIZE_K": 64, "GROUP_SIZE_M": 16}
    return Candidate.of(backend, tile | {"num_warps": 4, "num_stages": 3})


@each("half", HALVES)
@each("candidate", [*(experts("triton", rows) for rows in (16, 32, 64)), experts("triton_tma", 64)])
def test_moe_on_any_routing(candidate, half):
    n, k = (72, 136) if candidate in (experts("triton", 32), experts("triton_tma", 64)) else (75, 131)
    x, w1, w2, weights, ids = truths.moe_arguments((2, 13), 5, n, k, 2, dtype=half, device=DEVICE)
    stray = ids.clone()
    stray[0, :4], stray[1, :4, 0], stray[1, 5, 1] = -1, 5, 2**32 + 1
    calls = [
        (x, w1, w2, weights, ids, "silu"),
        (x, w1, w2, weights.to(half), torch.full_like(ids, 4, dtype=torch.int32), "gelu"),
        (x, w1, w2, weights, stray, "silu"),
        (x[0, :1], w1, w2, weights[0, :1, :1], ids[0, :1, :1], "silu"),
    ]
    if candidate.backend == "triton":
        calls.append(
            (x.transpose(0, 1), *(w.mT.contiguous().mT for w in (w1, w2)), weights.transpose(0, 1), ids.transpose(0, 1))
        )
    for args in calls:
        assert_close(run("moe", candidate, *args), truths.moe(*args), half, 6)


def test_moe_sorts_more_pairs_than_it_reads_at_once(monkeypatch):
    monkeypatch.setattr(routing, "FEW_PAIRS", 64)
    args = truths.moe_arguments((50,), 3, 16, 16, 2, dtype=HALF, device=DEVICE)
    assert_close(run("moe", experts("triton", 128), *args), truths.moe(*args), HALF, 6)
