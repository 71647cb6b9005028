"""`linear` as a PyTorch op, on whichever devices there are."""

import pytest
import torch
import torch.nn.functional as F
from linear_cases import assert_right, cases, launch

import tunedb
from tunedb import UsageError
from tunedb.core.records import Candidate
from tunedb_kernels import linear

pytestmark = pytest.mark.torch

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_stock_back_end_is_right_on_awkward_calls(device, dtype):
    for args in cases(dtype, device).values():
        assert_right(launch(Candidate("torch" if device == "cpu" else "cublas"), args), *args)


@pytest.mark.parametrize("config", tunedb.space(BLOCK_N=[256], swap=[False, True], upcast=[False, True]))
def test_the_blocked_back_end_is_right_on_awkward_calls(config):
    torch.manual_seed(0)
    wide = (torch.randn(3, 64).bfloat16(), torch.randn(700, 64).bfloat16() / 8, torch.randn(700).bfloat16())
    for args in [*cases(torch.bfloat16, "cpu").values(), wide]:
        assert_right(launch(Candidate.of("torch_blocked", config), args), *args)


@pytest.mark.parametrize(
    ("x", "w"), [((0, 8), (4, 8)), ((2, 0, 8), (4, 8)), ((3, 0), (4, 0)), ((2, 3, 0), (4, 0)), ((2, 3, 8), (0, 8))]
)
def test_empty_sizes_give_what_pytorch_gives(device, x, w):
    x, w = torch.randn(x, device=device).bfloat16(), torch.randn(w, device=device).bfloat16()
    for bias in (None, torch.randn(len(w), device=device).bfloat16()):
        assert torch.equal(linear(x, w, bias), F.linear(x, w, bias))


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_opcheck(device, bias, requires_grad):
    shapes = [(2, 8, 256), (256, 256), *[(256,)] * bias]
    args = [torch.randn(shape, device=device, dtype=torch.bfloat16, requires_grad=requires_grad) for shape in shapes]
    assert set(torch.library.opcheck(torch.ops.tunedb.linear.default, args).values()) == {"SUCCESS"}


def test_gradients_equal_pytorchs(device, formulas):
    args = [torch.randn(shape, device=device, requires_grad=True) for shape in [(2, 3, 16), (8, 16), (8,)]]
    with torch.no_grad():
        for _ in range(3):  # a plan in the hot path must not hide the next call from autograd
            assert not linear(*args).requires_grad
    ours, theirs = (torch.autograd.grad(f(*args).square().sum(), args) for f in (linear, F.linear))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((torch.ones(2, 3), torch.ones(4, 5)), r"got \[2, 3\] and \[4, 5\]"),
        ((torch.ones(2, 3), torch.ones(3)), r"w of shape \[N, K\]"),
        ((torch.ones(2, 3), torch.ones(4, 3), torch.ones(3)), r"bias of shape \[4\].*got \[3\]"),
        ((torch.ones(2, 3), torch.ones(4, 3).half()), "got torch.float32, torch.float16"),
        ((torch.ones(2, 3).int(), torch.ones(4, 3).int()), "got torch.int32"),
    ],
)
def test_mismatched_arguments_are_named(device, args, message):
    with pytest.raises(UsageError, match=message):
        linear(*(arg.to(device) for arg in args))
