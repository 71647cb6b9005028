"""`tunedb.metrics()`, as Prometheus reads it."""

import hashlib
import re
import sqlite3
from contextlib import closing
from urllib.request import urlopen

import pytest
import torch
import toy_ops
from counting import call
from helpers import TESTS, store_for
from prometheus_client import REGISTRY, CollectorRegistry, generate_latest, start_http_server
from prometheus_client.parser import text_string_to_metric_families

import tunedb
from tunedb.core import settings
from tunedb.core.records import Candidate
from tunedb.lookup import layers
from tunedb.runtime import metrics, serving
from tunedb.sharing import loaded_digests
from tunedb.sharing.exporting import digest_of

QUICK = Candidate.of("tuned", {"ms": 0.01})


@pytest.fixture(autouse=True)
def no_seeds(monkeypatch, tmp_path):
    monkeypatch.setattr(settings, "shipped_databases", list)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    yield
    REGISTRY.unregister(tunedb.metrics())


def samples(name, text=None):
    """Those that are not zero, by their labels' values in the order of the labels' names."""
    families = text_string_to_metric_families(text or str(tunedb.metrics()))
    found = [sample for family in families for sample in family.samples if sample.name == name and sample.value]
    by_labels = {tuple(value for _, value in sorted(sample.labels.items())): sample.value for sample in found}
    assert len(by_labels) == len(found)
    return by_labels


def test_calls_misses_and_stale_rows_are_counted_by_the_call(db):
    store_for(toy_ops.limited, db, "n=8", {QUICK: 1}, torch="1.0.0")
    tunedb.configure(db=db, on_miss="default")
    for n, times in ((8, 1000), (300, 7), (0, 2)):
        for _ in range(times):
            toy_ops.limited(torch.ones(n))
    assert samples("tunedb_calls_total") == {("exact", "limited"): 1000, ("default", "limited"): 9}
    assert samples("tunedb_misses_total") == {("limited",): 7}
    assert samples("tunedb_stale_calls_total") == {("torch", "limited"): 1000}
    assert samples("tunedb_signatures_total") == {("limited",): 3}
    tunedb.configure(db=[])
    assert samples("tunedb_misses_total") == {("limited",): 7}


def test_each_usual_way_to_serve_them_gives_them_once():
    call("op", 3, n=1)
    assert tunedb.metrics() is tunedb.metrics()
    REGISTRY.register(tunedb.metrics())
    (own := CollectorRegistry()).register(tunedb.metrics())
    texts = [generate_latest(registry).decode() for registry in (REGISTRY, own, tunedb.metrics())]
    for options in ({}, {"registry": tunedb.metrics()}):
        server, _ = start_http_server(0, "127.0.0.1", **options)
        with server, urlopen(f"http://127.0.0.1:{server.server_port}/metrics") as answer:
            texts.append(answer.read().decode())
            server.shutdown()
    assert [samples("tunedb_calls_total", text) for text in texts] == [{("default", "op"): 3}] * 5
    assert tunedb.metrics().get_sample_value("tunedb_misses_total", {"op": "op"}) == 3


def test_endless_shapes_and_ops_make_no_more_labels(monkeypatch):
    monkeypatch.setattr(metrics, "MAX_OPS", 2)
    for n in range(1, 101):
        call(f"op{n % 10}", n=n)
    assert sorted(samples("tunedb_misses_total").values()) == [10, 10, 80]


def test_the_digest_is_that_of_what_was_loaded(db):
    store_for(toy_ops.limited, db, "n=8", {QUICK: 1})
    tunedb.configure(db=db)
    first = {(digest_of(db), "0", str(db)): 1}
    assert samples("tunedb_database_info") == first
    toy_ops.limited(torch.ones(8))
    store_for(toy_ops.limited, db, "n=64", {QUICK: 1})
    for _ in range(2):  # opening the file anew, as after a fork, leaves the old choices
        assert (samples("tunedb_database_info"), samples("tunedb_database_changed")) == (first, {(str(db),): 1})
        serving.reread()
        toy_ops.limited(torch.ones(3))
    tunedb.configure()
    assert samples("tunedb_database_info") == {(digest_of(db), "0", str(db)): 1} != first
    assert samples("tunedb_database_changed") == {}


def test_a_shipped_databases_note_is_used_only_for_the_bytes_that_it_was_written_for(db, monkeypatch):
    monkeypatch.setattr(settings, "shipped_databases", lambda: [db])
    store_for(toy_ops.limited, db, "n=8", {QUICK: 1})
    loaded_digests.write_note(db)
    with monkeypatch.context() as no_process:
        no_process.setattr("subprocess.Popen", None)
        assert samples("tunedb_database_info") == {(digest_of(db), "0", str(db)): 1}
    store_for(toy_ops.limited, db, "n=64", {QUICK: 1})
    assert samples("tunedb_database_info") == {(digest_of(db), "0", str(db)): 1}


@pytest.mark.release
@pytest.mark.parametrize("seed", sorted(TESTS.parent.glob("seeds/*.db")), ids=lambda seed: seed.name)
def test_each_seed_has_its_note(seed):
    wanted = [hashlib.sha256(seed.read_bytes()).hexdigest(), digest_of(seed)]
    assert seed.with_suffix(loaded_digests.NOTE).read_text().split() == wanted


def test_a_file_that_changed_before_the_first_scrape_has_no_digest(db):
    store_for(toy_ops.limited, db, "n=8", {QUICK: 1})
    tunedb.configure(db=db)
    toy_ops.limited(torch.ones(8))
    store_for(toy_ops.limited, db, "n=64", {QUICK: 1})
    assert samples("tunedb_database_info") == {("unknown", "0", str(db)): 1}


def test_each_layer_that_cannot_be_read_is_named_with_its_cause(tmp_path, monkeypatch, caplog):
    caplog.set_level("ERROR", "tunedb")  # xdist cannot send a warning that names the first file
    monkeypatch.setattr(layers, "SERVING_LOCK_WAIT_S", 0)
    missing, junk, locked = (tmp_path / name for name in ('a "b"\n\udcff.db', "junk.db", "locked.db"))
    junk.write_text("no database")
    store_for(toy_ops.limited, locked, "n=8", {QUICK: 1})
    tunedb.configure(db=[missing, junk, locked])
    shown = str(missing).replace("\udcff", "\ufffd")
    wanted = {("missing", shown): 1, ("unusable", str(junk)): 1, ("locked", str(locked)): 1}
    with closing(sqlite3.connect(locked)) as writer:
        writer.execute("BEGIN EXCLUSIVE")
        assert samples("tunedb_database_unreadable") == wanted
        toy_ops.limited(torch.ones(8))
        assert samples("tunedb_database_unreadable") == wanted
    toy_ops.limited(torch.ones(8))
    del wanted["locked", str(locked)]
    assert samples("tunedb_database_unreadable") == wanted


def test_the_manuals_example_prints_its_calls(capsys):
    [example] = re.findall(r"```python\n(.*?)```", (TESTS.parent / "docs/monitoring.md").read_text(), re.DOTALL)
    exec(example, {})
    assert samples("tunedb_misses_total", capsys.readouterr().out) == {("linear",): 1000}
