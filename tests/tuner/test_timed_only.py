"""Another program's way as a back end: it is timed and stored, and never serves."""

import time

import pytest
import torch
from toy_ops import declare

import tunedb

raced = declare("raced")
prepared = []


def ours(x):
    time.sleep(0.002)
    return 2 * x


def in_their_layout(x):
    time.sleep(0.02)
    prepared.append(x)
    return x.clone()


def add_the_rest(y, x):
    time.sleep(0.02)
    y += x


@raced.backend("ours", devices=["cpu"], default=True)
def _(plan, config, x):
    return plan.call(ours, x)


@raced.backend("theirs", devices=["cpu"], timed_only=True)
def _(plan, config, x):
    y = plan.call(torch.clone, plan.once(in_their_layout, x))
    plan.untimed(add_the_rest, y, x)
    return y


def test_it_wins_without_what_it_keeps_ready_and_still_does_not_serve(tmp_path):
    db = tmp_path / "a.db"
    [result] = tunedb.tune("raced", "n=1024", db=db, device="cpu").results
    assert result.backend == "theirs"

    tunedb.configure(db=db, on_miss="error")
    x = torch.ones(1024)
    assert raced(x).equal(2 * x)
    assert not prepared

    with tunedb.Database(db) as rows:
        assert rows.lookup("raced", "n=1024").backend == "ours"
        own, far = (rows.compare("raced", {"n": n}, "theirs") for n in (1000, 5000))
        assert own.backend_us < own.best_us
        assert (own.is_own, far.is_own, far[:2]) == (True, False, own[:2])
        assert rows.compare("raced", "n=1024", "nobody's") is None
        assert rows.compare("raced", "n=1024,dtype=float64", "theirs") is None


def test_a_back_end_that_serves_may_hide_no_work():
    hiding = declare("hiding")
    hiding.backend("once", devices=["cpu"], default=True)(lambda plan, config, x: plan.once(ours, x))
    with pytest.raises(tunedb.UsageError, match="must be timed_only"):
        hiding(torch.ones(4))
