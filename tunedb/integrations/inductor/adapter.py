"""Every use of a private name of Inductor. If one is gone, tunedb warns once and leaves Inductor to itself.

The hooks go in at the first compile, and stay. Each does nothing unless Inductor's config holds a `Policy`.
"""

import inspect
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache, partial, wraps
from pkgutil import resolve_name
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

log = logging.getLogger("tunedb")

_NAMES = {
    "Wrapper": "torch:_TorchCompileInductorWrapper",
    "config": "torch._inductor.config",
    "compile_fx": "torch._inductor.compile_fx",
    "V": "torch._inductor.virtualized:V",
    "passes": "torch._inductor.custom_graph_pass",
    "Pass": "torch._inductor.custom_graph_pass:CustomGraphPass",
    "Lowering": "torch._inductor.graph:GraphLowering",
    "load_lowered": "torch._inductor.graph:GraphLowering._compile_to_module_lines",
    "prefers_channels_last": "torch._inductor.graph:GraphLowering.decide_layout_opt",
    "Scheduling": "torch._inductor.codegen.triton:TritonScheduling",
    "Template": "torch._inductor.codegen.common:KernelTemplate",
    "TritonTemplate": "torch._inductor.select_algorithm:TritonTemplate",
    "Selector": "torch._inductor.select_algorithm:AlgorithmSelectorCache",
    "AsyncCompile": "torch._inductor.async_compile:AsyncCompile",
    "load_module": "torch._inductor.codecache:PyCodeCache.load",
    "largest_blocks": "torch._inductor.runtime.hints:TRITON_MAX_BLOCK",
    "pad_mm": "torch._inductor.fx_passes.pad_mm",
    "waits_for_compute": "torch._inductor.fx_passes.pad_mm:is_mm_compute_bound",
    "padded_mm": "torch._inductor.fx_passes.pad_mm:mm_replace",
    "padded_bmm": "torch._inductor.fx_passes.pad_mm:bmm_replace",
    "no_modes": "torch.utils._python_dispatch:_disable_current_modes",
    "map_only": "torch.utils._pytree:tree_map_only",
    "ShapeEnv": "torch.fx.experimental.symbolic_shapes:ShapeEnv",
    "FakeTensor": "torch._subclasses:FakeTensor",
    "FakeMode": "torch._subclasses:FakeTensorMode",
}
_SLOT = "post_grad_custom_post_pass"
_ENDING = "tunedb_ending"
_SEARCH = {"max_autotune": True, "max_autotune_gemm": True}
_ALONE = {_SLOT: None, "cpp_wrapper": False, "triton.autotune_at_compile_time": False, "triton.store_cubin": False}
_NO_SEARCH = dict.fromkeys([*_SEARCH, "max_autotune_pointwise", "coordinate_descent_tuning"], False)

_ = SimpleNamespace()  # what `_NAMES` lists


class Policy(ABC):
    """What Inductor asks while it compiles. None leaves a question to Inductor."""

    @abstractmethod
    def key(self) -> str | None:
        """Stands for all that the answers depend on, in the keys of Inductor's caches. None turns those off."""

    @abstractmethod
    def rewrite_program(self, module: GraphModule) -> None:
        """Before PyTorch's calls are taken apart, and before any cache is asked."""

    @abstractmethod
    def rewrite_graph(self, graph: Graph) -> str | None:
        """It may give code to end the graph's Python module with."""

    @abstractmethod
    def rewrite_kernel(self, source: str) -> str | None: ...

    @abstractmethod
    def stand_in(self, source: str) -> object | None:
        """An object whose `run` is called in the place of this kernel's."""

    @abstractmethod
    def should_pad(self, a: Tensor, b: Tensor) -> bool | None: ...


# Installing


