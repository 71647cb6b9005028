"""The pointwise and reduction kernels that Inductor writes. A config is served by writing it into the source."""

import ast
import re
from collections.abc import Callable, Mapping
from functools import cached_property
from math import prod
from typing import Any, cast

import torch

from ...core import settings
from ...core.kernel_names import BACKEND, shape_of
from ...core.records import BackendSpec, Candidate, Config, Target
from ...runtime import devices
from ...runtime.codegen import Bound
from . import adapter, choices
from .case import InductorCase

KINDS = "pointwise", "reduction", "persistent_reduction", "cooperative_reduction", "split_scan"
TO_TUNE = "# tunedb tunes this kernel at its first launch\n"
MAX_WARPS, NAME_WORDS = 32, 8
MAX_PER_WARP = 2048  # elements. More would spill from the registers, and can take minutes to compile

# Views, and the parts of ATen's names that tell a reader nothing.
_IDLE = {
    "view",
    "unsafe",
    "t",
    "transpose",
    "permute",
    "expand",
    "unsqueeze",
    "squeeze",
    "slice",
    "select",
    "to",
    "copy",
}
_IDLE |= {
    "",
    "native",
    "legit",
    "no",
    "training",
    "scaled",
    "dot",
    "product",
    "flash",
    "cudnn",
    "efficient",
    "for",
    "cpu",
}
_INDEX = re.compile(r"[xyz]\d+|r\d+_\d+|tmp(?=\d)")
_TYPES = {"bf": "bfloat", "fp": "float", "i": "int", "u": "uint"}
_SPECIAL = "tma_min_block_sizes", "min_xblock", "min_rblock"  # limits on the blocks, which only Inductor's configs meet


class KernelText:
    """A generated kernel's text: a function, under one of Inductor's heuristics."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.function = next(node for node in reversed(ast.parse(text).body) if isinstance(node, ast.FunctionDef))
        self._call = cast(Any, self.function.decorator_list[0])
        self.kind = self._call.func.attr
        self._keywords = {keyword.arg: keyword.value for keyword in self._call.keywords}
        self.knobs = [a.arg for a in self.function.args.args if a.annotation]

    @classmethod
    def of(cls, text: str) -> "KernelText | None":
        """None for a template, a user's kernel, or several kernels in one."""
        is_single = any(f"@triton_heuristics.{kind}(" in text for kind in KINDS) and "combo_grid_meta" not in text
        return cls(text) if is_single else None

    def given(self, keyword: str, *path: str) -> Any:
        """A literal among the heuristic's arguments, or None."""
        node: Any = self._keywords.get(keyword)
        for name in path:
            entries = zip(node.keys, node.values, strict=True) if isinstance(node, ast.Dict) else ()
            node = next((value for key, value in entries if getattr(key, "value", None) == name), None)
        return node and ast.literal_eval(node)

    @cached_property
    def device(self) -> torch.device:
        kind, index = re.search(r"DeviceProperties\(type='(\w+)', index=(\w+)", self.text).groups()  # type: ignore[union-attr]
        return torch.device("cpu") if kind == "cpu" else devices.device_at(int(index))

    @cached_property
    def fixed_sizes(self) -> dict[str, int]:
        return {axis: int(size) for axis, size in re.findall(r"^    (\w+?)numel = (\d+)$", self.text, re.MULTILINE)}

    def fused(self) -> list[str]:
        """Its kind, and the words of the ops in it."""
        ops = re.sub(r"^.*?triton_[a-z]{3}(_fused)?|_\d+$", "", self.given("inductor_meta", "kernel_name"))
        return [self.kind.rpartition("_")[2], *(word for word in ops.split("_") if word not in _IDLE)]

    def accesses(self) -> str:
        """What each load and store is indexed by. That outlasts a change of sizes, and most changes of Inductor."""
        calls = (node for node in ast.walk(self.function) if isinstance(node, ast.Call) and node.args)
        found = [
            f"{name} {sorted(set(_INDEX.findall(ast.unparse(call.args[0]))))}"
            for call in calls
            if (name := ast.unparse(call.func)).startswith(("tl.load", "tl.store", "tl.atomic"))
        ]
        return "\n".join([self.kind, *self.knobs, *sorted(found)])

    def with_settings(self, **changes: object) -> str:
        return self._under(self.kind, self._arguments(changes))

    def with_config(self, config: Config) -> str:
        arguments = self._arguments({})
        kept = {name: arguments[name] for name in ("filename", "triton_meta", "inductor_meta")}
        return self._under("fixed_config", {"config": repr(dict(config)), **kept})

    def _arguments(self, changes: Mapping[str, object]) -> dict[str, str]:
        arguments = {name: ast.get_source_segment(self.text, node) or "" for name, node in self._keywords.items()}
        # With its cache on, Inductor would list only the config that won its own last benchmark.
        changes = {"coordinate_descent_tuning": False, "force_disable_caches": True, **changes}
        return arguments | {"inductor_meta": f"{arguments['inductor_meta']} | {changes}"}

    def _under(self, heuristic: str, arguments: Mapping[str, str]) -> str:
        lines = self.text.splitlines(keepends=True)
        call = f"@triton_heuristics.{heuristic}(\n{''.join(f'    {n}={v},{chr(10)}' for n, v in arguments.items())})\n"
        return "".join([*lines[: self._call.lineno - 1], call, *lines[self._call.end_lineno :]])


