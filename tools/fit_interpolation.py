"""Fit `tunedb/predict/weights.json`: `python -m tools.fit_interpolation`. It takes three minutes, and needs no GPU.

Each example hides a tuned problem, and asks others about it. The weights are those under which its true times are
likeliest, and the choice is cheapest. The sweeps in `HELD_OUT` are left for the benchmarks.

The fit starts from the file as it is, and a zero stays zero. So a new role needs a line there, copied from a like one.
"""

import json
import random
import tempfile
from collections.abc import Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import torch

from tunedb.core.records import Tuning
from tunedb.lookup.borrowing import consulted, trait_difference
from tunedb.lookup.buckets import stand_ins
from tunedb.lookup.catalog import Catalog
from tunedb.lookup.interpolation import Interpolator, Question, timings_of
from tunedb.lookup.measured import Measured
from tunedb.lookup.ranking import standings
from tunedb.lookup.staleness import same_gpu
from tunedb.predict import decision, regression
from tunedb.predict.neighbours import Axes
from tunedb.predict.regression import Belief, Constants, Evidence, Weights, posterior

from .benchmarks.sweeps import HELD_OUT, PAIRS, unpacked
from .build_seed import SEEDS

STEPS, BATCH, RATE = 600, 12, 0.025
MOST = 300  # examples of one op from one file
OF_SWEEPS, OF_SEEDS = 3.0, 0.3  # examples for each problem
SPARSE, OTHER_GPU = 0.15, 0.1  # the shares that see only a few problems of their own; and with those another GPU's
NEW_WEIGHTS = 0.6  # the share of a file's own problems that see no other with their fixed sizes
PULL = 1e-3  # towards the starting weights, for the roles that few examples have
TAILS = 4  # degrees of freedom: an example that is far off must not rule the fit
CHOICE, SOFTNESS = 10, 0.015  # the weight of the choice's true cost; and the gap in cost at which a choice is firm
TRUE_AVERSION = 4  # what a loss to the vendor really costs, in times its size

cached_standings = cache(standings)


class Example(NamedTuple):
    evidence: Evidence
    timed: list[int]  # the candidates whose true times are known
    truth: torch.Tensor
    vendors: list[int]  # by their place among those


def interpolator_for(truth: Tuning, tunings: Sequence[Tuning], is_own_file: bool, rng: random.Random) -> Interpolator:
    """`tunings` are those of any traits and GPU that may inform this truth."""
    spec, traits, target = tunings[0].origin.spec, truth.origin.traits, truth.target
    if is_own_file and rng.random() < NEW_WEIGHTS:
        fixed = Axes.of(spec, [t.sizes for t in tunings]).fixed or range(len(spec.sizes))
        others = [t for t in tunings if any(t.sizes[place] != truth.sizes[place] for place in fixed)]
        # Half the time, lenders may still have these very sizes.
        lenders = [t for t in tunings if t.origin.traits != traits or not same_gpu(t.target, target)]
        tunings = [*others, *lenders] if rng.random() < 0.5 else others
    own = [t for t in tunings if t.origin.traits == traits and same_gpu(t.target, target)]
    own = [t for t in own if t is not truth and (t.sizes != truth.sizes or not is_own_file)]
    alike = [t for t in tunings if t.origin.traits != traits and same_gpu(t.target, target)]
    lent = [t for t in tunings if not same_gpu(t.target, target)]
    is_lent = not own or rng.random() < OTHER_GPU
    if (is_lent and lent) or rng.random() < SPARSE:
        own = rng.sample(own, min(len(own), int(40 ** rng.uniform(-0.3, 1))))
    measured = Measured(spec, target, [], None)
    measured.standings = cached_standings
    return Interpolator(measured, consulted(spec, target, traits, own, lent if is_lent and lent else alike))


