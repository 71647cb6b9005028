"""Hopper's attention kernels under each of their options. They are in Gluon, which no interpreter runs."""

import pytest
import torch
import triton
import triton.language as tl
import truths
from test_kernels import DEVICE, HALF, each, random, run, seeded  # noqa: F401
from test_kernels_attention import HOPPER, assert_close, cached, extreme_mask, heads
from test_kernels_ragged import MIXED, SPECULATED, assert_both_close, packed
from triton.language.extra.cuda import gdc_launch_dependents, globaltimer

from tunedb.core.records import Candidate
from tunedb.runtime import devices
from tunedb.runtime.codegen import bind
from tunedb_kernels import varlen_attention
from tunedb_kernels.attention import hopper_short, tile_list
from tunedb_kernels.attention.varlen_attention import op

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not HOPPER, reason="needs Hopper")]

MANY = [*MIXED, (300, 20), (50, 0), (700, 700)] * 5  # more tiles than SMs
FAR = [(1, 9000), (70, 5000), (2, 70)]  # few tiles, which are cut into pieces
STREAMED = Candidate.of("gluon_split", {"BLOCK_S": 64, "num_stages": 4})


def short(per_sm, stages=2, block=64):
    config = {"BLOCK_S": block, "PER_SM": per_sm, "REGISTERS": 255, "num_warps": block // 16, "num_stages": stages}
    return Candidate.of("gluon_short", config)


def tiled(keys, turns=True, **more):
    return Candidate.of("gluon", {"BLOCK_M": 128, "BLOCK_N": keys, "TURNS": turns, "BAND": 0, **more})


def by_reference(args):
    return [result.double() for result in op.reference(*args)]


@pytest.mark.parametrize(
    ("candidate", "sizes", "options"),
    [
        (tiled(128), (10, 2, 128), {"right": 0, "page": 16}),
        (tiled(128, False), (4, 2, 96), {"right": 3, "used": True, "scale": -0.2, "sinks": True}),
        (tiled(128), (6, 1, 40), {"left": 37, "right": 0, "page": 48, "sinks": True}),
        (tiled(64), (3, 3, 128), {"left": 100, "page": 1, "softcap": 4.0}),
        (tiled(64), (4, 2, 256), {"left": 200, "right": 0, "page": 6}),
        (tiled(128), (7, 1, 128), {"right": 0, "page": 16, "fp8": True, "used": True, "softcap": 30.0}),
        (tiled(64), (2, 2, 192), {"fp8": True}),
    ],
    ids=["plain", "packed", "window", "capped", "wide", "fp8", "wide fp8"],
)
def test_prompts_decoding_and_long_contexts_in_one_launch(candidate, sizes, options):
    for batch in (MANY, FAR, [(1, 9), (2, 40)]):
        args, expected = packed(batch, sizes, **options)
        args = *args[:8], 700, *args[9:]
        first = run("varlen_attention", candidate, *args)
        assert_both_close(first, expected)
        assert torch.equal(run("varlen_attention", candidate, *args)[0], first[0])


def test_idle_entries_between_the_lists_sorted_parts_are_passed_over(monkeypatch):
    for name, value in {"BLOCK": 2, "CHUNK": 4, "SORTED": 8}.items():
        monkeypatch.setattr(tile_list, name, value)
    args, expected = packed([(3, 400), (0, 900), *MANY], (10, 2, 128), right=0, page=16)
    assert_both_close(run("varlen_attention", tiled(128), *args), expected)


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((6, 2, 128), {"right": 0, "page": 16}),
        ((5, 1, 72), {"left": 37, "right": 0, "page": 1, "softcap": 4.0, "sinks": True}),
        ((24, 1, 64), {"left": 100, "right": 3, "fp8": True, "used": True}),
        ((2, 2, 256), {"right": 0, "page": 48, "fp8": True, "used": True, "sinks": True}),
    ],
    ids=["plain", "window", "many rows", "fp8"],
)
def test_few_queries_a_sequence_and_one_with_more_than_were_announced(sizes, options):
    for batch in ([*SPECULATED, (35, 400), (2, 0)], [(1, 9000), (3, 2)]):
        args, expected = packed(batch, sizes, **options)
        for candidate in (STREAMED, short(0), short(2)):
            assert_both_close(run("varlen_attention", candidate, *args[:8], 5, *args[9:]), expected)


def test_large_blocks_of_a_narrow_cache():
    args, expected = packed([(1, 300), (1, 0), (3, 1), (1, 5000)], (6, 2, 128), page=16, right=0, fp8=True, used=True)
    for candidate in (Candidate.of("gluon_split", {"BLOCK_S": 128, "num_stages": 3}), short(1, block=128)):
        assert_both_close(run("varlen_attention", candidate, *args[:8], 1, *args[9:]), expected)


@triton.jit
def copy_late(to, source, COUNT: tl.constexpr):
    """The next kernel may start at once, and has 5 ms in which to read the old numbers."""
    gdc_launch_dependents()
    until = globaltimer() + 5_000_000
    while globaltimer() < until:
        pass
    tl.store(to + tl.arange(0, COUNT), tl.load(source + tl.arange(0, COUNT)))


