"""softmax, rms_norm and the attention ops as their users call them, on whichever devices there are."""

import itertools
from functools import partial
from math import gcd
from random import Random

import pytest
import torch
import torch.nn.functional as F
import truths
from helpers import query, served
from linear_cases import launch
from truths import assert_close

import tunedb
from tunedb import TunedbError, UsageError
from tunedb.core import hardware, registry
from tunedb.core.shapes import problem_of
from tunedb.lookup.buckets import top
from tunedb.runtime import devices
from tunedb.runtime.triton_adapter import Binary
from tunedb.tuner import warmup
from tunedb.tuner.measure.op_case import OpCase
from tunedb.tuner.selection import Scope
from tunedb.tuner.warmup import compile_ahead
from tunedb.workloads import workload
from tunedb_kernels import attention, decode_attention, rms_norm, softmax, varlen_attention
from tunedb_kernels.attention.split_kv import programs_for

pytestmark = pytest.mark.torch

OPS = ["softmax", "softmax_backward", "rms_norm", "add_rms_norm", "attention", "decode_attention", "rotary"]
OPS += ["varlen_attention", "rotary_append"]
BF16, FP32 = torch.bfloat16, torch.float32
ones = torch.ones


@pytest.fixture
def random(device):
    return lambda *shape, dtype=BF16, scale=1.0: truths.random(*shape, dtype=dtype, device=device, scale=scale)


@pytest.mark.parametrize("dtype", [BF16, torch.float16, FP32])
def test_softmax_over_any_dimension(random, dtype):
    x = random(3, 5, 7, 1, dtype=dtype, scale=3)
    for tensor, dim in [*itertools.product([x, x.transpose(0, 2)], range(-4, 4)), (x[0, 0, 0, 0], 0)]:
        assert_close(softmax(tensor, dim), tensor.double().softmax(dim), dtype)


def legal(name, shape, backend, knob):
    """A knob's legal values on an H100."""
    op = registry.load(name)
    candidates = op.candidates(problem_of(op.spec, f"{shape},dtype=bf16"), hardware.find("H100", []))
    return {c.config.get(knob) for c in candidates if c.backend == backend}


def test_short_ragged_rows_get_no_more_warps_than_hold_one():
    warps = [legal("softmax", f"M=4096,N={n}", "triton", "num_warps") for n in (457, 512, 1501)]
    assert warps == [{1}, {1, 4, 8}, {1, 4, 8}]


def test_very_short_ragged_rows_get_more_values_a_thread_only_as_they_grow_many():
    assert [legal("softmax", f"M={m},N=29", "triton", "VALUES") for m in (1, 16166, 10**6)] == [{8}, {16}, {32}]


def test_pytorchs_flash_kernel_is_for_small_calls_on_hopper():
    shapes = (f"B=4,Hq=8,Hkv=4,L={n},S={n},D=256" for n in (64, 1383))
    assert [bool(legal("attention", shape, "sdpa_flash", "")) for shape in shapes] == [True, False]


def test_no_split_count_leaves_most_of_the_gpu_idle_on_a_long_cache():
    counts = legal("decode_attention", "B=4,Hq=14,Hkv=14,S=11259,D=96", "triton", "SPLITS")
    assert (0 in counts, 4 in counts, 1 in counts) == (True, True, False)


@pytest.mark.parametrize(("sizes", "pooled"), [("S=1024", False), ("S=32768", True), ("S=1024,page=16", True)])
def test_sequences_share_their_programs_only_in_a_large_or_a_paged_cache(sizes, pooled):
    op, target = registry.load("decode_attention"), hardware.find("H100", [])
    case = OpCase(problem := problem_of(op.spec, f"B=16,Hq=32,Hkv=8,D=128,dtype=bf16,{sizes}"))
    portable = next(candidate for candidate in op.candidates(problem, target) if candidate.backend == "triton")
    plan = op.plan(portable, problem, target, case.stand_ins)
    grid = next(step.grid for step in plan.steps if hasattr(step, "grid"))
    assert grid[0] == (8 if pooled else 16 * 8)


