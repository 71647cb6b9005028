"""Versions and machines other than this one: private names that are gone, an old SQLite, several models of GPU."""

import json
import shutil
import sqlite3
import subprocess
from dataclasses import replace

import pynvml
import pytest
import torch
from helpers import H100, VENDOR, run, shape, store

from tunedb import Database, DatabaseError
from tunedb.core import hardware, registry
from tunedb.core.shapes import problem_of
from tunedb_kernels import adapter

pytestmark = pytest.mark.torch

WITHOUT = """
import json, pkgutil, sys, torch, triton

def hiding(name, resolve=pkgutil.resolve_name):
    if ":" in name and "hopper" not in name and any(part in name for part in sys.argv[1:]):
        raise AttributeError(name)
    return resolve(name)

pkgutil.resolve_name = hiding
import tunedb, tunedb_kernels as ours, torch.nn.functional as F
from torch.autograd import forward_ad
from plain_kernels import DEVICE, blocks, configs, scale, vectors

x, w = (torch.randn(size, device=DEVICE, requires_grad=True) for size in [(2, 3, 16), (8, 16)])
for linear in (ours.linear, torch.compile(ours.linear, fullgraph=True, backend="aot_eager")):
    for _ in range(3):
        torch.testing.assert_close(linear(x.detach(), w.detach()), F.linear(x, w))
    torch.testing.assert_close(*(torch.autograd.grad(f(x, w).square().sum(), (x, w)) for f in (linear, F.linear)))
with torch.autocast(DEVICE, torch.bfloat16):
    assert ours.linear(x, w).dtype == torch.bfloat16
try:
    with forward_ad.dual_level():
        ours.linear(forward_ad.make_dual(x.detach(), x.detach()), w.detach())
    raise SystemExit("a tangent was dropped")
except NotImplementedError:
    pass

if DEVICE == "cuda":
    q = torch.randn(1, 4, 512, 64, device=DEVICE).bfloat16()
    torch.testing.assert_close(ours.attention(q, q, q), F.scaled_dot_product_attention(q, q, q), atol=0.03, rtol=0.03)
    weight, rows = ours.quantize(q.view(256, 512), "int4"), q.view(256, 512)[:4]
    expected = rows.float() @ weight.dequantize().T
    torch.testing.assert_close(ours.quant_linear(rows, weight).float(), expected, atol=1, rtol=0.03)
    tunedb.configure(on_miss="tune")
kernel = tunedb.autotune(configs(16, 32), ["n"])(scale)
if DEVICE == "cuda":
    for _ in range(2):
        kernel[blocks(50)](*(pair := vectors(50)), 50)
        assert torch.equal(pair[1], 2 * pair[0])
"""


@pytest.mark.parametrize("names", [["torch", "triton"], ["TensorGuards", "_pack_args"]])
def test_where_private_names_are_gone_the_public_way_serves_with_one_warning(names, device):
    done = run("-c", WITHOUT, *names, env={"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {})
    assert done.stderr.count("takes a slower, public way") == 1


@pytest.mark.triton
def test_no_private_name_is_missing_from_the_installed_versions():
    import tunedb.dropin.kernel  # noqa: F401
    from tunedb.runtime import private

    assert (private.missing, adapter._missing) == ([], [])


def test_the_built_in_ops_load_without_gluons_hopper_interface_and_torchs_private_functions():
    program = """if True:
        import json, sys, torch
        sys.modules["tunedb_kernels.attention.hopper"] = None
        del torch._softmax_backward_data, torch._scaled_mm
        import tunedb_kernels as k
        x = torch.randn(4, 8, requires_grad=True)
        ours, theirs = (torch.autograd.grad(f(x, -1).square().sum(), x) for f in (k.softmax, torch.softmax))
        torch.testing.assert_close(ours, theirs)
        print(json.dumps([*sys.modules['tunedb_kernels.attention.attention'].op.backends]))
    """
    done = run("-c", program)
    assert {"triton", "gluon"} & set(json.loads(done.stdout)) == {"triton"}
    assert done.stderr.count("take a slower way") == 1


HALF, FP8 = "dtype=bfloat16", "float8_e4m3fn"
SQUARE, HEADS = "M=256,N=512,K=512", f"B=1,Hq=8,Hkv=8,L=64,S=64,D=64,{HALF}"


@pytest.mark.parametrize(
    ("kernel", "name", "sizes", "backend"),
    [
        ("addmm_activation", "linear", f"{SQUARE},{HALF},bias=true,activation=relu", "cublaslt"),
        ("int_mm", "matmul", f"{SQUARE},batch=1,a=int8,b=int8,layout=nt", "cublaslt"),
        ("scaled_mm", "matmul", f"{SQUARE},batch=1,a={FP8},b={FP8},layout=nt", "cublaslt"),
        ("scaled_mm", "quant_linear", f"{SQUARE},{HALF},weights=fp8,fp8_x=true", "cublaslt"),
        ("scaled_mm", "quant_linear", f"{SQUARE},{HALF},weights=fp8_block,round_x=true", "cublaslt_blocks"),
        ("softmax_backward", "softmax_backward", f"M=64,N=512,{HALF}", "torch"),
        ("flash_attention", "attention", HEADS, "sdpa_flash"),
        ("packed_attention", "varlen_attention", HEADS, "sdpa_flash"),
        ("cudnn_attention", "attention", HEADS, "sdpa_cudnn"),
    ],
)
def test_a_back_end_is_illegal_where_torch_lacks_its_kernel_and_another_serves(
    monkeypatch, kernel, name, sizes, backend
):
    op = registry.load(name)
    problem = problem_of(op.spec, sizes)
    assert backend in {candidate.backend for candidate in op.candidates(problem, H100)}
    monkeypatch.setattr(adapter, kernel, None)
    without = replace(H100, torch=f"without {kernel}")
    assert backend not in {candidate.backend for candidate in op.candidates(problem, without)}
    assert op.default(problem, without).backend != backend


def test_an_sqlite_that_is_too_old_is_named(db, monkeypatch):
    store(db, shape(16), {VENDOR: 1})
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 22, 0))
    with pytest.raises(DatabaseError, match=r"needs 3\.31 or later"):
        Database(db)


