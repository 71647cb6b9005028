"""Compiling for GPUs that are not here."""

import re
import shutil
from itertools import product

import gpu_ops
import pytest
import torch
import triton
from helpers import run
from plain_kernels import configs, scale

import tunedb
from tunedb.core import hardware, registry
from tunedb.core.records import Candidate
from tunedb.core.shapes import problem_of
from tunedb.dropin.launcher import Launcher
from tunedb.tuner.execute.compile_pool import CompilePool
from tunedb.tuner.execute.in_program import LiveCase
from tunedb.tuner.execute.processes import ForkServer
from tunedb.tuner.measure.op_case import OpCase
from tunedb_kernels.gemm.linear import op

META = torch.device("meta")


def on_each_gpu(cases, others):
    """Every case on the H100, and on one of the others by turns. The remaining pairs wait for a release."""
    for number, case in enumerate(cases):
        yield pytest.param(*case, "H100", marks=pytest.mark.triton)
        for place, gpu in enumerate(others):
            yield pytest.param(*case, gpu, marks=[] if place == number % len(others) else pytest.mark.release)


@pytest.mark.triton
def test_forks_of_a_program_compile_its_kernels_and_report_those_that_fail(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(Launcher, "current_device", lambda _: lambda: 0)
    kernel, args = tunedb.autotune(configs(16, 24, 32, 64), ["n"])(scale), (torch.ones(8), torch.ones(8), 8)
    case, target = LiveCase(kernel._call(args, {}, (1,), kernel.configs)), hardware.find("H100", [])
    specialised = case.specialise(target, candidates := case.candidates(target))
    specialised[0].compile()
    with ForkServer(inherit=True) as forks, CompilePool(forks, (), target) as pool:
        outcomes = [pool.failure(case, candidate) for candidate in candidates]
    assert "power of 2" in outcomes.pop(1).reason
    assert (outcomes, pool.needed) == ([None] * 3, 3)
    assert [binary.is_compiled() for binary in specialised] == [True, False, True, True]


def binaries(candidate, shape, gpu="H100"):
    problem = problem_of(op.spec, shape)
    return op.plan(candidate, problem, hardware.find(gpu, []), op.inputs(problem, META)).binaries


def largest(backend, shape, gpu):
    def staged(candidate):
        config = candidate.config
        return (config["BLOCK_M"] + config["BLOCK_N"]) * config["BLOCK_K"] * config["num_stages"], config.get("SPLIT_K")

    legal = op.candidates(problem_of(op.spec, shape), hardware.find(gpu, []))
    return max((c for c in legal if c.backend == backend), key=staged)


LINEAR = product(
    ["triton", "triton_split_k"], ["M=64,N=4096,K=4096,dtype=bf16", "M=17,N=1001,K=4100,dtype=fp32,bias=true"]
)


@pytest.mark.parametrize(("backend", "shape", "gpu"), [*on_each_gpu(LINEAR, ["L4", "A100", "B200", "MI300X"])])
def test_the_largest_legal_config_compiles_and_fits_in_shared_memory(gpu, backend, shape):
    needs = [binary.compile().metadata.shared for binary in binaries(largest(backend, shape, gpu), shape, gpu)]
    assert 0 < max(needs) <= hardware.find(gpu, []).shared_memory


OTHERS = [
    ("gated_linear", "M=256,N=4096,K=4096,dtype=bf16,activation=gelu", "triton_tma"),
    ("matmul", "batch=2,M=16,N=4096,K=4096,a=bf16,b=float8_e4m3fn,layout=nt", "triton_split_k"),
    ("matmul", "batch=1,M=256,N=4096,K=4096,a=bf16,b=bf16,layout=tn", "triton_tma"),
    ("quant_linear", "M=256,N=4096,K=4096,dtype=bf16,weights=int8", "triton_tma"),
    ("quant_linear", "M=64,N=4096,K=4096,dtype=bf16,weights=int4_g64", "triton_int4"),
    ("quant_linear", "M=512,N=4096,K=4096,dtype=fp16,weights=int4_g128", "gluon"),
    ("quant_gated_linear", "M=16,N=4096,K=4096,dtype=bf16,weights=fp8_block", "triton"),
    ("quant_moe", "M=256,E=8,N=512,K=512,top_k=2,dtype=fp16,weights=int4_g64", "triton"),
    ("moe", "M=256,E=8,N=512,K=512,top_k=2,dtype=fp16", "triton_tma"),
    ("attention", "B=1,Hq=8,Hkv=2,L=512,S=512,D=80,dtype=fp16,mask=causal", "gluon"),
    ("decode_attention", "B=1,Hq=8,Hkv=2,S=4096,D=128,dtype=bf16,page=16", "triton"),
    ("varlen_attention", "B=4,Hq=8,Hkv=2,L=4,S=512,D=64,dtype=fp16,mask=window,softcap=true", "triton_split"),
    ("varlen_attention", "B=4,Hq=8,Hkv=2,L=512,S=512,D=128,dtype=bf16,mask=causal", "gluon"),
    ("rotary_append", "M=1,Hq=32,Hkv=8,D=64,dtype=bf16,norm=true", "triton"),
    ("rotary_paged", "M=1,Hq=32,Hkv=8,D=64,dtype=bf16,norm=true", "triton"),
    ("rotary", "M=1,Hq=32,Hkv=8,D=80,dtype=bf16", "triton"),
    ("softmax", "M=8,N=131072,dtype=bf16", "triton_split"),
]


@pytest.mark.parametrize(("name", "shape", "backend", "gpu"), [*on_each_gpu(OTHERS, ["A100", "B200", "MI300X"])])
def test_the_other_ops_compile_and_leave_no_product_reading_registers_in_flight(gpu, name, shape, backend):
    other, target = registry.load(name), hardware.find(gpu, [])
    problem = problem_of(other.spec, shape)
    legal = other.candidates(problem, target)
    candidate = next(c for wanted in (backend, "triton", "cublas_triton") for c in legal if c.backend == wanted)
    compiled = [b.compile() for b in other.plan(candidate, problem, target, other.inputs(problem, META)).binaries]
    assert 0 <= max(kernel.metadata.shared for kernel in compiled) <= target.shared_memory
    if gpu == "H100":
        # A widened operand is in registers, where a product may still be reading it. Gluon does its own waiting.
        in_registers = [
            ir for kernel in compiled if re.search(r"warp_group_dot .*: tensor<", ir := kernel.asm["ttgir"])
        ]
        overlaps = backend == "gluon" and name.endswith("attention")
        assert len(in_registers) == (2 if name == "quant_moe" else name.startswith("quant") or overlaps)
        waits = {*re.findall(r"warp_group_dot_wait .*pendings = (\d+)", "".join(in_registers))}
        assert waits == ({"0", "1"} if overlaps else {"0"} if in_registers else set())


@pytest.mark.triton
@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("attention", "B=2,Hq=3,Hkv=3,L=77,S=77,D=72,dtype=bf16,mask=boolean"),
        ("decode_attention", "B=2,Hq=3,Hkv=3,S=77,D=104,dtype=bf16"),
        ("moe", "M=8,E=16,N=360,K=2888,top_k=2,dtype=fp16"),
    ],
)
def test_sizes_that_are_multiples_of_only_8_still_load_16_bytes_at_a_time(name, shape):
    case, target = OpCase(problem_of(registry.spec(name), shape)), hardware.find("H100", [])
    compiled = [binary.compile().asm["ptx"] for binary in case.binaries(case.candidates(target)[0], target)]
    products = [ptx for ptx in compiled if "mma" in ptx]
    assert products
    assert all(re.search(r"cp\.async\.cg\.shared\.global.*0x10", ptx) for ptx in products)


