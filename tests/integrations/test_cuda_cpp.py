"""A CUDA C++ kernel as a back end. NVRTC compiles with no GPU, so only launches need one."""

import ctypes
import shutil
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from helpers import H100, TESTS, cli_json, query, run, store
from triton import knobs

import tunedb
from tunedb.core import hardware, registry
from tunedb.core.records import Candidate
from tunedb.core.shapes import problem_of
from tunedb.runtime import cuda_kernel, devices
from tunedb.runtime.codegen import bind
from tunedb.runtime.fingerprint import BackendSource
from tunedb.runtime.nvrtc import CudaCompileError
from tunedb.runtime.plan import trace
from tunedb.runtime.triton_adapter import Binary, OutOfResources
from tunedb.tuner.execute.compile_pool import CompilePool
from tunedb.tuner.execute.modules import modules_of
from tunedb.tuner.execute.processes import ForkServer
from tunedb.tuner.measure.op_case import OpCase

driver = pytest.importorskip("cuda.bindings.driver")

EXAMPLES = TESTS.parent / "examples"
SHAPE = "rows=300,columns=1024,dtype=bfloat16"
WIDE = Candidate.of("cuda", {"THREADS": 128, "WIDTH": 8})
SOURCE = """
#include "factor.cuh"
struct Pair { int a, b; };
__global__ void by_value(Pair pair) {}

template <int STEP>
__global__ void fill(double* y, const float* __restrict__ absent, long long big, int small, float a, double b, bool c) {
  static_assert(STEP > 0, "a step must go forward");
  extern __shared__ double held[];
  const double values[] = {double(big), double(small), a, b, double(c), double(!absent), STEP, FACTOR};
  held[threadIdx.x] = values[threadIdx.x % 8];
  y[threadIdx.x] = held[threadIdx.x];
}
"""
NUMBERS = 2**40 + 1, -7, 0.5, 0.1, True


@pytest.fixture
def example():
    registry.import_ops(str(EXAMPLES / "cuda_norm.py"))
    return registry.load("cuda_norm")


@pytest.fixture
def source(tmp_path):
    (tmp_path / "factor.cuh").write_text("#define FACTOR 3\n")
    (tmp_path / "fill.cu").write_text(SOURCE)
    with knobs.cache.scope():
        knobs.cache.dir = str(tmp_path / "cache")
        yield tmp_path / "fill.cu"


def planned(source, *args, target=H100, name="fill<STEPS>", dtype=torch.float64, **keywords):
    def build(plan, config):
        y = plan.empty((8,), dtype)
        given = {"threads": 8, "shared_bytes": 64, "STEPS": 2} | keywords
        plan.launch(tunedb.CudaKernel(source, name), (1,), y, *(args or (None, *NUMBERS)), **given)
        return y

    return trace(build, {}, None, target, [], False)


def test_a_binary_is_compiled_once_for_its_macros_and_headers_wherever_its_file_lies(source, tmp_path):
    def compiles(file, **keywords):
        before = Binary.compiles
        assert planned(file, **keywords).binaries[0].compile().image.startswith(b"\x7fELF")
        return Binary.compiles - before

    assert [compiles(source), compiles(source, threads=(4, 2)), compiles(source, STEPS=3)] == [1, 0, 1]
    (moved := tmp_path / "moved").mkdir()
    for name in ("fill.cu", "factor.cuh"):
        shutil.copy(tmp_path / name, moved)
    assert compiles(moved / "fill.cu") == 0
    (moved / "factor.cuh").write_text("#define FACTOR 4\n")
    assert compiles(moved / "fill.cu") == 1


def test_a_file_that_is_edited_under_a_running_process_does_not_enter_the_cache_as_the_old_one(source):
    binary = planned(source).binaries[0]
    assert not binary.is_compiled()
    source.write_text(SOURCE + "// edited")
    with pytest.raises(tunedb.TunedbError, match="was edited while this process ran"):
        binary.compile()
    assert not binary.is_compiled()


