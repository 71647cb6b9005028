"""Multiplying tiles of different types. The narrow one is widened in registers, exactly.

Triton has no e4m3 type before sm_89, so such tiles arrive as uint8 unless the matrix unit takes them as they are.
"""

import triton
import triton.language as tl

from ..primitives import settled

# A cast goes through the conversion unit one value at a time, which is slower than memory delivers them. This code
# works on pairs, in the integer and fp16 units. An int8's low seven bits are planted in the mantissa of a constant,
# from which the same constant is subtracted, plus 128 if the eighth bit is set.
_INT8_PAIR = """
    prmt.b32 pair, bytes, 0, {select}; lop3.b32 low, pair, 0x007f007f, {base}, 0xea;
    lop3.b32 high, pair, 0x00800080, {base}, 0xea; sub.{type}x2 {out}, low, high;"""


def _int8_code(base: int, type: str, pairs: int) -> tl.constexpr:
    read = "cvt.u32.u16 bytes, $1;" if pairs == 1 else "mov.b32 bytes, $2;"
    steps = [_INT8_PAIR.format(select=0x4140 + 0x202 * i, base=base, type=type, out=f"${i}") for i in range(pairs)]
    return tl.constexpr(f"{{ .reg .b32 bytes, pair, low, high; {read} {''.join(steps)} }}")


_TWO_TO_BF16, _FOUR_TO_BF16 = (_int8_code(0x43004300, "bf16", pairs) for pairs in (1, 2))
_TWO_TO_FP16, _FOUR_TO_FP16 = (_int8_code(0x64006400, "f16", pairs) for pairs in (1, 2))
# An fp8 value has so few bits that the upper half of its fp32 is its bf16.
_FP16_TO_BF16 = tl.constexpr("""{
    .reg .b16 a, b; .reg .f32 low, high;
    mov.b32 {a, b}, $1; cvt.f32.f16 low, a; cvt.f32.f16 high, b; prmt.b32 $0, low, high, 0x7632;
}""")


@triton.jit
def _fp8_to_fp16(tile: tl.tensor, SM90: tl.constexpr) -> tl.tensor:
    if tile.dtype != tl.uint8:
        half = (tile.to(tl.uint8, bitcast=True).to(tl.uint16) << 8).to(tl.float16, bitcast=True)
    elif SM90:
        half = tile.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:  # read as fp16, the bits give the value over 256, subnormals included
        bits = tile.to(tl.uint16)
        half = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.float16, bitcast=True) * 256
        half = tl.where(bits & 0x7F == 0x7F, float("nan"), half).to(tl.float16)
    return half


@triton.jit
def widen(tile: tl.tensor, dtype: tl.constexpr, SM90: tl.constexpr, FOURS: tl.constexpr) -> tl.tensor:
    """FOURS says whether a thread holds four neighbouring values in a register, or two. It only affects the speed."""
    if tile.dtype == dtype:
        wide = tile
    elif tile.dtype == tl.int8:
        constraints: tl.constexpr = "=r,=r,r" if FOURS else "=r,h"
        if SM90 and dtype == tl.bfloat16:
            to_bf16: tl.constexpr = _FOUR_TO_BF16 if FOURS else _TWO_TO_BF16
            wide = tl.inline_asm_elementwise(to_bf16, constraints, [tile], tl.bfloat16, True, 2 + 2 * FOURS)
        elif SM90 and dtype == tl.float16:
            to_fp16: tl.constexpr = _FOUR_TO_FP16 if FOURS else _TWO_TO_FP16
            wide = tl.inline_asm_elementwise(to_fp16, constraints, [tile], tl.float16, True, 2 + 2 * FOURS)
        else:
            wide = tile.to(tl.float32).to(dtype)
    elif SM90 and dtype == tl.bfloat16:
        wide = tl.inline_asm_elementwise(_FP16_TO_BF16, "=r,r", [_fp8_to_fp16(tile, SM90)], tl.bfloat16, True, 2)
    else:
        wide = _fp8_to_fp16(tile, SM90).to(dtype)
    return wide


@triton.jit
def zeros_for(
    x_type: tl.constexpr, w_type: tl.constexpr, M: tl.constexpr, N: tl.constexpr, SWAP: tl.constexpr
) -> tl.tensor:
    """An accumulator for `multiply_add`."""
    dtype: tl.constexpr = tl.int32 if x_type == tl.int8 and w_type == tl.int8 else tl.float32
    return tl.zeros((N if SWAP else M, M if SWAP else N), dtype)


@triton.jit
def multiply_add(total: tl.tensor, x: tl.tensor, w: tl.tensor, SWAP: tl.constexpr, SM90: tl.constexpr) -> tl.tensor:
    """`total + x @ w.T`, or with SWAP `total + w @ x.T`.

    Hopper's matrix unit takes at least 64 rows on its left, from registers if need be, and as few as 8 on its right,
    from shared memory. So the left is the place for the larger operand, and for one that had to be widened.
    """
    left, right = (w, x) if SWAP else (x, w)
    mixed: tl.constexpr = x.dtype.primitive_bitwidth != w.dtype.primitive_bitwidth
    if left.dtype.primitive_bitwidth > 8:
        right = widen(right, left.dtype, SM90, True)
    elif right.dtype.primitive_bitwidth > 8:  # smaller tiles go to the older instruction, which loads in fours
        left = widen(left, right.dtype, SM90, left.shape[0] < 64 or right.shape[0] < 16)
    elif x.dtype != tl.int8 and not SM90:
        left, right = widen(left, tl.float16, SM90, True), widen(right, tl.float16, SM90, True)
    # The unit sums fp8 products in about 14 bits, so each tile's sum is added to `total` outside it.
    imprecise: tl.constexpr = left.shape[1] if left.dtype.is_fp8() else 0
    total = tl.dot(left, right.T, total, "ieee", max_num_imprecise_acc=imprecise, out_dtype=total.dtype)
    return settled(total) if mixed and SM90 else total
