"""Attention over ragged batches: the kernels on the GPU or under Triton's interpreter, and the CPU's way."""

from itertools import accumulate
from math import e, log2

import pytest
import torch
import truths
from test_kernels import DEVICE, GPU, HALF, each, pytestmark, random, run, seeded  # noqa: F401
from test_kernels_attention import assert_close, decoder, heads

from tunedb.core.records import Candidate
from tunedb.runtime import devices
from tunedb.runtime.codegen import bind
from tunedb.runtime.plan import trace
from tunedb_kernels.attention import leftovers, shares, split_kv, tile_list, varlen_attention

TILED = Candidate.of("triton", {"BLOCK_M": 64, "BLOCK_N": 32, "BAND": 4, "num_warps": 4, "num_stages": 3})
MIXED = [(70, 70), (1, 150), (0, 9), (3, 41), (130, 200), (2, 0), (40, 17)]  # each sequence's queries and keys
SPECULATED = [(5, 150), (1, 3), (0, 0), (4, 2), (5, 330)]
BATCHES = [(TILED, MIXED), *((decoder("triton_split", splits), SPECULATED) for splits in (1, 3))]
OPTIONS = [
    {},
    {"right": 0, "sinks": True},
    {"left": 37, "right": 0, "softcap": 4.0, "page": 16, "scale": -0.2},
    {"left": 100, "right": 3, "fp8": True, "used": True},
    {"right": 0, "page": 48, "fp8": True, "used": True, "sinks": True},
]


def sums(counts):
    return torch.tensor([0, *accumulate(counts)], dtype=torch.int32, device=DEVICE)