def test_a_fingerprint_covers_the_functions_name_and_the_options(source):
    def fingerprint(*given):
        kernel = tunedb.CudaKernel(source, *given)
        return BackendSource(lambda plan, config: plan.launch(kernel, (1,), threads=1)).fingerprint

    assert len({fingerprint("fill<1>"), fingerprint("fill<2>"), fingerprint("fill<1>", ["--use_fast_math"])}) == 3
    assert fingerprint("fill<1>") == fingerprint("fill<1>", [f"-I{source.parent}"])


@pytest.mark.parametrize(
    ("args", "keywords", "message"),
    [
        ((None, 1, 2), {}, "takes 7 arguments, and was given 4"),
        ((None, 1, 2.5, 0.5, 0.1, True), {}, "parameter 4 of fill<STEPS> is int, and was given float"),
        ((0, *NUMBERS), {}, r"parameter 2 of fill<STEPS> is float\*, and was given int"),
        ((None, None, *NUMBERS[1:]), {}, "parameter 3 of fill<STEPS> is long, and was given None"),
        ((), {"dtype": torch.float32}, r"is double\*, and was given a tensor of torch.float32"),
        ((), {"dtype": torch.int64}, r"is double\*, and was given a tensor of torch.int64"),
        ((), {"threads": None}, "give a block's threads"),
        ((), {"STEPS": [2]}, "the macro STEPS"),
        ((), {"target": hardware.find("MI300X", [])}, "which MI300X cannot run"),
    ],
)
def test_a_launch_that_does_not_fit_the_kernels_parameters_is_refused(source, args, keywords, message):
    with pytest.raises(tunedb.UsageError, match=message):
        planned(source, *args, **keywords).binaries[0].compile()


def test_the_driver_is_handed_each_argument_as_its_parameters_type(source, monkeypatch):
    """The driver is a stand-in that notes what a launch gives it."""
    fine, seen = driver.CUresult.CUDA_SUCCESS, SimpleNamespace()

    def launch(function, *given):
        *seen.sizes, seen.stream, table, _ = given
        addresses = (ctypes.c_void_p * 7).from_address(table)
        pairs = zip("QQqifd?", addresses, strict=True)
        seen.values = [struct.unpack_from(code, ctypes.string_at(address, 8))[0] for code, address in pairs]
        return (fine,)

    for name in ("cuModuleLoadData", "cuModuleGetFunction", "cuFuncGetAttribute"):
        monkeypatch.setattr(driver, name, lambda *_: (fine, 1024))
    monkeypatch.setattr(driver, "cuLaunchKernel", launch)
    monkeypatch.setattr(cuda_kernel, "_function", cuda_kernel._function.__wrapped__)
    monkeypatch.setattr(cuda_kernel, "with_context", lambda function: function)
    monkeypatch.setattr(cuda_kernel, "target_at", lambda index: H100)
    monkeypatch.setattr(devices, "current_gpu", lambda: lambda: 0)
    monkeypatch.setattr(devices, "raw_stream", lambda: lambda index: 77)
    monkeypatch.setattr(torch.accelerator, "device_index", nullcontext)
    y = bind(planned(source, threads=(4, 2)), torch.device("cuda", 0), lambda *_: torch.empty(8))()
    assert (seen.sizes, int(seen.stream)) == ([1, 1, 1, 4, 2, 1, 64], 77)
    assert seen.values == [y.data_ptr(), 0, *NUMBERS]


def test_a_struct_by_value_a_missing_kernel_and_a_missing_file_are_named(source):
    def build(plan, config):
        plan.launch(tunedb.CudaKernel(source, "by_value"), (1,), 5, threads=1)

    with pytest.raises(tunedb.UsageError, match="neither a pointer nor a built-in number"):
        trace(build, {}, None, H100, [], True).binaries[0].compile()
    with pytest.raises(CudaCompileError, match='"absent_kernel" is undefined'):
        planned(source, name="absent_kernel").binaries[0].compile()
    with pytest.raises(tunedb.UsageError, match=r"there is no file .*absent\.cu"):
        tunedb.CudaKernel(source.with_name("absent.cu"), "fill")


