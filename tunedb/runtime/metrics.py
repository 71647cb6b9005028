"""`tunedb.metrics`: the counts and the databases of this process, for Prometheus. All is read at the scrape."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from prometheus_client import REGISTRY, CollectorRegistry, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from ..core.errors import LockedError
from ..lookup.layers import Layer, Layers, stamp_of
from ..sharing.loaded_digests import digests
from ..workloads import record_folder, tally
from . import serving

MAX_OPS = 256  # the first to be called. Any more, as a compiler may make, share the label `other`
CAUSES = ("driver", "triton", "torch", "source", "gpu", "traits")

_COUNTERS = {
    "calls": ("Calls, replays of graphs included, by how their problem matched the database.", ["op", "match"]),
    "misses": ("Calls of problems that are not tuned.", ["op"]),
    "stale_calls": ("Calls served from stale rows, by what differs from their measurement.", ["op", "cause"]),
    "signatures": ("Kinds of call for which a candidate was chosen.", ["op"]),
    "compiles": ("Kernels that a call had to wait for the compiler for.", ["op"]),
    "benchmarks": ("Candidates that a call had to wait for the tuner to time.", ["op"]),
}


class _Collector(Collector):
    def collect(self) -> Iterator[Metric]:
        yield from _counters()
        layers = _layers()
        yield from _databases(layers, digests(layers))
        yield _record_failures()

    def describe(self) -> Iterator[Metric]:
        yield from _counters()
        yield from _databases([], {})
        yield _record_failures()


class Metrics(CollectorRegistry):
    """A registry that is also a collector, for another registry. Printed, it gives the text of a scrape."""

    def describe(self) -> list[Metric]:
        """It claims no names, so that registering it once more is no error."""
        return []

    def __str__(self) -> str:
        return generate_latest(self).decode()


def metrics() -> CollectorRegistry:
    """Add this process's calls, misses, stale rows, compiles and databases to `prometheus_client`'s default registry.

    Gives a registry of those alone, which is the same each time. It may be served, printed, or registered in another.
    """
    REGISTRY.register(_registry)
    return _registry


def _counters() -> Iterator[Metric]:
    values: dict[str, Counter[tuple[str, ...]]] = defaultdict(Counter)
    for place, (name, totals) in enumerate(tally.totals().items()):
        op = name if place < MAX_OPS else "other"
        for match in tally.MATCHES:
            values["calls"][op, match] += totals.calls[match]
            values["signatures"][op,] += totals.signatures[match]
        for cause in CAUSES:
            values["stale_calls"][op, cause] += totals.stale_calls[cause]
        values["misses"][op,] += totals.calls["misses"]
        values["compiles"][op,] += totals.work["compiles"]
        values["benchmarks"][op,] += totals.work["benchmarks"]
    for name, (meaning, labels) in _COUNTERS.items():
        family = CounterMetricFamily(f"tunedb_{name}", meaning, labels=labels)
        for label_values, value in values[name].items():
            family.add_metric(label_values, value)
        yield family


def _layers() -> list[Layer]:
    """Before the first call, those that it would load."""
    if layers := serving.loaded():
        return layers
    with Layers(quiet=True) as opened:
        return opened.layers()


def _databases(layers: Sequence[Layer], names: Mapping[Path, str]) -> Iterator[Metric]:
    loaded = GaugeMetricFamily(
        "tunedb_database_info",
        "A database that is loaded. Layer 0 is the strongest.",
        labels=["layer", "path", "digest"],
    )
    changed = GaugeMetricFamily(
        "tunedb_database_changed", "1 if its file has changed since it was loaded.", labels=["path"]
    )
    unreadable = GaugeMetricFamily(
        "tunedb_database_unreadable", "A database that is left out, since it cannot be read.", labels=["path", "cause"]
    )
    for place, layer in enumerate(layers):
        path = _as_text(layer.path)
        if layer.path in names:
            loaded.add_metric([str(place), path, names[layer.path]], 1)
            changed.add_metric([path], int(stamp_of(layer.path) != layer.stamp))
        else:
            unreadable.add_metric([path, _cause(layer)], 1)
    yield from (loaded, changed, unreadable)


def _cause(layer: Layer) -> str:
    if layer.stamp is None:
        return "missing"
    return "locked" if isinstance(layer.error, LockedError) else "unusable"


def _as_text(path: Path) -> str:
    return os.fsencode(path).decode(errors="replace")


def _record_failures() -> Metric:
    failures = sum(keeper.failures for keeper in [*record_folder.keepers.values()])
    return CounterMetricFamily("tunedb_record_failures", "Saves into TUNEDB_RECORD that failed.", failures)


_registry = Metrics()
_registry.register(_Collector())
