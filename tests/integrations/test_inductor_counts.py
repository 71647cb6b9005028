"""A compiled graph counts the products that it leaves to Inductor, so that a workload has what it lacks."""

import pytest
import torch
import torch.nn.functional as F
from dropin_helpers import on_a_gpu
from inductor_helpers import inductor
from plain_kernels import DEVICE
from torch._dynamo.utils import counters

import tunedb
from tunedb.workloads import record_folder, workload

pytestmark = [pytest.mark.gpu, pytest.mark.interpretable, pytest.mark.torch]


@pytest.mark.parametrize("mode", ["default", pytest.param("reduce-overhead", marks=on_a_gpu)])
def test_each_run_counts_and_so_does_one_from_inductors_cache(mode, tmp_path, monkeypatch):
    def model(x, w):
        return F.linear(F.linear(x, w), w)

    monkeypatch.setenv("TUNEDB_RECORD", str(folder := tmp_path / "calls"))
    tunedb.configure(on_miss="default")
    x, w = (torch.ones(rows, 24, device=DEVICE, dtype=torch.bfloat16) for rows in (8, 24))
    counters.clear()
    with inductor():
        for _ in range(2):
            torch.compiler.reset()
            compiled = torch.compile(model, backend="tunedb", mode=mode)
            for _ in range(5):
                assert compiled(x, w).eq(24 * 24).all()
    assert counters["inductor"]["fxgraph_cache_hit"] == 1
    assert tunedb.stats(calls=True)["linear"]["default"] == 20
    assert "linear" not in tunedb.stats()
    record_folder.keepers[folder].close()
    [line] = workload.read(folder)
    assert (line.op, line.shape, line.count) == ("linear", {"M": 8, "N": 24, "K": 24, "dtype": "bfloat16"}, 20)
