"""`tunedb.metrics()` in vLLM's `/metrics`.

The ops run in vLLM's workers, and `/metrics` is served by another process. So each process that has called an op keeps
its metrics in a text file, in a folder that the first process made, and a scrape adds the files up. The client's own
multiprocess mode would not do: it must be on before vLLM imports the client, which is before any plug-in runs.
"""

import atexit
import logging
import os
import shutil
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from prometheus_client import REGISTRY, Metric, write_to_textfile
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

import tunedb

log = logging.getLogger("tunedb")

FOLDER = "_TUNEDB_VLLM_METRICS"  # the variable by which vLLM's other processes find it
WRITE_EVERY_S = 1.0


class _AllProcesses(Collector):
    """Counters are summed. A gauge describes a database, and is 1 if it is in any process."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def describe(self) -> list[Metric]:
        return []

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}
        samples: dict[str, dict[object, Any]] = {}
        for family in self._families():
            families[family.name], merged = family, samples.setdefault(family.name, {})
            combine = sum if family.type == "counter" else max
            for sample in family.samples:
                key = frozenset(sample.labels.items())
                before = merged[key].value if key in merged else 0
                merged[key] = sample._replace(value=combine([before, sample.value]))
        for name, family in families.items():
            family.samples = [*samples[name].values()]
            yield family

    def _families(self) -> Iterator[Metric]:
        for file in self._folder.glob("*.prom"):
            with suppress(OSError):
                yield from text_string_to_metric_families(file.read_text(encoding="utf-8"))


@cache
def publish_metrics() -> None:
    """Call it in each of vLLM's processes, before that starts any other. A forked one need not call it again."""
    try:
        folder = _shared_folder()
    except OSError as error:
        log.warning("tunedb's metrics will not be in vLLM's /metrics: %s. Set TMPDIR to a writable folder", error)
        return
    own, stats = _own_metrics(), tunedb.stats
    _add_to_vllms_registry(_AllProcesses(folder))

    def keep_writing() -> None:
        file = folder / f"{uuid.uuid4().hex}.prom"
        while True:
            time.sleep(WRITE_EVERY_S)
            if stats():
                with suppress(OSError):
                    folder.mkdir(0o700, exist_ok=True)  # old files in /tmp may be cleared away
                    write_to_textfile(str(file), own)

    def start() -> None:
        threading.Thread(target=keep_writing, name="tunedb-metrics", daemon=True).start()

    start()
    os.register_at_fork(after_in_child=start)


def loaded_digests() -> dict[str, str]:
    """By path, strongest first."""
    [loaded] = (family for family in _own_metrics().collect() if family.name == "tunedb_database_info")
    return {sample.labels["path"]: sample.labels["digest"] for sample in loaded.samples}


@cache
def _own_metrics() -> Collector:
    """Not in the default registry, where `_AllProcesses` has them too."""
    own = tunedb.metrics()
    REGISTRY.unregister(own)
    return own


def _shared_folder() -> Path:
    if os.environ.get(FOLDER):
        return Path(os.environ[FOLDER])
    folder, maker = tempfile.mkdtemp(prefix="tunedb-metrics-"), os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == maker:
            shutil.rmtree(folder, ignore_errors=True)

    os.environ[FOLDER] = folder
    return Path(folder)


def _add_to_vllms_registry(collector: Collector) -> None:
    """The default one; or with several API servers, a new one for each scrape, which has only this collector."""
    REGISTRY.register(collector)
    stock = MultiProcessCollector.collect

    def collect(self: MultiProcessCollector) -> list[Metric]:
        return [*stock(self), *collector.collect()]  # type: ignore[no-untyped-call]

    MultiProcessCollector.collect = collect  # type: ignore[method-assign]
