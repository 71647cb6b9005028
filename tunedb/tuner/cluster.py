"""The GPUs of a Ray cluster. Each problem is one Ray task, which Ray places, and runs again if its node is lost."""

import logging
import os
import socket
import sys
import tempfile
import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial, reduce
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import ray

from .. import __version__, registry
from ..errors import TunedbError, UsageError
from ..records import Batch, Target
from ..runtime.definition import Op
from . import handoff
from .bench import Bench
from .compiler import CompilePool
from .crew import Crew, News
from .handoff import Modules
from .ledger import joined
from .processes import Nursery
from .station import Order, Station
from .worker import Machine, Worker

log = logging.getLogger("tunedb")

CONNECT_S, PROBE_S = 10.0, 600.0  # to reach the cluster; and for a node to find a free GPU and start its worker
ROLL_CALL_S = 2.0
IDLE_S = 15.0  # after which a node gives back the GPU's memory
RETRIES = 8  # of one problem, whose node or process died each time


class Job(NamedTuple):
    """What a node needs to set up a station. Modules that are single files travel as text."""

    uid: str
    modules: Modules
    files: Mapping[str, bytes]
    code: Mapping[str, object]
    device: str
    timeout_s: float


def _code(ops: Sequence[Op]) -> dict[str, object]:
    return {"tunedb": __version__} | {op.name: {name: op.source(name) for name in op.backends} for op in ops}


class RayCrew(Crew):
    depth = 2  # with a task waiting, Ray keeps a worker process on its GPU, and with it the station

    def __init__(self, address: str, ops: Sequence[Op], device: str | None, timeout_s: float) -> None:
        super().__init__()
        if device not in (None, "cpu", "cuda"):
            raise UsageError(f"on a cluster the device is cpu or cuda, not {device!r}: Ray picks among the GPUs")
        self._compiled, self._next_roll_call = 0, 0.0
        self._nodes: dict[Target, dict[str, Machine]] = defaultdict(dict)
        self._out: set[Any] = set()
        with ExitStack() as undo:
            undo.enter_context(_connected(address))
            undo.callback(self._cancel)
            nodes = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
            device = device or ("cuda" if any(has.get("GPU") for has in nodes.values()) else "cpu")
            self._kind = "GPU" if device == "cuda" else "CPU"
            self._counts = {node: int(has[self._kind]) for node, has in nodes.items() if has.get(self._kind, 0) >= 1}
            modules = handoff.modules_of(ops)
            self._job = Job(uuid.uuid4().hex, modules, _single_files(modules), _code(ops), device, timeout_s)
            self._meet()
            self.push(undo.pop_all())

    def start(self, order: Order) -> None:
        portable = order._replace(task=replace(order.task, op=None))  # type: ignore[arg-type]
        reference = self._submit(_carry_out, [*self._nodes[order.target]], RETRIES, portable)
        self._out.add(reference)
        reference.future().add_done_callback(partial(self._arrived, order, reference))

    def compiled(self) -> int:
        return self._compiled

    def call_the_roll(self) -> None:
        if time.monotonic() > self._next_roll_call:
            self._next_roll_call = time.monotonic() + ROLL_CALL_S
            alive = {node["NodeID"] for node in ray.nodes() if node["Alive"]}
            for target, nodes in self._nodes.items():
                for machine in [nodes.pop(node) for node in nodes.keys() - alive]:
                    log.warning("a node with %s has left the cluster", target.gpu)
                    self.machines[target] = [other for other in self.machines[target] if other is not machine]

    def _meet(self) -> None:
        """Ray's own name for a GPU does not tell an H100 SXM from a PCIe one, so each node is asked what it has."""
        probes = {node: self._submit(_probe, [node], 0) for node in self._counts}
        ray.wait([*probes.values()], num_returns=len(probes), timeout=PROBE_S)
        reason = f"no node has a {self._kind}"
        for node, probe in probes.items():
            try:
                machine = ray.get(probe, timeout=0)
            except ray.exceptions.RayError as error:
                ray.cancel(probe)
                log.warning("leaving out a node: %s", reason := _reason(error))
                continue
            self._nodes[machine.target][node] = machine
            self.machines[machine.target] += [machine] * (self._counts[node] if self._kind == "GPU" else 1)
        if not self.machines:
            raise TunedbError(f"the cluster has no node that can tune: {reason}")

    def _submit(self, function: Any, nodes: list[str], retries: int, *args: Any) -> Any:
        """A CPU is timed with nothing else on its node, as far as Ray is concerned."""
        count = min((self._counts[node] for node in nodes), default=1)
        wants = {"num_gpus": 1, "num_cpus": 0} if self._kind == "GPU" else {"num_cpus": count}
        where = {"ray.io/node-id": f"in({','.join(nodes)})"}
        sharers = count if self._kind == "GPU" else 1
        return function.options(label_selector=where, max_retries=retries, **wants).remote(self._job, sharers, *args)

    def _arrived(self, order: Order, reference: Any, future: Future[tuple[Batch | None, int]]) -> None:
        self._out.discard(reference)
        if error := future.exception():
            self.news.put(TunedbError(f"{order.task.problem} failed on the cluster: {_reason(error)}"))
        else:
            batch, compiled = future.result()
            self._compiled += compiled
            self.news.put(News(order, batch, True))

    def _cancel(self) -> None:
        for reference in [*self._out]:
            ray.cancel(reference, force=True)


