"""The attention kernels on awkward calls: on the GPU, or else, but for Gluon's, under Triton's interpreter."""

import pytest
import torch
import torch.nn.functional as F
import truths
from test_kernels import DEVICE, GPU, HALF, HALVES, each, pytestmark, random, run, seeded  # noqa: F401

from tunedb.core.records import Candidate
from tunedb.runtime import devices
from tunedb.runtime.codegen import bind
from tunedb.runtime.plan import trace
from tunedb_kernels.attention import blind_rows

FLASH = Candidate.of("triton", {"BLOCK_M": 64, "BLOCK_N": 32, "BAND": 8, "num_warps": 4, "num_stages": 2})
GLUON = [
    Candidate.of("gluon", {"BLOCK_M": 128, "BLOCK_N": 128, "TURNS": False, "BAND": 1, "PAIRED": True}),
    Candidate.of("gluon", {"BLOCK_M": 192, "BLOCK_N": 64, "TURNS": True, "BAND": 4, "PAIRED": False}),
]
HOPPER = GPU and torch.cuda.get_device_capability() == (9, 0)
each_kernel = each("candidate", [FLASH, *(GLUON if HOPPER else [])])


def decoder(backend, splits):
    return Candidate.of(backend, {"BLOCK_S": 32, "SPLITS": splits, "num_warps": 4, "num_stages": 3})


each_decoder = each("candidate", [decoder("triton", 1), decoder("triton", 3), decoder("triton", 0)])


def assert_close(y, expected, dtype=HALF):
    truths.assert_close(y.contiguous(), expected, dtype, 4)


def heads(batch, q_heads, kv_heads, length, keys, size, dtype=HALF):
    q = random(batch, q_heads, length, size, dtype=dtype, scale=2)
    return q, *(random(batch, kv_heads, keys, size, dtype=dtype) for _ in "kv")


@each("lengths", [(1, 1), (130, 130), (70, 290), (200, 67)])
@each_kernel
def test_unequal_lengths_under_each_causal_mask(candidate, lengths):
    q, k, v = heads(1, 2, 1, *lengths, 64)
    for is_causal, lower_right in [(False, False), (True, False), (True, True)]:
        args = q, k, v, None, is_causal, None, True, lower_right
        assert_close(run("attention", candidate, *args), truths.attention(*args))


@each("size", [8, 72, 80, 128, 256])
@each_kernel
def test_head_sizes_and_groups(candidate, size):
    for dtype in HALVES:
        args = *heads(2, 6, 2, 21, 40, size, dtype), None, True, 0.1, True
        assert_close(run("attention", candidate if size <= 128 else FLASH, *args), truths.attention(*args), dtype)


@each_kernel
def test_any_strides_and_any_scale(candidate):
    q, k, v = random(2, 37, 3, 2, 64).permute(2, 0, 3, 1, 4)  # as one projection leaves them
    calls = [(q, k, v, None, True, scale) for scale in (None, -0.2, 0.0)] + [
        (q, k[:1].expand_as(k), v[:, :1].expand_as(v))
    ]
    if candidate == FLASH:
        calls += [(q.mT.contiguous().mT, random(2, 2, 37, 65)[..., 1:], random(2, 2, 37, 128)[..., ::2])]
    for args in calls:
        y = run("attention", candidate, *args)
        assert_close(y, truths.attention(*args))
        assert y.transpose(1, 2).is_contiguous() == (args[0] is q)


@each("dtype", [HALF, torch.float32])
def test_masks_broadcast_and_a_fully_masked_row_gives_zeros(dtype):
    q, k, v = heads(2, 2, 2, 19, 70, 16, dtype)
    seen, added = random(2, 1, 19, 70) > 0, random(19, 70, dtype=dtype)
    seen[1, 0, 4], seen[0, 0, 2, :64], added[3], added[5, :64] = False, False, -torch.inf, torch.finfo(dtype).min
    for mask in (seen, added, seen[0, 0, 0]):
        assert_close(run("attention", FLASH, q, k, v, mask), truths.attention(q, k, v, mask), dtype)


