"""Small Triton functions that the kernels of several ops call."""

import triton
import triton.language as tl

LOWEST = tl.constexpr(-3.4028234663852886e38)  # the least peak: unlike -inf, it may be subtracted from itself


@triton.jit
def prefetch(pointers: tl.tensor) -> None:
    """Start bringing these lines into the L2. That is safe even while an earlier kernel may still write them."""
    tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [pointers], tl.int32, False, 1)


@triton.jit
def locate(tile: tl.tensor, row_tiles: tl.tensor, column_tiles: tl.tensor, group: tl.tensor) -> tuple[tl.tensor, ...]:
    """A tile's row and column. Bands of `group` rows are swept in turn, so tiles that run together share the L2."""
    band, place = tile // (group * column_tiles), tile % (group * column_tiles)
    height = tl.minimum(group, row_tiles - band * group)
    return band * group + place % height, place // height


@triton.jit
def settled(total: tl.tensor) -> tl.tensor:
    """The same values, for which the compiler must wait.

    Triton lets a matrix instruction run on into the loop's next step, and that step may overwrite an operand which it
    is still reading from registers. The result is then wrong, now and then. Every such product must pass through here.
    """
    return tl.inline_asm_elementwise("", "=f,0", [total], tl.float32, True, 1)


@triton.jit
def await_inputs(SM90: tl.constexpr) -> None:
    """Wait for the kernel before this one, and let the next one start."""
    if SM90:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
