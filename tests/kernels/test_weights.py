"""`quantize`, and the packed weights that users store."""

import io

import pytest
import torch
from torch import nn

from tunedb import UsageError
from tunedb_kernels import QuantizedWeight, quant_linear, quantize
from tunedb_kernels.quant import codes

pytestmark = pytest.mark.torch

SCHEMES = [("int8",), ("fp8",), ("int4", 32), ("int4", 64), ("int4",)]


def uneven(n=70, k=200):
    """Rows of very different sizes, one of them zero."""
    torch.manual_seed(0)
    return torch.randn(n, k) * torch.logspace(-6, 3, n)[:, None] * (torch.arange(n) != 3)[:, None]


@pytest.mark.parametrize(("scheme", "relative", "of_largest"), [("int8", 0, 1 / 254), ("fp8", 2**-4, 2**-10 / 448)])
def test_8_bit_weights_are_rounded_to_the_nearest(scheme, relative, of_largest):
    w = uneven()
    error = (quantize(w, scheme).dequantize() - w).abs()
    assert (error <= 1.001 * (relative * w.abs() + of_largest * w.abs().amax(1, True))).all()


@pytest.mark.parametrize("zero_points", [False, True])
@pytest.mark.parametrize("group_size", [32, 64, 128])
def test_int4_is_within_half_a_step_in_every_group_and_a_short_last_one(group_size, zero_points):
    w = uneven() + uneven().abs().mean(1, True)
    error = (quantize(w, "int4", group_size, zero_points=zero_points).dequantize() - w).abs()
    for values, errors in zip(w.split(group_size, 1), error.split(group_size, 1), strict=True):
        span = values.amax(1).clamp_min(0) - values.amin(1).clamp_max(0) if zero_points else 2 * values.abs().amax(1)
        assert (errors.amax(1) <= 1.001 * span / 30).all()


@pytest.mark.parametrize("how", SCHEMES, ids=str)
def test_packing_depends_neither_on_the_chunks_nor_on_the_strides(how, monkeypatch):
    whole = quantize(uneven(200), *how)
    monkeypatch.setattr(codes, "CHUNK", 1)
    assert torch.equal(quantize(uneven(200).T.contiguous().T, *how).dequantize(), whole.dequantize())


def test_layout_1_as_the_manual_describes_it_is_read():
    """Written without the packer, so that the two cannot drift together."""
    n, k, group = 66, 130, 64
    data, bits = torch.zeros(2, 2, 64, 32, dtype=torch.int32), torch.zeros(4, n, dtype=torch.int32)
    expected = torch.empty(n, k)
    for row in range(n):
        for column in range(k):
            value, zero, g = (7 * row + 3 * column + column // 32) % 16, (row + column // group) % 16, column // group
            data[row // 64, column // 128, row % 64, column % 32] |= value << 4 * (column % 128 // 32)
            bits[g, row] = 0x3F800000 + (g << 23) + zero
            expected[row, column] = (value - zero) * 2.0**g * (1 + zero * 2.0**-23)
    state = {"header": torch.tensor([1, 2, n, k, group]), "data": data.short(), "scales": bits.view(torch.float32)}
    assert torch.equal(QuantizedWeight.from_state_dict(state).dequantize(), expected)
    for scheme, dtype in enumerate([torch.int8, torch.float8_e4m3fn]):
        data, scales = torch.tensor([[1, -2], [3, 4]]).to(dtype), torch.tensor([0.5, 2])
        state = {"header": torch.tensor([1, scheme, 2, 2, 0]), "data": data, "scales": scales}
        assert QuantizedWeight.from_state_dict(state).dequantize().tolist() == [[0.5, -1], [6, 8]]


def test_layout_2_as_the_manual_describes_it_is_read():
    def read(header, **tensors):
        return QuantizedWeight.from_state_dict({"header": torch.tensor(header), **tensors})

    ones, scales = torch.ones(129, 130), torch.tensor([[1.0, 2], [3, 4]])
    blocks = read([2, 1, 129, 130, 128, 1, 1, 0, 0], data=ones.to(torch.float8_e4m3fn), scales=scales)
    assert blocks.rounds_activations
    assert torch.equal(blocks.dequantize()[127:, 127:129], scales)
    groups = read([2, 0, 2, 128, 64, 0, 0, 0, 0], data=ones[:2, :128].char(), scales=scales)
    assert torch.equal(groups.dequantize()[:, 63:65], scales.T)
    data, bits = torch.zeros(1, 1, 64, 32, dtype=torch.int16), torch.tensor([[0x3F800002]], dtype=torch.int32)
    data[0, 0, 0, 0] = 7
    optional = {"low_bits": torch.tensor([[8]], dtype=torch.uint8), "order": torch.tensor([2, 0, 1], dtype=torch.int32)}
    ordered = read([2, 2, 1, 3, 128, 0, 0, 2, 1], data=data, scales=bits.view(torch.float32), **optional)
    assert torch.equal(ordered.dequantize(), torch.tensor([[-2, -2, 5]]) * (1 + 2.0**-20))


@pytest.mark.parametrize("is_ordered", [False, True])
@pytest.mark.parametrize("group_size", [32, 96, 128, 256, None])
@pytest.mark.parametrize(
    ("scheme", "low", "high"), [("int4", 0, 16), ("int4", -8, 8), ("int8", -64, 64), ("fp8", 0, 1)]
)
def test_codes_and_scales_are_packed_exactly(scheme, low, high, group_size, is_ordered):
    torch.manual_seed(0)
    g_idx = torch.arange(300) // (group_size or 300)
    g_idx, shape = g_idx[torch.randperm(300)] if is_ordered else g_idx, (70, int(g_idx[-1]) + 1)
    values = torch.randn(70, 300).to(torch.float8_e4m3fn) if scheme == "fp8" else torch.randint(low, high, (70, 300))
    scales, zeros, x = torch.randn(shape), torch.randint(low, high, shape), torch.randn(3, 300)
    w = QuantizedWeight.from_codes(values, scales, scheme, group_size, zeros=zeros, g_idx=g_idx)
    expected = (values.float() - zeros[:, g_idx]) * scales[:, g_idx]
    assert torch.equal(QuantizedWeight.from_state_dict(w.state_dict()).dequantize(), expected)
    assert (quant_linear(x, w) - x @ expected.T).norm() < 1e-5 * (x @ expected.T).norm()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"codes": torch.full((2, 64), 16)}, "at most 16 values"),
        ({"codes": torch.ones(2, 64)}, "an integer dtype"),
        ({"scales": torch.ones(2, 3)}, r"scales of shape \[2, 2\]"),
        ({"scales": torch.tensor(torch.nan)}, "NaN"),
        ({"zeros": torch.tensor(0.5)}, "whole numbers"),
        ({"group_size": 48}, "multiple of 32"),
        ({"g_idx": torch.zeros(64)}, "each group 32 columns"),
    ],
)
def test_codes_that_cannot_be_packed_are_explained(changes, message):
    given = {"codes": torch.ones(2, 64).int(), "scales": torch.ones(2, 2), "scheme": "int4", "group_size": 32}
    with pytest.raises(UsageError, match=message):
        QuantizedWeight.from_codes(**given | changes)


