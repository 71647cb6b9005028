"""Every use of a private name of torch by the built-in ops."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

addmm_activation = torch._addmm_activation
int_mm = torch._int_mm
scaled_mm = torch._scaled_mm
softmax_backward = torch._softmax_backward_data
cudnn_attention = torch._scaled_dot_product_cudnn_attention
flash_attention = torch._scaled_dot_product_flash_attention


class KeepsDtypes(torch.nn.Module):
    """A module that follows `model.to(...)` and `model.half()` to another device, but not to another dtype."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def move(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            return moved if moved.dtype == tensor.dtype else tensor.to(moved.device)

        return super()._apply(move, recurse)  # type: ignore[no-untyped-call]
