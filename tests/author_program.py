"""A program with a plain kernel that its author launches badly, and an autotuned one."""

import torch
import triton
import triton.language as tl


@triton.jit
def softmax_rows(x, y, columns, BLOCK: tl.constexpr):
    places = tl.program_id(0) * columns + tl.arange(0, BLOCK)
    inside = tl.arange(0, BLOCK) < columns
    values = tl.load(x + places, inside, -float("inf"))
    powers = tl.exp(values - tl.max(values))
    tl.store(y + places, powers / tl.sum(powers), inside)


@triton.autotune([triton.Config({"BLOCK": 128}, num_warps=8), triton.Config({"BLOCK": 512}, num_warps=16)], ["n"])
@triton.jit
def scale_halves(x, factor, y, n, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + places, tl.load(x + places, places < n) * tl.load(factor), places < n)


def softmax(x):
    y = torch.empty_like(x)
    softmax_rows[(len(x),)](x, y, x.shape[1], BLOCK=triton.next_power_of_2(x.shape[1]), num_warps=1)
    return y


def scale(x, factor):
    """It writes only half of its output."""
    y = x.new_empty(2 * len(x))
    scale_halves[lambda knobs: (triton.cdiv(len(x), knobs["BLOCK"]),)](x, factor.expand(len(x)), y, len(x))
    return y


if __name__ == "__main__":
    for _ in range(10):
        softmax(torch.randn(1024, 8192, device="cuda"))
    for _ in range(3):
        scale(torch.randn(1 << 23, device="cuda"), torch.randn(1, device="cuda"))