def test_softmax_passes_a_gradient_check_twice_over(random):
    for dim in (0, -1):
        x = random(3, 5, dtype=torch.float64).requires_grad_()
        assert torch.autograd.gradcheck(softmax, (x, dim))
        assert torch.autograd.gradgradcheck(softmax, (x, dim))
    assert served("softmax_backward")


def test_rms_norm_is_pytorchs_with_its_default_eps_and_any_weight(random):
    x = random(2, 3, 40, scale=1e-3).transpose(0, 1)
    for weight in (None, random(40), random(40, dtype=FP32)):
        assert_close(rms_norm(x, weight), truths.rms_norm(x, weight, 2**-23), BF16)
    torch.testing.assert_close(rms_norm(x), F.rms_norm(x, (40,)))
    y, total = rms_norm(x, weight, 1e-5, residual=x)
    assert torch.equal(total, 2 * x)
    assert_close(y, truths.rms_norm(total, weight), BF16)


def test_rms_norms_gradients(random):
    x, residual, weight = (random(*shape, dtype=FP32).requires_grad_() for shape in [(2, 3, 16), (2, 3, 16), (16,)])
    y, total = rms_norm(x, weight, 0.1, residual=residual)
    ours = y.square() + total.sin() + rms_norm(x, None, 0.1) * rms_norm(residual, weight, 0.1)
    theirs = truths.rms_norm(x + residual, weight, 0.1).square() + (x + residual).sin()
    theirs = theirs + truths.rms_norm(x, None, 0.1) * truths.rms_norm(residual, weight, 0.1)
    gradients = (torch.autograd.grad(loss.sum(), (x, residual, weight)) for loss in (ours, theirs))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("lengths", [(40, 40), (9, 40), (40, 9), (1, 40)])
@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_attention_by_default_and_by_every_stock_back_end(random, lengths, dtype):
    (length, keys), op = lengths, registry.load("attention")
    seen, added = random(2, 1, length, keys) > 0, random(length, keys, dtype=dtype)
    seen[1, 0, 0], added[0] = False, -torch.inf
    masks = [(None, False, False), (None, True, False), (None, True, True), (seen, False, False), (added, False, False)]
    for (mask, is_causal, lower_right), by_token in itertools.product(masks, (False, True)):
        q, k, v = (random(2, n, h, 64, dtype=dtype).transpose(1, 2) for n, h in [(length, 4), (keys, 2), (keys, 2)])
        args = q if by_token else q.contiguous(), k, v, mask, is_causal, 0.2, True, lower_right
        results = [attention(*args[:4], is_causal=is_causal, scale=0.2, enable_gqa=True, lower_right=lower_right)]
        results += [
            launch(c, args, op) for c in op.candidates(op.problem(args), devices.target_of(q.device)) if not c.config
        ]
        for y in results:
            assert (y.transpose(1, 2) if by_token else y).is_contiguous()
            assert_close(y.contiguous(), truths.attention(*args), dtype, 6)


@pytest.mark.parametrize("at_once", [1, 2**27])
def test_decode_attention_over_a_contiguous_and_a_paged_cache(random, device, at_once, monkeypatch):
    monkeypatch.setitem(decode_attention.__globals__, "AT_ONCE", at_once)
    q, k, v = random(3, 6, 1, 32), random(3, 2, 48, 32), random(3, 2, 48, 32)
    assert_close(decode_attention(q, k, v), truths.attention(q, k, v), BF16, 4)
    lengths, starts = torch.tensor([[48, 0, 21], [40, 0, 3]], device=device)
    k[2, :, 21:], v[1], v[0, :, :40] = torch.nan, torch.nan, torch.nan
    expected = truths.decode_attention(q, k, v, lengths, None, starts, 0.3)
    for rest in [(k, v, lengths), truths.paged(k, v, lengths, 16)]:
        assert_close(decode_attention(q, *rest, starts=starts, scale=0.3), expected, BF16, 4)


