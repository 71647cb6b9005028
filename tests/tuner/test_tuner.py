"""The tuner on the CPU, through real worker processes."""

import os
import resource
import signal
import subprocess
import sys
import time
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
import torch
import toy_ops
from helpers import cli, cli_json, environment, new_run, query, run

import tunedb
from tunedb import TunedbError, UsageError
from tunedb.core.records import Candidate, Measurement
from tunedb.tuner.execute.write_buffer import WriteBuffer
from tunedb.tuner.measure import rounds
from tunedb.tuner.measure.outcome import Outcome
from tunedb.tuner.measure.worker import Worker


def tune(op, db, shape="n=1000", **options):
    return tunedb.tune(op, shape, db=db, device="cpu", **options)


def words(op, db):
    return ["tune", op, "--import", "toy_ops", "--shape", "n=1000", "--device", "cpu", "--db", db]


def failures(db):
    rows = query(
        db,
        "SELECT json_extract(config, '$.fault') AS fault, failure, reason, stage FROM timings WHERE failure NOT NULL",
    )
    return {row.pop("fault"): row for row in rows}


def screens(db):
    return Counter(row["config"] for row in query(db, "SELECT config FROM timings WHERE stage = 'screen'"))


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    db = tmp_path_factory.mktemp("faulty") / "tuned.db"
    return tune("faulty", db, label="nightly'; DROP TABLE runs; --"), db


@pytest.mark.parametrize(
    ("fault", "failure", "reason"),
    [
        ("half", "wrong", "500 of 1000 elements are unwritten"),
        ("past the end", "overrun", "outside an output"),
        ("before the start", "overrun", "outside an output"),
        ("into the input", "overrun", "wrote to an input"),
        ("slightly off", "wrong", "over the tolerance"),
        ("raises", "error", "ValueError: no such file: weights.bin"),
    ],
)
def test_a_fast_but_wrong_candidate_is_rejected_with_its_reason(faulty, fault, failure, reason):
    found = failures(faulty[1])[fault]
    assert found["failure"] == failure
    assert reason in found["reason"]


def test_a_candidate_that_is_wrong_once_in_ten_launches_is_rejected_among_the_finalists(faulty):
    found = failures(faulty[1])["one in ten"]
    assert (found["failure"], found["stage"]) == ("unstable", "final")


def test_the_fastest_correct_candidate_wins_and_its_gain_comes_from_the_final(faulty):
    report, db = faulty
    [result] = report.results
    assert (result.backend, result.config, result.failed) == ("tuned", {"ms": 2}, 7)
    finals = query(
        db, "SELECT backend, time_us FROM timings WHERE stage = 'final' AND failure IS NULL AND sizes LIKE '%1000%'"
    )
    times = {row["backend"]: row["time_us"] for row in finals}
    assert result.gain == times["stock"] / times["tuned"]
    assert result.vendor_us == result.default_us == times["stock"]


def test_a_run_keeps_its_provenance_and_names_no_host_user_or_folder(faulty):
    _, db = faulty
    [stored] = query(db, "SELECT * FROM runs")
    assert stored["tunedb_version"] == tunedb.__version__
    assert stored["label"] == "nightly'; DROP TABLE runs; --"
    assert "wall clock" in stored["method"]
    assert query(db, "SELECT torch FROM targets") == [{"torch": torch.__version__.partition("+")[0]}]
    for private in ("/home/", str(db.parent), str(Path.cwd()), "toy_ops"):
        assert private.encode() not in db.read_bytes()
    assert [path.name for path in db.parent.iterdir()] == [db.name]


def test_a_rerun_measures_nothing_and_leaves_the_file_alone(faulty):
    report, db = faulty
    before = db.read_bytes()
    again = tune("faulty", db)
    assert (again.timed, again.results) == (0, report.results)
    assert db.read_bytes() == before


def test_a_crash_or_a_hang_costs_only_that_candidate(db):
    [result] = tune("fatal", db, timeout=2).results
    found = failures(db)
    assert found["illegal address"]["failure"] == "crash"
    assert "SIGSEGV" in found["illegal address"]["reason"]
    assert found["hangs"]["failure"] == "timeout"
    assert result.config == {"ms": 2}


def test_a_crash_in_the_final_does_not_cost_the_other_finalists(db):
    [result] = tune("treacherous", db).results
    assert failures(db)["dies in the final"]["stage"] == "final"
    assert result.config == {"ms": 2}
    assert result.default_us is not None


def test_the_job_fails_when_no_candidate_passes(db):
    assert "no candidate passed" in cli(*words("hopeless", db), expect=1).stderr
    assert cli_json("list", "--db", db) == []


