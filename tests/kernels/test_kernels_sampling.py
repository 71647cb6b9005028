"""The kernels of top-k, top-p and the draw on awkward rows: on the GPU, or else under Triton's interpreter."""

from random import Random

import pytest
import torch
from test_kernels import DEVICE, GPU, HALF, each, pytestmark, run, seeded  # noqa: F401

from tunedb.core.records import Candidate
from tunedb_kernels.rows import draw, top_k_top_p

ROUNDING = 2e-6  # of a row's probability, as docs/ops.md promises
DEFAULT = Candidate.of("triton", top_k_top_p.CONFIGS[0])
SMALL = Candidate.of("triton", top_k_top_p.CONFIGS[1])


def masked(candidate, logits, k, p):
    """On the CPU. The logits are left as they are."""
    ours = logits.to(DEVICE, copy=True)
    run("top_k_top_p", candidate, ours, *(None if each is None else each.to(DEVICE) for each in (k, p)))
    return ours.cpu()


def by_definition(logits, k, p, leeway):
    wide = logits.double()
    top_k_top_p.mask_by_sorting(wide, k, None if p is None else torch.where(p < 1, p.double() + leeway, p))
    return wide


def assert_keeps_the_right_tokens(candidate, logits, k=None, p=None):
    k = None if k is None else torch.tensor(k, dtype=torch.int32).expand(len(logits))
    p = None if p is None else torch.tensor(p, dtype=torch.float32).expand(len(logits))
    found = masked(candidate, logits, k, p).double()
    fewest, most = by_definition(logits, k, p, -ROUNDING), by_definition(logits, k, p, ROUNDING)
    is_right = (found == fewest) | (found == most) | (found.isnan() & logits.isnan())
    assert is_right.all(), f"rows {(~is_right).any(1).nonzero().flatten().tolist()}"


def kinds_of_row(n):
    """Flat, peaked, cold, with many ties, far from zero, and masked in three ways."""
    rows = torch.randn(8, n)
    rows[1] = -1.3 * torch.randperm(n).add(1).log()
    rows[2] *= 300
    rows[3] = rows[3].round()
    rows[4] += 1000
    for row, mask in zip(rows[5:], (-torch.inf, -1e4, torch.finfo(torch.float32).min), strict=True):
        row[1:][torch.rand(n - 1) < 0.97] = mask
    return rows


@each("k, p", [(50, None), (None, 0.9), (200, 0.6)])
def test_each_kind_of_row_keeps_what_a_sort_keeps(k, p):
    assert_keeps_the_right_tokens(SMALL, kinds_of_row(1201), k, p)


def test_each_row_has_its_own_k_and_p():
    k, p = [1, 0, -1, 999, 1000, 2**31 - 1, 700, 5], [0.9, 0.0, 0.5, 0.999, 1.0, 1e-6, -1.0, torch.nan]
    assert_keeps_the_right_tokens(DEFAULT, torch.randn(8, 1000).to(HALF), k, p)


def test_top_k_keeps_all_that_tie_and_top_p_the_last_of_them():
    logits = torch.zeros(2, 1024)
    logits[:, ::2] = -0.0
    found = masked(SMALL, logits, torch.tensor([3, 3], dtype=torch.int32), torch.tensor([1.0, 0.25]))
    assert found[0].isfinite().all()
    assert found[1].isfinite().nonzero().flatten().tolist() == [*range(768, 1024)]


def test_a_row_with_no_softmax_gets_only_top_k():
    logits = torch.randn(6, 100)
    logits[0], logits[1, 7], logits[2, 7], logits[3, :9], logits[4, 3] = (
        -torch.inf,
        torch.inf,
        torch.nan,
        torch.nan,
        3e38,
    )
    logits[5, 9] = -torch.tensor(torch.nan)
    assert_keeps_the_right_tokens(DEFAULT, logits, 5, 0.5)


def test_any_strides_and_sizes_and_nothing_beside_the_logits_is_written():
    k, p = torch.tensor([9, 2], dtype=torch.int32), torch.tensor([0.8, 0.7])
    for columns in (slice(32), slice(1, 20), slice(0, 40, 2), slice(1)):
        whole = torch.randn(2, 48).to(DEVICE)
        wanted = whole.cpu().clone()
        top_k_top_p.mask_by_sorting(wanted[:, columns], k, p)
        run("top_k_top_p", DEFAULT, whole[:, columns], k.to(DEVICE), p.to(DEVICE))
        assert torch.equal(whole.cpu(), wanted)


@pytest.mark.skipif(not GPU, reason="too slow for the interpreter")
@each("dtype", [torch.float32, torch.bfloat16])
@each("n", [50257, 128256])
def test_a_real_vocabulary_gets_the_same_tokens_from_every_config_and_in_any_batch(n, dtype):
    logits = kinds_of_row(n).repeat(2, 1).to(dtype)
    k = torch.tensor([0] * 8 + [50, 1000, 20, n // 2, n - 1, 40, 10_000, 64], dtype=torch.int32)
    p = torch.rand(16).sqrt()
    assert_keeps_the_right_tokens(DEFAULT, logits, k.tolist(), p.tolist())
    wanted = masked(DEFAULT, logits, k, p)
    for config in top_k_top_p.CONFIGS:
        assert torch.equal(masked(Candidate.of("triton", config), logits[:11], k[:11], p[:11]), wanted[:11])


def random_row(rng, n):
    fill = rng.choice([torch.Tensor.normal_, torch.Tensor.uniform_, torch.Tensor.cauchy_, torch.Tensor.exponential_])
    scale = rng.choice([1e-40, 1e-7, 1e-3, 1, 1, 3, 10, 1e3, 1e30]) * rng.choice([1, -1])
    row = fill(torch.empty(n)) * scale + rng.choice([0, 0, 5, -2e4, 1e6])
    if rng.random() < 0.3:
        row[torch.rand(n) < rng.random()] = rng.choice([-torch.inf, -1e9, -3e38, -100.0])
    return row.bfloat16().float() if rng.random() < 0.5 else row


@pytest.mark.skipif(not GPU, reason="too slow for the interpreter")
@each("n", [5, 301, 5000])
def test_random_rows_keep_what_a_sort_keeps(n):
    rng = Random(n)
    logits = torch.stack([random_row(rng, n) for _ in range(500)])
    k = [rng.choice([0, 0, 1, 2, 50, rng.randint(1, n), n - 1]) for _ in logits]
    p = [rng.choice([1, 0, rng.random(), rng.random(), 0.9, 0.999, 1 - 6e-8]) for _ in logits]
    assert_keeps_the_right_tokens(DEFAULT, logits, k, p)


@each("n", [1, 2500, *([128256] if GPU else [])])
def test_the_draw_is_multinomials_and_names_the_rows_that_have_no_softmax(n):
    scores = torch.cat([kinds_of_row(n), torch.randn(4, n)]).to(DEVICE)
    scores[8], scores[9], scores[10, -1], scores[11, 0] = (
        torch.finfo(scores.dtype).min,
        -torch.inf,
        torch.nan,
        torch.inf,
    )
    torch.manual_seed(1)
    noise = torch.ones_like(scores)
    noise[:9].exponential_()
    tokens, spoilt = run("draw", Candidate.of("triton", draw.CONFIGS[0]), scores, noise)
    torch.manual_seed(1)
    assert tokens.tolist() == [*torch.multinomial(scores[:9].softmax(-1), 1)[:, 0].tolist(), 0, 0, 0]
    assert spoilt.tolist() == [False] * 9 + [True] * 3
