"""Helion kernels that ask more of a plan than the example does."""

import helion
import helion.language as hl
import torch


@helion.kernel(static_shapes=False)
def sums_and_doubles(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    flat = x.view(-1, x.size(-1))
    sums = torch.full([flat.size(1)], 5.0, dtype=x.dtype, device=x.device)
    doubles = flat.clone()
    for rows, columns in hl.tile(flat.size()):
        hl.atomic_add(sums, [columns], flat[rows, columns].sum(0))
        doubles[rows, columns] += flat[rows, columns]
    return sums, doubles.view(x.shape)


@helion.kernel(static_shapes=False)
def product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    out = torch.empty([a.size(0), b.size(1)], dtype=a.dtype, device=a.device)
    for rows, columns in hl.tile(out.size()):
        total = hl.zeros([rows, columns], dtype=torch.float32)
        for step in hl.tile(a.size(1)):
            total = torch.addmm(total, a[rows, step], b[step, columns])
        out[rows, columns] = total
    return out


@helion.kernel
def shifted(x: torch.Tensor) -> torch.Tensor:
    y = x + 1
    for tile in hl.tile(x.size()):
        y[tile] += x[tile]
    return y