@cache
def install() -> bool:
    try:
        vars(_).update({name: resolve_name(path) for name, path in _NAMES.items()})
        _.config.patch(_ALONE | _NO_SEARCH)(lambda: None)()
        hooks = [(getattr(_, owner), name, hook) for owner, name, hook in _HOOKS]
        for owner, name, hook in hooks:
            ours, theirs = (list(inspect.signature(f).parameters) for f in (hook, getattr(owner, name)))
            if (named := [p for p in ours[1:] if p not in ("args", "keywords")]) != theirs[: len(named)]:
                raise TypeError(f"{name} takes {', '.join(theirs)}")
    except (ImportError, AttributeError, TypeError) as error:
        give_way(error)
        return False
    for owner, name, hook in hooks:
        setattr(owner, name, _around(getattr(owner, name), hook))
    _.AwarePass = getattr(_.passes, "CustomInferenceAwareGraphPass", _.Pass)  # older versions have only the one kind
    _.AwarePass.register(_GraphPass)
    return True


surprises: list[Exception] = []


def give_way(error: Exception) -> None:
    if not surprises:
        message = "tunedb does not know the Inductor of torch %s (%r), so Inductor's own choices serve. Upgrade tunedb"
        log.warning(message, torch.__version__, error)
    surprises.append(error)


