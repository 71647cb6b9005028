"""Putting a problem that was not measured to the model: whose rows it is shown, and which candidates it weighs."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cache, lru_cache
from itertools import chain, islice, zip_longest
from typing import NamedTuple

from ..core.records import BackendSpec, Candidate, Gain, Match, OpSpec, Tuning
from ..predict.decision import by_cost
from ..predict.evidence import evidence_for
from ..predict.features import Features
from ..predict.neighbours import Neighbourhood
from ..predict.regression import Evidence, fitted, posterior
from ..predict.timings import Difference, Neighbour, Sizes, Timings, is_library
from .borrowing import Consulted
from .buckets import stand_ins
from .measured import Measured
from .offers import Offer
from .ranking import Standings, slowdowns

CONSULTED, PROPOSING = 12, 8  # the nearest problems whose rows count; and those of them that put candidates forward
PROPOSED = 5  # the kernels that each of those puts forward


class Question(NamedTuple):
    sizes: Sizes
    in_bucket: tuple[Tuning, ...] = ()  # closest first
    without: Sizes | None = None  # a problem that counts as never tuned
    default: Candidate | None = None  # the op's for this problem, where its code is at hand
    barred: frozenset[Candidate] = frozenset()  # vendors that are illegal or banned here, and so nothing to lose to


class Prediction(NamedTuple):
    gains: Mapping[Candidate, Gain | None]  # cheapest first
    neighbours: Sequence[Tuning]  # nearest first


def timings_of(spec: OpSpec, table: Standings) -> Timings:
    shared_bytes = {row.candidate: row.shared_bytes for row in table.ranked if row.shared_bytes is not None}
    return Timings.of(spec, slowdowns(table), shared_bytes)


class Interpolator:
    def __init__(self, measured: Measured, consulted: Consulted) -> None:
        self._measured, self._spec, self._target, self._consulted = measured, measured.spec, measured.target, consulted
        self._features = Features(self._spec, [tuning.sizes for tuning in consulted.differences])
        self._neighbour = cache(self._neighbour_of)
        self._around, self._predict = cache(self._neighbourhoods), lru_cache(maxsize=1024)(self._prediction)

    def offers(self, question: Question) -> Iterator[Offer]:
        """By expected cost. In a tuned bucket they are no miss, whether or not it timed them."""
        measured = self._measured
        gains, neighbours = self._predict(question._replace(sizes=stand_ins(self._spec, question.sizes)))
        for candidate in self._ranked(gains, neighbours):
            witness = next((t for t in question.in_bucket if candidate in measured.standings(t).rows), None)
            if witness is None:
                match: Match = "bucket" if question.in_bucket else "nearest"
                yield from self._from_afar(Offer(candidate, match, basis=neighbours, gain=gains.get(candidate)), gains)
            elif measured.may_serve(candidate, [witness]):
                yield measured.offer(candidate, witness, question.sizes)._replace(gain=gains.get(candidate))

    def _ranked(self, weighed: Collection[Candidate], neighbours: Sequence[Tuning]) -> Iterator[Candidate]:
        """If all that were weighed are banned or illegal, the neighbours' others still beat a blind default."""
        yield from weighed
        rows = (row for tuning in neighbours for row in self._measured.standings(tuning).ranked)
        yield from dict.fromkeys(row.candidate for row in rows if row.candidate not in weighed)

    def _from_afar(self, offer: Offer, weighed: Collection[Candidate]) -> Iterator[Offer]:
        """The offer of a candidate that only other buckets timed, if it may serve outside them."""
        candidate, backends, defaults = offer.candidate, self._spec.backends, self._spec.defaults.values()
        if not backends.get(candidate.backend, BackendSpec()).interpolate:
            return
        if not self._measured.may_serve(candidate, offer.basis):
            return
        stale = self._measured.staleness(candidate, offer.basis)
        differences = {self._neighbour(tuning).difference for tuning in offer.basis}
        if any(difference.of_traits for difference in differences):
            stale.append("traits")
        offer = offer._replace(stale=stale)
        # Plainer problems could not run a vendor's fusion. Where that is legal, it does the default's work in one step.
        if candidate in defaults and all(difference.plainer for difference in differences):
            untimed = sorted(backends.keys() - {known.backend for known in (*weighed, *defaults)})
            fusions = (Candidate(name) for name in untimed if backends[name].vendor)
            yield from (offer._replace(candidate=fusion, needs_code=True) for fusion in fusions)
        yield offer

    def _prediction(self, question: Question) -> Prediction:
        tunings = self.neighbours(question)
        if not tunings:
            return Prediction({}, [])
        candidates, evidence = self.evidence(question, tunings)
        vendors = [place for place, c in enumerate(candidates) if self._spec.is_vendor(c) and c not in question.barred]
        gains = by_cost(posterior(evidence, fitted()), vendors)
        return Prediction({candidates[place]: gain for place, gain in gains.items()}, tunings)

    def evidence(self, question: Question, tunings: Sequence[Tuning]) -> tuple[list[Candidate], Evidence]:
        """The candidates are every library that these timed, the leading kernels of the nearest, and the default."""
        neighbours = [*map(self._neighbour, tunings)]
        libraries = (islice(neighbour.timings.libraries, PROPOSED) for neighbour in neighbours)
        kernels = (islice(neighbour.timings.kernels, PROPOSED) for neighbour in neighbours[:PROPOSING])
        found = dict.fromkeys(chain(*libraries, *kernels))
        if question.default and not is_library(self._spec, question.default):
            found[question.default] = None
        candidates = [*found]
        return candidates, evidence_for(self._features, neighbours, candidates, question.sizes, self._target)

    def neighbours(self, question: Question) -> list[Tuning]:
        """Its bucket's. Then by turns, the nearest that differ least from this problem, and the nearest of the rest."""
        sizes, in_bucket, without, *_ = question
        # With a default to fall back on, only problems whose loads are as wide have a say.
        groups = self._around(self._features.loads(sizes) if self._target.device in self._spec.defaults else None)
        turns = chain(*zip_longest(*(group.around(sizes, CONSULTED, without) for group in groups)))
        found: dict[object, Tuning] = {}
        for tuning in chain(in_bucket, islice(filter(None, turns), CONSULTED)):
            found.setdefault((tuning.sizes, self._neighbour(tuning).difference), tuning)
        return [tuning for tuning in found.values() if self._measured.standings(tuning).ranked]

    def _neighbour_of(self, tuning: Tuning) -> Neighbour:
        difference = self._consulted.differences.get(tuning, Difference(other_gpu=not self._measured.is_own(tuning)))
        timings = timings_of(self._spec, self._measured.standings(tuning))
        return Neighbour(tuning.sizes, tuning.target, difference, timings)

    def _neighbourhoods(self, loads: tuple[int, ...] | None) -> list[Neighbourhood]:
        return [
            Neighbourhood(self._spec, [t for t in points if loads is None or self._features.loads(t.sizes) == loads])
            for points in (self._consulted.closest, self._consulted.wider)
            if points
        ]
