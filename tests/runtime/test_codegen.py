"""A plan's generated GPU launch, run here against a launcher that only records its arguments."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from tunedb.core import hardware
from tunedb.runtime import codegen, devices, dispatcher
from tunedb.runtime.hot_path import HotPath, Parameter
from tunedb.runtime.plan import trace
from tunedb.runtime.triton_adapter import Binary, Loaded

pytestmark = pytest.mark.triton


@triton.jit
def kernel(x, y, n, factor, absent, BLOCK: tl.constexpr):
    pass


@pytest.fixture
def gpu(monkeypatch):
    """Device 1 of two. Its memory is the CPU's, and its streams are numbered from 100."""
    gpu = SimpleNamespace(current=1, launches=[])

    @contextmanager
    def device_index(index):
        before, gpu.current = gpu.current, index
        yield
        gpu.current = before

    def load(binary, index):
        return Loaded(lambda *args: gpu.launches.append((gpu.current, *args)), ("function", index), 0, None, False)

    empty = dispatcher.allocator(torch.device("cpu"))
    monkeypatch.setattr(dispatcher, "allocator", lambda device: empty)
    monkeypatch.setattr(devices, "current_gpu", lambda: lambda: gpu.current)
    monkeypatch.setattr(devices, "raw_stream", lambda: lambda index: 100 + index)
    monkeypatch.setattr(torch.accelerator, "device_index", device_index)
    monkeypatch.setattr(Binary, "load", load)
    return gpu


def generated(build, *args):
    return codegen.generate(trace(build, {}, None, hardware.find("H100", []), args, False), torch.device("cuda", 1))


def two_launches(plan, config, x):
    workspace, y = plan.empty((5,), torch.float32), plan.empty(x.shape, x.dtype)
    plan.launch(kernel, (3,), x[2:], workspace, len(x), 0.5, None, 64)
    plan.launch(kernel, (0, 4), x, y, 0, 0.0, None, 64)
    plan.launch(kernel, (2, 3, 4), workspace, y[1], BLOCK=32, absent=None, factor=2.0, n=7, num_warps=8)
    return y


def test_launches_get_their_grid_stream_addresses_and_constants_in_the_kernels_order(gpu):
    run = generated(two_launches, torch.ones(4, 8)).function()
    y = run(x := torch.ones(4, 8))
    first, second = gpu.launches  # an empty grid launches nothing
    workspace = first[8]
    assert first == (1, 3, 1, 1, 101, "function", 1, x[2:].data_ptr(), workspace, 4, 0.5, None, 64)
    assert second == (1, 2, 3, 4, 101, "function", 1, workspace, y[1].data_ptr(), 7, 2.0, None, 32)
    assert workspace not in (0, x.data_ptr(), y.data_ptr())
    assert run(x).data_ptr() != y.data_ptr()


def test_a_call_from_another_device_switches_to_the_plans_and_back(gpu):
    gpu.current = 0
    generated(two_launches, x := torch.ones(4, 8)).function()(x)
    assert ([launch[0] for launch in gpu.launches], gpu.current) == ([1, 1], 0)


def test_a_descriptor_follows_its_tensors_address(gpu):
    def build(plan, config, x):
        y = plan.empty(x.shape, x.dtype)
        plan.launch(kernel, (1,), TensorDescriptor.from_tensor(x[4:], [4, 8]), y, 1, 1.0, None, 16)
        return y

    run, tensors = generated(build, torch.ones(8, 8)).function(), [torch.ones(8, 8) for _ in range(2)]
    for x in tensors:
        run(x)
    assert [(launch[7].base.data_ptr(), launch[7].block_shape) for launch in gpu.launches] == [
        (x[4:].data_ptr(), [4, 8]) for x in tensors
    ]


def test_the_hot_path_launches_only_for_the_signature_that_was_planned(gpu):
    path = HotPath([Parameter("tensor", ...)], slow=lambda x: "slow")
    path.remember([x := torch.ones(4, 8)], generated(two_launches, x))
    for other in (x.double(), x.view(8, 4), torch.ones(8, 4).t(), torch.ones(33)[1:].view(4, 8)):
        assert path.kernel(other) == "slow"
    assert not gpu.launches
    path.kernel(like := torch.ones(4, 8))
    assert gpu.launches[0][7] == like[2:].data_ptr()
