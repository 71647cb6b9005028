"""A declared op's candidate that was seen to be wrong is never launched, be it the default or a pin."""

import sqlite3
from contextlib import closing

import pytest
import torch
import toy_ops
from helpers import cli, query, served, store_for

import tunedb
from tunedb.core.records import Candidate
from tunedb.lookup import overrides

pytestmark = pytest.mark.torch

WRONG = {"stage": "screen", "failure": "wrong", "reason": "36 of 100 elements are unwritten"}


def first_block(x, y, size):
    y.zero_()
    torch.mul(x[:size], 2, out=y[:size])


op = toy_ops.declare("one_block")


@op.backend(
    "blocked",
    configs=tunedb.space(size=[64, 128, 256]),
    devices=["cpu", "cuda"],
    default=True,
    batch_invariant=lambda *_: {"size": 64},
)
def blocked(plan, config, x):
    """Right only where size >= n."""
    y = plan.empty(x.shape, x.dtype)
    plan.call(first_block, x, y, config["size"])
    return y


SMALL, MEDIUM, LARGE = (Candidate.of("blocked", {"size": size}) for size in (64, 128, 256))


def is_right(n):
    return op(torch.ones(n)).tolist() == [2] * n


@pytest.fixture
def tuned(db):
    store_for(op, db, "n=100", {SMALL: WRONG, MEDIUM: 1, LARGE: 2})
    tunedb.configure(db=db)
    return db


@pytest.mark.parametrize(("on_miss", "disabled"), [("nearest", ""), ("default", ""), (None, "1")])
def test_a_back_end_with_a_wrong_config_is_checked_on_each_new_problem(tuned, monkeypatch, on_miss, disabled):
    monkeypatch.setenv("TUNEDB_DISABLE", disabled)
    tunedb.configure(on_miss=on_miss)
    state = torch.get_rng_state()
    assert [is_right(n) for n in (100, 120, 200, 30)] == [True] * 4
    assert torch.equal(torch.get_rng_state(), state)
    with pytest.raises(tunedb.TunedbError, match=r"n=300 has no config that is right.*size=256"):
        is_right(300)


@pytest.mark.gpu
def test_on_a_gpu_too_and_inside_a_capture_it_raises_for_want_of_a_sound_default(db):
    store_for(op, db, "n=100", {SMALL: WRONG, MEDIUM: 1, LARGE: 2}, device="cuda")
    tunedb.configure(db=db)
    x, state = torch.ones(200, device="cuda"), torch.cuda.get_rng_state()
    assert op(x).tolist() == [2] * 200
    assert torch.equal(torch.cuda.get_rng_state(), state)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        op(x)
        with pytest.raises(tunedb.TunedbError, match="inside a CUDA graph capture"):
            op(x[:150])


def test_a_default_that_was_wrong_gives_way_though_the_tuning_did_not_finish(tuned):
    query(tuned, "DELETE FROM tunings")
    assert is_right(100)
    assert tunedb.Database(tuned).lookup("one_block", {"n": 100}, "cpu").config == MEDIUM.config


@pytest.mark.parametrize("on_miss", ["nearest", "default", "error"])
def test_where_all_were_wrong_the_reasons_are_raised(tuned, on_miss):
    store_for(op, tuned, "n=120", dict.fromkeys([SMALL, MEDIUM, LARGE], WRONG))
    query(tuned, "DELETE FROM tunings WHERE problem_id = 2")
    tunedb.configure(on_miss=on_miss)
    with pytest.raises(tunedb.TunedbError, match=r"(blocked size=\d+( and )?){3}: 36 of 100 elements.*--retune"):
        is_right(120)
    with pytest.raises(tunedb.UsageError, match="36 of 100 elements"):
        tunedb.Database(tuned).lookup("one_block", {"n": 120}, "cpu")


@pytest.mark.parametrize("options", [[], ["--max-configs", "1"]])
def test_rejections_outlast_a_thinned_export(tuned, tmp_path, options):
    store_for(op, tuned, "n=120", dict.fromkeys([SMALL, MEDIUM, LARGE], WRONG))
    query(tuned, "DELETE FROM tunings WHERE problem_id = 2")
    cli("export", shipped := tmp_path / "shipped.db", "--db", tuned, *options)
    assert len(query(shipped, "SELECT * FROM timings WHERE failure = 'wrong'")) == 4


def test_a_pin_that_was_wrong_is_passed_over(tuned, caplog):
    overrides.pin("one_block", "n=100", "blocked", "size=128", db=tuned)
    query(tuned, "UPDATE overrides SET config = replace(config, '128', '64')")
    assert is_right(100)
    assert "the pinned blocked size=64 is not used" in caplog.text


def test_batch_invariant_mode_raises_and_takes_no_other_config(tuned):
    tunedb.configure(batch_invariant=True)
    assert is_right(30)
    for n in (100, 200):
        with pytest.raises(tunedb.TunedbError, match="has no config that is right"):
            is_right(n)


def test_the_latest_word_in_any_layer_counts(tuned, tmp_path):
    def size(*layers):
        return tunedb.Database(layers).lookup("one_block", {"n": 100}, "cpu").config["size"]

    store_for(op, later := tmp_path / "later.db", "n=100", {MEDIUM: WRONG, LARGE: 2})
    assert (size(tuned), size(tuned, later)) == (128, 256)
    store_for(op, latest := tmp_path / "latest.db", "n=100", {MEDIUM: 1})
    assert size(tuned, later, latest) == 128


def test_a_lock_lets_nothing_wrong_through_and_the_same_call_reads_the_file_again(tuned, monkeypatch):
    monkeypatch.setattr("tunedb.lookup.layers.SERVING_LOCK_WAIT_S", 0.01)
    with closing(sqlite3.connect(tuned, isolation_level=None)) as other:
        other.execute("BEGIN EXCLUSIVE")
        assert [is_right(100) for _ in range(4)] == [True] * 4
        assert served("one_block") == {"default": 1}
    assert is_right(100)
    assert served("one_block") == {"default": 1, "exact": 1}