def test_linear_has_hundreds_of_candidates():
    assert len(op.candidates(problem_of(op.spec, "M=16,N=4096,K=4096,dtype=bf16"), hardware.find("H100", []))) >= 200


@pytest.mark.parametrize("backend", ["triton", "triton_split_k"])
@pytest.mark.triton
def test_one_binary_serves_every_row_count_and_weight_with_or_without_bias(backend):
    candidate = largest(backend, "M=16,N=4096,K=4096,dtype=bf16", "H100")
    shapes = [f"M={m},N=4096,K=4096,dtype=bf16" for m in (1, 15, 16, 17)] + ["M=1,N=1024,K=14336,dtype=bf16,bias=true"]
    assert len({tuple(binaries(candidate, shape)) for shape in shapes}) == 1


@pytest.mark.triton
def test_a_compiler_abort_costs_one_binary_and_the_cache_can_be_moved(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "built"))
    toy, target = gpu_ops.gpu_faulty, hardware.find("H100", [])
    problem = problem_of(toy.spec, "n=1000")
    aborts, refuses, works = [
        Candidate.of("tuned", config)
        for config in ({"fault": "aborts the compiler"}, {"fault": "does not compile"}, {"spins": 0})
    ]
    with ForkServer() as forks, CompilePool(forks, ("gpu_ops",), target) as pool:
        outcomes = {c: pool.failure(OpCase(problem), c) for c in (aborts, refuses, works)}
    assert (outcomes[aborts].failure, outcomes[refuses].failure, outcomes[works]) == ("compile", "compile", None)
    assert "SIGABRT" in outcomes[aborts].reason
    assert "on purpose" in outcomes[refuses].reason

    shutil.move(tmp_path / "built", tmp_path / "moved")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "moved"))
    monkeypatch.setattr(triton, "compile", None)
    [binary] = toy.plan(works, problem, target, toy.inputs(problem, META)).binaries
    assert binary.compile().name == "double_kernel"


@pytest.mark.triton
def test_a_cache_serves_a_process_that_meets_the_kernels_in_another_order():
    program = """if True:
        from tunedb.core import hardware, registry
        from tunedb.runtime.plan import META
        from tunedb.core.shapes import problem_of
        target, entries = hardware.find("H100", []), set()
        for op in map(registry.load, sorted(registry.names())[::STEP]):
            problem = problem_of(op.spec, op.examples[0])
            for candidate in [*{c.backend: c for c in op.candidates(problem, target)}.values()][::STEP]:
                plan = op.plan(candidate, problem, target, op.inputs(problem, META))
                entries |= {binary._index().name for binary in plan.binaries}
        print(*sorted(entries))
    """
    forwards, backwards = (run("-c", program.replace("STEP", step)).stdout.split() for step in ("1", "-1"))
    assert len(forwards) > 20
    assert forwards == backwards
