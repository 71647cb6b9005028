"""The check that stands between a candidate and its time."""

from contextlib import nullcontext
from copy import copy
from types import SimpleNamespace

import pytest
import torch

from tunedb.core import registry
from tunedb.core.shapes import problem_of
from tunedb.tuner.measure.op_case import OpHarness, tensors
from tunedb_kernels.gemm.linear import op

pytestmark = pytest.mark.torch


def checker(shape, op=op):
    torch.manual_seed(0)
    harness = OpHarness(op, problem_of(op.spec, shape), torch.device("cpu"))
    judge, args = harness.judge, harness.arena.sets[0]
    return SimpleNamespace(check=lambda run: judge.check(lambda: nullcontext(tensors(run(*args)))))


def split_k(x, w, bias, *_, shares=8, partials=torch.float32):
    pairs = zip(x.float().chunk(shares, 1), w.float().chunk(shares, 1), strict=True)
    return sum((a @ b.T).to(partials).float() for a, b in pairs).to(x.dtype)


@pytest.mark.parametrize("partials", [torch.float32, torch.bfloat16])
def test_split_k_over_a_long_reduction_is_accepted(partials):
    outcome = checker("M=16,N=256,K=32768,dtype=bf16").check(lambda *args: split_k(*args, partials=partials))
    assert outcome.failure is None
    assert outcome.error > 0


def test_the_tolerance_grows_with_the_reduction():
    def one_at_a_time(x, w, *_):
        total = torch.zeros(len(x), len(w))
        for k in range(x.shape[1]):
            total += x[:, k, None] * w[:, k]
        return total

    outcome = checker("M=8,N=64,K=32768,dtype=fp32").check(one_at_a_time)
    assert outcome.failure is None
    nudged = checker("M=8,N=64,K=16,dtype=fp32").check(lambda x, w, *_: x @ w.T + outcome.error)
    assert nudged.failure == "wrong"


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x, w, bias, *_: split_k(x[:, :-1], w[:, :-1], None) + bias,  # one term of 32768
        lambda x, w, bias, *_: split_k(x, w, None),
        lambda x, w, bias, *_: (split_k(x, w, None) + bias).float(),
        lambda x, w, bias, *_: (split_k(x, w, None) + bias).T.contiguous().T,
        lambda x, w, bias, *_: (split_k(x, w, None) + bias)[:8],
    ],
)
def test_small_mistakes_are_still_caught_over_a_long_reduction(mistake):
    assert checker("M=16,N=256,K=32768,dtype=bf16,bias=true").check(mistake).failure == "wrong"


def test_reading_past_an_input_poisons_the_result():
    def overread(x, w, *_):
        return x.as_strided(x.shape, x.stride(), x.storage_offset() + 1) @ w.T

    assert "NaN" in checker("M=4,N=8,K=8,dtype=fp32").check(overread).reason


def test_an_op_with_a_fake_runs_its_reference_only_in_high_precision_and_still_checks_dtypes():
    dtypes = []
    counted = copy(attention := registry.load("decode_attention"))
    vars(counted)["reference"] = lambda q, *rest: dtypes.append(q.dtype) or attention.reference(q, *rest)
    check = checker(attention.examples[0], counted).check
    assert dtypes == [torch.float32]
    assert check(attention.reference).failure is None
    assert check(lambda *args: attention.reference(*args).float()).failure == "wrong"