def _around(stock: Callable[..., Any], hook: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(stock)
    def hooked(*args: Any, **keywords: Any) -> Any:
        return hook(stock, *args, **keywords)

    return hooked


class _GraphPass:
    """Carries the policy in Inductor's config. The passes that the program had put there run first."""

    def __init__(self, policy: Policy, theirs: Any) -> None:
        self.policy, self._theirs = policy, [*theirs] if isinstance(theirs, list | tuple) else [*filter(None, [theirs])]

    def __call__(self, graph: Graph, **context: Any) -> None:
        for step in self._theirs:
            step(graph, **(context if isinstance(step, _.AwarePass) else {}))
        graph.owning_module.meta[_ENDING] = self.policy.rewrite_graph(graph)

    def __deepcopy__(self, memo: object) -> "_GraphPass":
        return self

    def uuid(self) -> str | None:
        keys = [self.policy.key(), *(step.uuid() if isinstance(step, _.Pass) else None for step in self._theirs)]
        return repr(keys) if all(keys) else None


def _policy() -> Policy | None:
    return found.policy if isinstance(found := getattr(_.config, _SLOT), _GraphPass) else None


def with_policy(patches: Mapping[str, Any] | None, policy: Policy) -> dict[str, Any]:
    theirs = (patches := {**(patches or {})}).get(_SLOT, getattr(_.config, _SLOT))
    return patches if isinstance(theirs, _GraphPass) else patches | {_SLOT: _GraphPass(policy, theirs)}


def compile_graph(
    graph: GraphModule, inputs: Sequence[Any], mode: str | None, options: Mapping[str, Any] | None, policy: Policy
) -> Any:
    if not install():
        return torch._inductor.compile(
            graph, [*inputs], {**torch._inductor.list_mode_options(mode or "default"), **(options or {})}
        )
    inductor = _.Wrapper(mode, options, None)
    inductor.config = with_policy(inductor.config, policy)
    return inductor(graph, inputs)


def reset() -> None:
    """What `torch.compiler.reset` does for Inductor."""
    if install():
        _.Wrapper("reduce-overhead", None, None).reset()


everywhere: list[Policy] = []  # while there is one, it applies to every compile


def _on_compile(stock: Any, model_: Any, example_inputs_: Any, *args: Any, **keywords: Any) -> Any:
    if everywhere and not args:
        keywords["config_patches"] = with_policy(keywords.get("config_patches"), everywhere[-1])
        if _policy():  # it calls itself once the patches are in
            keywords["config_patches"].pop(_SLOT, None)
    if policy := _policy():
        policy.rewrite_program(model_)
    compiled = stock(model_, example_inputs_, *args, **keywords)
    while _background:
        _background.pop().exception()
    return compiled


def _on_module(stock: Any, self: Any, *args: Any, **keywords: Any) -> Any:
    if _policy() and (ending := self.module.meta.get(_ENDING)):
        args[0].value += ending
    return stock(self, *args, **keywords)


def is_ahead_of_time() -> bool:
    """Whether the result is to run without Python."""
    return _.V.aot_compilation is True


def is_deterministic() -> bool:
    return bool(_.config.deterministic)


def rounds_as_eager() -> bool:
    """Whether the program has asked for each of eager's roundings, which a fused kernel leaves out."""
    return bool(_.config.emulate_precision_casts)


def draws_as_eager() -> bool:
    """Whether the program has asked for eager's random numbers."""
    return bool(_.config.fallback_random)


def convolves_in_tf32() -> bool:
    return bool(torch.backends.cudnn.conv.fp32_precision == "tf32")  # type: ignore[attr-defined]


def mutates(target: Any) -> bool:
    return isinstance(target, torch._ops.OpOverload) and target._schema.is_mutable


def keep_in_memory(node: Node) -> None:
    """With its value's strides. Otherwise Inductor may compute only those elements that a view of it shows."""
    node.meta["inductor_realize_to_strides"] = True


def is_plain_tensor(example: object) -> bool:
    """Whether a traced value is a tensor of no subclass, and under no transform such as `vmap`."""
    return type(example) is _.FakeTensor


def on_real_tensors() -> AbstractContextManager[object]:
    return _.no_modes()  # type: ignore[no-any-return]


_background: list[Future[Any]] = []


def in_background(function: Callable[..., object], *args: object) -> None:
    """On a thread. The compile ends only after this has, and whoever needs what it failed to do meets the error.

    Inductor's own processes may use another assembler, and then this one would not find what they have compiled.
    """
    _background.append((threads := ThreadPoolExecutor(1)).submit(function, *args))
    threads.shutdown(wait=False)


# Templates


class Offered(NamedTuple):
    """One way to lower a node: a template and its arguments, or a library's kernel."""

    name: str
    arguments: Mapping[str, Any]


Pick = Callable[[list[Offered]], int]

_PICK = "tunedb"
_choosing: ContextVar[tuple[Pick, list[tuple[Offered, Callable[[list[Any]], object]]]] | None] = ContextVar(
    "choosing", default=None
)


def pick_for(node: Node, pick: Pick | None) -> None:
    """Have `pick` choose among all that max-autotune would benchmark. With None, lower it as the default mode does."""
    node.meta[_PICK] = pick


def _on_node(stock: Any, self: Any, n: Node) -> Any:
    if _PICK not in n.meta:
        return stock(self, n)
    pick = n.meta[_PICK]
    token = _choosing.set((pick or (lambda offered: 0), []))
    try:
        with _.config.patch(_SEARCH if pick else dict.fromkeys(_SEARCH, False)):
            return stock(self, n)
    finally:
        _choosing.reset(token)


def _on_template(stock: Any, self: Any, choices: list[Any], **keywords: Any) -> Any:
    """Writing a template's code is slow, so that waits until it is picked."""
    if not (choosing := _choosing.get()):
        return stock(self, choices, **keywords)
    return choosing[1].append((Offered(self.name, keywords), partial(stock, self, **keywords)))


def _on_selection(stock: Any, self: Any, name: str, choices: list[Any], *args: Any, **keywords: Any) -> Any:
    if choosing := _choosing.get():
        pick, templates = choosing
        place = pick([*(Offered(choice.name, {}) for choice in choices), *(offered for offered, _ in templates)])
        picked = choices[place : place + 1]
        if not picked:
            templates[place - len(choices)][1](picked)
        choices = picked or choices[:1]
        templates.clear()
    return stock(self, name, choices, *args, **keywords)


# Small graphs of our own


def prefers_channels_last(graph: Graph) -> bool:
    return bool(_.prefers_channels_last(graph.owning_module, is_inference=True))


def fake_mode() -> Any:
    return _.FakeMode(shape_env=_.ShapeEnv(), allow_non_fake_inputs=True)


def move_value(node: Node, mode: Any) -> None:
    """Give it a value like the one that it has, in another fake mode."""

    def moved(tensor: Tensor) -> Tensor:
        with mode:
            return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)

    if "val" in node.meta:
        node.meta["val"] = _.map_only(Tensor, moved, node.meta["val"])


