"""A kernel's launch that `torch.compile` traces, directly or in a `triton_op`. The graph gets the database's choice."""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import torch.compiler.config
from torch import Tensor

from ..core import callbacks, settings
from ..core.errors import TunedbError
from ..core.records import Candidate
from ..runtime import devices, dynamo, serving, triton_adapter
from ..runtime.vetting import Question, Verdict
from .call import KernelCall
from .tensors import map_tensors, tensors_of

UNREADABLE = AttributeError, KeyError, NotImplementedError  # what unwrapping a tensor descriptor raises
_TAG = "+tunedb:"

_choices: set[str] = set()


@dataclass
class TracedLaunch:
    """As the tracer has it: the `configs` are pruned, have what the heuristics give, and have a grid each."""

    args: Sequence[Any]
    keywords: Mapping[str, Any]
    configs: Sequence[Any]
    grids: Sequence[Any]
    index: int  # the device's
    _is_whole: bool = True  # whether each argument has a stand-in
    _passed: list[Candidate] = field(default_factory=list)

    def stand_ins(self) -> tuple[list[Any], dict[str, Any]]:
        """Meta tensors and plain numbers."""
        return [*map(self._stand_in, self.args)], {name: self._stand_in(v) for name, v in self.keywords.items()}

    def narrowed(self, call: KernelCall, listed: Sequence[Any]) -> tuple[Sequence[int], bool]:
        """The places of the configs that the graph may have, and whether rows chose them.

        With several left, Inductor benchmarks them.
        """
        target, places = devices.target_at(self.index), self._places(call)
        if not places:
            return range(len(self.configs)), False
        vetting = call.vetting(target, listed, partial(self._check, call, places))
        if vetting.evidence.is_locked:  # a graph keeps its choice
            vetting = vetting._replace(evidence=vetting.wait())
        offers = [offer for offer in call.offers(target, serving.databases()) if offer.candidate in places]
        if not self._is_whole:  # then its key is not known
            offers = [offer for offer in offers if offer.match == "default"]
        if vetting.evidence.suspects:
            with suppress(RuntimeError, *UNREADABLE):
                self._tie_graph_to_key(call)

        def fit(candidate: Candidate) -> None:
            """Inductor would raise, where a launch falls to the next best."""
            if target.arch and next(offer for offer in offers if offer.candidate == candidate).match == "nearest":
                config = call.configs[candidate]
                for binary in call.launcher.binaries(target.arch, config, call.args, {**call.keywords}, None):
                    binary.load(self.index)

        job = settings.policy().job
        try:
            offer = serving.serve(call.problem, target, vetting.vetted(offers), fit, triton_adapter.UNFIT)[0]
        except TunedbError as error:
            if job:  # the program ends here, and yet is to be run again
                job.traced.write_text(str(error))
            raise
        is_unchecked = offer.match != "exact" and vetting.evidence.suspects
        if job and (offer.match in serving.MISSES or is_unchecked or offer.stale or job.since):
            job.traced.touch()
        if offer.match != "default":
            contenders = [offer.candidate]
        elif vetting.evidence.is_clean:
            contenders = [*places]
        else:
            contenders = self._passed or [offer.candidate]
        ladder = call.ladders(target, serving.databases())[0][0]
        allowed = [c for c in contenders if not ladder.is_banned([c], call.problem)] or contenders
        if not vetting.evidence.is_clean:
            tag_compile_caches(f"{call.problem}: {sorted(allowed)}")
        return sorted(places[candidate] for candidate in allowed), offer.match != "default"

    def _places(self, call: KernelCall) -> dict[Candidate, int]:
        knobs, places = [config.all_kwargs() for config in self.configs], {}
        for candidate, config in call.configs.items():
            own = config.all_kwargs()
            alike = (place for place, theirs in enumerate(knobs) if all(theirs.get(n) == v for n, v in own.items()))
            if (place := next(alike, None)) is not None:
                places[candidate] = place
        return places

    def _stand_in(self, value: Any) -> Any:
        try:
            return dynamo.stand_in(dynamo.unwrapped(value))
        except UNREADABLE:
            self._is_whole = False
            return None

    def _tie_graph_to_key(self, call: KernelCall) -> None:
        """A check holds for one key, so another must be traced anew. A key that depends on data raises."""
        for value in map(dynamo.unwrapped, call.identity.key_values(self.args, self.keywords)):
            if isinstance(value, torch.SymInt):
                int(value)

    def _check(self, call: KernelCall, places: Mapping[Candidate, int], question: Question) -> Verdict:
        """On made-up data, which is safe for anything but indices and addresses."""
        tensors = tensors_of(call.arguments).values()
        if not self._is_whole or any(not t.is_floating_point() and t.element_size() >= 4 for t in tensors):
            return Verdict(doubt="torch.compile traces it, and its indices or descriptors cannot be made up")
        try:
            self._tie_graph_to_key(call)
        except RuntimeError:
            return Verdict(doubt="torch.compile traces it, and its key depends on data")
        device = devices.device_at(self.index)
        with dynamo.no_modes():
            made_up = partial(_made_up, torch.Generator(device).manual_seed(0))
            args, keywords = call.split([map_tensors(*item, made_up) for item in call.arguments.items()])
            configs = {candidate: call.configs[candidate] for candidate in places}
            grids = {candidate: tuple(map(self._stand_in, self.grids[place])) for candidate, place in places.items()}
            call = replace(call, args=args, keywords=keywords, configs=configs, grids=grids)
            question = question._replace(every=question.offers[0].match == "default")
            verdict: Verdict = callbacks.check_now(call, device, question)
        self._passed = [*verdict.passed]
        return verdict


def tag_compile_caches(choice: str) -> None:
    """Their key for a `triton_op` leaves its configs out, so they would serve a graph from before a rejection."""
    _choices.add(choice)
    digest = hashlib.sha256("\n".join(sorted(_choices)).encode()).hexdigest()[:16]
    config = torch.compiler.config
    config.cache_key_tag = f"{config.cache_key_tag.partition(_TAG)[0]}{_TAG}{digest}"


def _made_up(generator: torch.Generator, name: str, like: Tensor) -> Tensor:
    """Values from 1 to 2, so that none is zero and no logarithm fails."""
    count = like.untyped_storage().nbytes() // like.element_size()
    values = torch.rand(count, generator=generator, device=generator.device).add_(1)
    return values.to(like.dtype).as_strided(like.shape, like.stride())