def test_one_added_candidate_is_the_only_one_screened_and_meets_the_stored_finalists(db):
    cli(*words("growing", db), env={"TOY_SPACE": "4,20"})
    report = cli_json(*words("growing", db), env={"TOY_SPACE": "4,20,1"})
    assert report["timed"] == 1
    assert report["results"][0]["config"] == {"ms": 1}
    second = query(
        db,
        "SELECT stage, json_extract(config, '$.ms') AS ms FROM timings "
        "WHERE started_at > (SELECT min(started_at) FROM runs) AND json_extract(sizes, '$.n') = 1000",
    )
    assert sorted((row["stage"], row["ms"]) for row in second) == [
        ("final", 1),
        ("final", 4),
        ("final", 9),
        ("screen", 1),
    ]


def test_an_edited_back_end_is_measured_again_and_retune_measures_everything(db):
    tune("growing", db)
    query(db, "UPDATE candidates SET source = 'before the edit' WHERE backend = 'tuned'")
    assert tune("growing", db).timed == 2
    assert tune("growing", db, retune=True).timed == 3


def test_a_quick_run_is_marked_and_a_full_run_completes_it(db):
    quick = tune("wide", db, quick=True)
    assert (quick.timed, quick.results[0].exhaustive) == (25, False)
    full = tune("wide", db)
    assert (full.timed, full.results[0].exhaustive) == (6, True)


def test_a_dry_run_counts_and_writes_nothing(db):
    report = tune("wide", db, ["n=8", "n=16"], dry_run=True)
    assert (report.problems, report.candidates, report.timed) == (2, 62, 62)
    assert report.seconds > 0
    assert not db.exists()


def marked_processes(marker):
    found = []
    for file in Path("/proc").glob("[0-9]*/environ"):
        try:
            found += [file] if marker.encode() in file.read_bytes() else []
        except OSError:
            continue
    return found


def wait_until(condition):
    """The limit is there to end a hang, and says nothing of speed."""
    for _ in range(3600):
        if condition():
            return
        time.sleep(0.05)
    pytest.fail("waited three minutes")


@pytest.mark.parametrize(
    "how", [signal.SIGKILL, signal.SIGTERM, pytest.param(signal.SIGINT, marks=pytest.mark.release)]
)
def test_a_stopped_tuner_keeps_its_work_repeats_none_and_leaves_no_process(db, tmp_path, how):
    log = tmp_path / "launches"
    command = [sys.executable, "-m", "tunedb", *map(str, words("lengthy", db))]
    tuner = subprocess.Popen(
        command,
        env=environment(TOY_LOG=log),
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    wait_until(lambda: log.exists() and "40" in log.read_text().split())
    tuner.send_signal(how)
    errors = tuner.communicate()[1]
    wait_until(lambda: not marked_processes(str(log)))
    kept = len(screens(db))
    assert 0 < kept < 21
    if how != signal.SIGKILL:
        assert (tuner.returncode, "what was finished is saved" in errors, "Traceback" in errors) == (1, True, False)
        assert kept >= 11
    assert tune("lengthy", db).timed == 21 - kept
    assert set(screens(db).values()) == {1}


@pytest.mark.parametrize(("presses", "is_kept"), [(1, True), (2, False)])
def test_ctrl_c_waits_for_the_rows_in_hand_unless_it_is_pressed_twice(db, monkeypatch, request, presses, is_kept):
    def add_after_ctrl_c(buffer, batch):
        monkeypatch.setattr(WriteBuffer, "add", add)
        for _ in range(presses):
            signal.raise_signal(signal.SIGINT)
        buffer.add(batch)

    add = WriteBuffer.add
    request.addfinalizer(
        partial(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))
    )
    monkeypatch.setattr(WriteBuffer, "add", add_after_ctrl_c)
    assert tune("lengthy", db).interrupted
    assert bool(query(db, "SELECT * FROM timings WHERE backend = 'stock'")) == is_kept
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_full_disk_is_named_and_loses_nothing(db):
    tune("growing", db)
    before, size = query(db, "SELECT * FROM timings"), db.stat().st_size
    many = [word for n in range(2, 400) for word in ("--shape", f"n={n}")]
    limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))  # noqa: E731
    done = cli(*words("limited", db), *many, expect=1, preexec_fn=limit)
    assert f"{db}" in done.stderr
    assert "full" in done.stderr
    assert query(db, "PRAGMA integrity_check") == [{"integrity_check": "ok"}]
    assert query(db, "SELECT * FROM timings WHERE op = 'growing'") == before


def test_a_problem_too_large_for_memory_is_refused_before_anything_is_tuned(db):
    for size in (3_000_000, 2**40):
        with pytest.raises(UsageError, match="does not fit in memory"):
            tunedb.tune("linear", ["M=1,N=8,K=8,dtype=fp32", f"M={size},N={size},K=8,dtype=fp32"], db=db, device="cpu")
    assert not db.exists()


