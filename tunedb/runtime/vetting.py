"""The last step before any launch: what was seen to be wrong is held back, and what is in doubt is checked first.

A back end that has a wrong config is in doubt wherever it was not checked, since its other configs may share the fault
at other sizes. While a database cannot be read, everything is.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain, takewhile
from shlex import quote
from typing import NamedTuple

from ..core import settings
from ..core.checks import NO_MAJORITY, RAN_ALONE
from ..core.errors import TunedbError
from ..core.kernel_names import is_kernel
from ..core.records import Candidate, Problem, to_text
from ..lookup.catalog import Catalog
from ..lookup.offers import MISSES, Offer
from ..lookup.ranking import standings
from ..lookup.rejections import HARMFUL, WRONG, Viewpoint, listed

log = logging.getLogger("tunedb")

seen_wrong: dict[str, dict[Candidate, str]] = defaultdict(dict)  # by op: what this process saw, stored or not


class Evidence(NamedTuple):
    """What speaks against a call's candidates, each with its reason."""

    refused: Mapping[Candidate, str]  # wrong for this very problem
    suspects: Mapping[Candidate, str]  # wrong for any
    avoided: Collection[Candidate]  # tried last: they may do harm, or pass a check by luck
    doubted: Collection[str]  # back ends
    is_blind: bool  # whether a database cannot be read
    is_locked: bool  # and is worth waiting for
    convicted: Collection[Candidate] = ()  # the suspects that were wrong with this code and GPU
    miscomputing: Collection[Candidate] = ()  # the refused whose very result was wrong

    @property
    def is_clean(self) -> bool:
        return not (self.refused or self.avoided or self.doubted)


def evidence_of(
    problem: Problem,
    viewpoint: Viewpoint,
    catalog: Catalog,
    own: Callable[[Candidate], Candidate | None],
    backends: Collection[str],
    other_ops: Sequence[str] = (),
    aliases: Sequence[Problem] = (),
) -> Evidence:
    """`own` gives a stored candidate as today's code has it, or None. `backends` are doubted if a file is unreadable.

    A kernel's rows may also be stored under `other_ops`, and this call's imported ones as one of the `aliases`.
    """
    rejections = catalog.rejections
    ops = dict.fromkeys([problem.op, *other_ops, *(alias.op for alias in aliases)])

    def anywhere(failures: Collection[str], must_hold: bool = False) -> dict[Candidate, str]:
        found = (item for op in ops for item in rejections.anywhere(op, viewpoint, failures).items())
        return {ours: r.reason for stored, r in found if (r.holds or not must_hold) and (ours := own(stored))}

    suspects = anywhere(WRONG) | seen_wrong[problem.op]
    here = rejections.at(problem, viewpoint)
    refused = {ours: found.reason for stored, found in here.items() if found.holds and (ours := own(stored))}
    others = [stored for alias in aliases for stored in rejections.at(alias, viewpoint)]
    avoided = {ours for stored in (*here, *others) if (ours := own(stored))}
    doubted = {candidate.backend for candidate in suspects}
    if suspects:
        avoided.update(c for c in anywhere(("unstable", "overrun", *HARMFUL)) if c.backend in doubted)
    if catalog.is_blind:
        doubted.update(backends)
    convicted = {*anywhere(WRONG, must_hold=True), *seen_wrong[problem.op]} if suspects else ()
    miscomputing = [c for stored, r in here.items() if r.holds and r.row.failure == "wrong" and (c := own(stored))]
    return Evidence(refused, suspects, avoided, doubted, catalog.is_blind, catalog.is_locked, convicted, miscomputing)


class Question(NamedTuple):
    """Which is the first of these offers that is right here? With `every`, which are?"""

    offers: Sequence[Offer]
    evidence: Evidence
    defaults: Sequence[Candidate]
    every: bool = False


class Verdict(NamedTuple):
    """`wrong` and `unusable` give reasons. `doubt` says why the check could not decide."""

    passed: Sequence[Candidate] = ()
    wrong: Mapping[Candidate, str] = {}
    unusable: Mapping[Candidate, str] = {}
    doubt: str = ""