class Lowered:
    """A graph whose nodes have their values, in Inductor's hands."""

    def __init__(self, module: GraphModule, mode: Any, channels_last: bool) -> None:
        inputs = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
        self._mode = mode
        self._graph: Any = None
        with self._entered():
            self._graph = _.Lowering(module, inputs, mode.shape_env, layout_opt=channels_last, is_inference=True)
        with self._entered():
            self._graph.run(*inputs)

    def start(self) -> Callable[[], Callable[[list[Tensor]], Sequence[Tensor]]]:
        """Begin to compile it. The result waits for that, and gives a function of a list of the inputs."""
        with self._entered():
            code = self._graph.codegen()[0]

        def finish() -> Any:
            with self._entered():
                return _.load_lowered(self._graph, code).call

        return finish

    @contextmanager
    def _entered(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(_.config.patch(_ALONE | _NO_SEARCH))
            stack.enter_context(_.V.set_aot_compilation(False))
            stack.enter_context(_.V.set_fake_mode(self._mode))
            stack.enter_context(_.V.set_extern_kernel_nodes([]))
            if self._graph:
                stack.enter_context(_.V.set_graph_handler(self._graph))
            yield


# Generated kernels


def largest_block(axis: str) -> int:
    """Inductor leaves out the masks that no block up to this size would need."""
    return int(_.largest_blocks.get(axis.upper(), 1))


def _on_kernel(stock: Any, self: Any, wrapper: Any, kernel: Any, src_code: str, *args: Any, **keywords: Any) -> Any:
    rewritten = (policy := _policy()) and policy.rewrite_kernel(src_code)
    return stock(self, wrapper, kernel, rewritten or src_code, *args, **keywords)


def _on_load(stock: Any, self: Any, kernel_name: str, source_code: str, *args: Any, **keywords: Any) -> Any:
    found = (policy := _policy()) and policy.stand_in(source_code)
    return found or stock(self, kernel_name, source_code, *args, **keywords)


def start_kernel(name: str, source: str) -> Callable[[], Any]:
    """Begin to compile it. The result waits for that, and gives the object whose `run` launches it."""
    compile_it = partial(_.AsyncCompile().triton, name, source)
    if not _.AsyncCompile.use_process_pool():
        return cache(compile_it)
    started = compile_it()
    return cache(getattr(started, "result", lambda: started))


def configs_of(name: str, source: str) -> list[dict[str, Any]]:
    """Those that Inductor would benchmark first. Nothing is compiled."""
    kernel = getattr(_.load_module(source), name)
    return [
        config.kwargs | {"num_warps": config.num_warps, "num_stages": config.num_stages} for config in kernel.configs
    ]


# Padding


def padded_product(a: Tensor, b: Tensor) -> Tensor:
    return (_.padded_bmm if a.ndim == 3 else _.padded_mm)(a, b)  # type: ignore[no-any-return]


def _on_padding(stock: Any, match: Any, mat1: Tensor, mat2: Tensor, *args: Any, **keywords: Any) -> Any:
    sizes = *mat1.shape[-2:], mat2.shape[-1]
    is_static = all(type(size) is int for matrix in (mat1, mat2) for size in (*matrix.shape, *matrix.stride()))
    policy = _policy() if is_static and not _.config.force_shape_pad else None
    answer = policy.should_pad(mat1, mat2) if policy and _.waits_for_compute(*sizes, mat1.dtype) else None
    return stock(match, mat1, mat2, *args, **keywords) if answer is None else answer


_HOOKS: list[tuple[str, str, Callable[..., Any]]] = [
    ("compile_fx", "compile_fx", _on_compile),
    ("Lowering", "run_node", _on_node),
    ("Lowering", "_compile_to_module_lines", _on_module),
    ("Template", "maybe_append_choice", _on_template),
    ("TritonTemplate", "maybe_append_choice", _on_template),
    ("Selector", "__call__", _on_selection),
    ("Scheduling", "_emit_kernel_to_wrapper", _on_kernel),
    ("AsyncCompile", "triton", _on_load),
    ("pad_mm", "_should_pad", _on_padding),
]
