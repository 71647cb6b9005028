"""`evaluate` predicts a sample of a large database."""

from dataclasses import replace

import pytest
from helpers import H100, VENDOR, shape, store, tiled
from typer.testing import CliRunner

from tunedb.cli import app, reading
from tunedb.lookup.catalog import Catalog
from tunedb.report import evaluation


@pytest.fixture
def two_gpus(db, monkeypatch):
    monkeypatch.setattr(evaluation, "FEWEST", 4)
    for target, count in ((H100, 10), (replace(H100, gpu="H200"), 3)):
        for power in range(count):
            store(db, shape(2**power), {VENDOR: 4, tiled(32): 2 + power % 4}, target=target)
    return db


@pytest.mark.parametrize(
    ("sample", "expected"),
    [(None, (10, None)), (13, (10, None)), (12, (9, 10)), (8, (5, 10)), (1, (4, 10))],
)
def test_a_small_group_is_whole_and_a_large_one_gets_the_rest_of_the_sample(two_gpus, sample, expected):
    reports = evaluation.evaluate(Catalog(two_gpus), sample=sample)
    assert [(report["problems"], report["sampled_from"]) for report in reports] == [expected, (3, None)]


def test_a_sampled_problem_is_still_predicted_from_all_the_others(two_gpus):
    whole, sampled = (evaluation.evaluate(Catalog(two_gpus), sample=sample)[0] for sample in (None, 12))
    assert sum(row in whole["worst"] for row in sampled["worst"]) >= 4
    assert sampled == evaluation.evaluate(Catalog(two_gpus), sample=12)[0]


def test_the_command_says_that_it_took_a_sample_and_how_to_take_all(two_gpus, monkeypatch):
    monkeypatch.setattr(reading, "SAMPLE", 8)
    words = ["evaluate", "--db", str(two_gpus)]
    assert "over 5 problems\nThey are a sample of its 10, and" in CliRunner().invoke(app, words).stdout
    whole = CliRunner().invoke(app, [*words, "--all"]).stdout
    assert "over 10 problems" in whole and "sample" not in whole
