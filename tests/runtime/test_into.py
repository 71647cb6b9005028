"""An op's result in a tensor of the caller's."""

import pytest
import torch

import tunedb
from tunedb_kernels.rows.rms_norm import add_op

written = []


@tunedb.op(
    "tests::tripled",
    sizes={"n": "pow2"},
    problem=lambda x: {"n": len(x)},
    inputs=lambda problem, device: [torch.empty(problem["n"], device=device)],
)
def tripled(x: torch.Tensor) -> torch.Tensor:
    return 3 * x


def triple(x, y):
    written.append(y.data_ptr())
    torch.mul(x, 3, out=y)


@tripled.backend("planned", devices=["cpu"], default=True)
def _(plan, config, x):
    y = plan.empty(x.shape, x.dtype)
    plan.call(triple, x, y)
    return y


def test_a_back_end_writes_straight_into_it_in_every_call():
    x = torch.arange(8.0)
    for _ in range(3):
        out = torch.empty(8)
        assert tripled.into(out, x) is out
        assert out.equal(3 * x)
        assert written[-1] == out.data_ptr()
    assert tripled(x).data_ptr() != out.data_ptr()


def test_a_strided_one_gets_a_copy_and_its_neighbours_stay():
    x, room = torch.arange(8.0), torch.zeros(8, 2)
    tripled.into(room[:, 0], x)
    assert room.equal(torch.stack([3 * x, 0 * x], 1))


def test_it_is_the_first_of_several_results():
    x, residual, out = torch.randn(3, 4, 16)
    y, total = add_op.into(out, x, residual, None, 1e-6)
    assert y is out
    torch.testing.assert_close((y, total), add_op.reference(x, residual, None, 1e-6))


def test_in_inference_mode_too_a_warm_call_is_asked_nothing():
    asked = []
    call = add_op.where(lambda *args: asked.append(args) or True)
    with torch.inference_mode():
        x, residual = torch.randn(2, 5, 24)
        for _ in range(8):
            y, _ = call(x, residual, None, 0.5)
    assert len(asked) <= 3
    torch.testing.assert_close(y, add_op.reference(x, residual, None, 0.5)[0])


def test_another_shape_and_gradients_are_refused():
    with pytest.raises(tunedb.UsageError, match=r"cannot be put into \[2, 8\]"):
        tripled.into(torch.empty(2, 8), torch.ones(8))
    with pytest.raises(tunedb.UsageError, match="records no gradient"):
        tripled.into(torch.empty(8), torch.ones(8, requires_grad=True))
