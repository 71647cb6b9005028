"""The clock sees a candidate's work on any stream, and host time counts where a caller would wait for it."""

import time

import pytest
import stream_ops
import torch
import triton
from helpers import VENDOR, new_run, query, shape, store, tiled
from plain_kernels import blocks, configs, scale, vectors

import tunedb
from tunedb.core.records import Candidate, Measurement
from tunedb.tuner.measure import rounds
from tunedb.tuner.measure.outcome import Outcome
from tunedb.tuner.measure.worker import Worker


def timed(device_us, host_us):
    return {"time_us": device_us, "spread_us": 0.001, "launch_us": host_us}


def winner(db):
    choice = tunedb.Database(db).lookup("gemm", shape(32), "H100")
    [row] = query(db, "SELECT backend, config FROM winners")
    assert Candidate(row["backend"], row["config"]) == Candidate.of(choice.backend, choice.config)
    return Candidate.of(choice.backend, choice.config)


@pytest.mark.parametrize(
    ("faster", "cheaper", "cheaper_wins"),
    [
        ((1.69, 24), (1.71, 6.5), True),
        ((2.0, 30), (2.2, 6), True),
        ((20, 300), (23, 8), True),
        ((1.69, 8), (1.71, 7), False),  # the launches cost about the same
        ((100, 24), (102, 6.5), False),  # both hide behind the kernel
        ((4.0, 12), (4.4, 6), False),  # a graph would lose too much for what an eager caller saves
        ((2, 300), (4, 6), False),
        ((1.69, 24), (1.71, None), False),  # an imported row has no host time
    ],
)
@pytest.mark.parametrize("default", ["faster", "cheaper", "neither"])
def test_a_far_cheaper_launch_wins_from_slightly_behind(db, faster, cheaper, cheaper_wins, default):
    first = VENDOR if default == "faster" else tiled(16)
    second = VENDOR if default == "cheaper" else tiled(32)
    store(db, shape(32), {VENDOR: timed(500, 10)} | {first: timed(*faster), second: timed(*cheaper)})
    assert winner(db) == (second if cheaper_wins else first)


def test_a_dear_leader_does_not_hand_its_win_to_a_slower_default(db):
    store(db, shape(32), {tiled(16): timed(1.69, 24), tiled(32): timed(1.71, 6.5), VENDOR: timed(2.0, 7)})
    assert winner(db) == tiled(32)


def finalists(device_us, host_us, default=None, brief=False, admitted=None):
    """Their host times. Each of `host_us` is what one candidate's launch takes at first, and then."""

    class Scripted:
        restarts = 0

        def attempt(self, method, candidate, *_):
            if method is Worker.admit:
                if admitted is not None:
                    admitted.append(candidate)
                return Outcome(launch_us=host_us[candidate][0])
            return host_us[candidate][1] if method is Worker.launch_us else [device_us[candidate]] * 2

    screened = {c: Measurement(c, "", new_run(), "screen", us) for c, us in device_us.items()}
    outcomes = rounds.final(Scripted(), None, rounds.Entry(screened, default, [], [*device_us]), brief)
    return {c: outcome.launch_us for c, outcome in outcomes.items()}


def test_the_first_of_a_kernels_tied_configs_does_not_push_out_one_that_is_cheaper_to_launch(db):
    dear, cheap = tiled(16), tiled(32)
    store(db, shape(32), {dear: timed(1.70, 24) | {"position": 0}, cheap: timed(1.69, 6.5) | {"position": 1}})
    assert winner(db) == cheap


@pytest.mark.parametrize(("leaders_host_us", "entrants"), [(24, 3), (7, 2)])
def test_a_brief_final_takes_in_the_runners_up_only_if_the_leader_is_dear_to_launch(leaders_host_us, entrants):
    leader, second = tiled(16), tiled(32)
    host_us = {VENDOR: (8, 8), second: (6.5, 6.5), leader: (leaders_host_us,) * 2}
    admitted = []
    finalists({VENDOR: 2.5, leader: 1.69, second: 1.71}, host_us, VENDOR, True, admitted)
    assert len(admitted) == entrants


def test_one_slow_moment_of_the_host_decides_nothing():
    first, second = tiled(16), tiled(32)
    assert finalists({first: 1.69, second: 1.71}, {first: (24, 7), second: (7, 24)}) == {
        first: 7,
        second: 7,
    }


@pytest.mark.gpu
@pytest.mark.parametrize("op", ["streamed", "streamed_into"])
def test_an_ops_work_on_another_stream_is_timed_or_fails_it(db, op):
    [result] = tunedb.tune(op, f"n={1 << 22}", db=db).results
    rows = query(db, "SELECT json_extract(config, '$.way') AS way, failure, reason, time_us FROM timings")
    failures = {row["way"]: row["failure"] for row in rows if row["failure"]}
    assert failures == {way.__name__: "wrong" for way in stream_ops.ESCAPING} | {"forked_and_not_joined": "crash"}
    assert all("a CUDA graph misses" in row["reason"] for row in rows if row["failure"] == "wrong"), rows
    assert min(row["time_us"] for row in rows if row["way"] == "idles_on_a_side_stream") > 500
    assert result.config["way"] in ("on_the_current_stream", "forked_and_joined")


@pytest.mark.gpu
@pytest.mark.parametrize("joined", [False, True])
def test_what_a_configs_hook_does_on_another_stream_is_timed(tuning, db, joined):
    def idle(named):
        with torch.cuda.stream(stream_ops.side_stream()):
            torch.cuda._sleep(stream_ops.IDLE_CYCLES)
        if joined:
            torch.cuda.current_stream().wait_stream(stream_ops.side_stream())

    plain, n = triton.Config({"BLOCK": 256}), 1 << 22
    kernel = tunedb.autotune([*configs(2048, pre_hook=idle), plain], ["n"])(scale)
    kernel[blocks(n)](*vectors(n), n)
    hooked = query(db, "SELECT time_us FROM timings WHERE json_extract(config, '$.BLOCK') = 2048")
    assert min(row["time_us"] for row in hooked) > 500
    assert kernel.best_config is plain


@pytest.mark.gpu
def test_a_config_whose_hook_keeps_the_host_busy_loses_to_one_that_is_as_fast(tuning):
    plain = triton.Config({"BLOCK": 256})
    kernel = tunedb.autotune([*configs(128, pre_hook=lambda named: time.sleep(300e-6)), plain], ["n"])(scale)
    kernel[blocks(100)](*vectors(100), 100)
    assert kernel.best_config is plain
