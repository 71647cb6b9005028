"""Plans: what a back end does for one call signature, written down once so that it can be replayed cheaply."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ..core.errors import UsageError
from ..core.records import Config, Problem, Target
from . import cuda_kernel, helion_adapter, triton_adapter
from .triton_adapter import DESCRIPTORS, Binary, Pointer

META = torch.device("meta")
ALIGNMENT = 16  # bytes; Triton specialises pointers on it
_PLAIN = {int, bool, type(None)}
_prepared = WeakIdKeyDictionary()  # by a tensor, what `Plan.once` has made of it


class Allocate(NamedTuple):
    slot: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class Launch(NamedTuple):
    binary: Binary
    grid: tuple[int, ...]
    args: Sequence[Any]


class Invoke(NamedTuple):
    slot: int
    function: Callable[..., Any]
    args: Sequence[Any]
    keywords: dict[str, Any]


Step = Allocate | Launch | Invoke


class Trace(NamedTuple):
    """A finished plan. The first `arguments` slots are the op's; the others hold what the steps make."""

    arguments: int
    slots: Sequence[Pointer | None]
    steps: Sequence[Step]
    result: Pointer | tuple[Pointer, ...] | None
    interpreted: bool

    @property
    def binaries(self) -> list[Binary]:
        return [step.binary for step in self.steps if isinstance(step, Launch)]

    @property
    def calls_functions(self) -> bool:
        return any(isinstance(step, Invoke) for step in self.steps)

    @property
    def hides_work(self) -> bool:
        """Whether it has steps that are not timed."""
        return any(isinstance(step, Invoke) and step.function in (_once, _untimed) for step in self.steps)

    @property
    def timed(self) -> "Trace":
        """Less the steps that only a check needs."""
        return self._replace(steps=[s for s in self.steps if not (isinstance(s, Invoke) and s.function is _untimed)])

    @property
    def output_bytes(self) -> int | None:
        """None if an output comes from `call`, and so has no shape yet."""
        outputs = self.result if isinstance(self.result, tuple) else [*filter(None, [self.result])]
        allocated = {step.slot for step in self.steps if isinstance(step, Allocate)}
        return sum(o.tensor.nbytes for o in outputs) if all(o.slot in allocated for o in outputs) else None

    def then(self, function: Callable[..., Any], *slots: int) -> "Trace":
        """With one more step, which is given the tensors in these slots."""
        return self._replace(steps=[*self.steps, Invoke(len(self.slots), function, [self.slots[s] for s in slots], {})])


def misalignment(tensor: torch.Tensor) -> int:
    address = int(tensor.storage_offset()) * tensor.element_size() if tensor.is_meta else tensor.data_ptr()
    return address % ALIGNMENT


def _once(function: Callable[..., Any], tensor: torch.Tensor, *args: Any) -> Any:
    made = _prepared.setdefault(tensor, {})
    if function not in made:
        made[function] = function(tensor, *args)
    return made[function]


def _untimed(function: Callable[..., Any], *args: Any) -> None:
    function(*args)