def extreme_mask(dtype, keys=70):
    """Each row is one kind of mask that models make. The second half of a row spans other blocks than the first."""
    least, mask = torch.finfo(dtype).min, torch.zeros(12, keys, dtype=dtype, device=DEVICE)
    very_low = max(-1e30, least)
    for row, value in enumerate([least, least, least, least, very_low, max(-1e12, least), -1e4, -torch.inf]):
        mask[row] = value
    mask[1, :40], mask[2, 40:], mask[3, 50:] = -torch.inf, -torch.inf, 0.75 * least
    mask[8, :64], mask[9, :64], mask[10, 3], mask[11, 66] = least, very_low, torch.nan, torch.inf
    return mask


@each("dtype", [*HALVES, torch.float32])
@each("candidate", [FLASH, Candidate("torch")])
def test_very_low_infinite_and_nan_masks_give_what_sdpa_gives(candidate, dtype):
    (q, k, v), mask = heads(1, 2, 2, 12, 70, 16, dtype), extreme_mask(dtype)
    for scale in (None, 1e-3):
        expected = F.scaled_dot_product_attention(*(x.float().cpu() for x in (q, k, v, mask)), scale=scale)
        expected[:, :, 10:] = torch.nan
        y = run("attention", candidate, q, k, v, mask, False, scale)
        torch.testing.assert_close(y.float().cpu(), expected, atol=0.02, rtol=0.02, equal_nan=True)
    if dtype != torch.float16:  # whose least value leaves float32 room for the scores
        assert_close(y[:, :, 0].contiguous(), v.double().mean(2), dtype)


@each("dtype", [HALF, torch.float32])
def test_the_stock_back_end_for_any_gpu_takes_any_call(dtype):
    q, k, v = heads(2, 4, 2, 19, 70, 17, dtype)
    q, k, v = q[..., 1:], k[..., 1:].contiguous(), v[..., 1:].mT.contiguous().mT
    seen, added = random(2, 1, 19, 70) > 0, random(19, 71, dtype=dtype)[:, 1:]
    seen[1, 0, 4], added[3] = False, -torch.inf
    calls = [(q, k, v, mask, False, 0.3, True) for mask in (None, seen, seen[..., :1], seen[0, 0, 0, 0], added)]
    calls += [(q, k[:, :, :n], v[:, :, :n], None, True, None, True, low) for n in (7, 70) for low in (False, True)]
    for args in calls:
        assert_close(run("attention", Candidate("torch"), *args), truths.attention(*args), dtype)


@each("block", [16, 64, 128])
def test_a_boolean_mask_may_hide_whole_blocks_and_have_any_strides(block):
    candidate = Candidate.of("triton", FLASH.config | {"BLOCK_N": block})
    (q, k, v), places = heads(2, 2, 1, 67, 547, 16), torch.arange(547, device=DEVICE)
    ahead = places - 7 * places[:67, None]
    padding = places >= torch.tensor([300, 547], device=DEVICE).view(2, 1, 1, 1)
    windows = torch.stack([(ahead > 0) & (ahead < 40), ahead % 32 == 31]).mT.contiguous().mT
    for mask in (padding, windows, places[:67, None] > 63):
        args = q, k, v, mask, False, None, True
        assert_close(run("attention", candidate, *args), truths.attention(*args))


def cached(q_heads, kv_heads, size, dtype=HALF):
    """With NaN in every slot that is past a sequence's length."""
    q, k, v = heads(4, q_heads, kv_heads, 1, 144, size, dtype)
    lengths = torch.tensor([144, 0, 1, 77], device=DEVICE)
    unused = (torch.arange(144, device=DEVICE) >= lengths[:, None])[:, None, :, None]
    return q[:, :, 0], k.masked_fill(unused, torch.nan), v.masked_fill(unused, torch.nan), lengths


@each("shape", [(2, 2, 64), (7, 1, 72), (18, 1, 16), (2, 1, 256)])
@each_decoder
def test_decoding_ignores_the_unused_slots_of_a_contiguous_or_a_paged_cache(candidate, shape):
    q, k, v, lengths = cached(*shape)
    expected = truths.decode_attention(q, k, v, lengths)
    assert not expected[1].any()
    assert_close(run("decode_attention", candidate, q, k, v, lengths), expected)
    assert_close(
        run("decode_attention", candidate, q, *truths.paged(k, v, lengths, 48 if shape[0] == 7 else 16)), expected
    )


