"""The Triton back ends of softmax and RMSNorm on awkward calls: on the GPU, or else under Triton's interpreter."""

import pytest
import torch
import truths
from test_kernels import HALF, each, pytestmark, random, run, seeded  # noqa: F401
from truths import assert_close

from tunedb.core.records import Candidate
from tunedb_kernels.rows import backends

ONE_PASS = Candidate.of("triton", {"VALUES": 16, "num_warps": 4})
LOOPED = Candidate.of("triton_looped", {"BLOCK": 256, "num_warps": 2})
SPLIT, LAGGING = (Candidate.of("triton_split", {"BLOCK": 256, "LAG": lag, "num_warps": 2}) for lag in (1 << 20, 768))
each_backend = each("candidate", [ONE_PASS, LOOPED, SPLIT, LAGGING])


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    """The interpreter runs one program at a time, so waiting for another is in vain. And no call is small."""
    monkeypatch.setattr(backends, "SMALL", 0)
    if not torch.cuda.is_available():
        monkeypatch.setattr(backends, "PATIENCE", 1)


def awkward(dtype):
    yield random(3, 512, dtype=dtype, scale=3)
    yield random(1, 3, 601, dtype=dtype)
    yield random(9, 19, dtype=dtype)
    yield random(3, 1, dtype=dtype)
    yield random(3, 600, dtype=dtype)[:, 8:-8]
    yield random(3, 520, dtype=dtype)[:, 1:-7]
    yield random(520, 2, dtype=dtype).T
    yield random(2, 2, 264, dtype=dtype).transpose(0, 1)
    yield random(1, 264, dtype=dtype).expand(2, 264)


@each("dtype", [HALF, torch.float32])
@each_backend
def test_softmax_and_its_gradient(candidate, dtype):
    for x in awkward(dtype):
        y = run("softmax", candidate, x)
        assert_close(y, x.double().softmax(-1), dtype)
        assert_close(run("softmax_backward", candidate, x, y), truths.softmax_backward(x, y), dtype)


@each("candidate", [ONE_PASS, SPLIT])
def test_a_small_call_reads_long_odd_rows_with_no_fringe(candidate, monkeypatch):
    monkeypatch.setattr(backends, "SMALL", 4 * 1024)
    x, weight = random(3, 601, scale=3), random(601)
    assert_close(run("softmax", candidate, x), x.double().softmax(-1), HALF)
    assert_close(run("rms_norm", candidate, x, weight, 0.25), truths.rms_norm(x, weight, 0.25), HALF)


@each_backend
def test_softmax_of_extreme_rows_is_pytorchs(candidate):
    x = random(7, 601, dtype=torch.float32)
    x[0], x[1, :512], x[2, 300], x[3, 5], x[4] = -torch.inf, -torch.inf, torch.inf, torch.nan, torch.finfo(x.dtype).min
    x[5] += 30000
    x[6, 600] = torch.finfo(x.dtype).max
    assert_close(run("softmax", candidate, x), x.double().softmax(-1), x.dtype)


@each("dtype", [HALF, torch.float32])
@each_backend
def test_rms_norm_with_and_without_a_residual(candidate, dtype):
    for number, x in enumerate(awkward(dtype)):
        n = x.shape[-1]
        weight = [random(n, dtype=dtype), None, random(2 * n, dtype=torch.float32)[::2]][number % 3]
        assert_close(run("rms_norm", candidate, x, weight, 0.25), truths.rms_norm(x, weight, 0.25), dtype)
        if number % 2 == 0 or number in (1, 7):
            residual = random(*x.shape, dtype=dtype)
            y, total = run("add_rms_norm", candidate, residual, x, weight, 1e-5)
            assert torch.equal(total, x + residual)
            assert_close(y, truths.rms_norm(total, weight), dtype)


@each("candidate", [SPLIT, LAGGING])
def test_a_program_that_will_not_wait_for_the_rest_of_its_row_gives_the_same_bits(candidate, monkeypatch):
    x = random(4, 1001, dtype=torch.float32, scale=3)
    patient = run("softmax", candidate, x)
    monkeypatch.setattr(backends, "PATIENCE", 0)
    assert torch.equal(run("softmax", candidate, x), patient)
