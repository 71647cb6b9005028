"""What a kernel's source shows of its integers, and of whether it can tell how it is launched. Nothing runs."""

import inspect

import pytest
import torch
import triton
import triton.language as tl
import widened_kernels as kernels
from triton.language.extra.cuda import num_warps as warps_here

from tunedb.core.records import Candidate
from tunedb.dropin.identity import Identity, Naming
from tunedb.dropin.widening.problems import Launched, Problems
from tunedb.dropin.widening.space import Space, config_of

pytestmark = pytest.mark.triton

X = torch.zeros(64)


def described(kernel, *args, **keywords):
    problems = Problems(Identity(kernel.fn, Naming(), lambda: -1), kernel, has_list=False)
    return problems.describe(Launched.of(inspect.signature(kernel.fn), args, keywords, (1,)))


@tl.core.builtin
def asks_the_compiler(_semantic=None):
    return tl.constexpr(_semantic.builder.options.num_warps)


@triton.jit
def added_in_assembly(a, b):
    return tl.inline_asm_elementwise("add.f32 $0, $1, $2;", "=r,r,r", [a, b], tl.float32, True, 1)


@triton.jit
def added(a, b):
    return a + b


@triton.jit
def many_ways(x, y, n, WAY: tl.constexpr):
    places = tl.arange(0, 64)
    values = tl.load(x + places, places < n)
    if WAY == "an alias of num_warps":
        values += warps_here()
    if WAY == "a builtin of its own":
        values += asks_the_compiler()
    if WAY == "assembly in a scan":
        values = tl.associative_scan(values, 0, added_in_assembly)
    if WAY == "a scan":
        values = tl.associative_scan(values, 0, added)
    if WAY == "in place":
        tl.store(x + places, values, places < n)
    if WAY == "shifted in place":
        tl.store(x + places + 1, values, places < n)
    if WAY == "read back":
        tl.store(y + places, values)
        values = tl.load(y + places)
    if WAY == "warp specialisation":
        for _ in tl.range(0, n, warp_specialize=True):
            values += 1
    if WAY == "a search":
        while tl.load(x + n) > 0:
            n -= 1
    if WAY == "a lock":
        while tl.atomic_cas(y, 0, 1) == 1:
            pass
    if WAY == "a flag":
        while tl.load(y) == 0:
            pass
    if WAY == "another's flag":
        while tl.load(x, volatile=True) == 0:
            pass
    if WAY == "impure assembly":
        tl.inline_asm_elementwise("bar.sync 1;", "=r", [], tl.int32, False, 1)
    tl.store(y + places, values, places < n)


@pytest.mark.parametrize(
    ("way", "is_portable"),
    [
        ("plainly", True),
        ("a scan", True),
        ("in place", True),
        ("a search", True),
        ("an alias of num_warps", False),
        ("a builtin of its own", False),
        ("assembly in a scan", False),
        ("shifted in place", False),
        ("read back", False),
        ("warp specialisation", False),
    ],
)
def test_only_a_kernel_that_cannot_tell_how_it_is_launched_is_portable(way, is_portable):
    assert described(many_ways, X, X.clone(), 60, way).usage.is_portable == is_portable


@pytest.mark.parametrize("way", ["a search", "a lock", "a flag", "another's flag", "impure assembly"])
def test_a_loop_on_what_another_program_writes_may_wait_for_it(way):
    assert described(many_ways, X, X.clone(), 60, way).usage.may_wait == (way != "a search")


@triton.jit
def with_tuples(x, log, shape, strides, step):
    places = tl.arange(0, 64)
    tl.store(log + step, tl.sum(tl.load(x + places * strides[0], places < shape[0])))


@triton.jit
def tiled(x, y, rows, columns, stride):
    tile = tl.make_tensor_descriptor(x, [rows, columns], [stride, 1], [8, 8]).load([0, 0])
    tl.store(y, tl.sum(tile))


@pytest.mark.parametrize(
    ("kernel", "args", "sizes"),
    [
        (kernels.dropped_out, (X, X.clone(), 60, 7, 3, 64), {"n": 60}),
        (kernels.normalised, (X, X.clone(), 60, 64, 3, 64), {"n": 60}),
        (kernels.prefix_sums, (X, X.clone(), X.int(), 64, 64), {}),
        (with_tuples, (X, X.clone(), (60, 5), (1, 64), 9), {"shape[0]": 60}),
        (tiled, (X, X.clone(), 8, 7, 8), {"rows": 8, "columns": 7}),
    ],
)
def test_the_sizes_are_the_integers_that_bound_the_work(kernel, args, sizes):
    assert dict(described(kernel, *args).problem.sizes[:-3]) == sizes


def test_a_counter_that_indexes_one_element_makes_no_new_problem_and_a_strides_alignment_does():
    def problem(stride, step):
        return described(with_tuples, X, X.clone(), (60,), (stride,), step).problem

    assert len({problem(2, step) for step in (0, 1, 2, 16, 2**40)}) == 1
    assert len({problem(stride, 0) for stride in (1, 2, 3, 16, 32)}) == 3


def test_a_block_that_is_far_too_wide_for_its_warps_only_gets_more_of_them():
    own = Candidate.of("triton", {"num_warps": 4})
    space = Space(own, config_of({}), config_of({}), dict, lambda candidate, config: config, ())
    usage = described(kernels.normalised, X, X, 60, 64, 3, 1 << 16).usage
    assert [step.config for step in space.neighbours(own, "nvidia", usage)] == [{"num_warps": 16}, {"num_warps": 32}]


@pytest.mark.parametrize(
    ("maker", "options"), [("nvidia", {"maxnreg"}), ("amd", {"waves_per_eu", "kpack"}), ("intel", {"grf_mode"})]
)
def test_each_maker_has_options_of_its_own_and_a_stored_config_may_set_no_other(maker, options):
    own = Candidate.of("triton", {"num_warps": 4})
    space = Space(own, config_of({}), config_of({}), dict, lambda candidate, config: config, ())
    steps = space.neighbours(own, maker, described(kernels.doubled, X, X, 60, 0, 64).usage)
    assert {name for step in steps for name in step.config} >= {"num_warps", "num_stages", *options}
    assert {*steps} <= {*space.whole(maker)}
    for odd in ({"num_warps": 3}, {"num_warps": 8, "BLOCK": 1}, {"num_warps": 4, "ir_override": "x"}, {}):
        assert Candidate.of("triton", odd) not in space


def test_an_argument_that_triton_does_not_specialise_tells_no_binaries_apart():
    kernel = triton.jit(kernels.doubled.fn, do_not_specialize=["n"])
    assert len({described(kernel, X, X, n, 0, 64).problem.traits for n in (1, 16, 17)}) == 1