@each("candidate", [STREAMED, short(0), short(2)])
def test_lengths_that_the_kernel_before_writes_last_of_all_are_the_ones_used(candidate):
    args, expected = packed([(1, 300), (1, 5), (1, 129), (1, 700)], (6, 2, 128), page=16, right=0)
    device, ends, true_ends = args[0].device, args[4][1:], args[4][1:].clone()
    attend = bind(op.plan(candidate, op.problem(args), devices.target_of(device), args), device)
    for halves in (0, 1, 3):
        ends.copy_(true_ends * halves // 2)
        copy_late[1,](ends, true_ends, 4)
        assert_both_close(attend(*args), expected)


def test_a_short_call_over_a_cache_too_large_for_32_bits(monkeypatch):
    monkeypatch.setattr(hopper_short, "_is_far", lambda cache: True)
    args, expected = packed([(1, 300), (1, 5)], (6, 2, 128), page=16, right=0)
    assert_both_close(run("varlen_attention", short(2), *args), expected)


@pytest.mark.parametrize(
    ("candidate", "longest"), [(STREAMED, 5), (short(2), 5), (tiled(128), 700)], ids=["few", "short", "many"]
)
def test_an_entry_of_the_table_that_is_no_page_hides_those_keys(candidate, longest):
    args, _ = packed([(4, 60), (1, 4000), (3, 30), (5, 40)], (6, 2, 128), page=16, right=0)
    args[6][0, 1], args[6][1, 77], args[6][3, 2] = -1, -1, len(args[1])
    assert_both_close(run("varlen_attention", candidate, *args[:8], longest, *args[9:]), by_reference(args))


@each("count", [70, 530])
def test_a_large_pool_and_more_sequences_than_a_pool(count):
    args, expected = packed([(1, 3 + 7 * n % 200) for n in range(count)], (6, 2, 128), page=16, right=0)
    assert_both_close(run("varlen_attention", STREAMED, *args), expected)


@each("candidate", [Candidate.of("gluon", STREAMED.config), short(0), short(2)])
def test_decoding_with_starts_over_a_contiguous_and_a_paged_cache(candidate):
    q, k, v, lengths = cached(7, 1, 128)
    starts = torch.tensor([3, 0, 0, 70], device=DEVICE)
    k[0, :, :3] = v[3, :, :70] = torch.nan
    expected = truths.decode_attention(q, k, v, lengths, None, starts)
    assert_close(run("decode_attention", candidate, q, k, v, lengths, None, starts), expected)
    assert_close(run("decode_attention", candidate, q, *truths.paged(k, v, lengths, 16), starts), expected)


@each("queries", [1, 40])
def test_one_graph_over_vllms_cache_follows_any_batch_that_is_padded(queries):
    cache = random(600, 2, 16, 256)  # by head, with each key beside its value
    (k, v), q = cache.transpose(1, 2).chunk(2, 3), random(4 * queries, 10, 128)[:, :6]
    table = torch.randperm(600, device=DEVICE).int().view(4, 150)[:, :140]
    tops, lengths = torch.zeros(5, dtype=torch.int32, device=DEVICE), torch.zeros(4, dtype=torch.int32, device=DEVICE)
    named = {"causal": True, "block_table": table, "seqused_k": lengths, "return_softmax_lse": True}
    varlen_attention(q, k, v, tops, None, queries, 128, **named)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = varlen_attention(q, k, v, tops, None, queries, 128, **named)
    for live, keys in [(4, [50, 2240, 41, 900]), (2, [1000, 77, 0, 0]), (0, [0, 0, 0, 0])]:
        tops.copy_(torch.arange(5).clamp(max=live) * queries)
        lengths.copy_(torch.tensor(keys))
        graph.replay()
        args = q, k, v, tops, None, lengths, table, None, queries, 128, None, -1, 0, 0.0, None, None, None
        assert_both_close(results, by_reference(args))


@each("size", [136, 256])
def test_dense_attention_with_wide_heads(size):
    for is_causal in (False, True):
        args = *heads(9, 12, 6, 333, 290, size), None, is_causal, None, True
        assert_close(run("attention", tiled(64, PAIRED=is_causal, BAND=1), *args), truths.attention(*args))


@each("keys", [336, 333])
def test_an_additive_mask_may_repeat_and_have_any_rows(keys):
    q, k, v = heads(20, 4, 2, 200, keys, 128)
    for shape in [(20, 4, 200, keys), (20, 1, 1, keys), (200, keys), (4, 1, keys)]:
        args = q, k, v, random(*shape, scale=2), False, None, True
        assert_close(run("attention", tiled(64, PAIRED=False, BAND=1), *args), truths.attention(*args))


def test_very_low_infinite_and_nan_masks_give_what_the_portable_kernel_gives():
    portable = Candidate.of("triton", {"BLOCK_M": 64, "BLOCK_N": 32, "BAND": 1, "num_warps": 4, "num_stages": 2})
    args = *heads(1, 2, 2, 12, 70, 128, HALF), extreme_mask(HALF)
    ours, theirs = (run("attention", c, *args) for c in (tiled(64, PAIRED=False, BAND=1), portable))
    torch.testing.assert_close(ours, theirs, atol=0.02, rtol=0.02, equal_nan=True)
