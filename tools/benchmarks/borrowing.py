"""What stored measurements show of choices for traits, and for a GPU, that have few rows or none."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from statistics import geometric_mean

from tunedb.core.records import Tuning, to_text
from tunedb.lookup.borrowing import RICHER
from tunedb.lookup.catalog import Catalog
from tunedb.lookup.ladder import Ladder
from tunedb.lookup.ranking import standings
from tunedb.report.regret import summarise

from .results import print_table
from .sweeps import unpacked

COLUMNS = ["problems", "regret", "p95 regret", "worst regret", "against the vendor", "worst against the vendor"]


def borrowing(folder: Path) -> None:
    """Choices from other traits' rows, and from another GPU's, replayed on the seeds and the sweeps."""
    h100, h200, fresh = map(Catalog, map(unpacked(folder).__getitem__, ("h100-sxm", "h200", "h200-fresh")))
    print_table(["linear on the H100, with none of these traits' rows", *COLUMNS], [*_other_traits(h100)], 1)
    print_table(
        ["linear on the H200, from the H100's seed", *COLUMNS], [*_other_gpu(h100, h200, fresh.tunings("linear"))], 1
    )


def _other_traits(seed: Catalog) -> Iterator[list[object]]:
    """No lender has the problem's N and K either."""
    spec, everything = seed.spec("linear"), seed.tunings("linear")
    for traits in sorted({tuning.origin.traits for tuning in everything}, key=str):
        truths, lenders = [t for t in everything if t.origin.traits == traits], seed.borrowable(spec, traits)
        if len(lenders) > RICHER * len(truths):
            ladders = (
                Ladder(spec, t.target, traits, [], borrowable=partial(_of_other_weights, lenders, t)) for t in truths
            )
            yield [to_text(dict(traits)), *_scores(seed, truths, ladders)]


def _of_other_weights(tunings: Sequence[Tuning], truth: Tuning) -> list[Tuning]:
    return [tuning for tuning in tunings if tuning.sizes[1:] != truth.sizes[1:]]


def _other_gpu(sibling: Catalog, seed: Catalog, truths: Sequence[Tuning]) -> Iterator[list[object]]:
    spec, (_, traits, target, *_) = seed.spec("linear"), truths[0].origin
    own, lent = (catalog.readers[0].tunings(spec, traits) for catalog in (seed, sibling))
    for name, problems in {"held out": truths, "of its own seed": own}.items():
        yield [name, *_scores(seed, problems, [Ladder(spec, target, traits, lent)] * len(problems))]


def _scores(seed: Catalog, truths: Sequence[Tuning], ladders: Iterable[Ladder]) -> list[object]:
    """A choice that the true rows lack is passed over."""
    regrets, gains = [], []
    for truth, ladder in zip(truths, ladders, strict=True):
        times = standings(truth).times
        offers = seed.offers(truth.problem, truth.target, ladder=ladder)
        chosen = next(times[offer.candidate] for offer in offers if offer.candidate in times)
        regrets.append(chosen / min(times.values()))
        gains.append(min(time for c, time in times.items() if truth.origin.spec.is_vendor(c)) / chosen)
    summary = [f"{regret:.3f}" for regret in summarise(regrets) or ()]
    return [len(truths), *summary, f"{geometric_mean(gains):.3f}x", f"{min(gains):.3f}x"]