@pytest.mark.parametrize("how", SCHEMES, ids=str)
def test_a_model_is_cast_saved_and_loaded_with_its_weights_intact(how, device):
    def model(w):
        return nn.ModuleDict({"up": quantize(w, *how)})

    x, original, file = torch.randn(3, 200, device=device), model(uneven()).to(device), io.BytesIO()
    expected = quant_linear(x, original.up)
    torch.save(original.half().to(device, torch.bfloat16).state_dict(), file)
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    filled, assigned = model(torch.zeros(70, 200)).to(device), model(torch.empty(70, 200, device="meta"))
    filled.load_state_dict(state)
    assigned.load_state_dict(state, assign=True)
    for w in (filled.up, assigned.up, QuantizedWeight.from_state_dict(state, "up.")):
        assert torch.equal(quant_linear(x, w), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: quantize(uneven(), "int8").state_dict(), "70 x 200 int8 weight, and cannot be loaded into a .* fp8"),
        (lambda s: s | {"header": torch.tensor([3, 9])}, "packed layout 3, and this tunedb reads up to 2: upgrade"),
        (lambda s: {name: tensor.bfloat16() for name, tensor in s.items()}, "converted to another dtype"),
        (lambda s: s | {"scales": s["scales"].half()}, r"must be \[70\] in torch.float32; got \[70\] in torch.float16"),
        (lambda s: s | {"data": s["data"][:5]}, r"must be \[70, 200\]"),
        (lambda s: {"data": s["data"]}, "lacks header, scales"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_and_changes_nothing(change, message):
    w = quantize(uneven(), "fp8")
    before = w.dequantize()
    with pytest.raises(UsageError, match=message):
        w.load_state_dict(change(w.state_dict()))
    assert torch.equal(w.dequantize(), before)


@pytest.mark.parametrize(
    ("w", "how", "message"),
    [
        (torch.ones(4, 8), ("int3",), "no scheme 'int3'; it takes 'int8', 'fp8', 'int4'"),
        (torch.ones(4, 8), ("int4", 48), "32, 64 or 128; got 48"),
        (torch.ones(4, 8), ("int8", 128), "are for int4"),
        (torch.ones(8), ("int8",), r"shape \[N, K\]"),
        (torch.ones(4, 0), ("int4",), "not empty"),
        (torch.ones(4, 8).char(), ("int8",), "floating-point"),
        (torch.tensor([[1, torch.inf]]), ("fp8",), "NaN or an infinity"),
    ],
)
def test_what_cannot_be_quantised_is_explained(w, how, message):
    with pytest.raises(UsageError, match=message):
        quantize(w, *how)