@lru_cache(maxsize=256)
def _meta(slot: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Plans share the stand-ins of their weights. `slot` keeps apart two arguments that look alike."""
    return torch.empty_strided(shape, strides, dtype=dtype, device=META)


class Plan:
    """Handed to a back end, which describes its work with `empty`, `launch` and `call`, and returns its output.

    The back end runs once per call signature, on meta tensors with the real shapes and strides. It can read those,
    `problem` and `target`, but no data.
    """

    def __init__(self, problem: Problem, target: Target, args: Sequence[Any], options: Config | None = None) -> None:
        self.problem, self.target = problem, target
        self._options = {"enable_fp_fusion": triton_adapter.fp_fusion(), **(options or {})}  # of every launch
        self._steps: list[Step] = []
        self._slots: list[Pointer | None] = []
        self._by_id: dict[int, Pointer] = {}
        self._args = [self._stand_in(arg) for arg in args]
        self._interpreted = False

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """A contiguous output or workspace, allocated anew in each call."""
        tensor = torch.empty(shape, dtype=dtype, device=META)
        self._steps.append(Allocate(self._add(tensor).slot, tuple(shape), tensor.stride(), dtype))
        return tensor

    def launch(self, kernel: Any, grid: Sequence[int], /, *args: Any, **keywords: Any) -> None:
        """`kernel[grid](*args, **keywords)` for a `@triton.jit` kernel.

        Tensors may be views of the plan's tensors, and so may the base of one of Triton's `TensorDescriptor`s.

        For a `CudaKernel`, `threads` is the size of a block and `shared_bytes` its dynamic shared memory. The other
        keywords are macros.
        """
        if isinstance(kernel, cuda_kernel.CudaKernel):
            binary, values = cuda_kernel.specialise(kernel, self.target, [*map(self._refer, args)], keywords)
            self._steps.append(Launch(binary, (*grid, 1, 1)[:3], values))
            return
        if triton_adapter.is_interpreted(kernel):
            self._interpreted = True
            self.call(kernel[tuple(grid)], *args, **keywords)
            return
        if self.target.device == "cpu" or self.target.arch is None:
            raise UsageError("a Triton kernel needs a GPU; on the CPU, TRITON_INTERPRET=1 runs it slowly for tests")
        keywords = self._options | keywords
        if not triton_adapter.COMPILES_AHEAD:
            self.call(triton_adapter.launch_through_triton, kernel, tuple(grid), *args, **keywords)
            return
        keywords |= {name: self._refer(v) for name, v in keywords.items() if type(v) not in _PLAIN}
        binary, bound = triton_adapter.specialise(kernel, self.target.arch, [*map(self._refer, args)], keywords)
        self._steps.append(Launch(binary, (*grid, 1, 1)[:3], [*bound.values()]))

    def helion(self, kernel: Any, config: Config, /, *args: Any) -> Any:
        """`kernel(*args)` for a `@helion.kernel`, with `config` as the keywords of its `helion.Config`.

        Its outputs become the plan's, and its Triton kernels the plan's launches. Helion's autotuner does not run.
        """
        return helion_adapter.describe(self, kernel, config, args)

    def call(self, function: Callable[..., Any], /, *args: Any, **keywords: Any) -> torch.Tensor:
        """Run `function` on the real tensors in each call.

        Its result has no shape or dtype yet: return it, or pass it to another `call`. A kernel sees only its address.
        To feed a kernel a typed tensor, have `function` fill one from `empty`.
        """
        if not all(map(str.isidentifier, keywords)):
            raise UsageError(f"plan.call takes keywords that are names, not {', '.join(map(repr, keywords))}")
        result = _meta(len(self._slots), (), (), torch.float32)
        named = {name: self._refer(value, whole=True) for name, value in keywords.items()}
        self._steps.append(Invoke(self._add(result).slot, function, [self._refer(a, whole=True) for a in args], named))
        return result

    def once(self, function: Callable[..., Any], tensor: torch.Tensor, /, *args: Any) -> torch.Tensor:
        """Like `call`, but the result is kept for as long as `tensor`, an argument, lives. The tuner does not time it.

        It is for timing another program's kernel on what that program keeps ready, such as a weight in its own layout.
        A later write to an argument is not seen, so only a back end that is `timed_only` may use it.
        """
        return self.call(_once, function, tensor, *args)

    def untimed(self, function: Callable[..., Any], /, *args: Any) -> None:
        """A step that the tuner checks and does not time. It adds what another program's kernel leaves to others."""
        self.call(_untimed, function, *args)

    def _stand_in(self, arg: Any) -> Any:
        if not isinstance(arg, torch.Tensor):
            self._slots.append(None)
            return arg
        stand_in = _meta(len(self._slots), arg.shape, arg.stride(), arg.dtype)
        self._add(stand_in, misalignment(arg))
        return stand_in

    def _add(self, tensor: torch.Tensor, misalignment: int = 0) -> Pointer:
        pointer = self._by_id[id(tensor)] = Pointer(len(self._slots), 0, tensor.dtype, misalignment, tensor)
        self._slots.append(pointer)
        return pointer

    def _refer(self, value: Any, *, whole: bool = False) -> Any:
        """A tensor's place in the plan. With `whole`, it must be rebuilt as a tensor, not only as an address."""
        if type(value) in DESCRIPTORS:
            base = self._refer(value.base, whole=whole)
            if base.misalignment:
                raise UsageError(f"a tensor descriptor needs a tensor that starts at a multiple of {ALIGNMENT} bytes")
            return triton_adapter.rebased(value, base)
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) in self._by_id:
            return self._by_id[id(value)]
        for base in self._by_id.values():
            if base.tensor.untyped_storage() is value.untyped_storage():
                if whole and value.dtype.itemsize != base.dtype.itemsize:
                    raise UsageError(
                        "only a kernel can take a view with elements of another size; make it inside plan.call"
                    )
                offset = int(value.storage_offset()) * value.element_size()
                return Pointer(base.slot, offset, value.dtype, (base.misalignment + offset) % ALIGNMENT, value)
        raise UsageError(
            "a back end used a tensor that is not an argument, from plan.empty or plan.call, or a view of one. "
            "A back end only describes its work: move computation and copies into plan.call"
        )


def trace(
    build: Callable[..., Any],
    config: Config,
    problem: Problem,
    target: Target,
    args: Sequence[Any],
    may_return_none: bool,
    options: Config | None = None,
) -> Trace:
    plan = Plan(problem, target, args, options)
    result = build(plan, config, *plan._args)
    if result is not None or not may_return_none:
        outputs = [plan._refer(output, whole=True) for output in (result if isinstance(result, tuple) else [result])]
        if not all(isinstance(output, Pointer) and output.slot >= len(args) for output in outputs):
            raise UsageError("a back end must return tensors from plan.empty or plan.call")
        result = tuple(outputs) if isinstance(result, tuple) else outputs[0]
    return Trace(len(args), plan._slots, plan._steps, result, plan._interpreted)