def test_empty_sizes(random):
    for shape in [(0, 8), (3, 0)]:
        assert softmax(random(*shape)).shape == rms_norm(random(*shape), random(shape[1])).shape == shape
    for batch, length, keys in [(0, 3, 3), (2, 0, 3), (2, 3, 0)]:
        q, k = random(batch, 2, length, 16), random(batch, 2, keys, 16)
        assert torch.equal(attention(q, k, k, is_causal=True), torch.zeros_like(q))
        if length:
            assert torch.equal(decode_attention(q[:, :, 0], k, k), torch.zeros_like(q[:, :, 0]))


@pytest.mark.parametrize("name", OPS)
def test_opcheck(device, name):
    op = registry.load(name)
    args = [*op.inputs(problem_of(op.spec, op.examples[0]), torch.device(device))]
    if name == "attention":
        args[0] = args[0].transpose(1, 2).contiguous().transpose(1, 2)
    args[0].requires_grad_("softmax" in name or "norm" in name)
    assert set(torch.library.opcheck(op.overload, args).values()) == {"SUCCESS"}


def test_varlen_attention_takes_flash_attentions_arguments(random, device):
    q, k, v = random(7, 4, 16), random(12, 2, 16), random(12, 2, 16)
    tops, offsets = (torch.tensor(x, dtype=torch.int32, device=device) for x in ([0, 6, 7], [0, 8, 12]))
    y, lse = varlen_attention(q, k, v, tops, offsets, 6, 8, 0.0, 0.3, True, (2, -1), 5.0, return_softmax_lse=True)
    for rows, keys in [(slice(0, 6), slice(0, 8)), (slice(6, 7), slice(8, 12))]:
        expected, logs = truths.one_sequence(q[rows], k[keys], v[keys], scale=0.3, left=2, right=0, softcap=5.0)
        assert_close(y[rows], expected, BF16, 4)
        torch.testing.assert_close(lse[:, rows].double(), logs, atol=2e-3, rtol=2e-3)


def test_varlen_attention_takes_flash_attentions_other_arguments_at_their_defaults(random, device):
    q, tops = random(7, 2, 16), torch.tensor([0, 7], dtype=torch.int32, device=device)
    call, (expected, _) = partial(varlen_attention, q, q, q, tops, tops, 7, 7), truths.one_sequence(q, q, q)
    results = [
        call(0.0, None, False, (-1, -1), 0.0, None, False, False, None),
        call(deterministic=False, alibi_slopes=None, return_attn_probs=False),
        call(deterministic=True, window_size=(None, None), learnable_sink=None, page_table=None),
        call(seqused_q=None, qv=None, q_descale=None, attention_chunk=0, num_splits=1, pack_gqa=None, sm_margin=0),
        call(window_size=None, out=None, scheduler_metadata=None, num_splits=0, fa_version=2, s_aux=None),
    ]
    for y in results:
        assert_close(y, expected, BF16, 4)
    refused = {"alibi_slopes": ones(2), "return_attn_probs": True, "attention_chunk": 4, "out": q, "seqused_q": tops}
    for name, value in refused.items():
        with pytest.raises(UsageError, match=f"takes {name} only as"):
            call(**{name: value})
    with pytest.raises(TypeError, match="casual"):
        call(casual=True)


def test_decode_attention_with_a_window_sinks_and_an_fp8_cache(random, device):
    q, sinks, scale = random(2, 4, 16), random(4), torch.tensor(0.5, device=device)
    k, v = (random(2, 2, 40, 16).to(truths.E4M3) for _ in "kv")
    options = {"window": 9, "sinks": sinks, "k_descale": scale, "v_descale": scale, "return_softmax_lse": True}
    y, lse = decode_attention(q, k, v, torch.tensor([40, 5], device=device), **options)
    for b, length in enumerate([40, 5]):
        keys, values = (cache[b, :, :length].double().transpose(0, 1) / 2 for cache in (k, v))
        expected, logs = truths.one_sequence(q[b, None], keys, values, left=8, right=0, sinks=sinks)
        assert_close(y[b, None], expected, BF16, 4)
        torch.testing.assert_close(lse[b].double(), logs[:, 0], atol=2e-3, rtol=2e-3)