@pytest.mark.parametrize(
    ("gpu", "triton", "allowed"), [("H100", "3.6.0", True), ("B200", "3.6.0", False), ("B200", "3.7.0", True)]
)
def test_tma_is_no_candidate_on_blackwell_before_tritons_workaround(gpu, triton, allowed):
    target = replace(hardware.find(gpu, []), triton=triton)
    for name, sizes in (("linear", "M=256,N=512,K=512"), ("moe", "M=256,E=8,N=512,K=512,top_k=2")):
        op = registry.load(name)
        backends = {c.backend for c in op.candidates(problem_of(op.spec, sizes + ",dtype=bf16"), target)}
        assert ("triton_tma" in backends) == allowed


CUDA = """
#include <stdlib.h>
#include <string.h>
/* The faster GPU comes first, as in CUDA, and is the second on the bus. */
static int fast(void) { const char *v = getenv("CUDA_VISIBLE_DEVICES"); return !v || v[0] == '0' || v[0] == 'G'; }
int cuInit(int flags) { const char *v = getenv("CUDA_VISIBLE_DEVICES"); return v && (v[0] == '-' || v[0] == '7'); }
int cuDeviceGet(int *device, int number) { return *device = 0; }
int cuDeviceGetName(char *name, int size, int device) { return !strcpy(name, fast() ? "NVIDIA H200" : "NVIDIA L4"); }
int cuDeviceComputeCapability(int *major, int *minor, int d) { *major = 8 + fast(); *minor = 9 * !fast(); return 0; }
"""


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs a C compiler")
def test_among_two_models_the_local_gpu_is_the_one_that_cuda_means(tmp_path, monkeypatch, request):
    command = ["gcc", "-shared", "-fPIC", "-x", "c", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(command, input=CUDA, text=True, check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    monkeypatch.setattr(hardware, "driver_version", lambda: "580.1")
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", lambda: 2)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", int)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetName", ["NVIDIA L4", "NVIDIA H200"].__getitem__)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCudaComputeCapability", [(8, 9), (9, 0)].__getitem__)
    request.addfinalizer(hardware._ask_cuda.cache_clear)
    found = {}
    for visible in ("0", "1", "1,0", "GPU-8932f937", "7", "-1", ""):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        found[visible] = (gpu := hardware.local_gpu()) and (gpu.gpu, gpu.arch)
    fast, slow = ("H200", "sm_90"), ("L4", "sm_89")
    assert found == {"0": fast, "1": slow, "1,0": slow, "GPU-8932f937": fast, "7": None, "-1": None, "": None}


@pytest.mark.gpu
def test_cuda_names_the_gpu_as_torch_does():
    assert hardware._ask_cuda() == (torch.cuda.get_device_name(0), *torch.cuda.get_device_capability(0))
