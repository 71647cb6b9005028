"""`TUNEDB_RECORD`: the workload that running processes keep."""

import fcntl
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections import Counter

import pytest
import torch
import toy_ops
from counting import COUNTING, call
from helpers import cli, environment, run

import tunedb
from tunedb import UsageError
from tunedb.core import settings
from tunedb.workloads import record_folder, tally, workload


def counts(folder):
    found = Counter()
    for line in workload.read(folder):
        found[next(iter(line.shape.values()))] += line.count
    return found


def until(condition):
    for _ in range(6000):
        if condition():
            return
        time.sleep(0.01)
    pytest.fail("it never happened")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """This process records there."""
    monkeypatch.setattr(record_folder, "SAVE_EVERY_S", 0.01)
    monkeypatch.setenv("TUNEDB_RECORD", str(folder := tmp_path / "new/calls"))
    tunedb.configure()
    yield folder
    saved()
    monkeypatch.delenv("TUNEDB_RECORD")
    tunedb.configure()


def saved():
    for keeper in record_folder.keepers.values():
        keeper.close()
    record_folder.keepers.clear()


def test_it_holds_shapes_and_counts_and_changes_nothing_in_how_calls_are_served(folder):
    for n, times in ((8, 1000), (300, 2), (0, 5)):
        for _ in range(times):
            toy_ops.limited(torch.ones(n))
    saved()
    [file] = folder.glob("*.jsonl")
    lines = [{"op": "limited", "shape": {"n": n}, "count": count} for n, count in ((8, 1000), (300, 2))]
    assert [*map(json.loads, file.read_text().splitlines())] == lines
    assert settings.policy().tunes_patched


FAMILY = f"""{COUNTING}
import multiprocessing, os, sys
call("op", 5, n=1)
Process = multiprocessing.get_context("fork").Process
children = [Process(target=call, args=("op", 3), kwargs={{"n": 2}}) for _ in range(20)]
for child in children:
    child.start()
for child in children:
    child.join()
os.chdir("/")
call("op", 1, n=1)
"""


def test_forks_and_restarts_add_up_in_a_few_files(tmp_path):
    for _ in range(2):
        run("-c", FAMILY, env={"TUNEDB_RECORD": "calls"}, cwd=tmp_path, cold=True)
    assert counts(tmp_path / "calls") == {1: 12, 2: 120}
    assert len([*(tmp_path / "calls").iterdir()]) <= 2 * record_folder.FILES


POOL = f"""{COUNTING}
import ctypes, multiprocessing, signal

def work(n):
    call("op", 10, n=n)

def wait_in_c():
    work(2)
    lock, c = ctypes.create_string_buffer(64), ctypes.CDLL(None)
    c.pthread_mutex_lock(lock)
    stuck.set()
    c.pthread_mutex_lock(lock)

context = multiprocessing.get_context("fork")
stuck = context.Event()
with context.Pool(3) as pool:
    pool.apply_async(wait_in_c)
    pool.map(work, [1] * 8)
    stuck.wait()
    workers = multiprocessing.active_children()
assert -signal.SIGTERM in [worker.exitcode for worker in workers]
"""


def test_a_pools_workers_save_when_it_ends_them_and_a_stuck_one_still_ends(tmp_path):
    run("-c", POOL, env={"TUNEDB_RECORD": tmp_path}, timeout=120)
    assert counts(tmp_path) == {1: 80, 2: 10}


def test_a_process_that_is_killed_leaves_what_it_had_saved(tmp_path):
    program = f"{COUNTING}import time\ncall('op', 1000, n=1)\ntime.sleep(60)"
    with subprocess.Popen([sys.executable, "-c", program], env=environment(TUNEDB_RECORD=tmp_path)) as server:
        until(lambda: any(tmp_path.glob("*.jsonl")))
        server.send_signal(signal.SIGKILL)
    assert counts(tmp_path) == {1: 1000}


def test_record_and_the_variable_count_alike_side_by_side(tmp_path):
    command = sys.executable, "-c", f"{COUNTING}call('op', 7, n=1)"
    cli("record", "-o", tmp_path / "w.jsonl", "--", *command, env={"TUNEDB_RECORD": tmp_path / "calls"})
    assert counts(tmp_path / "w.jsonl") == counts(tmp_path / "calls") == {1: 7}


def test_endless_shapes_stay_bounded_and_each_bucket_keeps_its_weight(folder, monkeypatch):
    monkeypatch.setattr(record_folder, "MAX_LINES", 64)
    call("limited", 500, n=77)
    for n in range(1, 4097):
        call("limited", n=n)
    assert len(record_folder.keepers[folder]._unsaved) <= 64
    saved()
    found, by_bucket = counts(folder), Counter()
    for n, count in found.items():
        by_bucket[(n - 1).bit_length()] += count
    assert len(found) <= 64
    assert found[77] > 500
    assert by_bucket == {0: 1} | {power: 2 ** (power - 1) + 500 * (power == 7) for power in range(1, 13)}