def test_a_softcap_of_none_as_a_models_config_has_it_caps_nothing(random):
    q, k = random(2, 4, 16), random(2, 2, 9, 16)
    assert torch.equal(decode_attention(q, k, k, window=5, softcap=None), decode_attention(q, k, k, window=5))
    tops = torch.tensor([0, 2], dtype=torch.int32, device=q.device)
    assert torch.equal(varlen_attention(q, q, q, tops, tops, softcap=None), varlen_attention(q, q, q, tops, tops))


@pytest.mark.parametrize(("left", "window"), [(-1, 0), (0, 256), (255, 256), (256, 1024), (4095, 4096), (4096, 0)])
def test_a_windows_size_and_sinks_are_traits(left, window):
    op, q = registry.load("varlen_attention"), ones(4, 2, 16)
    for sinks in (None, ones(2)):
        problem = op.problem((q, q, q, TOPS, TOPS, None, None, None, 3, 3, None, left, 0, 0.0, sinks, None, None))
        assert (problem["window"], problem["sinks"]) == (window, sinks is not None)


@pytest.mark.parametrize("queries", [1, 16, 2048])
@pytest.mark.parametrize(
    "options", ["D=64,page=1,sinks=true", "D=96,mask=window,window=256", "D=256,page=16,softcap=true,fp8_cache=true"]
)
def test_hoppers_kernels_are_the_default_under_every_option_and_copy_nothing(queries, options):
    op, target = registry.load("varlen_attention"), hardware.find("H100", [])
    case = OpCase(problem := problem_of(op.spec, f"B=40,Hq=10,Hkv=2,L={queries},S=2048,dtype=bf16,{options}"))
    default = op.default(problem, target)
    assert default.backend == ("gluon" if queries > 16 else "gluon_short" if problem["window"] else "gluon_split")
    assert not op.plan(default, problem, target, case.stand_ins).calls_functions


@pytest.mark.parametrize(("batch", "launches"), [(1, 2), (8, 1)])
def test_short_decoding_on_hopper_merges_only_where_its_heads_leave_most_sms_idle(batch, launches):
    op, target = registry.load("decode_attention"), hardware.find("H100", [])
    case = OpCase(problem := problem_of(op.spec, f"B={batch},Hq=32,Hkv=8,S=1024,D=128,dtype=bf16"))
    default = op.default(problem, target)
    assert (default.backend, len(case.binaries(default, target))) == ("gluon_short", launches)


def test_a_large_batch_whose_longest_length_is_only_a_hint_always_shares_out_its_keys():
    op, target = registry.load("varlen_attention"), hardware.find("H100", [])
    problem = problem_of(op.spec, "B=16,Hq=32,Hkv=8,L=1,S=256,D=128,dtype=bf16,page=16,mask=causal")
    assert {candidate.backend for candidate in op.candidates(problem, target)} == {"gluon_split", "triton_split"}


def test_they_compile_into_one_graph_for_any_length(random):
    def layer(x, weight):
        y, total = rms_norm(x, weight, residual=x)
        heads = y.transpose(1, 2)
        return softmax(decode_attention(total[:, -1], heads, attention(heads, heads, heads, is_causal=True)))

    compiled, weight = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager"), random(16)
    for x in (random(2, 5, 4, 16), random(2, 9, 4, 16)):
        assert torch.equal(compiled(x, weight), layer(x, weight))