def _reason(error: BaseException) -> str:
    return str(getattr(error, "cause", None) or error).strip().partition("\n")[0]


@contextmanager
def _connected(address: str) -> Iterator[None]:
    """A program that has joined a cluster already stays in it."""
    if ray.is_initialized():
        yield
        return
    try:
        if address == "local":
            os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        elif address != "auto":  # Ray itself would keep trying for many minutes
            place = urlsplit(address if "://" in address else f"//{address}")
            if not place.hostname or not place.port:
                raise ValueError("give HOST:PORT, auto or local")
            socket.create_connection((place.hostname, place.port), CONNECT_S).close()
        ray.init(address, logging_level=logging.ERROR, include_dashboard=False if address == "local" else None)
    except ValueError as error:
        raise UsageError(f"{address!r} is not the address of a Ray cluster: {error}") from error
    except (OSError, RuntimeError) as error:
        raise TunedbError(f"cannot join the Ray cluster at {address}: {_reason(error)}") from error
    try:
        yield
    finally:
        ray.shutdown()


def _single_files(modules: Modules) -> dict[str, bytes]:
    paths = [Path(name) for name in modules if name.endswith(".py")]
    paths += [Path(sys.modules[name].__file__ or "") for name in modules if "." not in name]
    return {path.name: path.read_bytes() for path in paths if path.suffix == ".py" and path.stem != "__init__"}


# What follows runs on the nodes.


class _Post(ExitStack):
    """A station, which outlives one task so that the next need not import torch again."""

    def __init__(self, job: Job, sharers: int) -> None:
        super().__init__()
        with ExitStack() as undo:
            folder = Path(undo.enter_context(tempfile.TemporaryDirectory(prefix="tunedb-")))
            for name, text in job.files.items():
                (folder / name).write_bytes(text)
            sys.path.insert(0, str(folder))
            undo.callback(sys.path.remove, str(folder))
            modules = tuple(str(folder / Path(name).name) if name.endswith(".py") else name for name in job.modules)
            nursery = undo.enter_context(Nursery())
            if job.code.keys() - {"tunedb"} - registry.declared.keys():
                handoff.import_modules(modules)
            ours = _code([registry.declared[name] for name in job.code if name != "tunedb"])
            if differing := [name for name in job.code if ours[name] != job.code[name]]:
                raise TunedbError(f"its {differing[0]} is not the driver's; install the same versions on every node")
            bench = Bench(nursery, modules, job.device, job.timeout_s)
            self.machine = bench.ask(Worker.machine)
            self.pool = undo.enter_context(CompilePool(nursery, modules, self.machine.target, sharers=sharers))
            self.station, self.timer = Station(bench, self.machine, self.pool), threading.Timer(0, print)
            self.push(undo.pop_all())


_posts: dict[object, _Post] = {}
_posts_lock = threading.Lock()


@contextmanager
def _post(job: Job, sharers: int) -> Iterator[_Post]:
    key = job.uid, os.environ.get("CUDA_VISIBLE_DEVICES")

    def retire() -> None:
        with _posts_lock:
            if idle := _posts.pop(key, None):
                idle.close()

    with _posts_lock:
        post = _posts.pop(key, None)
    post = post or _Post(job, sharers)
    post.timer.cancel()
    try:
        yield post
    finally:
        _posts[key], post.timer = post, threading.Timer(IDLE_S, retire)
        post.timer.daemon = True
        post.timer.start()


@ray.remote(max_calls=0)
def _probe(job: Job, sharers: int) -> Machine:
    with _post(job, sharers) as post:
        return post.machine


@ray.remote(max_calls=0)
def _carry_out(job: Job, sharers: int, order: Order) -> tuple[Batch | None, int]:
    with _post(job, sharers) as post:
        if post.machine.target != order.target:
            raise TunedbError(
                f"one node has both {order.target.gpu} and {post.machine.target.gpu}; start a Ray node for each"
            )
        task, before = replace(order.task, op=registry.declared[order.task.problem.op]), post.pool.needed
        batches = [*post.station.work(order._replace(task=task))]
        return reduce(joined, batches) if batches else None, post.pool.needed - before
