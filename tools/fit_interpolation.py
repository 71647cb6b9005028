"""Fit `tunedb/lookup/weights.json`: `python -m tools.fit_interpolation`. It takes ten minutes, and needs no GPU.

Each example hides a tuned problem, with all others that have its fixed sizes, and asks the rest about it. The weights
are those under which its true times are likeliest. The sweeps in `HELD_OUT` are left for the benchmarks.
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
from tunedb.lookup import regression
from tunedb.lookup.borrowing import Difference, consulted, trait_difference
from tunedb.lookup.buckets import bucket_of
from tunedb.lookup.catalog import Catalog
from tunedb.lookup.features import Fit
from tunedb.lookup.interpolation import Interpolator
from tunedb.lookup.neighbours import Axes
from tunedb.lookup.ranking import standings
from tunedb.lookup.regression import Evidence, posterior
from tunedb.lookup.staleness import same_gpu

from .benchmarks.sweeps import HELD_OUT, PAIRS, unpacked
from .build_seed import SEEDS

STEPS, BATCH, RATE = 2400, 12, 0.06
MOST, REPEATS = 400, 3  # examples from one set of traits, and on average from one problem
SPARSE, OTHER_GPU = 0.2, 0.15  # the shares that see only a few problems of their own; and with those another GPU's
SHARED = 0.3  # the share whose lenders may have these very sizes
PULL = 1e-4  # towards the starting weights, for the roles that few examples have
TAILS = 5  # degrees of freedom: an example that is far off must not rule the fit
SIZES = ["rows", "tiled", "stepped", "other"]
OF_PROBLEMS = [*SIZES, *(f"{role}_misaligned" for role in SIZES[1:]), "few_rows", "output", "work", "ragged"]
OF_PROBLEMS += Difference._fields
OF_CANDIDATES = ["backend", "tile", "step", "split", "num_warps", "num_stages", "knob", "option", "shared"]
WASTE = ["idle", "last_wave", "last_resident_wave", "row_padding", "tile_padding", "step_padding", "partial_sums"]

cached_standings = cache(standings)


class Example(NamedTuple):
    evidence: Evidence
    timed: list[int]  # the entrants whose true times are known
    truth: torch.Tensor


def examples_of(tunings: Sequence[Tuning], truths: Sequence[Tuning], rng: random.Random) -> Iterator[Example]:
    """`tunings` are those of any traits and GPU that may inform these truths."""
    spec, traits, target = truths[0].origin[:3]
    fixed = Axes.of(spec, [t.sizes for t in tunings]).fixed or range(len(spec.sizes))
    own = [t for t in tunings if t.origin.traits == traits and same_gpu(t.target, target)]
    alike = [t for t in tunings if t.origin.traits != traits and same_gpu(t.target, target)]
    lent = [t for t in tunings if not same_gpu(t.target, target)]
    for truth in rng.choices(truths, k=min(MOST, REPEATS * len(truths))):
        mine, theirs = own, lent if lent and rng.random() < OTHER_GPU else alike
        if rng.random() < SPARSE or theirs is lent:
            mine = rng.sample(own, min(len(own), int(40 ** rng.uniform(-0.3, 1))))
        mine = [t for t in mine if any(t.sizes[place] != truth.sizes[place] for place in fixed)]
        if rng.random() > SHARED:
            theirs = [t for t in theirs if any(t.sizes[place] != truth.sizes[place] for place in fixed)]
        interpolator = Interpolator(spec, target, consulted(spec, target, traits, mine, theirs), cached_standings)
        entrants, (roles, *arrays), _, against_vendor = interpolator.question(bucket_of(spec, truth.problem))
        ratios = interpolator.log_ratios(truth, against_vendor)
        if len(timed := [place for place, c in enumerate(entrants) if c in ratios]) > 2:
            answers = torch.tensor([ratios[entrants[place]] for place in timed])
            yield Example(Evidence(roles, *map(torch.tensor, arrays)), timed, answers)


def gather(folder: Path, rng: random.Random) -> list[Example]:
    files, found = unpacked(folder), list[Example]()
    seeds = [seed.stem for seed in sorted(SEEDS.glob("*.db"))]
    pairs = {*PAIRS, *((known, known) for known, _ in PAIRS)}
    for known, truth in sorted(pair for pair in pairs if pair[1] not in HELD_OUT):
        ours = Catalog([files[name] for name in (seeds if known in seeds else [known])])
        theirs = Catalog(files[truth])
        for op in theirs.op_names():
            spec, tunings = ours.spec(op), ours.tunings(op)
            for traits in dict.fromkeys(tuning.origin.traits for tuning in theirs.tunings(op)):
                lends = cache(partial(trait_difference, spec, ours=traits))
                truths = theirs.readers[0].tunings(spec, traits)
                found += examples_of([t for t in tunings if lends(t.origin.traits)], truths, rng)
    return found


def surprise(example: Example, weights: regression.Weights) -> torch.Tensor:
    """Of the true times taken together, which rewards the right order; and of each alone, which rewards its range."""
    mean, covariance, *_ = posterior(example.evidence, weights, torch)
    errors, covariance = example.truth - mean[example.timed], covariance[example.timed][:, example.timed]
    count, variances = len(errors), covariance.diagonal()
    joint = covariance.logdet() + (TAILS + count) * (errors @ torch.linalg.solve(covariance, errors) / TAILS).log1p()
    alone = variances.log() + (TAILS + 1) * (errors**2 / variances / TAILS).log1p()
    return torch.as_tensor(joint / count + alone.mean() / 2)


def fit(examples: Sequence[Example], rng: random.Random) -> regression.Weights:
    roles = [*OF_PROBLEMS, *OF_CANDIDATES, *Fit._fields]
    sloped = [*Fit._fields, *Difference._fields]
    used = torch.tensor([[role in OF_PROBLEMS, True, True, role in sloped, role in WASTE] for role in roles])
    start = torch.tensor([0.6, 0.2, 0.3, 0.05, 0.1]).log()
    logs = start.repeat(len(roles), 1).requires_grad_()
    spreads = torch.tensor([0.05, 0.02, 0.1, 0.3, 0.2, 0.03, 0.005, 3.0]).log().requires_grad_()
    mean = torch.tensor([1.0, 0.25], requires_grad=True)

    def weights() -> regression.Weights:
        return {"spreads": spreads.exp(), "mean": mean} | dict(zip(roles, logs.exp() * used, strict=True))

    optimiser = torch.optim.Adam([logs, spreads], RATE)
    optimiser.add_param_group({"params": [mean], "lr": RATE / 5})
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, STEPS)
    for _ in range(STEPS):
        drawn, now = rng.choices(examples, k=BATCH), weights()
        loss = torch.stack([surprise(example, now) for example in drawn]).mean()
        optimiser.zero_grad()
        (loss + PULL * (logs - start).square().sum()).backward()
        optimiser.step()
        schedule.step()
    return weights()


def main() -> None:
    torch.set_default_dtype(torch.float64)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        weights = fit(gather(Path(folder), rng := random.Random(0)), rng)
    lines = [f'  "{name}": {json.dumps([round(x, 4) for x in values.tolist()])}' for name, values in weights.items()]
    Path(regression.__file__).with_name("weights.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