def test_each_example_is_tuned_and_then_served_exactly(db, device):
    tunedb.tune(OPS, db=db, device=device, quick=True)
    assert query(db, "SELECT op, backend, config, reason FROM timings WHERE failure NOT IN ('resources')") == []
    tunedb.configure(db=db)
    for op in map(registry.load, OPS):
        op(*op.inputs(problem_of(op.spec, op.examples[0]), torch.device(device)))
        assert served(op.name) == {"exact": 1}


@pytest.mark.parametrize("name", OPS)
def test_every_problem_has_a_default_and_inputs_that_make_it(name):
    op, targets = registry.load(name), [hardware.find(gpu, []) for gpu in ("H100", "A100", "L4", "MI300X")]
    traits = {trait: {"D": [8, 80, 256], "page": [0, 16]}.get(trait, values) for trait, values in op.traits.items()}
    cases = [*itertools.product(itertools.product(*traits.values()), (32, 65600))]
    for values, size in Random(0).sample(cases, 60) if len(cases) > 400 else cases:
        sizes = dict.fromkeys(op.sizes, 48) | {next(iter(op.sizes)): size} | ({"L": 9} if "L" in op.sizes else {})
        shape = sizes | dict(zip(traits, values, strict=True))
        if "window" in shape and shape["mask"] != "window":
            shape["window"] = 0
        problem = problem_of(op.spec, shape)
        if problem.shape.get("fp8_cache") and (problem["dtype"] == "float32" or problem["D"] == 8):  # never aligned
            continue
        if not (problem.shape.get("wider_weight") and problem["dtype"] == "float32"):
            assert op.problem(op.inputs(problem, torch.device("meta"))) == problem
        assert all(op.default(problem, target) for target in targets), problem


