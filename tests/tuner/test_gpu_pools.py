"""One job on several GPUs, in shards, and on a real Ray cluster. The GPUs are make-believe; see toy_gpus.py."""

import os
import signal
import socket
import subprocess
import sys
from collections import defaultdict

import pytest
import toy_gpus  # noqa: F401
from helpers import TESTS, cli, environment, on_loopback, query, run
from test_tuner import marked_processes, wait_until

import tunedb
from tunedb import UsageError
from tunedb.lookup.catalog import Catalog

SIZES = [2**power for power in range(1, 13)]
JOB = ["tune", "few", "--import", TESTS / "toy_gpus.py", "--shape", "n=2..4096"]
EVERYTHING = sorted((n, ms) for n in SIZES for ms in (0, 0.4, 0.6, 0.8))


def screens(db, gpu="%"):
    sql = """SELECT json_extract(sizes, '$.n') AS n, json_extract(config, '$.ms') AS ms
        FROM timings WHERE stage = 'screen' AND gpu LIKE ?"""
    return sorted((row["n"], row["ms"]) for row in query(db, sql, gpu))


def finished(db):
    return len(Catalog(db).tunings("few")) if db.exists() else 0


def test_every_gpu_works_each_problem_stays_on_one_and_unlike_gpus_are_tuned_apart(db, tmp_path):
    log = tmp_path / "launches"
    done = cli(*JOB, "--db", db, env={"TOY_GPUS": "A,B,broken,A", "TOY_LOG": log})
    assert "leaving out a GPU" in done.stderr
    assert screens(db, "CPU A") == screens(db, "CPU B") == EVERYTHING
    workers = defaultdict(set)
    for n, pid in map(str.split, log.read_text().splitlines()):
        workers[n].add(pid)
    assert ({len(pids) for pids in workers.values()}, len(set().union(*workers.values()))) == ({2}, 3)
    assert len(query(db, "SELECT * FROM runs")) == 3


def test_shards_split_the_job_whatever_is_stored_and_merge_into_the_whole(db, tmp_path):
    shards = [tmp_path / f"{part}.db" for part in range(3)]
    reports = [tunedb.tune("few", "n=2..4096", db=shards[part], device="cpu", shard=(part, 3)) for part in range(3)]
    assert [report.problems for report in reports] == [4, 4, 4]
    cli(*JOB, "--device", "cpu", "--shard", "20/21", "--db", empty := tmp_path / "empty.db")
    cli("merge", db, *shards, empty)
    assert screens(db) == EVERYTHING
    assert tunedb.tune("few", "n=2..4096", db=db, device="cpu", shard="1/3").results == reports[1].results


@pytest.mark.parametrize("shard", ["4/4", "1/0", "-1/4", "1", "a/b", "1/2/3"])
def test_a_wrong_shard_is_explained(shard):
    with pytest.raises(UsageError, match="with I from 0 to N - 1"):
        tunedb.tune("linear", shard=shard)


def test_a_program_cannot_be_split_before_it_is_recorded():
    assert "tunedb record" in cli("tune", "--budget", "1m", "--", "true", expect=2).stderr


CLUSTER = """
import os, sys
from ray.cluster_utils import Cluster

quick = {"health_check_period_ms": 300, "health_check_initial_delay_ms": 0, "health_check_failure_threshold": 4}
small = {"object_store_memory": 80 << 20}
cluster = Cluster(True, head_node_args={"num_cpus": 0, "include_dashboard": False, "_system_config": quick, **small})
nodes = []
print(cluster.address, flush=True)
for verb, word in map(str.split, sys.stdin):
    if verb == "add":
        os.environ["TOY_GPUS"] = word
        nodes.append(cluster.add_node(num_cpus=1, num_gpus=1, **small))
    else:
        cluster.remove_node(nodes[int(word)], allow_graceful=False)
    print("done", flush=True)
cluster.shutdown()
"""


@pytest.mark.release
def test_a_mixed_cluster_gives_one_machines_measurements_through_a_lost_node_and_a_killed_driver(db, tmp_path):
    pytest.importorskip("ray")
    log, quiet = tmp_path / "launches", on_loopback(tmp_path)
    # The nodes cannot see the tests' folder, so the ops must travel.
    nodes = environment(**quiet, TOY_LOG=log) | {"PYTHONPATH": os.environ.get("PYTHONPATH", "")}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", CLUSTER], env=nodes, cwd=tmp_path, **pipes) as cluster:

        def tell(order):
            print(order, file=cluster.stdin, flush=True)
            assert cluster.stdout.readline() == "done\n"

        words = [*JOB, "--db", db, "--ray", cluster.stdout.readline().strip()]
        tell("add A")
        command = [sys.executable, "-m", "tunedb", *map(str, words)]
        with subprocess.Popen(command, env=environment(**quiet), stderr=subprocess.PIPE) as driver:
            wait_until(lambda: finished(db) or driver.poll())
            driver.send_signal(signal.SIGKILL)
            assert driver.wait() == -signal.SIGKILL, driver.stderr.read()
        kept = len(screens(db))
        assert 0 < kept <= len(EVERYTHING)

        tell("add A")
        tell("add B")
        with subprocess.Popen(command, env=environment(**quiet), stderr=subprocess.PIPE, **pipes) as driver:
            wait_until(lambda: len(screens(db)) > kept or driver.poll())
            tell("kill 0")
            out, errors = driver.communicate(timeout=200)
        assert driver.returncode == 0, errors
        assert f"Tried {2 * len(EVERYTHING) - kept} of" in out
        assert screens(db, "CPU A") == screens(db, "CPU B") == EVERYTHING
        assert finished(db) == 2 * (2 * len(SIZES) - 1)  # the bucket of 2 has no other size
    wait_until(lambda: not marked_processes(str(log)))


def test_a_cluster_that_is_not_there_is_named_at_once(db):
    pytest.importorskip("ray")
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))  # and never listened on
        address = f"127.0.0.1:{ours.getsockname()[1]}"
        assert f"cannot join the Ray cluster at {address}" in cli(*JOB, "--db", db, "--ray", address, expect=1).stderr
    assert "give HOST:PORT, auto or local" in cli(*JOB, "--db", db, "--ray", "head", expect=2).stderr


def test_a_short_fault_campaign():
    done = run("-m", "tools.faults", "--kills", 9, "--readers", 2, "--seed", 1, cwd=TESTS.parent)
    assert "9 kills" in done.stdout
