"""Noticing a disturbed GPU, against a mock of NVML."""

import pynvml
import pytest
import torch
from helpers import new_run

from tunedb.tuner.measure import monitor


@pytest.fixture
def gpu(monkeypatch):
    state = {"reasons": 0x1, "processes": ["worker"]}  # idle, which is harmless

    def unsupported(*_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    for name, answer in {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetHandleByUUID": lambda _: "handle",
        "nvmlDeviceGetEnforcedPowerLimit": unsupported,
        "nvmlDeviceGetClockInfo": lambda _, clock: 1980 if clock == pynvml.NVML_CLOCK_SM else 2619,
        "nvmlDeviceGetCurrentClocksThrottleReasons": lambda _: state["reasons"],
        "nvmlDeviceGetComputeRunningProcesses": lambda _: state["processes"],
    }.items():
        monkeypatch.setattr(pynvml, name, answer)
    monkeypatch.setattr(monitor, "INTERVAL_S", 0)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    return state


def test_a_quiet_gpu_gives_its_clocks_and_no_warning(gpu, caplog):
    watcher = monitor.Monitor(new_run(), "GPU-0")
    watcher.look()
    run = watcher.run
    assert (run.sm_clock_mhz, run.memory_clock_mhz, run.power_limit_w) == (1980, 2619, None)
    assert (run.throttling, run.other_processes, caplog.messages) == (None, 0, [])


def test_throttling_and_another_process_are_each_warned_of_once_and_remembered(gpu, caplog):
    watcher = monitor.Monitor(new_run(), "GPU-0")
    for reasons, processes in [(0x4, ["worker", "trainer"]), (0x4, ["worker", "trainer"]), (0, ["worker"])]:
        gpu.update(reasons=reasons, processes=processes)
        watcher.look()
    assert (watcher.run.throttling, watcher.run.other_processes) == ("power cap", 1)
    gpu.update(reasons=0x4, processes=["worker", "trainer"])
    monitor.Monitor(new_run(), "GPU-0").look()
    assert [message.split(" is ")[0] for message in caplog.messages] == ["the GPU", "another process"]