@pytest.mark.parametrize(("batch", "keys", "programs"), [(1, 16384, 16), (1, 256, 2), (4, 16384, 16), (20, 4096, 16)])
def test_the_default_count_of_programs_fills_a_wave_at_any_batch(batch, keys, programs):
    problem = problem_of(registry.spec("decode_attention"), f"B={batch},Hq=32,Hkv=8,S={keys},D=128,dtype=bf16")
    config, target = {"BLOCK_S": 128, "SPLITS": 0, "num_warps": 4, "num_stages": 3}, hardware.find("H100", [])
    assert programs_for(problem, config, target, 16, batch, 8, batch * keys // 128) == programs


def test_a_range_is_stood_for_by_few_sizes_that_meet_every_kind_of_call():
    spec = registry.spec("softmax")
    entry = workload.entry_of(workload.Line("", "softmax", "M=1..100000,N=700..5000,dtype=bf16"), registry.spec)
    picked = [*entry.representatives([problem_of(spec, "M=40,N=2500,dtype=bf16")])]

    def kinds(sizes):
        return {(top(spec.sizes["N"], n), n.bit_length(), gcd(n, 16), (n > 2500) - (n < 2500)) for n in sizes}

    assert len(picked) < 20000
    assert kinds(problem["N"] for problem in picked) == kinds(range(700, 5001))


def test_compiling_ahead_can_plan_the_buckets_that_the_seed_has_of_these_ops(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(Binary, "is_compiled", lambda _: True)
    monkeypatch.setattr(Binary, "compile", lambda _: None)
    every = warmup._tuned_buckets
    monkeypatch.setattr(warmup, "_tuned_buckets", lambda *args: sorted(every(*args), key=str)[::83])
    assert compile_ahead(Scope(["softmax", "attention", "decode_attention"]), "H100", None, tmp_path)["binaries"] > 20


Q, K, TOPS = ones(2, 4, 3, 16), ones(2, 2, 5, 16), torch.tensor([0, 1, 4])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: softmax(ones(2, 3), 2), r"dim from -2 to 1 for \[2, 3\]; got 2"),
        (lambda: softmax(ones(3).long()), "got torch.int64"),
        (lambda: rms_norm(ones(2, 3), ones(2)), r"got \[2, 3\] and \[2\]"),
        (lambda: rms_norm(ones(3), ones(3).half()), "a weight as x or in float32"),
        (lambda: rms_norm(ones(2, 3), residual=ones(3)), r"residual like x, \[2, 3\]"),
        (lambda: attention(Q, K, K), "4 query heads and 2 key heads; pass enable_gqa=True"),
        (lambda: attention(Q[:, :3], K, K, enable_gqa=True), "a multiple of the key heads; got 3 and 2"),
        (lambda: attention(Q[0], Q[0], Q[0]), r"q of shape \[B, Hq, L, D\]"),
        (lambda: attention(*[ones(1, 1, 2, 20)] * 3), "multiple of 8, up to 256; got 20"),
        (lambda: attention(Q, Q.half(), Q), "in one dtype"),
        (lambda: attention(Q, Q, Q, ones(3, 3).bool(), is_causal=True), "not both"),
        (lambda: attention(Q, Q, Q, ones(3, 2).bool()), r"broadcasts to \[2, 4, 3, 3\]"),
        (lambda: attention(Q, Q, Q, ones(3, 3).long()), "in torch.bool or torch.float32"),
        (lambda: attention(Q, Q, Q, lower_right=True), "only with is_causal=True"),
        (lambda: decode_attention(Q, K, K), r"q of shape \[B, Hq, D\] or \[B, Hq, 1, D\]"),
        (lambda: decode_attention(Q[:, :, 0], K, K, ones(3).int()), r"lengths of shape \[2\]"),
        (lambda: decode_attention(Q[:, :, 0], K, K, None, ones(2, 1)), r"block_table of shape \[2, pages\], in int32"),
        (lambda: decode_attention(Q[:, :, 0], K, K, window=0), "a window of at least one key"),
        (lambda: decode_attention(Q[:, :, 0], K, K, window=(3, 0)), r"as an int, or None; got \(3, 0\)"),
        (lambda: decode_attention(Q[:, :, 0], K, K, None, ones(2).int(), window=3), r"block_table of shape \[2, pages"),
        (lambda: varlen_attention(*[Q[0]] * 3, TOPS, TOPS, window_size=3), r"window_size of \(left, right\)"),
        (lambda: decode_attention(Q[:, :, 0], K, K, sinks=ones(3)), r"sinks of shape \[4\]"),
        (lambda: decode_attention(Q[:, :, 0], K, K, k_descale=ones(())), "scales only for a cache in torch.float8"),
        (lambda: varlen_attention(Q, Q, Q, TOPS, TOPS), r"q of shape \[tokens, Hq, D\]"),
        (lambda: varlen_attention(*[Q[0]] * 3, TOPS), "cu_seqlens_k or seqused_k"),
        (lambda: varlen_attention(*[Q[0]] * 3, TOPS, TOPS[:2]), r"cu_seqlens_k of shape \[3\]"),
        (lambda: varlen_attention(*[Q[0]] * 3, TOPS, TOPS, dropout_p=0.1), "has no dropout"),
        (lambda: varlen_attention(*[Q[0]] * 3, TOPS, TOPS, softcap=-1), "a softcap that is positive"),
        (lambda: torch.ops.tunedb.rotary_append(*[Q[0]] * 5, K, K), "rotary_append needs, in one dtype"),
        (lambda: torch.ops.tunedb.rotary(Q, Q, *[ones(3, 4, 16)] * 2), r"cos and sin of \[B or 1, L, D\]"),
        (lambda: torch.ops.tunedb.rotary(Q, Q.half(), *[ones(1, 4, 16)] * 2), "rotary needs its tensors in one dtype"),
        (lambda: torch.ops.tunedb.rotary(*[Q[..., :6]] * 2, *[ones(1, 4, 6)] * 2), "up to 256; got 6"),
    ],
)
def test_an_unsupported_call_is_explained(call, message):
    with pytest.raises(UsageError, match=message):
        call()


def test_attention_has_no_backward_and_says_so():
    with pytest.raises(TunedbError, match="attention has no backward formula"):
        attention(Q.clone().requires_grad_(), Q, Q).sum().backward()
