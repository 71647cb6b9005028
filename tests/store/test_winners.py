"""The view `winners` and lookup name the same winner."""

import lzma
import random
import shutil
from dataclasses import replace

import pytest
from helpers import GEMM, H100, TESTS, VENDOR, new_run, query, shape, store, tiled

from tunedb.core import registry
from tunedb.core.records import IMPORTED, Candidate, Measurement
from tunedb.lookup.catalog import Catalog
from tunedb.report.results import tuned
from tunedb.sharing.exporting import digest_of
from tunedb.store.writer import Writer

pytestmark = pytest.mark.sqlite


def in_the_view(path):
    rows = query(path, "SELECT op, traits, sizes, backend, config FROM winners")
    return {(row["op"], row["traits"], row["sizes"]): Candidate(row["backend"], row["config"]) for row in rows}


def by_lookup(path):
    with Catalog(path) as catalog:
        found = {}
        for tuning in tuned(catalog, bottoms=True):
            offer = next(catalog.ladder(tuning.problem, tuning.target).offers(tuning.problem))
            found[tuple(tuning.problem.stored.values())] = offer.candidate
        return found


def the_winner(path):
    assert in_the_view(path) == by_lookup(path)
    [winner] = in_the_view(path).values()
    return winner


@pytest.mark.parametrize("name", ["h100-sxm.db", "h200.db"])
def test_they_agree_on_every_problem_of_a_seed_in_todays_format(db, name, monkeypatch):
    monkeypatch.setattr(registry, "declared", {})  # an imported op may rule out a stored winner, which no view can know
    seed = TESTS.parent / "seeds" / name
    with Writer(shutil.copy(seed, db)):
        winners = in_the_view(db)
    assert len(winners) > 3500
    assert winners == by_lookup(seed)


def test_they_agree_on_random_finals(db):
    rng = random.Random(0)
    for m in [*range(1, 61), *range(1, 21)]:
        times = {
            candidate: {
                "time_us": rng.choice([10, 10, 10.05, 10.2, 11, 13]),
                "spread_us": rng.choice([None, 0.01, 0.3]),
                "launch_us": rng.choice([6, 12, 20, 90, None]) if m % 2 else None,
                "failure": "unstable" if rng.random() < 0.1 and candidate != tiled(0) else None,
            }
            for candidate in [VENDOR, *map(tiled, range(4))]
        }
        store(db, shape(m), times)
    assert len(in_the_view(db)) == 60
    assert in_the_view(db) == by_lookup(db)


def test_a_winner_that_fails_in_a_later_run_gives_way_to_the_runner_up(db):
    store(db, shape(16), {VENDOR: 4, tiled(16): 2, tiled(32): 3})
    run = new_run()
    with Writer(db) as writer:
        writer.add(
            GEMM.problem(shape(16)), H100, run, [Measurement(tiled(16), "source", run, "screen", failure="wrong")]
        )
    assert the_winner(db) == tiled(32)


def test_an_import_names_a_winner_with_no_time_and_never_outranks_a_tuning(db):
    tuned_first, imported = new_run(), replace(new_run(), method=IMPORTED + "vLLM")
    store(db, shape(16), {tiled(32): {"samples": 0}}, run=imported)
    assert the_winner(db) == tiled(32)
    store(db, shape(16), {tiled(16): 2}, run=tuned_first)
    assert the_winner(db) == tiled(16)


@pytest.mark.parametrize(
    ("first_us", "spread_us", "default_us", "winner"),
    [
        (10.05, 0.0, 20, tiled(16)),
        (10.3, 1.0, 20, tiled(16)),
        (10.3, 0.0, 20, tiled(32)),  # beyond noise
        (10.5, 1.0, 20, tiled(32)),  # within noise, but over 4% behind
        (10.05, 0.0, 10.08, VENDOR),
    ],
)
def test_a_tie_goes_to_the_default_and_then_to_the_earlier_position(db, first_us, spread_us, default_us, winner):
    times = {VENDOR: default_us, tiled(16): first_us, tiled(32): 10}
    store(
        db,
        shape(16),
        {c: {"time_us": us, "spread_us": spread_us, "position": [*times].index(c)} for c, us in times.items()},
    )
    assert the_winner(db) == winner


def test_a_file_of_format_1_reads_the_same_before_during_and_after_its_migration(db):
    db.write_bytes(lzma.decompress((TESTS.parent / "tools/sweeps/h100-logsumexp.db.xz").read_bytes()))
    content, digest, winners = db.read_bytes(), digest_of(db), by_lookup(db)
    assert (db.read_bytes(), query(db, "PRAGMA user_version")) == (content, [{"user_version": 1}])
    with Catalog(db) as opened_before:
        store(db, shape(16), {tiled(16): {"time_us": 10.05, "position": 0}, tiled(32): {"time_us": 10, "position": 1}})
        assert opened_before.lookup("gemm", shape(16), "H100").config == {"BLOCK": 16}
    query(db, "DELETE FROM ops WHERE name = 'gemm'")
    assert (digest_of(db), by_lookup(db)) == (digest, winners)
