"""Tuning a fusion. Each candidate is its part of the graph, compiled alone, so whatever it fuses or cannot is timed."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from ...core.records import BackendSpec, Candidate, Problem, Target
from ...runtime.codegen import Bound
from . import adapter, choices
from .case import InductorCase, random_like
from .fusions import FLEX, Fusion, block_mask_of
from .graphs import RESHAPES, before, value

TEMPLATE = "template"
OURS = Candidate("tunedb")

_KNOBS = re.compile(
    r"BLOCK_[MNK]\d?|GROUP_M|num_warps|num_stages|k_split|USE_TMA|kpack|waves_per_eu|matrix_instr_nonkdim"
)
_TILED = BackendSpec(tiles={"M": "BLOCK_M", "N": "BLOCK_N"}, steps={"K": "BLOCK_K"})


def _candidate(offered: adapter.Offered) -> Candidate:
    knobs = {name: knob for name, knob in offered.arguments.items() if _KNOBS.fullmatch(name)}
    plain = {name: knob if isinstance(knob, bool) else int(knob) for name, knob in knobs.items()}
    return Candidate.of(TEMPLATE, {"name": offered.name, **plain})


def _place_of(candidate: Candidate, offered: list[adapter.Offered]) -> int:
    return next((place for place, way in enumerate(offered) if _candidate(way) == candidate), 0)


def apply(fusion: Fusion, candidate: Candidate, copies: Mapping[Node, Node] | None = None) -> None:
    """To the fusion's own graph, or to one that has these copies of its nodes."""
    for anchor in fusion.anchors:
        pick = partial(_place_of, candidate) if candidate.backend == TEMPLATE else None
        adapter.pick_for(copies[anchor] if copies else anchor, pick)
    if candidate == OURS and fusion.swap:
        fusion.swap.apply(copies)


def problem_of(fusion: Fusion) -> tuple[choices.InductorOp, Problem]:
    backends = {TEMPLATE: _TILED if "K" in fusion.sizes else BackendSpec(), OURS.backend: BackendSpec()}
    return choices.problem_of(fusion.name, fusion.sizes, fusion.traits, backends)


class FusionCase(InductorCase):
    """`has_ours` says whether the fusion's swap may be used."""

    def __init__(self, fusion: Fusion, has_ours: bool) -> None:
        self._fusion, self._has_ours = fusion, has_ours
        super().__init__(*problem_of(fusion), fusion.device)
        read = [source for node in fusion.region for source in node.all_input_nodes if source not in fusion.region]
        self._graphs = [node for node in dict.fromkeys(read) if node.op == "get_attr" and _is_graph(node)]
        # Like views of one tensor are one input: a gated feed-forward has one for each product, and our op reads one.
        firsts: dict[object, Node] = {}
        self._input_of = {n: firsts.setdefault(_content(n), n) for n in read if n not in self._graphs}
        self._inputs = [*firsts.values()]

    @cached_property
    def _templates(self) -> list[Candidate]:
        """All that max-autotune would benchmark, less the library's kernel that the default mode calls too."""
        offered: list[adapter.Offered] = []

        def pick_the_first(ways: Iterable[adapter.Offered]) -> int:
            offered.extend(ways)
            return 0

        def note(copies: Mapping[Node, Node]) -> None:
            adapter.pick_for(copies[self._fusion.anchors[0]], pick_the_first)

        if self._fusion.anchors:
            self._lowered(note)
        own = getattr(self._fusion.anchors[0].target, "__name__", "").partition(".")[0] if offered else ""
        return [*dict.fromkeys(_candidate(way) for way in offered if way.arguments or not way.name.endswith(own))]

    def candidates(self, target: Target) -> list[Candidate]:
        return [choices.DEFAULT, *[OURS] * self._has_ours, *self._templates]

    def has_template(self, candidate: Candidate) -> bool:
        return candidate in self._templates

    def start(self, candidate: Candidate) -> Callable[[], Bound]:
        compiled = self._lowered(partial(apply, self._fusion, candidate)).start()

        def finish() -> Bound:
            call = compiled()
            return lambda *args: call([*args])

        return finish

    def arguments(self) -> Mapping[str, Any]:
        generator, fusion = torch.Generator(self.device).manual_seed(0), self._fusion
        operands = {self._input_of.get(node) for anchor in fusion.anchors for node in anchor.all_input_nodes}
        depth = fusion.sizes.get("K", (1,))[0]
        made = {
            node: random_like(
                self._example(node), generator, depth**-0.25 if node in operands or not operands else None
            )
            for node in self._inputs
        }
        if fusion.name in FLEX:
            _fill_block_mask(map_arg(block_mask_of(fusion.anchors[0])[2:10], lambda node: made[self._input_of[node]]))
        return {f"input{place}": tensor for place, tensor in enumerate(made.values())}

    def _example(self, node: Node) -> Tensor:
        """As Inductor will lay it out."""
        found, is_image = value(node), self._fusion.traits.get("channels_last") and value(node).ndim == 4
        with adapter.on_real_tensors():
            like = torch.empty_strided(found.shape, found.stride(), dtype=found.dtype, device="meta")
            like = like.contiguous(memory_format=torch.channels_last) if is_image else like
        with self._mode:
            return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=found.device)

    @cached_property
    def _mode(self) -> Any:
        return adapter.fake_mode()

    def _lowered(self, change: Callable[[Mapping[Node, Node]], None]) -> adapter.Lowered:
        fusion, graph = self._fusion, Graph()
        copies = {node: graph.placeholder(f"input{place}") for place, node in enumerate(self._inputs)}
        for node, copy in copies.items():
            copy.meta["val"] = self._example(node)
        copies |= {node: copies[first] for node, first in self._input_of.items()}
        for node in (*self._graphs, *fusion.region):
            copies[node] = graph.node_copy(node, copies.__getitem__)
            adapter.move_value(copies[node], self._mode)
        graph.output(tuple(copies[result] for result in fusion.results))
        module = GraphModule(fusion.region[0].graph.owning_module or {}, graph)
        change(copies)
        module.recompile()
        return adapter.Lowered(module, self._mode, bool(fusion.traits.get("channels_last")))


def _content(node: Node) -> object:
    return before(node, *RESHAPES), getattr(value(node), "shape", None)


def _is_graph(node: Node) -> bool:
    return isinstance(getattr(node.graph.owning_module, str(node.target), None), GraphModule)


def _fill_block_mask(tensors: Sequence[Any]) -> None:
    """As under a causal mask, on average: one block that is masked in part, and half of the others whole."""
    for place in range(0, len(tensors), 2):
        if (counts := tensors[place]) is not None:
            blocks, is_whole = (indices := tensors[place + 1]).shape[-1], place % 4 == 2
            counts.fill_((blocks - 1) // 2 if is_whole else 1)
            indices.copy_((torch.arange(blocks, device=indices.device) + is_whole) % blocks)
