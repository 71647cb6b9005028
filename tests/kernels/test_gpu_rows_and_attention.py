"""What only a GPU can show of softmax, rms_norm and the attention ops."""

from functools import partial

import pytest
import torch
import truths
from helpers import query, store_for
from test_kernels import each, run
from test_kernels_attention import GLUON, HOPPER, assert_close, each_decoder, each_kernel, heads
from test_kernels_rows import LAGGING, LOOPED, ONE_PASS

import tunedb
from tunedb.core import registry, settings
from tunedb.core.records import Candidate
from tunedb_kernels import decode_attention, softmax

pytestmark = pytest.mark.gpu
BF16 = torch.bfloat16
random = partial(truths.random, dtype=BF16, device="cuda")
WIDE = [Candidate.of("triton_split", {"BLOCK": 4096, "LAG": lag, "num_warps": 4}) for lag in (1 << 30, 1 << 20)]


@pytest.mark.parametrize(
    ("op", "shape"),
    [
        ("softmax", "M=77,N=30001,dtype=fp16"),
        ("softmax_backward", "M=300,N=1003,dtype=fp32,layout=strided"),
        ("add_rms_norm", "M=33,N=3000,dtype=fp16,wider_weight=true"),
        ("attention", "B=3,Hq=30,Hkv=6,L=777,S=1001,D=80,dtype=fp16,mask=lower_right"),
        ("attention", "B=2,Hq=2,Hkv=2,L=100,S=333,D=256,dtype=bf16,mask=boolean"),
        ("attention", "B=3,Hq=4,Hkv=2,L=700,S=777,D=128,dtype=fp16,mask=boolean"),
        ("attention", "B=2,Hq=2,Hkv=2,L=200,S=336,D=64,dtype=bf16,mask=additive"),
        ("rotary", "M=77,Hq=7,Hkv=1,D=80,dtype=bf16"),
        ("rotary_append", "M=77,Hq=7,Hkv=1,D=80,dtype=bf16,norm=true"),
        ("varlen_attention", "B=5,Hq=6,Hkv=2,L=333,S=777,D=96,dtype=fp16,mask=window,window=256,softcap=true,page=48"),
        ("varlen_attention", "B=70,Hq=6,Hkv=2,L=3,S=777,D=64,dtype=bf16,mask=causal,fp8_cache=true"),
        ("decode_attention", "B=3,Hq=6,Hkv=2,S=4080,D=96,dtype=fp16,page=48"),
    ],
)
def test_no_sampled_candidate_fails_on_odd_sizes(db, op, shape):
    assert tunedb.tune(op, shape, db=db, quick=True).timed >= 5
    assert query(db, "SELECT backend, config, reason FROM timings WHERE failure NOT IN ('resources')") == []


@each("candidate", [ONE_PASS, LOOPED, LAGGING])
def test_rows_of_more_than_two_billion_elements(candidate):
    x = torch.empty(2**20 + 3, 2048, dtype=BF16, device="cuda").normal_()
    assert_close(run("softmax", candidate, x)[-5:], x[-5:].double().softmax(-1), BF16)


@each("candidate", [LOOPED, *WIDE])
def test_151936_columns(candidate):
    x, weight = random(37, 151936, scale=2), random(151936)
    assert_close(run("softmax", candidate, x), x.double().softmax(-1))
    assert_close(run("rms_norm", candidate, x, weight, 1e-5), truths.rms_norm(x, weight))


def test_the_tuned_gradient_of_softmax_agrees_with_finite_differences(db):
    for op in ("softmax", "softmax_backward"):
        store_for(registry.load(op), db, "M=3,N=132,dtype=fp32", {ONE_PASS: 1.0}, "cuda")
    tunedb.configure(db=db)
    x = random(3, 132, dtype=torch.float32).requires_grad_()
    with pytest.warns(UserWarning, match="not a double precision"):
        assert torch.autograd.gradcheck(softmax, x, eps=1e-2, atol=1e-5, rtol=1e-2)
    assert tunedb.stats()["softmax_backward"]["exact"]


@each_kernel
def test_65600_heads_and_more_than_two_billion_elements(candidate):
    args = *heads(8200, 8, 2, 3, 5, 64), None, True, None, True
    assert_close(run("attention", candidate, *args), truths.attention(*args))
    q, k = torch.empty(65600, 1, 520, 64, dtype=BF16, device="cuda").normal_(), random(65600, 1, 7, 64)
    assert_close(run("attention", candidate, q, k, k)[-3:], truths.attention(q[-3:], k[-3:], k[-3:]))


@each_decoder
def test_a_cache_of_65600_heads_and_more_than_two_billion_elements(candidate):
    q, k = random(65600, 2, 64), torch.empty(65600, 1, 520, 64, dtype=BF16, device="cuda").normal_()
    assert_close(run("decode_attention", candidate, q, k, k)[-3:], truths.decode_attention(q[-3:], k[-3:], k[-3:]))


@pytest.mark.skipif(not HOPPER, reason="needs Hopper")
@each("candidate", GLUON)
def test_a_persistent_program_goes_through_tiles_of_unequal_length_and_repeats_bit_for_bit(candidate):
    args = *heads(5, 30, 10, 700, 450, 128), None, True, None, True, True
    first = run("attention", candidate, *args)
    assert_close(first, truths.attention(*args))
    assert all(torch.equal(run("attention", candidate, *args), first) for _ in range(50))


@each("page", [0, 16])
def test_one_captured_graph_follows_the_lengths_as_they_grow(page):
    q, k, v = heads(2, 8, 2, 1, 4096, 128)
    lengths = torch.full((2,), 4096, dtype=torch.int32, device="cuda")
    rest = truths.paged(k, v, lengths, page) if page else (k, v, lengths)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = decode_attention(q, *rest)
    for length in (0, 1, 63, 64, 65, 1000, 4096):
        lengths.copy_(torch.tensor([length, length // 3]))
        graph.replay()
        assert_close(y, truths.decode_attention(q, k, v, lengths))


def test_no_batch_or_context_compiles_after_warm_up(monkeypatch):
    monkeypatch.setattr(settings, "shipped_databases", list)
    tunedb.warmup([{"op": "decode_attention", "shape": "B=1..40,Hq=8,Hkv=4,S=1..600,D=64,dtype=bf16"}])
    for batch, keys in [(1, 1), (1, 17), (3, 600), (16, 129), (17, 64), (33, 513), (40, 600)]:
        q, k, v = heads(batch, 8, 4, 1, keys, 64)
        assert_close(decode_attention(q, k, v), truths.attention(q, k, v))
    assert tunedb.stats()["decode_attention"]["compiles"] == 0
