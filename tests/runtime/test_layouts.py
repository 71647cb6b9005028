"""A back end is given only the layouts that it was checked on."""

import itertools
import random

import gpu_ops
import pytest
import torch
from torch import Tensor

import tunedb
from tunedb.core import registry

pytestmark = pytest.mark.torch

numbers = itertools.count()
BOTH = ["cpu", "cuda"]


def dense(rows, columns, device):
    return torch.randn(rows, columns, device=device)


MAKERS = {
    "dense": dense,
    "transposed": lambda rows, columns, device: dense(columns, rows, device).t(),
    "chunk": lambda rows, columns, device: dense(rows, 2 * columns, device).chunk(2, -1)[0],
    "stepped": lambda rows, columns, device: dense(rows, 2 * columns, device)[:, ::2],
    "expanded": lambda rows, columns, device: dense(1, columns, device).expand(rows, columns),
    "misaligned": lambda rows, columns, device: torch.randn(rows * columns + 1, device=device)[1:].view(rows, columns),
}


def declare(reference, tuned_on="dense", **options):
    given = {
        "sizes": {"M": "pow2", "N": "exact"},
        "problem": lambda x, *_: {"M": x.shape[:-1].numel(), "N": x.shape[-1]},
        "inputs": lambda problem, device: [MAKERS[tuned_on](problem["M"], problem["N"], device)],
    }
    return tunedb.op(f"toy::laid_out_{next(numbers)}", **given | options)(reference)


def as_a_kernel_reads(x, layout):
    """From its address alone, in the one layout that the author had in mind."""
    assert layout == "misaligned" or x.data_ptr() % 16 == 0
    return x.as_strided(x.shape, MAKERS[layout](*x.shape, "meta").stride())


def double(x: Tensor) -> Tensor:
    return 2 * x


def doubling(tuned_on="dense", **options):
    op, seen = declare(double, tuned_on, **options), []

    def kernel(x, y):
        seen.append(x.data_ptr())
        torch.mul(as_a_kernel_reads(x, tuned_on), 2, out=y)

    @op.backend("kernel", devices=BOTH)
    def build(plan, config, x):
        y = plan.empty(x.shape, x.dtype)
        plan.call(kernel, x, y)
        return y

    return op, seen


@pytest.mark.parametrize("tuned_on", MAKERS)
def test_every_layout_is_read_rightly_and_the_tuned_one_is_not_copied(tuned_on, device):
    op, seen = doubling(tuned_on)
    for given, _ in itertools.product(MAKERS, range(3)):  # the third call takes the hot path
        y = op(x := MAKERS[given](6, 8, device))
        assert torch.equal(y, 2 * x), given
        assert y.is_contiguous()
        if given == tuned_on:
            assert seen[-1] == x.data_ptr()


def test_random_views_of_any_rank_reach_a_flat_kernel_dense():
    op = declare(double)
    op.backend("flat", devices=BOTH)(
        lambda plan, config, x: plan.call(lambda x: 2 * x.as_strided([x.numel()], [1]).view(x.shape), x)
    )
    rng = random.Random(0)
    for _ in range(100):
        x = torch.randn([rng.randint(1, 5) for _ in range(rng.randint(1, 4))])
        x = x[tuple(slice(rng.randint(0, 1), None, rng.randint(1, 2)) for _ in x.shape)]
        x = x.permute(rng.sample(range(x.ndim), x.ndim))
        x = x.expand([3 if size == 1 and rng.random() < 0.5 else size for size in x.shape])
        assert torch.equal(op(x), 2 * x)


def test_a_transposed_example_is_not_taken_for_dense_because_the_first_call_had_one_row():
    op, _ = doubling("transposed")
    for rows in (1, 6):
        assert torch.equal(op(x := dense(rows, 8, "cpu")), 2 * x)


