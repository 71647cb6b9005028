"""The workers' metrics in the real vLLM's `/metrics`, which another process serves."""

import asyncio
import os
import subprocess
import sys
import time

import pytest
import real_vllm
from helpers import TESTS
from prometheus_client.parser import text_string_to_metric_families

pytestmark = [pytest.mark.vllm, pytest.mark.release]

SPAWNED = """
import sys
from counting import call
from tunedb_kernels.vllm.metrics import publish_metrics
publish_metrics()
call("linear", 20, n=1)
sys.stdin.read()
"""


def scrape(app):
    parts = []

    async def receive():
        return {"type": "http.request"}

    async def send(message):
        parts.append(message.get("body", b""))

    request = {"type": "http", "method": "GET", "path": "/metrics", "query_string": b"", "headers": []}
    asyncio.run(app(request | {"scheme": "http", "server": ("127.0.0.1", 80)}, receive, send))
    return b"".join(parts).decode()


def serve(has_several_servers):
    """In vLLM's own order: the plug-ins, then the engine's processes, and then the app."""
    from counting import call
    from prometheus_client import Counter

    from tunedb.core import settings
    from tunedb_kernels.vllm.metrics import publish_metrics

    settings.shipped_databases = list
    publish_metrics()
    publish_metrics()
    Counter("vllm:own", "One of vLLM's.").inc()
    if has_several_servers:
        from vllm.v1.metrics.prometheus import setup_multiprocess_prometheus

        setup_multiprocess_prometheus()
    call("linear", 3, n=1)
    reading, writing = os.pipe()
    if not (forked := os.fork()):
        os.close(writing)
        call("linear", 100, n=1)
        os.read(reading, 1)
        os._exit(0)
    from fastapi import FastAPI
    from vllm.entrypoints.serve.instrumentator.metrics import attach_router

    attach_router(app := FastAPI())
    with subprocess.Popen([sys.executable, "-c", SPAWNED], stdin=subprocess.PIPE, cwd=TESTS):
        for _ in range(600):
            if 'tunedb_misses_total{op="linear"} 123.0' in (text := scrape(app)):
                break
            time.sleep(0.1)
    os.close(writing)
    os.waitpid(forked, 0)
    return text


@pytest.mark.parametrize("has_several_servers", [False, True])
def test_the_calls_of_forked_and_spawned_workers_are_summed(has_several_servers, tmp_path):
    missing = str(tmp_path / "missing.db")
    text = real_vllm.call(serve, has_several_servers, env={"TUNEDB_DB": missing, "TMPDIR": str(tmp_path)})
    families = [*text_string_to_metric_families(text)]
    samples = {family.name: [(s.labels, s.value) for s in family.samples if s.value] for family in families}
    assert len(samples) == len(families)
    assert samples["tunedb_calls"] == [({"match": "default", "op": "linear"}, 123)]
    assert samples["tunedb_database_unreadable"] == [({"cause": "missing", "path": missing}, 1)]
    assert has_several_servers or samples["vllm:own"] == [({}, 1)]
