"""The bytes that are stored with a kernel's finalists."""

import pytest
import torch
import triton
import triton.language as tl
from dropin_helpers import marks
from helpers import query
from plain_kernels import DEVICE

import tunedb

pytestmark = marks


@triton.jit
def scaled(x, factors, unused, y, n, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + places, tl.load(x + places, places < n) * tl.load(factors), places < n)


@pytest.mark.parametrize("is_in_place", [False, True])
def test_inputs_count_once_and_outputs_as_far_as_they_are_written(tuning, db, is_in_place):
    kernel = tunedb.autotune([triton.Config({"BLOCK": block}) for block in (64, 128)], ["n"])(scaled)
    x, unused, roomy = (torch.rand(size, device=DEVICE) + 1 for size in (100, 5000, 900))
    factors = torch.full((1,), 3.0, device=DEVICE).expand(100)
    kernel[lambda knobs: (triton.cdiv(100, knobs["BLOCK"]),)](x, factors, unused, x if is_in_place else roomy, 100)
    assert query(db, "SELECT DISTINCT moved_bytes FROM timings WHERE stage = 'final'") == [{"moved_bytes": 804}]