def test_the_compile_pool_builds_the_example_and_keeps_the_compilers_error_for_a_row(example, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr("tunedb.tuner.execute.compile_pool.cores", lambda: 1)
    case, broken = OpCase(problem_of(example.spec, SHAPE)), Candidate.of("cuda", {"THREADS": 16, "WIDTH": 8})
    with ForkServer(inherit=True) as forks, CompilePool(forks, modules_of([case]), H100) as pool:
        assert pool.failure(case, WIDE) is None
        outcome = pool.failure(case, broken)
    assert case.binaries(WIDE, H100)[0].is_compiled()
    assert outcome.failure == "compile"
    assert "rms_norm.cu(10): error: the size of an array must be greater than zero" in outcome.reason


@pytest.mark.release
def test_the_examples_rows_go_stale_with_its_cu_file_and_not_with_its_folder(example, tmp_path):
    shutil.copytree(EXAMPLES, folder := tmp_path / "moved")
    program = "import cuda_norm; print(cuda_norm.cuda_norm.source('cuda'))"
    assert run("-c", program, cwd=folder).stdout.strip() == example.source("cuda")
    (folder / "rms_norm.cu").write_text((EXAMPLES / "rms_norm.cu").read_text().replace("+ eps", "+ 2 * eps"))
    assert run("-c", program, cwd=folder).stdout.strip() != example.source("cuda")


@pytest.mark.release
def test_tunedb_compile_builds_the_winner_for_a_gpu_that_is_not_here(example, db, tmp_path):
    store(db, SHAPE, {WIDE: 2.0}, spec=example.spec, sources={"cuda": example.source("cuda")})
    words = "cuda_norm", "--import", EXAMPLES / "cuda_norm.py", "--gpu", "H100", "--db", db, "--out", tmp_path / "cache"
    assert cli_json("compile", *words)["binaries"] == 1
    assert len([*(tmp_path / "cache").rglob("*.cubin")]) == 1


@pytest.mark.gpu
def test_each_type_of_argument_arrives_from_any_thread_and_in_a_graph(source):
    device = devices.pick("cuda")
    launch = bind(planned(source, target=devices.target_of(device), shared_bytes=64 << 10), device)
    expected = [*NUMBERS, 1, 2, 3]
    with ThreadPoolExecutor(4) as threads:
        assert [*threads.map(lambda _: launch().tolist(), range(40))] == [expected] * 40
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = launch()
    y.zero_()
    graph.replay()
    assert y.tolist() == expected


@pytest.mark.gpu
def test_too_many_threads_too_much_shared_memory_and_too_large_a_number_are_errors(source):
    device = devices.pick("cuda")
    target = devices.target_of(device)
    for keywords in ({"threads": 2048}, {"shared_bytes": 1 << 20}):
        with pytest.raises(OutOfResources):
            bind(planned(source, target=target, **keywords), device)
    with pytest.raises(tunedb.UsageError, match="does not fit its type"):
        bind(planned(source, None, 1, 2**31, 0.5, 0.1, True, target=target), device)()


@pytest.mark.gpu
def test_the_example_is_tuned_and_then_serves_a_bucket_with_no_compile(example, db):
    tunedb.tune("cuda_norm", SHAPE, db=db)
    rows = query(db, "SELECT * FROM timings WHERE backend = 'cuda'")
    assert len({row["config"] for row in rows}) == 20
    assert {row["reason"] for row in rows if row["failure"]} == set()
    assert all(row["registers"] > 0 and row["spills"] == 0 for row in rows)
    assert 2 * (2 * 300 + 1) * 1024 in {row["moved_bytes"] for row in rows}

    db = db.with_name("chosen.db")
    target = devices.target_of(devices.pick("cuda"))
    store(db, SHAPE, {WIDE: 2.0}, spec=example.spec, target=target, sources={"cuda": example.source("cuda")})
    tunedb.configure(db=db)
    tunedb.warmup([{"op": "cuda_norm", "shape": SHAPE}])
    for count in (300, 257, 511):
        x, weight = (torch.randn(shape, dtype=torch.bfloat16, device="cuda") for shape in ((count, 2048), 1024))
        for given in (x[:, :1024].contiguous(), x[:, 1:1025]):
            torch.testing.assert_close(example(given, weight), example.reference(given, weight))
    counts = tunedb.stats()["cuda_norm"]
    assert (counts["compiles"], counts["default"]) == (0, 0)
