"""Swapping the decorator: only `tunedb.autotune` differs from a kernel written for `triton.autotune`.

tunedb tune -- python examples/row_sums.py
python examples/row_sums.py
"""

import torch
import triton
import triton.language as tl

import tunedb


@tunedb.autotune(
    configs=[triton.Config({"BLOCK": block}, num_warps=warps) for block in (256, 1024) for warps in (2, 8)],
    key=["columns"],
)
@triton.jit
def row_sums_kernel(x, y, columns, BLOCK: tl.constexpr):
    row, total = tl.program_id(0), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, columns, BLOCK):
        places = start + tl.arange(0, BLOCK)
        total += tl.load(x + row * columns + places, places < columns, 0.0)
    tl.store(y + row, tl.sum(total))


# Only for torch.compile: inside a custom op the launch stays opaque, so each size gets its own config.
@torch.library.custom_op("example::row_sums", mutates_args=())
def row_sums(x: torch.Tensor) -> torch.Tensor:
    y = x.new_empty(len(x))
    row_sums_kernel[(len(x),)](x.contiguous(), y, x.shape[1])
    return y


@row_sums.register_fake
def _(x):
    return x.new_empty(x.shape[0])


if __name__ == "__main__":
    for columns in (200, 3000):
        x = torch.randn(4, columns, device="cuda" if torch.cuda.is_available() else "cpu")
        torch.testing.assert_close(row_sums(x), x.sum(1), atol=1e-3, rtol=1e-3)
        print(columns, row_sums_kernel.best_config)
    print(tunedb.stats())