def test_of_endless_buckets_the_heaviest_stay(folder, monkeypatch):
    monkeypatch.setattr(record_folder, "MAX_LINES", 64)
    call("unknown", 10_000, n=1)
    for n in range(2, 1000):
        call("unknown", n=n)
    saved()
    assert len(found := counts(folder)) <= 64
    assert (found[1], found[999]) == (10_000, 1)


def test_a_deleted_folder_is_made_again_and_starts_afresh(folder):
    call("op", 2, n=1)
    until(lambda: [file.name for file in sorted(folder.glob("*"))] == [".calls-0.lock", "calls-0.jsonl"])
    shutil.rmtree(folder)
    call("op", 3, n=2)
    saved()
    assert counts(folder) == {2: 3}


def test_counts_wait_for_a_folder_that_cannot_be_written_and_one_warning_says_so(folder, caplog):
    folder.parent.write_text("in the way")
    call("op", 2, n=1)
    until(lambda: record_folder.keepers[folder].failures > 2)
    call("op", 3, n=1)
    folder.parent.unlink()
    saved()
    assert counts(folder) == {1: 5}
    assert caplog.text.count("cannot record into") == 1


def test_a_full_disk_leaves_the_program_and_the_earlier_file_alone(tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    options = {"env": {"TUNEDB_RECORD": tmp_path}, "preexec_fn": limit}
    run("-c", f"{COUNTING}call('op', 4, n=1)", **options)
    done = run("-c", f"{COUNTING}for n in range(1, 99): call('op', n=n)\nprint('finished')", **options)
    assert done.stdout == "finished\n"
    assert "File too large" in done.stderr
    assert counts(tmp_path) == {1: 4}
    assert sorted(file.name for file in tmp_path.iterdir()) == [".calls-0.lock", "calls-0.jsonl"]


def test_a_disk_that_never_answers_holds_up_neither_calls_nor_the_exit(folder, monkeypatch):
    monkeypatch.setattr(record_folder, "EXIT_WAIT_S", 0.01)
    folder.mkdir(parents=True)
    os.mkfifo(hung := folder / "calls-0.jsonl")  # reading it waits for a writer
    call("op", n=1)
    keeper = record_folder.keepers[folder]
    until((folder / ".calls-0.lock").exists)
    call("op", 5000, n=2)
    assert tunedb.stats(calls=True)["op"]["default"] == 5001
    keeper.close()
    [thread] = (thread for thread in threading.enumerate() if thread.name == "tunedb-record")
    hung.write_text("")
    thread.join()
    assert counts(folder) == {1: 1, 2: 5000}


def test_a_file_that_is_busy_or_is_not_ours_is_left_as_it_is(folder):
    folder.mkdir(parents=True)
    (folder / "calls-0.jsonl").write_text(mine := '# mine\n{"op": "op", "shape": {"n": 9}}\n')
    with (folder / ".calls-1.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        call("op", 2, n=1)
        saved()
    assert (folder / "calls-0.jsonl").read_text() == mine
    assert counts(folder / "calls-2.jsonl") == {1: 2}


def test_a_url_is_not_taken_for_a_folder(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("TUNEDB_RECORD", "s3://key:secret@bucket/calls")
    tunedb.configure()
    call("op", n=1)
    assert settings.policy().record_folder is None
    assert "is no local folder" in caplog.text
    assert "secret" not in caplog.text
    with pytest.raises(UsageError, match="is a URL"):
        workload.read("s3://bucket/calls")


def test_a_problem_that_is_only_captured_is_listed_with_no_calls(folder):
    capture = tally.Capture(lambda: True)
    call("op", 3, n=1)
    capture.end()
    saved()
    assert dict(counts(folder)) == {1: 0}


def test_a_folder_is_read_whole_less_what_is_no_workload(tmp_path, caplog):
    with pytest.raises(UsageError, match="holds no workload"):
        workload.read(tmp_path)
    line = '{"op": "limited", "shape": {"n": 8}, "count": 2}\n'
    files = {"a.jsonl": line, "host/b.jsonl": line, "._a.jsonl": "\0", ".draft/c.jsonl": line, "log.jsonl": "{}"}
    for name, text in (files | {"notes.txt": "hello"}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    assert counts(tmp_path) == {8: 4}
    [warning] = caplog.messages
    assert "log.jsonl, line 1" in warning
    assert tunedb.warmup(tmp_path, "cpu") == {"binaries": 0, "compiled": 0}
