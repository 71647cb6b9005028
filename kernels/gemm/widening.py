"""Multiplying tiles of different types. The narrow one is widened in registers, exactly.

Triton has no e4m3 type before sm_89, so such tiles arrive as uint8 unless the matrix unit takes them as they are.
"""

import triton
import triton.language as tl

# A cast goes through the conversion unit one value at a time, which is slower than memory delivers them. These work on
# pairs, in the integer and fp16 units. int8: plant the bits in the mantissa of a constant, and subtract the constant.
# bf16 has room for seven, so there the eighth chooses between subtracting 128 and 256.
_INT8_TO_BF16 = tl.constexpr("""{
    .reg .b32 pair, low, high;
    cvt.u32.u16 pair, $1; prmt.b32 pair, pair, 0x43, 0x4140;
    and.b32 low, pair, 0xff7fff7f; and.b32 high, pair, 0xff80ff80; sub.bf16x2 $0, low, high;
}""")
_INT8_TO_FP16 = tl.constexpr("""{
    .reg .b32 pair, offset;
    cvt.u32.u16 pair, $1; prmt.b32 pair, pair, 0x64, 0x4140;
    xor.b32 pair, pair, 0x00800080; mov.b32 offset, 0x64806480; sub.f16x2 $0, pair, offset;
}""")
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
def widen(tile: tl.tensor, dtype: tl.constexpr, SM90: tl.constexpr) -> tl.tensor:
    if tile.dtype == dtype:
        wide = tile
    elif tile.dtype == tl.int8:
        if SM90 and dtype == tl.bfloat16:
            wide = tl.inline_asm_elementwise(_INT8_TO_BF16, "=r,h", [tile], tl.bfloat16, True, 2)
        elif SM90 and dtype == tl.float16:
            wide = tl.inline_asm_elementwise(_INT8_TO_FP16, "=r,h", [tile], tl.float16, True, 2)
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
    if x.dtype.primitive_bitwidth > 8:
        w = widen(w, x.dtype, SM90)
    elif w.dtype.primitive_bitwidth > 8:
        x = widen(x, w.dtype, SM90)
    elif x.dtype != tl.int8 and not SM90:
        x, w = widen(x, tl.float16, SM90), widen(w, tl.float16, SM90)
    if SWAP:
        x, w = w, x
    # The unit sums fp8 products in about 14 bits, so each tile's sum is added to `total` outside it.
    imprecise: tl.constexpr = x.shape[1] if x.dtype.is_fp8() else 0
    return tl.dot(x, w.T, total, "ieee", max_num_imprecise_acc=imprecise, out_dtype=total.dtype)
