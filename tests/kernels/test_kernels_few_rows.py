"""The product for a decoding step's few rows. It is in Gluon, which no interpreter runs."""

import pytest
import torch
from test_kernels import each, run
from test_kernels_attention import HOPPER

from tunedb.core import registry
from tunedb.core.records import Candidate
from tunedb.core.shapes import problem_of

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not HOPPER, reason="needs Hopper")]


def few(rows=8, columns=16, k=512, warps=4):
    return Candidate.of("gluon_few_rows", {"BLOCK_M": rows, "BLOCK_N": columns, "BLOCK_K": k, "num_warps": warps})


def arguments(name, shape):
    op = registry.load(name)
    torch.manual_seed(0)
    return [*op.inputs(problem_of(op.spec, shape), torch.device("cuda"))]


def assert_right(name, candidate, args):
    is_half = [getattr(arg, "dtype", None) in (torch.float16, torch.bfloat16) for arg in args]
    expected = registry.load(name).reference(*(a.float() if half else a for a, half in zip(args, is_half, strict=True)))
    y = run(name, candidate, *args)
    step = torch.finfo(y.dtype).eps
    torch.testing.assert_close(y.float(), expected, rtol=2 * step, atol=step)
    assert torch.equal(run(name, candidate, *args), y)


@each(
    ("name", "shape", "candidate"),
    [
        ("linear", "M=3,N=48,dtype=bf16,bias=true,activation=gelu,residual=true", few(k=1024, warps=16)),
        ("gated_linear", "M=13,N=96,dtype=fp16,activation=silu", few(16, 32, 256)),
        ("quant_linear", "M=1,N=208,dtype=bf16,weights=int4_g128", few(k=2048, warps=8)),
        ("quant_linear", "M=9,N=160,dtype=fp16,weights=int4_g32", few(16, 32)),
        ("quant_linear", "M=8,N=288,dtype=bf16,weights=fp8_block", few(columns=32)),
        ("quant_linear", "M=5,N=80,dtype=fp16,weights=int8_g64", few()),
        ("quant_gated_linear", "M=2,N=144,dtype=fp16,weights=int4_g64", few(k=1024)),
        ("quant_gated_linear", "M=7,N=80,dtype=bf16,weights=fp8", few()),
    ],
)
def test_whole_steps_a_ragged_step_and_both(name, shape, candidate):
    for k in (4096, 160, 2400):
        assert_right(name, candidate, arguments(name, f"{shape},K={k}"))


def test_rows_that_are_apart_and_halves_of_one_packed_weight():
    x, w, *rest = arguments("linear", "M=4,N=64,K=1056,dtype=bf16")
    assert_right("linear", few(), [x[::2, 32:], w[::2, 32:], *rest])
    x, data, scales, *_ = arguments("quant_linear", "M=4,N=256,K=640,dtype=bf16,weights=int4_g128")
    (gate, up), (of_gate, of_up) = data.chunk(2), scales.chunk(2, 1)
    assert_right("quant_gated_linear", few(), [x.t().contiguous().t(), gate, of_gate, up, of_up, "relu", False])


def test_an_infinite_weight_gives_an_infinite_result_past_a_ragged_end():
    x, w, *rest = arguments("linear", "M=1,N=16,K=160,dtype=fp16")
    x[0, 0], w[3, 0] = 1, torch.inf
    y = run("linear", few(), x, w, *rest)
    assert y[0, 3] == torch.inf
    assert y.isfinite().sum() == 15
