"""Helion kernels whose hosts do more than allocate."""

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


@helion.kernel
def shifted(x: torch.Tensor) -> torch.Tensor:
    y = x + 1
    for tile in hl.tile(x.size()):
        y[tile] += x[tile]
    return y