@pytest.mark.parametrize("given", ["dense", "transposed", "chunk", "stepped", "misaligned"])
def test_a_write_lands_in_the_view_and_nowhere_else(given, device):
    def add_one(x: Tensor, other: Tensor | None = None) -> tuple[Tensor, Tensor]:
        x += 1
        return x.sum(0), 2 * x

    op = declare(add_one, mutates=["x"])

    @op.backend("kernel", devices=BOTH)
    def build(plan, config, x, other):
        written = plan.call(lambda x: as_a_kernel_reads(x, "dense").add_(1), x)
        return plan.call(torch.sum, written, 0), plan.call(torch.mul, written, 2)

    x = MAKERS[given](6, 8, device)
    whole = x.as_strided([x.untyped_storage().nbytes() // 4], [1], 0)
    expected = whole.clone()
    twin = expected.as_strided(x.shape, x.stride(), x.storage_offset())
    for _ in range(3):
        outputs = op(x)
        torch.testing.assert_close(outputs, add_one(twin))
        assert torch.equal(whole, expected)
        assert all(output.is_contiguous() for output in outputs)


def test_an_op_that_only_writes_gives_none_for_a_view_too():
    def clear(x: Tensor) -> None:
        x.zero_()

    op, whole = declare(clear, mutates=["x"]), torch.ones(4, 8)

    @op.backend("kernel", devices=BOTH)
    def build(plan, config, x):
        plan.call(lambda x: as_a_kernel_reads(x, "dense").zero_(), x)

    assert op(whole[:, :4]) is None
    assert whole.sum(0).tolist() == [0] * 4 + [4] * 4


def test_the_output_has_the_strides_that_fake_promised_for_the_real_argument():
    op, _ = doubling(fake=lambda x: torch.empty_like(x))
    y = op(x := MAKERS["transposed"](6, 8, "cpu"))
    assert torch.equal(y, 2 * x)
    assert y.stride() == x.stride()


def test_gradients_flow_to_the_view():
    op, _ = doubling(backward=lambda ctx, grad: 2 * grad)
    whole = torch.randn(6, 16, requires_grad=True)
    y = op(half := whole.chunk(2, -1)[1])
    y.sum().backward()
    assert torch.equal(y, 2 * half)
    assert whole.grad[0].tolist() == [0] * 8 + [2] * 8


def test_asking_for_the_checked_layout_leaves_the_programs_random_numbers_alone(device):
    def seeded(problem, device):
        torch.manual_seed(0)
        return [torch.randn(problem["M"], problem["N"]).to(device)]

    op, _ = doubling(inputs=seeded)
    x = dense(6, 8, device)
    torch.manual_seed(7)
    expected = torch.randn(4, device=device)
    torch.manual_seed(7)
    op(x)
    assert torch.equal(torch.randn(4, device=device), expected)


def test_an_op_that_reads_any_layout_gets_the_callers_own_tensor():
    op, seen = declare(double, any_layout=True), []
    op.backend("torch", devices=BOTH)(lambda plan, config, x: plan.call(lambda x: seen.append(x) or 2 * x, x))
    op(x := MAKERS["chunk"](6, 8, "cpu"))
    assert seen[0] is x


def test_no_built_in_op_but_draw_pays_for_a_copy():
    ops = [registry.load(name) for name in registry.announced()]
    built_in = [op for op in ops if op.modules[0].startswith("tunedb_kernels")]
    assert built_in
    # `generate()` hands `draw` tensors that it has just made, which are contiguous.
    assert [op.name for op in built_in if not op.any_layout] == ["draw"]


@pytest.mark.gpu
def test_a_triton_kernel_reads_a_chunk_in_a_graph_too():
    x, graph = torch.randn(4001, device="cuda")[1::2], torch.cuda.CUDAGraph()
    assert torch.equal(gpu_ops.gpu_delayed(x), 2 * x)
    with torch.cuda.graph(graph):
        y = gpu_ops.gpu_delayed(x[1:])
    x.normal_()
    graph.replay()
    assert torch.equal(y, 2 * x[1:])
