"""`tunedb tune --budget` with nothing else named."""

from collections import Counter
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

from helpers import H100, store

import tunedb
from tunedb.core import registry
from tunedb.lookup.borrowing import RICHER
from tunedb.lookup.catalog import Catalog
from tunedb.tuner import session
from tunedb.tuner.execute.worker_client import Machine
from tunedb.tuner.search.survey import survey

A100 = replace(H100, gpu="A100 SXM 80GB", arch="sm_80", sm_count=108, shared_memory=166_912)


def surveyed(seconds, target=A100, db=None):
    return survey(target, Catalog(db), seconds, lambda problem: True)


@cache
def long_survey():
    return surveyed(300)


def test_a_new_gpu_gets_every_op_and_more_problems_with_more_time():
    short, long = surveyed(10), long_survey()
    assert short == long[: len(short)]
    assert 20 < len(short) <= 40 < 500 < len(long) == len({*long})
    counts = Counter(problem.op for problem in long)
    assert (sorted(counts), counts.most_common(1)[0][0]) == (sorted(registry.announced()), "linear")


def test_both_dtypes_are_surveyed_and_one_stays_rich_enough_to_lend():
    counts = Counter((problem.op, problem.shape.get("dtype")) for problem in surveyed(600))
    assert counts["linear", "float16"] > 0
    assert all(counts[op, "bfloat16"] > RICHER * counts[op, "float16"] for op in ("linear", "attention", "moe"))


def test_a_second_survey_looks_elsewhere_and_a_seeded_gpu_gets_what_its_seed_lacks(db):
    for problem in (first := surveyed(2)):
        spec = registry.spec(problem.op)
        store(db, problem.shape, {spec.defaults["cuda"]: 1}, spec=spec, target=A100)
    second = surveyed(2, db=db)
    assert second
    assert not {*first} & {*second}
    seeded, more = Catalog(), surveyed(5, H100)
    assert len(more) > 10
    assert not {*more} & {t.problem for p in more for t in seeded.tunings(p.op) if t.target.gpu == H100.gpu}


def test_the_job_takes_only_problems_that_fit_the_gpu(db, monkeypatch):
    pool = SimpleNamespace(machines={A100: [machine := Machine(A100, 2**26, None)]})
    monkeypatch.setattr(session, "_gpus", lambda *_: nullcontext(pool))
    monkeypatch.setattr(session, "_estimate", lambda gpus, todo, *_: todo[A100])
    monkeypatch.setattr(registry, "names", registry.announced)  # without the toys of other tests
    tasks = tunedb.tune(budget="5s", db=db, dry_run=True)
    assert 10 < len(tasks) <= 20
    assert all(session.refuse_if_too_large(task, machine) <= 2**26 for task in tasks)