class GeneratedCase(InductorCase):
    def __init__(self, source: KernelText) -> None:
        self._source, self._name, self.args = source, source.function.name, list[Any]()
        self._hints: dict[str, int] = source.given("size_hints")
        is_dynamic = not self._hints.keys() <= source.fixed_sizes.keys()
        pointers = [kind[1:] for kind in source.given("triton_meta", "signature").values() if kind.startswith("*")]
        name = source.fused()
        sizes: Any = {
            axis.rstrip("_"): (source.fixed_sizes.get(axis, hint), "pow2") for axis, hint in self._hints.items()
        }
        split = source.given("inductor_meta", "RSPLIT_SIZE") or 0
        traits = shape_of({"dynamic": is_dynamic}, map(_dtype, pointers))[0] | {"split": split}
        blocks = {axis.rstrip("_"): knob for axis in self._hints if (knob := f"{axis.upper()}BLOCK") in source.knobs}
        tiles = {axis: knob for axis, knob in blocks.items() if not axis.startswith("r")}
        backend = BackendSpec(tiles=tiles, steps={axis: blocks[axis] for axis in blocks.keys() - tiles.keys()})
        short, body = "_".join(name[:NAME_WORDS]), f"{name}\n{source.accesses()}"
        super().__init__(*choices.problem_of(short, sizes, traits, {BACKEND: backend}, body), source.device)
        # A config that is best for one size may be far behind on another, so a kernel for any size keeps to Inductor's.
        self._is_dynamic = is_dynamic
        limited = any(source.given("inductor_meta", name) for name in _SPECIAL) or source.given("min_elem_per_thread")
        is_plain = {*source.knobs} == {*blocks.values()} and not source.given("triton_meta", "native_matmul")
        self._descends = source.kind in KINDS[:3] and is_plain and not (is_dynamic or limited)

    @cached_property
    def _stock(self) -> list[Candidate]:
        """The default mode's. It may also halve a looping reduction's block, once it has counted the registers."""
        off = {"max_autotune": False, "max_autotune_pointwise": False}
        configs = adapter.configs_of(self._name, self._source.with_settings(**off))
        looping = [c for c in configs if self._source.kind == "reduction" and c.get("R0_BLOCK", 0) > 64]
        configs += [config | {"R0_BLOCK": config["R0_BLOCK"] // 2} for config in looping]
        return [*dict.fromkeys(Candidate.of(choices.STOCK, config) for config in configs)]

    @cached_property
    def _listed(self) -> list[Candidate]:
        more = () if self._is_dynamic else adapter.configs_of(self._name, self._source.with_settings(max_autotune=True))
        return [*dict.fromkeys([*self._stock, *map(self._candidate, more)])]

    def candidates(self, target: Target) -> list[Candidate]:
        return [*self._listed]

    def neighbours(self, candidate: Candidate, target: Target) -> list[Candidate]:
        """Each block and the warps doubled and halved: alone, and a block together with the warps."""
        config, knobs = candidate.config, self._source.knobs
        moves = [*([knob] for knob in (*knobs, "num_warps")), *([knob, "num_warps"] for knob in knobs)]
        moved = (config | {k: int(config[k] * factor) for k in move} for move in moves for factor in (2, 0.5))
        small = (config for config in moved if self._tile(config) <= MAX_PER_WARP * config["num_warps"])
        return [self._candidate(config) for config in small if self._fits(config)] if self._descends else []

    def is_legal(self, candidate: Candidate) -> bool:
        return (self._descends and self._fits(candidate.config)) or candidate in self._listed

    def start(self, candidate: Candidate) -> Callable[[], Bound]:
        kernel = adapter.start_kernel(self._name, self._source.with_config(candidate.config))
        index = self.device.index

        def finish() -> Bound:
            run = kernel().run
            return lambda *args: run(*args, stream=None if index is None else devices.raw_stream()(index))

        return finish

    def arguments(self) -> Mapping[str, Any]:
        names = [argument.arg for argument in self._source.function.args.args if not argument.annotation]
        return {names[place] if place < len(names) else f"extra{place}": arg for place, arg in enumerate(self.args)}

    def served(self) -> str | None:
        """The source with the database's choice in it, if there is one."""
        candidate = choices.choose(self.op, self.problem, self.target, self.is_legal).candidate
        if candidate == choices.DEFAULT:
            candidate = self._unspoilt()
        return None if candidate == choices.DEFAULT else self._source.with_config(candidate.config)

    def _unspoilt(self) -> Candidate:
        """Inductor's own benchmark checks nothing. So once any config was wrong, one that never was is written in."""
        suspects = choices.evidence_of(self.op, self.problem, self.target).suspects
        if not suspects:
            return choices.DEFAULT
        return next((candidate for candidate in self._stock if candidate not in suspects), choices.DEFAULT)

    def _candidate(self, config: Config) -> Candidate:
        return stock if (stock := Candidate.of(choices.STOCK, config)) in self._stock else Candidate.of(BACKEND, config)

    def _tile(self, config: Config) -> int:
        """Its elements. A persistent reduction has no knob for its rows, and holds them whole."""
        return int(prod(config.get(f"{axis.upper()}BLOCK", hint) for axis, hint in self._hints.items()))

    def _fits(self, config: Config) -> bool:
        limits = {f"{axis.upper()}BLOCK": min(hint, adapter.largest_block(axis)) for axis, hint in self._hints.items()}
        limits = {knob: limits[knob] for knob in self._source.knobs} | {"num_warps": MAX_WARPS, "num_stages": 1}
        return config.keys() == limits.keys() and all(
            type(value) is int and 0 < value <= limits[knob] and value.bit_count() == 1
            for knob, value in config.items()
        )


def _dtype(name: str) -> str:
    return "bool" if name == "i1" else re.sub(r"^[a-z]+", lambda kind: _TYPES.get(kind[0], kind[0]), name)


class Untuned:
    """Stands for a kernel until its first launch, whose real arguments it is tuned on."""

    def __init__(self, source: KernelText) -> None:
        self._source, self._case = source, GeneratedCase(source)
        if self._case.is_due():
            self._case.specialise(self._case.target, self._case.candidates(self._case.target))

    def run(self, *args: Any, **keywords: Any) -> Any:
        case = self._case
        case.args = [*args]
        try:
            case.tune_if_asked()
        finally:
            case.args = []
        self._kernel = adapter.start_kernel(self._source.function.name, case.served() or self._source.text)()
        self.run = self._kernel.run  # type: ignore[method-assign]
        return self.run(*args, **keywords)


def rewrite(text: str) -> str | None:
    if not (source := KernelText.of(text)) or adapter.is_deterministic():
        return None
    case = GeneratedCase(source)
    return TO_TUNE + text if settings.policy().job or case.is_due() else case.served()


def stand_in(text: str) -> Untuned | None:
    marked = (text := text.lstrip()).startswith(TO_TUNE)
    return Untuned(KernelText(text.removeprefix(TO_TUNE))) if marked else None