@each_decoder
def test_decoding_with_starts_views_and_lengths_out_of_range(candidate):
    q, k, v = heads(3, 2, 1, 1, 101, 33, torch.float32)
    q, k, v = q[..., 1:], k[..., 1:], v[..., 1:].mT.contiguous().mT
    lengths, starts = torch.tensor([[2**40, -5], [-3, 0], [90, 37]], device=DEVICE).T
    for rest in [(), (lengths, None, starts, -0.3)]:
        assert_close(
            run("decode_attention", candidate, q, k, v, *rest), truths.decode_attention(q, k, v, *rest), q.dtype
        )


def test_more_shares_than_are_merged_at_once():
    q, k, v = heads(1, 2, 1, 1, 32 * 70, 16)
    assert_close(run("decode_attention", decoder("triton", 70), q, k, v), truths.decode_attention(q, k, v))


@each("dtype", [HALF, torch.float32])
@each("config", [{"PAIRS": 4, "num_warps": 1}, {"PAIRS": 16, "num_warps": 4}])
def test_rotary_with_shared_angles_or_each_sequences_own(config, dtype):
    for (batch, length, q_heads, k_heads, size), tables in [
        ((1, 1, 4, 1, 128), 1),
        ((3, 5, 7, 2, 80), 1),
        ((3, 5, 2, 2, 8), 3),
        ((2, 3, 3, 1, 256), 2),
    ]:
        q, k = random(batch, length, q_heads + k_heads, size, dtype=dtype).split([q_heads, k_heads], 2)
        angles = random(tables, length, size // 2, dtype=torch.float32, scale=3).repeat(1, 1, 2)
        cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
        for y, x in zip(run("rotary", Candidate.of("triton", config), q, k, cos, sin), (q, k), strict=True):
            assert_close(y, truths.rotary(x, cos, sin), dtype)


@each(("place", "normed"), [(None, False), (4, True), (7, False)])
def test_rotary_append_writes_its_own_places_of_the_cache_and_no_others(place, normed):
    q, k, v = random(2, 3, 7 * 80).split([3 * 80, 2 * 80, 2 * 80], 2)
    angles, caches = random(2, 3, 40, dtype=torch.float32, scale=3).repeat(1, 1, 2), random(2, 2, 2, 9, 80)
    tables, weights = [angles.cos().to(HALF), angles.sin().to(HALF)], [random(80) if normed else None for _ in "qk"]
    heads, expected, first = [x.unflatten(2, (-1, 80)) for x in (q, k, v)], caches.double(), place or 0
    for n, weight in enumerate(weights):
        heads[n] = truths.rotary(truths.rms_norm(heads[n], weight) if normed else heads[n], *tables)
    for cache, new in zip(expected, heads[1:], strict=True):
        cache[:, :, first : first + 3] = new.transpose(1, 2)[:, :, : 9 - first]
    where, fused = place and torch.tensor(place, device=DEVICE), Candidate.of("triton", {"PAIRS": 4, "num_warps": 4})
    assert_close(run("rotary_append", fused, q, k, v, *tables, *caches, where, *weights, 1e-5), heads[0].flatten(2))
    assert_close(caches, expected)


@each("mask_shape", [(2, 1, 9, 600), (1, 3, 9, 600), (2, 1, 1, 1)])
@each("by_token", [False, True])
def test_only_the_rows_that_see_no_key_are_cleared(mask_shape, by_token):
    seen = torch.zeros(mask_shape, dtype=torch.bool, device=DEVICE)
    seen[0, 0, ::2, -1] = seen[-1, -1, 1::4, 0] = True

    def build(plan, _, q, mask):
        blind_rows.clear(plan, out := plan.call(torch.clone, q), q, mask.expand(2, 3, 9, mask_shape[3]), by_token)
        return out

    q = random(2, 9, 3, 24).transpose(1, 2) if by_token else random(2, 3, 9, 24)
    for mask in (seen, torch.where(seen, 0, -torch.inf).to(HALF)):
        plan = trace(build, {}, None, devices.target_of(q.device), (q, mask), may_return_none=False)
        assert torch.equal(bind(plan, q.device)(q, mask), q * seen.any(3, keepdim=True))


@pytest.mark.skipif(not GPU, reason="needs a GPU")
def test_the_vendors_kernel_gives_zeros_to_a_query_that_sees_no_key():
    q, k, v = heads(2, 4, 4, 90, 70, 64)
    mask = random(2, 1, 90, 70) > 2
    for rest in [(mask,), (None, True, None, True, True)]:
        y = run("attention", Candidate("sdpa_general"), q, k, v, *rest)
        assert_close(y, truths.attention(q, k, v, *rest))