class Vetting(NamedTuple):
    """For one call. `defaults` gives its candidates in the author's order, and `wait` the evidence after a lock."""

    problem: Problem
    evidence: Evidence
    defaults: Callable[[], Sequence[Candidate]]
    check: Callable[[Question], Verdict]
    wait: Callable[[], Evidence]

    def vetted(self, ladder: Iterable[Offer], spare: Iterable[Offer] = ()) -> Iterator[Offer]:
        """The offers that may be launched, or an error. The `spare` ones count only if anything is held back."""
        if self.evidence.is_clean or not self.problem.work:
            yield from ladder
            return
        offers: dict[Candidate, Offer] = {}
        for offer in chain(ladder, spare):
            offers.setdefault(offer.candidate, offer)
        refused = self.evidence.refused
        reasons = {candidate: refused[candidate] for candidate in (*offers, *refused) if candidate in refused}
        for offer in filter(self._won_by_default, offers.values()):
            reasons.setdefault(offer.candidate, "it only tied here, and was wrong for another key")
        waiting = [offer for offer in offers.values() if offer.candidate not in reasons]
        waiting.sort(key=lambda offer: offer.candidate in self.evidence.avoided and not self._was_checked(offer))
        allowed = self._allowed(waiting, reasons)
        if (first := next(allowed, None)) is None:
            raise TunedbError(f"{self.problem} has no config that is right. {listed(reasons)}. {self._way_out()}")
        for offer in offers.values():
            if offer.match == "pinned" and offer.candidate in reasons:
                log.warning(
                    "%s: the pinned %s is not used: %s", self.problem, offer.candidate, reasons[offer.candidate]
                )
        yield first
        yield from allowed

    def contenders(self) -> Sequence[Candidate]:
        """For a benchmark that checks nothing: those that were never wrong, and pass here.

        Where the check cannot be made, that is all of them if nothing speaks against any, and otherwise none.
        """
        evidence, defaults = self.evidence, self.defaults()
        offers = [Offer(c, "default") for c in defaults if c not in evidence.suspects and c not in evidence.avoided]
        if not offers:
            return []
        verdict = self._ask(Question(offers, evidence, defaults, every=True))
        return defaults if verdict.doubt and evidence.is_clean else verdict.passed

    def _ask(self, question: Question) -> Verdict:
        verdict = self.check(question)
        seen_wrong[self.problem.op].update(verdict.wrong)
        return verdict

    def _allowed(self, waiting: list[Offer], reasons: dict[Candidate, str]) -> Iterator[Offer]:
        """Adds to `reasons` as the checks go."""
        while waiting:
            is_error = waiting[0].match in MISSES and settings.policy().strict  # the caller refuses that one
            if is_error or not self._needs_check(waiting[0]):
                yield waiting.pop(0)
                continue
            verdict = self._ask(Question(waiting, self.evidence, self.defaults()))
            reasons.update({**verdict.unusable, **verdict.wrong})
            waiting = [offer for offer in waiting if offer.candidate not in reasons]
            if verdict.doubt:
                yield from self._undecided(waiting, verdict)
                return
            yield from (offer for offer in waiting if offer.candidate in verdict.passed)
            waiting = [offer for offer in waiting if offer.candidate not in verdict.passed]

    def _undecided(self, waiting: Sequence[Offer], verdict: Verdict) -> Iterator[Offer]:
        """What needs no check, a pin, or the author's default. Neither of the last two may ever have been wrong."""
        if self.evidence.is_locked:
            yield from self._replace(evidence=self.wait()._replace(is_locked=False)).vetted(waiting)
            return
        suspects, defaults = {**self.evidence.suspects, **verdict.wrong}, self.defaults()
        by_candidate = {offer.candidate: offer for offer in waiting}
        pins = [offer for offer in waiting if offer.match == "pinned" and offer.candidate not in suspects]
        sound = [offer for offer in waiting if not self._needs_check(offer)]
        unspoilt = [by_candidate[c] for c in takewhile(lambda c: c not in suspects, defaults) if c in by_candidate]
        if not (pins or sound or unspoilt):
            raise TunedbError(
                f"{self.problem} cannot be checked, since {verdict.doubt}. Nor can it fall back on its default, as "
                f"these were wrong before: {listed({c: suspects[c] for c in defaults if c in suspects})}. "
                f"{self._way_out()}"
            )
        log.warning("%s cannot be checked, since %s, so it keeps to a safe choice", self.problem, verdict.doubt)
        yield from pins
        yield from (offer for offer in sound if offer.match != "default")
        yield from unspoilt
        yield from sound

    def _needs_check(self, offer: Offer) -> bool:
        return offer.candidate.backend in self.evidence.doubted and not self._was_checked(offer)

    def _was_checked(self, offer: Offer) -> bool:
        """By tunedb, for this problem, code and GPU."""
        if offer.match != "exact" or "source" in offer.stale or "gpu" in offer.stale or self.evidence.is_blind:
            return False
        tuning = offer.basis[0]
        if tuning.run.origin or tuning.problem != self.problem:
            return False
        row = standings(tuning).rows.get(offer.candidate)
        return not (row and RAN_ALONE in (row.reason or ""))

    def _won_by_default(self, offer: Offer) -> bool:
        """A tied vote does not clear a config that was wrong elsewhere."""
        if offer.candidate not in self.evidence.suspects or not self._was_checked(offer):
            return False
        return NO_MAJORITY in (standings(offer.basis[0]).rows[offer.candidate].reason or "")

    def _way_out(self) -> str:
        problem = self.problem
        if not is_kernel(problem.op):
            shape = quote(to_text(problem.shape))
            return f"Mend its back ends, and run: tunedb tune {quote(problem.op)} --shape {shape} --retune"
        return (
            "Mend the kernel, give it a right `reference` or take the wrong configs out, and run: "
            "tunedb tune --retune -- YOUR COMMAND. "
            f"If you know that they are right, add --no-check {quote(problem.op)}"
        )
