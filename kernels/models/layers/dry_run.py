"""What a model's layers really hand their attention, seen by running the library's code on a hollow copy."""

from collections.abc import Collection
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from .hollow import Hollow
from .overlays import stock_class

NAME = "tunedb_dry_run"


class Call(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Any
    others: dict[str, Any]


class DryRun(Hollow):
    """Calls the model with tensors on the CPU, and notes the attention of the layers that have one of these configs."""

    def __init__(self, model: nn.Module, configs: Collection[Any], **inputs: Any) -> None:
        super().__init__()
        self.calls: dict[nn.Module, list[Call]] = {}  # by the real model's modules
        for config in configs:
            self.copy_of(config)._attn_implementation_internal = NAME
        hollow = self.copy_of(model)
        with self.running():
            hollow(**inputs)

    def class_of(self, module: nn.Module) -> Any:
        return stock_class(module)

    def call(self, module: nn.Module, hollow: Any, /, *args: Any, **named: Any) -> Any:
        hollow.tunedb_note = lambda call: self.calls.setdefault(module, []).append(call)
        return super().call(module, hollow, *args, **named)


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    module.tunedb_note(Call(query, key, value, attention_mask, others | {"dropout": dropout or None}))
    batch, heads, length, _ = query.shape
    return query.new_zeros(batch, length, heads, value.shape[-1]), None


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, AttentionMaskInterface()["sdpa"])
