"""What a job says of the time that is left."""

from types import SimpleNamespace

import pytest

from tunedb.cli import progress


@pytest.fixture
def lines(monkeypatch, capsys):
    def printed(*events):
        with progress.show_progress(lines=True) as show:
            for now, done, problem in events:
                monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda now=now: now))
                show(done, problem)
        return capsys.readouterr().err.splitlines()

    return printed


def test_it_does_not_count_what_a_program_did_before(lines):
    printed = lines((0, 0, "kernel"), (90, 0.001, "a"), (91, 0.002, "b"), (100, 0.501, "c"))
    assert printed == ["tuning kernel", "[0%] a", "[0%] b", "[50%, about 10 s left] c"]


def test_a_slow_start_makes_no_promise(lines):
    assert lines((0, 0.001, "a"), (12, 0.02, "b"), (24, 0.201, "c")) == ["[0%] a", "[2%] b", "[20%, about 96 s left] c"]


def test_a_long_job_says_it_after_a_minute_and_in_minutes(lines):
    assert lines((0, 0.01, "a"), (72, 0.03, "b"))[1] == "[3%, about 58 min left] b"


def test_under_a_second_is_not_worth_saying(lines):
    assert lines((0, 0.01, "a"), (0.2, 0.5, "b"), (0.4, 1, "c"))[1:] == ["[50%] b", "[100%] c"]
