"""Declaring an op: its plans, its fingerprints, and mistakes in the declaration."""

import importlib.util
import itertools

import pytest
import torch
import toy_ops
from torch import Tensor

import tunedb
from tunedb import UsageError
from tunedb.runtime.fingerprint import Source

pytestmark = pytest.mark.torch

numbers = itertools.count()
CLASSY = {"of_a_class", "an_object", "a_method"}

MODULE = '''
import triton
import triton.language as tl

SCALE = tl.constexpr(2)

@triton.jit
def helper(x):
    return x * SCALE

@triton.jit
def first_kernel(x):
    """Scale."""
    tl.store(x, helper(tl.load(x)))  # in place

@triton.jit
def second_kernel(x):
    tl.store(x, 0)

class Tiling:
    WIDTH = 16

    def __init__(self, size):
        self.size = size

    @property
    def grid(self):
        count = self.size // self.WIDTH
        return [count * step for step in (1,)]

    @staticmethod
    @triton.jit
    def kernel(x):
        tl.store(x, 5)

def configs(function):
    return function

@configs
def first(plan, config, x):
    plan.launch(first_kernel, (1,), x)

def second(plan, config, x):
    plan.launch(second_kernel, (1,), x)

def of_a_class(plan, config, x):
    plan.launch(Tiling.kernel, Tiling(len(x)).grid, x)

class Builder(Tiling):
    def __call__(self, plan, config, x):
        return plan.call(abs, x)

an_object = Builder(1)
a_method = an_object.__call__
'''


@pytest.mark.triton
@pytest.mark.parametrize(
    ("old", "new", "stale"),
    [
        ("return x * SCALE", "return x + SCALE", {"first"}),
        ("constexpr(2)", "constexpr(3)", {"first"}),
        ("@triton.jit\ndef second", "@triton.jit(do_not_specialize=['x'])\ndef second", {"second"}),
        ("second_kernel, (1,)", "second_kernel, (2,)", {"second"}),
        ("count", "programs", set()),
        ("step", "stride", set()),
        ("count * step", "step * count", CLASSY),
        ("WIDTH = 16", "WIDTH = 32", CLASSY),
        ("tl.store(x, 5)", "tl.store(x, 6)", CLASSY),
        ("abs, x", "min, x", {"an_object", "a_method"}),
        ("# in place", "# where it is", set()),
        ("Scale.", "Double.", set()),
        ("import triton\n", "\n\n\nimport triton\n", set()),
        ("tl.store(x, 0)", "tl.store(\n        x,\n        0,\n    )", set()),
        ("@configs\n", "@configs\n@configs\n", set()),
    ],
)
def test_only_the_back_end_that_reaches_an_edit_goes_stale(tmp_path, old, new, stale):
    def fingerprints(text):
        path = tmp_path / f"kernels_{next(numbers)}.py"
        path.write_text(text)
        spec = importlib.util.spec_from_file_location(path.stem, path)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return {name: Source(getattr(module, name)).fingerprint for name in ("first", "second", *CLASSY)}

    assert old in MODULE
    before, after = fingerprints(MODULE), fingerprints(MODULE.replace(old, new))
    assert {name for name in before if before[name] != after[name]} == stale


def test_the_fingerprints_that_the_first_release_stored_are_still_current():
    assert Source(toy_ops.build).matches("57c8bd740fc4a3a8")
    assert not Source(toy_ops.work).matches("57c8bd740fc4a3a8")


def declare(reference, **options):
    given = {"sizes": {"n": "pow2"}, "problem": lambda x, *_: {"n": len(x)}, "inputs": None} | options
    return tunedb.op(f"toy::declared_{next(numbers)}", **given)(reference)


def identity(x: Tensor) -> Tensor:
    return x.clone()


def test_scalars_lists_views_and_several_outputs_reach_the_plan():
    def halves(x: Tensor, dims: list[int], scale: float = 2.0) -> tuple[Tensor, Tensor]:
        return x[:2].sum(dims) * scale, x[2:].clone()

    op = declare(halves)

    @op.backend("stock", devices=["cpu"])
    def build(plan, config, x, dims, scale):
        rest = plan.empty(x[2:].shape, x.dtype)
        plan.call(Tensor.copy_, rest, x[2:])
        return plan.call(torch.mul, plan.call(torch.sum, x[:2], dim=dims), scale), rest

    x = torch.randn(9, 3)[1:]
    for args in [(x, [0]), (x, [1]), (x, [1], 3.0), (x, [0, 1])] * 3:
        torch.testing.assert_close(op(*args), halves(*args))
    assert set(torch.library.opcheck(op.overload, (x, [0])).values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda plan, config, x: x + 1, "move computation and copies into plan.call"),
        (lambda plan, config, x: x, "must return tensors from plan.empty or plan.call"),
        (lambda plan, config, x: None, "must return tensors"),
    ],
)
def test_a_back_end_that_does_not_describe_its_work_is_told_how(build, message):
    op = declare(identity)
    op.backend("stock", devices=["cpu"])(build)
    with pytest.raises(UsageError, match=message):
        op(torch.ones(3))


def test_an_op_with_no_back_end_for_the_device_says_so():
    op = declare(identity)
    op.backend("gpu only")(toy_ops.build)
    with pytest.raises(UsageError, match=r'no default that can run on CPU.*devices=\["cpu"\]'):
        op(torch.ones(3))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sizes": {"n": "linear"}}, "give 'exact', 'pow2' or a rising list"),
        ({"sizes": {"n": [4, 2]}}, "rising list"),
        ({"traits": {"n": []}}, "both a size and a trait"),
        ({"trait_defaults": {"dtype": "float32"}}, "not in `traits`"),
        ({"alike": {"dtype": ["float16"]}}, "in `alike` but not in `traits`"),
        ({"traits": {"dtype": ["float16"]}, "alike": {"dtype": ["fp16"]}}, "dtype='fp16', which is not among"),
        ({"reduction": "k"}, "not one of its sizes"),
    ],
)
def test_a_wrong_declaration_is_named(options, message):
    with pytest.raises(UsageError, match=message):
        declare(identity, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"configs": []}, "has no configs"),
        ({"configs": [{"dtype": torch.float32}]}, "JSON values"),
        ({"devices": "cpu"}, "give a list"),
        ({"tiles": {"n": "BLOCK"}}, "not a size and an int knob"),
    ],
)
def test_a_wrong_back_end_is_named(options, message):
    with pytest.raises(UsageError, match=message):
        declare(identity).backend("tuned", **options)


def test_two_ops_cannot_share_a_name():
    with pytest.raises(UsageError, match="already declared"):
        toy_ops.declare("faulty")


def test_space_is_a_filtered_product():
    assert tunedb.space(lambda c: c["a"] < c["b"], a=[1, 2], b=[2, 3]) == [
        {"a": 1, "b": 2},
        {"a": 1, "b": 3},
        {"a": 2, "b": 3},
    ]
