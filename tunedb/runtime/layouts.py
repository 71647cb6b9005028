"""Back ends are checked only on what an op's `inputs` makes, so they are given tensors only in those layouts."""

from collections.abc import Callable, Collection, Sequence
from functools import lru_cache, partial
from operator import getitem
from typing import Any, get_args, get_type_hints

import torch
from torch import Tensor

from ..core.records import Config, Problem, Traits
from . import devices
from .plan import META, Plan, misalignment

Build = Callable[..., Any]
Strides = tuple[int, ...]


class Layouts:
    """Those of one op. `written` has the places of the arguments that it writes."""

    def __init__(
        self,
        inputs: Callable[[Problem, torch.device], Sequence[Any]],
        reference: Callable[..., Any],
        fake: Callable[..., Any] | None,
        written: Collection[int],
    ) -> None:
        self._inputs, self._reference, self._fake, self._written = inputs, reference, fake, written
        self._contiguous: set[Traits] = set()  # for which `inputs` need not be asked again
        self._examples = lru_cache(maxsize=16)(self._examples_of)

    def adapted(self, build: Build, problem: Problem, args: Sequence[Any]) -> Build:
        """`build`, if the arguments are laid out as it knows them. Otherwise that on copies, or the reference.

        A written tensor is never copied: it may be a large cache, of which a call changes one row.
        """
        examples = self._examples(problem)
        unchecked = {
            place: _checked_strides(arg.shape, examples.get(place))
            for place, arg in enumerate(args)
            if isinstance(arg, Tensor) and not _is_checked(arg, examples.get(place))
        }
        if not unchecked:
            return build
        copies = {place: strides for place, strides in unchecked.items() if strides is not None}
        if len(copies) < len(unchecked) or any(place in self._written for place in copies):
            return partial(self._with_promised_strides, self._by_reference)
        on_copies = partial(_on_copies, build, copies)
        return partial(self._with_promised_strides, on_copies) if self._fake else on_copies

    def _examples_of(self, problem: Problem) -> dict[int, Tensor]:
        """By place. A tensor with no example is taken to be contiguous."""
        if problem.traits in self._contiguous:
            return {}
        try:
            with devices.random_state_kept():
                made = self._inputs(problem, META)
        except Exception:  # it cannot be tuned, but it can be served
            return {}
        examples = {place: _without_data(arg) for place, arg in enumerate(made) if isinstance(arg, Tensor)}
        if all(map(_is_plainly_contiguous, examples.values())):
            self._contiguous.add(problem.traits)
        return examples

    def _by_reference(self, plan: Plan, config: Config, *args: Any) -> Any:
        result = plan.call(self._reference, *args)
        returned = get_type_hints(self._reference)["return"]
        if returned is type(None):
            return None
        places = range(len(get_args(returned)))
        return tuple(plan.call(getitem, result, place) for place in places) if places else result

    def _with_promised_strides(self, build: Build, plan: Plan, config: Config, *args: Any) -> Any:
        """A compiled graph counts on contiguous outputs, or on the strides that `fake` gives for the real arguments."""
        result = build(plan, config, *args)
        if result is None:
            return None
        outputs = _as_tuple(result)
        if self._fake:
            promised = zip(outputs, _as_tuple(self._fake(*args)), strict=True)
            outputs = tuple(plan.call(_with_strides, output, like.stride()) for output, like in promised)
        else:
            outputs = tuple(plan.call(Tensor.contiguous, output) for output in outputs)
        return outputs if isinstance(result, tuple) else outputs[0]


def _is_checked(tensor: Tensor, example: Tensor | None) -> bool:
    if not tensor.numel():
        return True
    if misalignment(tensor) not in (0, 0 if example is None else misalignment(example)):
        return False
    if example is not None and example.shape == tensor.shape:
        return _has_strides(tensor, example.stride())
    strides = _checked_strides(tensor.shape, example)
    return strides is not None and _has_strides(tensor, strides)


def _checked_strides(shape: torch.Size, example: Tensor | None) -> Strides | None:
    """Those of a copy that is laid out like the example. None if no copy can be, as when the example is expanded."""
    if example is None or example.is_contiguous():
        return _packed(shape, range(len(shape)))
    order = sorted(range(example.ndim), key=example.stride, reverse=True)
    if example.shape == shape and not _overlaps(example, order):
        return example.stride()
    if example.ndim == len(shape) and example.permute(order).is_contiguous():
        return _packed(shape, order)
    return None


def _packed(shape: Sequence[int], order: Sequence[int]) -> Strides:
    """With no gaps, and the dimensions in this order from the outermost."""
    strides, step = [0] * len(shape), 1
    for dim in reversed(order):
        strides[dim] = step
        step *= shape[dim]
    return tuple(strides)


def _overlaps(tensor: Tensor, order: Sequence[int]) -> bool:
    reach = 0
    for dim in reversed(order):
        if tensor.shape[dim] > 1 and tensor.stride(dim) <= reach:
            return True
        reach += (tensor.shape[dim] - 1) * tensor.stride(dim)
    return False


def _has_strides(tensor: Tensor, strides: Strides) -> bool:
    """The stride of a dimension of size 1 leads nowhere."""
    return all(
        size == 1 or own == other for size, own, other in zip(tensor.shape, tensor.stride(), strides, strict=True)
    )


def _is_plainly_contiguous(example: Tensor) -> bool:
    """With a size of 1 or 0, a transposed matrix is contiguous too."""
    return example.is_contiguous() and (example.ndim < 2 or min(example.shape) > 1)


def _without_data(tensor: Tensor) -> Tensor:
    """Some `inputs` ignore the device that they are given."""
    storage = torch.empty(tensor.untyped_storage().nbytes() // tensor.element_size(), dtype=tensor.dtype, device=META)
    return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _on_copies(build: Build, copies: dict[int, Strides], plan: Plan, config: Config, *args: Any) -> Any:
    given = list(args)
    for place, strides in copies.items():
        tensor = args[place]
        reach = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, strides, strict=True))
        given[place] = plan.empty((reach,), tensor.dtype).as_strided(tensor.shape, strides)
        plan.call(Tensor.copy_, given[place], tensor)
    return build(plan, config, *given)


def _with_strides(tensor: Tensor, strides: Strides) -> Tensor:
    return tensor if _has_strides(tensor, strides) else tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def _as_tuple(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)
