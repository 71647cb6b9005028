"""What only a GPU can show of the built-in ops."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import truths
from helpers import query
from linear_cases import TILED, launch
from test_kernels import INT4, TMA, UNFUSED, WIDE_SPLIT, experts, run
from truths import assert_close

import tunedb
from tunedb.core import hardware, registry
from tunedb.core.records import Candidate
from tunedb.core.shapes import problem_of
from tunedb.runtime import devices, triton_adapter
from tunedb.runtime.codegen import bind
from tunedb_kernels import moe, quantize

pytestmark = pytest.mark.gpu
BF16 = torch.bfloat16
random = partial(truths.random, dtype=BF16, device="cuda")


@pytest.mark.parametrize(
    ("op", "shape"),
    [
        ("linear", "M=200,N=1000,K=4104,dtype=fp16,bias=true,activation=gelu,residual=true,layout=w_transposed"),
        ("gated_linear", "M=70,N=1001,K=1030,dtype=fp16,activation=gelu_tanh"),
        ("matmul", "batch=3,M=80,N=200,K=32768,a=float8_e5m2,b=fp16,layout=tn"),
        ("quant_linear", "M=17,N=1001,K=4100,dtype=fp16,weights=int4_g64"),
        ("quant_linear", "M=60,N=1008,K=2048,dtype=fp16,weights=fp8,fp8_x=true"),
        ("quant_linear", "M=70,N=1024,K=1152,dtype=bf16,weights=fp8_block,round_x=true"),
        ("quant_linear", "M=70,N=1008,K=2064,dtype=bf16,weights=int8,round_x=true"),
        ("quant_gated_linear", "M=17,N=1001,K=1100,dtype=bf16,weights=int4_g128"),
        ("quant_moe", "M=90,E=7,N=384,K=512,top_k=3,dtype=bf16,weights=fp8_block"),
        ("moe", "M=90,E=7,N=328,K=520,top_k=3,dtype=fp16"),
    ],
)
def test_no_sampled_candidate_fails_on_odd_sizes(db, op, shape):
    assert tunedb.tune(op, shape, db=db, quick=True).timed > 5
    assert query(db, "SELECT backend, config, reason FROM timings WHERE failure NOT IN ('resources')") == []


def test_more_than_two_billion_elements():
    x, rows = random(16, 256), 2**23 + 72
    w = random(rows, 256, dtype=torch.int8)
    for candidate in (WIDE_SPLIT, TMA, UNFUSED):
        y = run("matmul", candidate, x, w.T)
        assert_close(y[:, -80:].contiguous(), truths.matmul(x, w[-80:].T), BF16)
    tall, up = w.to(BF16).mul_(1 / 1024), random(272, 256)
    del w
    for candidate in (TILED, TMA):
        y = run("gated_linear", candidate, tall, up, up)
        assert_close(y[-80:], truths.gated_linear(tall[-80:], up, up), BF16, 6)
    del y
    packed, last = quantize(tall, "int4"), quantize(tall[-72:], "int4")
    for candidate in (Candidate.of("triton_int4", INT4 | {"SPLIT_K": 2}), UNFUSED):
        y = run("quant_linear", candidate, x, packed.data, packed.scales)
        assert_close(y[:, -72:].contiguous(), truths.quant_linear(x, last), BF16, 4)


@pytest.mark.parametrize("backend", ["triton", "triton_tma"])
def test_experts_of_more_than_two_billion_elements(backend):
    x, w1, w2, weights, ids = truths.moe_arguments((3,), 2, 2048, 4096, 2, dtype=BF16, device="cuda")
    many = [w.new_zeros((130, *w.shape[1:])) for w in (w1, w2)]
    many[0][-2:], many[1][-2:] = w1, w2
    assert_close(
        run("moe", experts(backend, 64), x, *many, weights, ids + 128), truths.moe(x, w1, w2, weights, ids), BF16, 6
    )


@pytest.mark.parametrize("candidate", [TILED, WIDE_SPLIT, TMA])
def test_a_batch_of_65600_and_151936_columns(candidate):
    for a, b in [((65600, 2, 128), (65600, 128, 16)), ((3, 128), (128, 151936))]:
        a, b = random(*a), random(*b, dtype=torch.int8)
        assert_close(run("matmul", candidate, a, b), truths.matmul(a, b), BF16)


def test_descriptors_follow_their_tensors_on_the_stable_launch_path_too(monkeypatch):
    for direct in (triton_adapter.DIRECT_LAUNCH, set()):
        monkeypatch.setattr(triton_adapter, "DIRECT_LAUNCH", direct)
        monkeypatch.setattr(triton_adapter, "_binaries", {})
        calls = [(random(64, 128), random(80, 128)[8:]) for _ in range(3)]
        for args in calls:
            assert_close(launch(TMA, args), truths.linear(*args), BF16)


def test_one_captured_moe_serves_any_later_routing_and_never_waits_for_the_host():
    x, w1, w2, weights, ids = truths.moe_arguments((40,), 8, 64, 128, 2, dtype=BF16, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = moe(x, w1, w2, weights, ids)
    for routing in (ids.clone(), torch.zeros_like(ids), torch.randint_like(ids, 8)):
        ids.copy_(routing)
        graph.replay()
        assert_close(y, truths.moe(x, w1, w2, weights, ids), BF16, 6)


@pytest.mark.parametrize("activation", ["relu", "gelu", "gelu_tanh", "silu"])
def test_the_cudnn_back_end(activation):
    pytest.importorskip("cudnn")
    args = random(2, 9, 128), random(72, 128, scale=0.1), random(73)[1:], activation, random(2, 9, 72)
    assert_close(launch(Candidate("cudnn"), args), truths.linear(*args), BF16, 4)


@pytest.mark.parametrize("direct", [True, False])
def test_any_back_end_may_be_a_new_threads_first_work(monkeypatch, direct):
    if not direct:
        monkeypatch.setattr(triton_adapter, "DIRECT_LAUNCH", set())
        monkeypatch.setattr(triton_adapter, "_binaries", {})
    device = torch.device("cuda", 0)
    target, shapes = devices.target_of(device), {"attention": "B=1,Hq=4,Hkv=4,L=512,S=512,D=64,dtype=bf16"}
    for op in map(registry.load, registry.announced()):
        problem = problem_of(op.spec, shapes.get(op.name, op.examples[0]))
        for candidate in {c.backend: c for c in op.candidates(problem, target)}.values():
            args = op.inputs(problem, device)
            expected = (bound := bind(op.plan(candidate, problem, target, args), device))(*args)
            bound(*args)  # which leaves its memory in the allocator, so that the thread has none to ask CUDA for
            with ThreadPoolExecutor(1) as thread:
                fresh = bind(op.plan(candidate, problem, target, args), device)  # with no descriptor encoded yet
                torch.testing.assert_close(thread.submit(fresh, *args).result(), expected, msg=str(candidate))


def test_padding_tokens_that_hold_nan_give_zeros_on_every_back_end():
    op, target = registry.load("moe"), devices.target_of(torch.device("cuda", 0))
    args = x, _, _, weights, ids = truths.moe_arguments((300,), 4, 64, 128, 2, dtype=BF16, device="cuda")
    expected = truths.moe(*args)
    x[::3], weights[::3], ids[::3], expected[::3] = torch.nan, torch.nan, -1, 0
    backends = {c.backend: c for c in op.candidates(op.problem([*args, "silu"]), target)}
    for candidate in backends.values():
        assert_close(y := run("moe", candidate, *args), expected, BF16, 8)
        assert not y[::3].any()


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("attention", "B=2,Hq=4,Hkv=2,L=70,S=90,D=64,dtype=bf16,mask=boolean"),
        ("decode_attention", "B=3,Hq=4,Hkv=2,S=96,D=64,dtype=fp16,page=16"),
        ("varlen_attention", "B=3,Hq=4,Hkv=2,L=40,S=96,D=64,dtype=bf16,mask=causal,page=16,fp8_cache=true"),
        ("moe", "M=20,E=4,N=64,K=128,top_k=2,dtype=fp16"),
        ("quant_moe", "M=20,E=4,N=128,K=128,top_k=2,dtype=fp16,weights=int4_g64"),
        ("quant_linear", "M=20,N=128,K=128,dtype=fp16,weights=fp8"),
    ],
)
def test_the_stock_ways_of_a_t4_give_what_this_gpus_kernels_give(name, shape):
    op, device = registry.load(name), torch.device("cuda", 0)
    problem, results = problem_of(op.spec, shape), []
    args = op.inputs(problem, device)
    for target in (hardware.find("T4", []), devices.target_of(device)):
        results.append(bind(op.plan(op.default(problem, target), problem, target, args), device)(*args))
    torch.testing.assert_close(*results, atol=0.05, rtol=0.05)
