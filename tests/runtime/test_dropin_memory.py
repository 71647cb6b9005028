"""Tuning and serving a kernel leave no tensor for Python's collector, which does not know how large they are."""

import gc

import pytest
import torch
from dropin_helpers import marks
from plain_kernels import configs
from widened_kernels import doubled
from widening_helpers import Lab, fresh, likes

import tunedb
from tunedb.tuner.measure.arena import Arena

pytestmark = marks


@pytest.fixture
def uncollected():
    """Counts the copies of arguments, and the program's vectors of some length, that are still alive."""

    def count(length):
        found = [value for value in gc.get_objects() if type(value) in (Arena, torch.Tensor)]
        return sum(type(value) is Arena or value.shape == (length,) for value in found)

    gc.collect()
    gc.disable()
    yield count
    gc.enable()


@pytest.mark.parametrize("listed", [(), (32, 64)])
def test_the_arguments_and_their_copies_are_freed_at_once(db, monkeypatch, uncollected, listed):
    lab, before = Lab(db, monkeypatch), uncollected(240)

    def kernel():
        return tunedb.autotune(configs(*listed), ["n"])(fresh(doubled)) if listed else fresh(doubled)

    with lab.tuning(likes(num_warps=8)):
        lab.doubled(kernel(), 240, 0)
    assert uncollected(240) == before
    with lab.serving():
        served = kernel()
        for length in (240, 224):
            lab.doubled(served, length, 0)
            assert uncollected(length) == before
