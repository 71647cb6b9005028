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
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial, reduce
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import ray

from ...core import registry
from ...core.errors import TunedbError, UsageError
from ...core.records import Batch, Target
from ...core.version import __version__
from ...runtime import devices
from ..measure.case import Case, Packed
from .compile_pool import CompilePool
from .gpu_pool import GpuPool, Update
from .gpu_runner import Assignment, GpuRunner
from .modules import Modules, import_modules, modules_of
from .processes import ForkServer
from .worker_client import Machine, WorkerClient, machine_of
from .write_buffer import joined

log = logging.getLogger("tunedb")

CONNECT_S, PROBE_S = 10.0, 600.0  # to reach the cluster; and for a node to find a free GPU and start its worker
POLL_S = 2.0
IDLE_S = 15.0  # after which a node gives back the GPU's memory
RETRIES = 8  # of one problem, whose node or process died each time


class Setup(NamedTuple):
    """What a node needs to start a GPU's runner. Modules that are single files travel as text."""

    uid: str
    modules: Modules
    files: Mapping[str, bytes]
    code: Mapping[str, object]
    device: str
    timeout_s: float


def _code(names: Iterable[str]) -> dict[str, object]:
    ops = {name: registry.declared[name] for name in names if name in registry.declared}
    return {"tunedb": __version__} | {name: [*map(op.source, op.spec.backends)] for name, op in ops.items()}


class RayGpus(GpuPool):
    depth = 2  # with a task waiting, Ray keeps a worker process on its GPU, and with it the runner

    def __init__(self, address: str, cases: Sequence[Case], device: str | None, timeout_s: float) -> None:
        super().__init__()
        if device not in (None, *devices.TYPES):
            raise UsageError(f"on a cluster the device is cpu, cuda or xpu, not {device!r}: Ray picks among the GPUs")
        self._compiled, self._next_poll = 0, 0.0
        self._nodes: dict[Target, dict[str, Machine]] = defaultdict(dict)
        self._out: set[Any] = set()
        with ExitStack() as undo:
            undo.enter_context(_connected(address))
            undo.callback(self._cancel)
            nodes = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
            device = device or ("cuda" if any(has.get("GPU") for has in nodes.values()) else "cpu")
            self._kind = "CPU" if device == "cpu" else "GPU"
            self._counts = {node: int(has[self._kind]) for node, has in nodes.items() if has.get(self._kind, 0) >= 1}
            modules, code = modules_of(cases), _code({case.problem.op for case in cases})
            self._setup = Setup(uuid.uuid4().hex, modules, _single_files(modules), code, device, timeout_s)
            self._meet()
            self.push(undo.pop_all())

    def start(self, assignment: Assignment) -> None:
        portable = assignment._replace(task=replace(assignment.task, case=None))  # type: ignore[arg-type]
        reference = self._submit(
            _carry_out, [*self._nodes[assignment.target]], RETRIES, portable, assignment.task.case.packed()
        )
        self._out.add(reference)
        reference.future().add_done_callback(partial(self._arrived, assignment, reference))

    def compiled(self) -> int:
        return self._compiled

    def drop_lost_gpus(self) -> None:
        if time.monotonic() > self._next_poll:
            self._next_poll = time.monotonic() + POLL_S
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
        return function.options(label_selector=where, max_retries=retries, **wants).remote(self._setup, sharers, *args)

    def _arrived(self, assignment: Assignment, reference: Any, future: Future[tuple[list[Batch], int]]) -> None:
        self._out.discard(reference)
        if error := future.exception():
            self.updates.put(TunedbError(f"{assignment.task.case.problem} failed on the cluster: {_reason(error)}"))
        else:
            batches, compiled = future.result()
            self._compiled += compiled
            for batch in batches:
                self.updates.put(Update(assignment, batch, False))
            self.updates.put(Update(assignment, None, True))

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


class _Resident(ExitStack):
    """A GPU's runner, which outlives one task so that the next need not import torch again."""

    def __init__(self, setup: Setup, sharers: int) -> None:
        super().__init__()
        with ExitStack() as undo:
            self.folder = folder = Path(undo.enter_context(tempfile.TemporaryDirectory(prefix="tunedb-")))
            for name, text in setup.files.items():
                (folder / name).write_bytes(text)
            sys.path.insert(0, str(folder))
            undo.callback(sys.path.remove, str(folder))
            modules = tuple(str(folder / Path(name).name) if name.endswith(".py") else name for name in setup.modules)
            forks = undo.enter_context(ForkServer())
            if setup.code.keys() - {"tunedb"} - registry.declared.keys():
                import_modules(modules)
            ours = _code(setup.code)
            if differing := [name for name in setup.code if ours.get(name) != setup.code[name]]:
                raise TunedbError(f"its {differing[0]} is not the driver's; install the same versions on every node")
            client = WorkerClient(forks, modules, setup.device, setup.timeout_s)
            self.machine = client.ask(machine_of)
            self.pool = undo.enter_context(CompilePool(forks, modules, self.machine.target, sharers=sharers))
            self.runner, self.timer = GpuRunner(client, self.machine, self.pool), threading.Timer(0, print)
            self.push(undo.pop_all())


_residents: dict[object, _Resident] = {}
_residents_lock = threading.Lock()


@contextmanager
def _resident(setup: Setup, sharers: int) -> Iterator[_Resident]:
    key = setup.uid, tuple(map(os.environ.get, devices.VISIBILITY))

    def retire() -> None:
        with _residents_lock:
            if idle := _residents.pop(key, None):
                idle.close()

    with _residents_lock:
        resident = _residents.pop(key, None)
    resident = resident or _Resident(setup, sharers)
    resident.timer.cancel()
    try:
        yield resident
    finally:
        _residents[key], resident.timer = resident, threading.Timer(IDLE_S, retire)
        resident.timer.daemon = True
        resident.timer.start()


@ray.remote(max_calls=0)
def _probe(setup: Setup, sharers: int) -> Machine:
    with _resident(setup, sharers) as resident:
        return resident.machine


@ray.remote(max_calls=0)
def _carry_out(setup: Setup, sharers: int, assignment: Assignment, case: Packed) -> tuple[list[Batch], int]:
    with _resident(setup, sharers) as resident:
        if resident.machine.target != assignment.target:
            raise TunedbError(
                f"one node has both {assignment.target.gpu} and {resident.machine.target.gpu}; "
                "start a Ray node for each"
            )
        task, before = replace(assignment.task, case=case(resident.folder)), resident.pool.needed
        by_problem = groupby(resident.runner.work(assignment._replace(task=task)), key=lambda batch: batch.problem)
        batches = [reduce(joined, group) for _, group in by_problem]
        return batches, resident.pool.needed - before
