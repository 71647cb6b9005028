"""What the tests of widening share. Times are made up, so that a chosen config wins; every check is real."""

from contextlib import contextmanager

import pytest
import torch
import triton
from helpers import query
from plain_kernels import DEVICE
from triton.runtime.interpreter import GridExecutor

import tunedb
from tunedb.core import settings
from tunedb.dropin.widening import space
from tunedb.runtime import serving
from tunedb.tuner import on_demand
from tunedb.tuner.execute import write_buffer
from tunedb.tuner.measure.worker import Worker
from tunedb.workloads import tally

ON_THE_CPU = DEVICE == "cpu"


def fresh(kernel, **options):
    """The same kernel, as a new process would have it."""
    return triton.jit(kernel.fn, **options)


def likes(**knobs):
    """Each of these knobs that a config has halves its time."""
    return lambda config: 100.0 / 2 ** sum(config.get(name) == value for name, value in knobs.items())


class Lab:
    def __init__(self, db, monkeypatch):
        self.db, self._launches = db, []
        launch = GridExecutor.__call__

        def watched(executor, *args, **keywords):
            self._launches.append(keywords)
            return launch(executor, *args, **keywords)

        # Each config costs a compile, or several interpreted launches.
        monkeypatch.setitem(space.VALUES, "nvidia", {"num_warps": (4, 8), "num_stages": (3,)})
        monkeypatch.setattr(GridExecutor, "__call__", watched)
        monkeypatch.setattr(write_buffer, "_untimed", lambda batch: batch)

    @contextmanager
    def tuning(self, cost, widen=True):
        def sampler(worker, candidate, run, launches):
            return lambda count: [cost(candidate.config)] * count

        with pytest.MonkeyPatch.context() as patches:
            patches.setattr(Worker, "_sampler", sampler)
            patches.setenv(settings.PATCHES, "triton widen" if widen else "")
            self._start(on_miss="tune")
            with tunedb.patch_triton():
                yield
        self._start(on_miss=None)

    @contextmanager
    def serving(self, **how):
        self._start(**{"on_miss": None, **how})
        with tunedb.patch_triton():
            yield

    def _start(self, **how):
        tunedb.configure(db=self.db, **how)
        serving.forget()
        tally.reset()
        on_demand._monitor.cache_clear()

    def warps(self, compiled):
        """Of the launch that returned this."""
        return self._launches[-1].get("num_warps", 4) if ON_THE_CPU else compiled.metadata.num_warps

    def doubled(self, kernel, n, *more, block=64, **options):
        """Launches a kernel that doubles a vector, and gives its warps. `more` is added to the result."""
        x, y = torch.arange(1.0, n + 1, device=DEVICE), torch.zeros(n, device=DEVICE)
        if hasattr(kernel, "configs"):
            compiled = kernel[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, y, n, *more)
        else:
            compiled = kernel[(triton.cdiv(n, block),)](x, y, n, *more, BLOCK=block, **options)
        assert torch.equal(y, 2 * x + sum(more))
        return self.warps(compiled)

    def problems(self):
        return len(query(self.db, "SELECT id FROM problems"))

    def tried(self, knob):
        return {row["v"] for row in query(self.db, f"SELECT json_extract(config, '$.{knob}') AS v FROM timings")}

    def failures(self):
        return {row["failure"] for row in query(self.db, "SELECT failure FROM timings WHERE failure NOT NULL")}