def packed(
    batch, sizes=(4, 2, 32) if GPU else (2, 1, 32), dtype=HALF, page=0, fp8=False, used=False, sinks=False, **options
):
    """The op's arguments, and its results. Two tokens pad q, and NaN fills every slot that no sequence has."""
    (counts, keys), (q_heads, kv_heads, size) = zip(*batch, strict=True), sizes
    room = -(-max(keys) // 48) * 48
    q = random(sum(counts) + 2, q_heads, size, dtype=dtype, scale=2)
    caches, lengths = random(2, len(batch), room, kv_heads, size, dtype=dtype), sums(keys).diff()
    caches[:, torch.arange(room, device=DEVICE) >= lengths[:, None]] = torch.nan
    caches, sinks = caches.to(truths.E4M3 if fp8 else dtype), random(q_heads, scale=3) if sinks else None
    scales = [torch.linspace(-1, 2, n, device=DEVICE) for n in (kv_heads, len(batch))] if fp8 else [None, None]
    k, v = caches.double()
    if fp8:
        scales[1] = scales[1][:, None]
        k, v = k * scales[0][:, None], v * scales[1][..., None, None]
    parts = zip(q[:-2].split(counts), k, v, keys, strict=True)
    outs, logs = zip(
        *(truths.one_sequence(x, y[:n], z[:n], sinks=sinks, **options) for x, y, z, n in parts), strict=True
    )
    expected = torch.cat([*outs, 0 * q[-2:]]), torch.cat([*logs, q.new_full((q_heads, 2), -torch.inf)], 1)

    table, spans = None, [n + 5 * used for n in keys]
    if page:
        k, v, _, table = truths.paged(*caches.to(dtype).transpose(2, 3), lengths, page)
        k, v = (pool.transpose(1, 2).to(caches.dtype) for pool in (k, v))
    else:
        k, v = (torch.cat([own[:n] for own, n in zip(cache, spans, strict=True)]) for cache in caches)
    where = sums(counts), None if page and used else sums(spans), lengths if used else None, table, None
    named = options.get("scale"), options.get("left", -1), options.get("right", -1), options.get("softcap", 0.0)
    return (q, k, v, *where, max(counts), max(keys), *named, sinks, *scales), expected


def assert_both_close(results, expected, dtype=HALF):
    assert_close(results[0], expected[0], dtype)
    torch.testing.assert_close(results[1].double(), expected[1], atol=2e-3, rtol=2e-3)


@each("options", OPTIONS)
@pytest.mark.parametrize(("candidate", "batch"), BATCHES, ids=["mixed", "whole", "split"])
def test_prompts_and_decoding_in_one_batch(candidate, batch, options):
    if not GPU and candidate.config.get("SPLITS") == 1 and options != OPTIONS[-1]:
        pytest.skip("the interpreter is slow")
    if GPU and options.get("fp8") and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs fp8")
    args, expected = packed(batch, **options)
    assert_both_close(run("varlen_attention", candidate, *args), expected)
    assert_both_close(varlen_attention.op.reference(*args), expected)


@pytest.mark.parametrize(("candidate", "count"), [(TILED, 20), (decoder("triton_split", 2), 2)])
def test_seqused_k_does_not_reach_the_next_sequences_keys(candidate, count):
    args, expected = packed([(count, 30), (1, 9), (2, 40)])
    too_many = *args[:5], args[4].diff() + 6, *args[6:]
    assert_both_close(torch.ops.tunedb.varlen_attention(*too_many), expected)
    assert_both_close(run("varlen_attention", candidate, *too_many), expected)


@pytest.mark.skipif(not GPU or torch.cuda.get_device_capability() < (8, 0), reason="needs PyTorch's flash kernel")
@each("options", [{}, {"right": 0, "used": True, "scale": -0.2}, {"left": 37, "right": 3}, {"left": 500}])
def test_pytorchs_kernel_gives_what_ours_give(options):
    args, expected = packed([*MIXED, (300, 20), (50, 0), (700, 700)], **options)
    for longest in (700, 64):
        assert_both_close(run("varlen_attention", Candidate("sdpa_flash"), *args[:8], longest, *args[9:]), expected)


@each(("sizes", "dtype"), [((3, 1, 72), HALF), ((1, 1, 8), torch.float32), ((17, 1, 16), HALF)])
def test_other_heads(sizes, dtype):
    for candidate, batch in [(TILED, [(3, 40), (66, 66)]), (decoder("triton_split", 2), [(4, 90), (2, 7)])]:
        args, expected = packed(batch, sizes, dtype, right=0)
        assert_both_close(run("varlen_attention", candidate, *args), expected, dtype)


def test_more_sequences_than_a_pool_and_more_tiles_than_are_sorted_together(monkeypatch):
    monkeypatch.setattr(shares, "POOLS", (2, 2))
    monkeypatch.setattr(tile_list, "BLOCK", 2)
    monkeypatch.setattr(tile_list, "CHUNK", 4)
    monkeypatch.setattr(tile_list, "SORTED", 8)
    for candidate, batch in BATCHES[::2]:
        args, expected = packed(batch, (2, 1, 16), right=0)
        assert_both_close(run("varlen_attention", candidate, *args), expected)


def test_many_heads_are_merged():
    args, expected = packed([(3, 90), (4, 2), (1, 70)], (48, 1, 16), right=0)
    assert_both_close(run("varlen_attention", decoder("triton_split", 1), *args), expected)


@each("options", [{"right": 0}, {"left": 20, "right": 0, "page": 16, "sinks": True}])
def test_a_sequence_may_have_more_queries_than_were_announced(options):
    args, expected = packed([(1, 50), (3, 9), (2, 70), (0, 3), (35, 40)], **options)
    assert_both_close(run("varlen_attention", decoder("triton_split", 2), *args[:8], 2, *args[9:]), expected)


def test_an_entry_of_the_table_that_is_no_page_hides_those_keys():
    args, _ = packed([(20, 60), (1, 40), (18, 30), (17, 40)], (2, 1, 64), page=16, right=0)
    table = args[6]
    table[0, 1], table[1, 0], table[3, 2] = -1, -1, len(args[1])
    expected = [result.double() for result in varlen_attention.op.reference(*args)]
    assert_both_close(run("varlen_attention", TILED, *args), expected)


def test_only_sequences_with_a_gap_in_their_pages_are_done_again():
    args, _ = packed([(20, 60), (18, 30), (2, 40)], (2, 1, 16), page=16, right=0)
    args[6][0, 3] = args[6][1, 2] = -1  # the second is past its sequence's keys

    def build(plan, _, *args):
        call = varlen_attention._call(*args)._replace(scale=16**-0.5 * log2(e))
        out, lse = plan.empty(call.q.shape, HALF), plan.empty(call.q.shape[1::-1], torch.float32)
        plan.call(torch.zero_, out)
        leftovers.launch(plan, call, out, lse)
        return out

    device = args[0].device
    y = bind(trace(build, {}, None, devices.target_of(device), args, may_return_none=False), device)(*args)
    assert_close(y[:20], varlen_attention.op.reference(*args)[0][:20].double())
    assert not y[20:].any()


@each("splits", [0, 1, 2])
def test_one_long_sequence_among_short_ones_is_shared(splits, monkeypatch):
    monkeypatch.setattr(split_kv, "POOLED_BYTES", 0)
    q, k, v = heads(6, 2, 1, 1, 700, 16)
    lengths = torch.tensor([3, 700, 0, 32, 33, 1], device=DEVICE)
    y = run("decode_attention", decoder("triton", splits), q, k, v, lengths)
    assert_close(y, truths.decode_attention(q, k, v, lengths))
