"""Importing this makes the process believe that it has two Intel GPUs. It cannot be undone.

Only torch and Triton are replaced, with the names and shapes that their XPU builds have. Memory is the CPU's. A kernel
goes through Triton's real front end, and is then run by the interpreter. Time is made up: see `cost_ms`.
"""

import ctypes
import functools
import hashlib
import json
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from types import SimpleNamespace

import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from triton._C.libtriton import ir, passes
from triton.backends import Backend, backends
from triton.backends.compiler import BaseBackend, GPUTarget
from triton.runtime.interpreter import InterpretedFunction

PROPERTIES = SimpleNamespace(
    name="Intel(R) Data Center GPU Max 1100",
    architecture=0x000000030F000700,
    gpu_subslice_count=56,
    local_mem_size=128 << 10,
    last_level_cache_size=4096,
    driver_version="1.6.33578",
)
gpu = SimpleNamespace(index=0, now_ms=0.0, graph=None, is_timed=False, launches=[])


def cost_ms(metadata):
    """Of a kernel. Any operation of torch in a graph takes 0.1."""
    return (0.02 if metadata.grf_mode == "256" else 0.05) + 0.002 * metadata.num_warps


# torch


class Event:
    def __init__(self, enable_timing=False):
        assert enable_timing

    def record(self):
        self.ms, gpu.is_timed = gpu.now_ms, not gpu.is_timed

    def elapsed_time(self, end):
        return end.ms - self.ms

    def query(self):
        return False

    def synchronize(self):
        pass


class Graph(TorchDispatchMode):
    """A replay repeats torch's operations. A kernel in it only takes its time, since the interpreter is slow."""

    def capture_begin(self, pool=None):
        self.steps, self.ms, gpu.graph = [], 0.0, self
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)
        gpu.graph = None

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if "empty" not in function.__name__ and not function.is_view:
            self.steps.append((functools.partial(function, *args, **kwargs or {}), result))
            self.ms += 0.1
        return result

    def replay(self):
        gpu.now_ms += self.ms
        for step, result in self.steps:
            result.copy_(step())

    def pool(self):
        return 0, 1


@contextmanager
def device_index(index):
    before, gpu.index = gpu.index, index
    yield
    gpu.index = before


def in_host_memory(factory):
    def make(*args, device=None, **keywords):
        is_xpu = device is not None and torch.device(device).type == "xpu"
        return factory(*args, device="cpu" if is_xpu else device, **keywords)

    return make


def device_of(tensor):
    return torch.device("meta") if tensor.is_meta else torch.device("xpu", gpu.index)


def zero_unless_huge(tensor):
    """The tuner fills a huge block only to keep the GPU busy."""
    return tensor if tensor.nbytes >= 64 << 20 else tensor.fill_(0)


for name in ("arange", "empty", "empty_strided", "full", "ones", "randn", "tensor", "zeros"):
    setattr(torch, name, in_host_memory(getattr(torch, name)))
torch.Tensor.device = property(device_of)
torch.Tensor.zero_ = zero_unless_huge
torch.Stream = lambda device: None
torch.version.xpu = "20250302"
torch._C._xpu_getDevice = lambda: gpu.index
torch._C._dynamo.guards._empty_strided_xpu = torch._C._dynamo.guards._empty_strided_cpu
vars(torch.accelerator).update(
    current_accelerator=lambda check_available=False: torch.device("xpu"),
    current_device_index=lambda: gpu.index,
    set_device_index=lambda index: setattr(gpu, "index", index),
    device_index=device_index,
    set_stream=lambda stream: None,
    synchronize=lambda: None,
    get_memory_info=lambda: (1 << 32, 1 << 32),
    memory_reserved=lambda device: 0,
    memory_allocated=lambda device: 0,
)
vars(torch.xpu).update(
    is_available=lambda: True,
    device_count=lambda: 2,
    init=lambda: None,
    is_initialized=lambda: True,
    manual_seed_all=lambda seed: None,
    get_device_properties=lambda device: PROPERTIES,
    Event=Event,
    XPUGraph=Graph,
    graph_pool_handle=lambda: (0, 1),
    is_current_stream_capturing=lambda: gpu.graph is not None,
)


# Triton


@dataclass
class Options:
    num_warps: int = 4
    num_ctas: int = 1
    num_stages: int = 2
    warp_size: int = 32
    grf_mode: str = "default"
    enable_fp_fusion: bool = True
    supported_fp8_dtypes: tuple = ("fp8e5", "fp8e4nv", "fp8e4b15")
    deprecated_fp8_dot_operand_dtypes: tuple = ()
    default_dot_input_precision: str = "tf32"
    allowed_dot_input_precisions: tuple = ("tf32", "tf32x3", "ieee")
    max_num_imprecise_acc_default: int = 0
    debug: bool = False
    sanitize_overflow: bool = True
    arch: str = ""
    backend_name: str = "intel"
    instrumentation_mode: str = ""
    fpsan_homomorphic_casts: bool = False

    def hash(self):
        return hashlib.sha256(json.dumps(asdict(self)).encode()).hexdigest()


class Compiler(BaseBackend):
    binary_ext = "cubin"  # Intel's is "spv", which only its own build of Triton keeps as a binary

    @staticmethod
    def supports_target(target):
        return target.backend == "xpu" and isinstance(target.arch, dict)

    def hash(self):
        return repr(self.target.arch)

    def parse_options(self, options):
        return Options(**{name: value for name, value in options.items() if name in Options.__dataclass_fields__})

    def add_stages(self, stages, options, language):
        def inlined(module, metadata):
            manager = ir.pass_manager(module.context)
            passes.common.add_inliner(manager)
            manager.run(module, "ttir")
            metadata.update(name=module.get_entry_func_name(), shared=0)
            return module

        stages.update(ttir=inlined, cubin=lambda module, metadata: str(module).encode())

    def get_codegen_implementation(self, options):
        return {"min_dot_size": lambda a, b: (1, 16, 256 // a.scalar.primitive_bitwidth)}

    def pack_metadata(self, metadata):
        return metadata

    def load_dialects(self, context):
        pass

    def get_module_map(self):
        return {}


class Launcher:
    """For kernels whose pointers are all to float32."""

    def __init__(self, source, metadata):
        self._kernel, self._types = InterpretedFunction(source.fn.fn), [*source.signature.values()]

    def __call__(self, x, y, z, stream, function, metadata, launch_metadata, enter_hook, exit_hook, *args):
        assert stream == 100 + gpu.index
        if gpu.graph:
            gpu.graph.ms += cost_ms(metadata)
            return
        gpu.now_ms += cost_ms(metadata)
        if gpu.is_timed:  # between two events, where no result is read
            return
        gpu.launches.append({"grf_mode": metadata.grf_mode, "num_warps": metadata.num_warps})
        self._kernel[x, y, z](*map(self._argument, self._types, args))

    def _argument(self, kind, value):
        if kind == "*fp32" and isinstance(value, int):
            return torch.frombuffer(ctypes.c_float.from_address(value), dtype=torch.float32)
        return value


driver = SimpleNamespace(
    launcher_cls=Launcher,
    get_current_target=lambda: GPUTarget("xpu", vars(PROPERTIES), 32),
    get_current_device=lambda: gpu.index,
    get_current_stream=lambda index: 100 + index,
    utils=SimpleNamespace(
        get_device_properties=lambda index: {"max_shared_mem": PROPERTIES.local_mem_size},
        load_binary=lambda *_: ("module", "function", 128, 0, 1024),
        unload_module=lambda module: None,
    ),
)
backends["intel"] = Backend(Compiler, None)
triton.runtime.driver.set_active(driver)