def example_of(truth: Tuning, interpolator: Interpolator) -> Example | None:
    spec = truth.origin.spec
    question = Question(stand_ins(spec, truth.sizes))
    if not (neighbours := interpolator.neighbours(question)):
        return None
    candidates, (roles, *arrays) = interpolator.evidence(question, neighbours)
    timings = timings_of(spec, cached_standings(truth))
    times = timings.kernels | timings.libraries
    timed = {place: candidate for place, candidate in enumerate(candidates) if candidate in times}
    if len(timed) < 2:
        return None
    vendors = [place for place, candidate in enumerate(timed.values()) if spec.is_vendor(candidate)]
    answers = torch.tensor([times[candidate] for candidate in timed.values()])
    return Example(Evidence(roles, *map(torch.tensor, arrays)), [*timed], answers, vendors)


def examples(folder: Path, rng: random.Random) -> Iterator[Example | None]:
    files, seeds = unpacked(folder), [seed.stem for seed in sorted(SEEDS.glob("*.db"))]
    for known, truths in [*PAIRS, *((seed, seed) for seed in seeds)]:
        if truths in HELD_OUT:
            continue
        ours = Catalog([files[name] for name in (seeds if truths in seeds else [known])])
        theirs = Catalog(files[truths])
        for op in theirs.op_names():
            lends = cache(partial(trait_difference, ours.spec(op)))
            tunings, problems = ours.tunings(op), theirs.tunings(op)
            count = min(MOST, round(len(problems) * (OF_SEEDS if truths in seeds else OF_SWEEPS)))
            for truth in rng.choices(problems, k=count):
                alike = [t for t in tunings if lends(t.origin.traits, truth.origin.traits)]
                yield example_of(truth, interpolator_for(truth, alike, known == truths, rng))


def loss(example: Example, weights: Weights) -> torch.Tensor:
    """How surprising the true times are together, and the likely choices' gains alone; and what the choice costs."""
    evidence, timed, truth, vendors = example
    mean, covariance = posterior(evidence, weights, torch)
    belief, count = Belief(mean[timed], covariance[timed][:, timed]), len(timed)
    is_kernel = ~evidence.is_library[len(evidence.y) :][timed]
    noise = (Constants(*weights["constants"]).slow_noise * truth * is_kernel) ** 2
    errors, covariance = truth - belief.mean, belief.covariance + noise.diag() + 0.01  # the level hardly matters
    together = covariance.logdet() + (TAILS + count) * (errors @ torch.linalg.solve(covariance, errors) / TAILS).log1p()

    stock = min(vendors or range(count), key=lambda place: belief.mean[place].item())
    (means, scales), ratios = decision.over(belief, stock), truth - truth[stock]
    others = torch.arange(count) != stock
    surprises = 2 * scales[others].log() + TAILS * (((ratios - means) / scales)[others] ** 2 / (TAILS - 1)).log1p()
    alone = surprises @ torch.softmax(-means[others].detach() / 0.05, 0)

    expected, true = means, (truth - truth.min()).clamp(max=0.5)
    if vendors:
        expected = decision.cost(means, scales)
        true = true + TRUE_AVERSION * (ratios - 0.01).clamp(0, 0.15)
    choice = true @ torch.softmax(-expected / SOFTNESS, 0)
    return torch.as_tensor(together / count + alone / 2 + CHOICE * choice)


def fit(found: Sequence[Example], rng: random.Random) -> Weights:
    first = regression.fitted()
    start = torch.cat([torch.tensor(values) for values in first.values()])
    growths = torch.zeros_like(start, requires_grad=True)  # logarithms

    def weights() -> Weights:
        return dict(zip(first, (start * growths.exp()).split([*map(len, first.values())]), strict=True))

    optimiser = torch.optim.Adam([growths], RATE)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, STEPS)
    for _ in range(STEPS):
        now = weights()
        total = torch.stack([loss(example, now) for example in rng.choices(found, k=BATCH)]).mean()
        optimiser.zero_grad()
        (total + PULL * growths.square().sum()).backward()
        torch.nn.utils.clip_grad_norm_([growths], 2.0)
        optimiser.step()
        schedule.step()
    return weights()


def main() -> None:
    torch.set_default_dtype(torch.float64)
    torch.set_num_threads(1)
    rng = random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        weights = fit([*filter(None, examples(Path(folder), rng))], rng)
    lines = [f'  "{name}": {json.dumps([round(x, 4) for x in values.tolist()])}' for name, values in weights.items()]
    Path(regression.__file__).with_name("weights.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