def test_an_op_tuned_from_the_command_line_is_an_exact_match_in_a_new_process(db):
    shape = "M=6,N=48,K=40,dtype=float32,bias=true"
    table = cli("tune", "linear", "--shape", shape, "--device", "cpu", "--db", db).stdout
    assert all(column in table for column in ("shape", "winner", "time", "default", "vendor", "gain"))
    program = """if True:
        import torch, tunedb, tunedb_kernels
        x, w, bias = torch.randn(2, 3, 40), torch.randn(48, 40), torch.randn(48)
        torch.testing.assert_close(torch.ops.tunedb.linear(x, w, bias), x @ w.T + bias)
        print({name: count for name, count in tunedb.stats()["linear"].items() if count})
    """
    assert run("-c", program, env={"TUNEDB_DB": db}).stdout.strip() == "{'exact': 1}"


def test_every_layout_can_be_tuned_and_then_matches_exactly(db):
    shapes = [f"M=4,N=24,K=32,dtype=float32,layout={layout}" for layout in ("rows", "w_transposed", "strided")]
    assert [result.failed for result in tune("linear", db, shapes).results] == [0, 0, 0]
    tunedb.configure(db=db, on_miss="error")
    x, w = torch.randn(4, 32), torch.randn(24, 32)
    for args in [(x, w), (x, w.T.contiguous().T), (x.T.contiguous().T, w)]:
        torch.testing.assert_close(torch.ops.tunedb.linear(*args), x @ w.T)
    assert tunedb.stats()["linear"]["exact"] == 3


def test_tuning_with_no_database_named_goes_to_the_users_and_is_served_at_once():
    toy_ops.growing(torch.ones(1000))
    report = tunedb.tune("growing", {"n": 1000}, device="cpu")
    assert report.db.is_relative_to(os.environ["XDG_DATA_HOME"])
    toy_ops.growing(torch.ones(1000))
    assert (tunedb.stats()["growing"]["default"], tunedb.stats()["growing"]["exact"]) == (1, 1)


SCRIPT = """
import sys, toy_ops, tunedb
op = toy_ops.with_candidates("scripted", 3, [{"ms": 1}])
%s:
    print(tunedb.tune("scripted", "n=8", db=sys.argv[1], device="cpu").results[0].config)
"""


def test_an_op_can_be_declared_in_the_script_that_tunes_it(db, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(SCRIPT % "if __name__ == '__main__'")
    assert run(script, db).stdout.strip() == "{'ms': 1}"
    script.write_text(SCRIPT % "if True")
    assert '__name__ == "__main__"' in run(script, db, expect=1).stderr


def test_a_missing_device_is_named(db):
    with pytest.raises(TunedbError, match="there is no device 'cuda:99'"):
        tunedb.tune("growing", "n=8", db=db, device="cuda:99")


@pytest.mark.parametrize(("brief", "turns"), [(False, rounds.ROUNDS), (True, rounds.BRIEF_ROUNDS)])
def test_a_final_that_is_too_noisy_to_unseat_a_slower_default_is_held_again_in_full(brief, turns):
    default, faster = Candidate("default"), Candidate("faster")
    noise = iter([20] * 2 * turns + [1] * 2 * rounds.ROUNDS)

    class Throttled:
        restarts = 0

        def attempt(self, method, candidate, *_):
            if method is Worker.admit:
                return Outcome()
            middle, swing = 200 if candidate == default else 185, next(noise)
            return [middle - swing, middle + swing]

    screened = {c: Measurement(c, "", new_run(), "screen", us) for c, us in ((default, 195.0), (faster, 190.0))}
    outcomes = rounds.final(Throttled(), None, rounds.Entry(screened, default, []), brief)
    assert [outcome[:3] for outcome in outcomes.values()] == [(200, 2, 16), (185, 2, 16)]


def test_a_finalist_that_is_plainly_beaten_leaves_the_final_early_unless_it_is_the_default():
    times = {Candidate("default"): 30.0, Candidate("fast"): 10.0, Candidate("close"): 10.4, Candidate("slow"): 11.0}

    class Steady:
        restarts = 0

        def attempt(self, method, candidate, *_):
            return Outcome() if method is Worker.admit else [times[candidate]] * 2

    screened = {c: Measurement(c, "", new_run(), "screen", us) for c, us in times.items()}
    outcomes = rounds.final(Steady(), None, rounds.Entry(screened, Candidate("default"), []), brief=False)
    assert [outcomes[candidate].samples for candidate in times] == [16, 16, 16, 4]
