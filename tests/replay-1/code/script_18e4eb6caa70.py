import torch
import triton
import triton.language as tl

import tunedb


@tunedb.autotune([{"BLOCK": 16}, {"BLOCK": 64}], ["n"])
@triton.jit
def halve(x, y, n, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + places, tl.load(x + places, places < n) / 2, places < n)


halve[lambda meta: (triton.cdiv(50, meta["BLOCK"]),)](torch.arange(50.0), torch.zeros(50), 50)
