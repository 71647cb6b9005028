"""Compiling for GPUs that are not here."""

import re
import shutil

import gpu_ops
import pytest
import torch
import triton
from helpers import run
from plain_kernels import scale

from tunedb import hardware, registry
from tunedb.records import Candidate
from tunedb.runtime import triton_adapter
from tunedb.shapes import problem_of
from tunedb.tuner.compiler import CompilePool
from tunedb.tuner.live.forks import compile_all
from tunedb.tuner.processes import Nursery
from tunedb_kernels.gemm.linear import op

pytestmark = pytest.mark.triton
META = torch.device("meta")


def test_forks_of_a_program_compile_its_kernels_and_report_those_that_fail(tmp_path, monkeypatch):
    def binary(block):
        return triton_adapter.specialise(scale, "sm_90", (torch.ones(8), torch.ones(8), 8), {"BLOCK": block})[0]

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    binary(16).compile()
    outcomes = compile_all(map(binary, (16, 24, 32, 64, 64)))
    assert "power of 2" in outcomes.pop(binary(24)).reason
    assert outcomes == {binary(32): None, binary(64): None}
    assert binary(64).is_compiled()


def binaries(candidate, shape, gpu="H100"):
    problem = problem_of(op.spec, shape)
    return op.plan(candidate, problem, hardware.find(gpu, []), op.inputs(problem, META))._binaries()


def largest(backend, shape, gpu):
    def staged(candidate):
        config = candidate.config
        return (config["BLOCK_M"] + config["BLOCK_N"]) * config["BLOCK_K"] * config["num_stages"], config.get("SPLIT_K")

    legal = op.candidates(problem_of(op.spec, shape), hardware.find(gpu, []))
    return max((c for c in legal if c.backend == backend), key=staged)


@pytest.mark.parametrize("gpu", ["A100", "L4", "H100", "B200", "MI300X"])
@pytest.mark.parametrize("backend", ["triton", "triton_split_k"])
@pytest.mark.parametrize("shape", ["M=64,N=4096,K=4096,dtype=bf16", "M=17,N=1001,K=4100,dtype=fp32,bias=true"])
def test_the_largest_legal_config_compiles_and_fits_in_shared_memory(gpu, backend, shape):
    needs = [binary.compile().metadata.shared for binary in binaries(largest(backend, shape, gpu), shape, gpu)]
    assert 0 < max(needs) <= hardware.find(gpu, []).shared_memory


OTHERS = [
    ("gated_linear", "M=256,N=4096,K=4096,dtype=bf16,activation=gelu", "triton_tma"),
    ("matmul", "batch=2,M=16,N=4096,K=4096,a=bf16,b=float8_e4m3fn,layout=nt", "triton_split_k"),
    ("matmul", "batch=1,M=256,N=4096,K=4096,a=bf16,b=bf16,layout=tn", "triton_tma"),
    ("quant_linear", "M=256,N=4096,K=4096,dtype=bf16,weights=int8", "triton_tma"),
    ("quant_linear", "M=64,N=4096,K=4096,dtype=bf16,weights=int4_g64", "triton_int4"),
    ("moe", "M=256,E=8,N=512,K=512,top_k=2,dtype=fp16", "triton_tma"),
    ("attention", "B=1,Hq=8,Hkv=2,L=512,S=512,D=80,dtype=fp16,mask=causal", "gluon"),
    ("decode_attention", "B=1,Hq=8,Hkv=2,S=4096,D=128,dtype=bf16,page=16", "triton"),
    ("rotary", "M=1,Hq=32,Hkv=8,D=80,dtype=bf16", "triton"),
    ("softmax", "M=8,N=131072,dtype=bf16", "triton_split"),
]


@pytest.mark.parametrize("gpu", ["A100", "H100", "B200", "MI300X"])
@pytest.mark.parametrize(("name", "shape", "backend"), OTHERS)
def test_the_other_ops_compile_and_leave_no_product_reading_registers_in_flight(gpu, name, shape, backend):
    other, target = registry.load(name), hardware.find(gpu, [])
    problem = problem_of(other.spec, shape)
    legal = other.candidates(problem, target)
    candidate = next(c for wanted in (backend, "triton") for c in legal if c.backend == wanted)
    for binary in other.plan(candidate, problem, target, other.inputs(problem, META))._binaries():
        compiled = binary.compile()
        assert compiled.metadata.shared <= target.shared_memory
        # Where the left operand is in registers. Gluon's kernels do their own waiting.
        if re.search(r"warp_group_dot .*: tensor<", compiled.asm["ttgir"]) and candidate.backend != "gluon":
            assert set(re.findall(r"warp_group_dot_wait .*pendings = (\d+)", compiled.asm["ttgir"])) == {"0"}


def test_linear_has_hundreds_of_candidates():
    assert len(op.candidates(problem_of(op.spec, "M=16,N=4096,K=4096,dtype=bf16"), hardware.find("H100", []))) >= 200


@pytest.mark.parametrize("backend", ["triton", "triton_split_k"])
def test_one_binary_serves_every_row_count_and_weight_with_or_without_bias(backend):
    candidate = largest(backend, "M=16,N=4096,K=4096,dtype=bf16", "H100")
    shapes = [f"M={m},N=4096,K=4096,dtype=bf16" for m in (1, 15, 16, 17)] + ["M=1,N=1024,K=14336,dtype=bf16,bias=true"]
    assert len({tuple(binaries(candidate, shape)) for shape in shapes}) == 1


def test_a_compiler_abort_costs_one_binary_and_the_cache_can_be_moved(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "built"))
    toy, target = gpu_ops.gpu_faulty, hardware.find("H100", [])
    problem = problem_of(toy.spec, "n=1000")
    aborts, refuses, works = [
        Candidate.of("tuned", config)
        for config in ({"fault": "aborts the compiler"}, {"fault": "does not compile"}, {"spins": 0})
    ]
    with Nursery() as nursery, CompilePool(nursery, ("gpu_ops",), target) as pool:
        outcomes = {c: job.result() for c, [job] in pool.submit(problem, [aborts, refuses, works]).items()}
    assert (outcomes[aborts].failure, outcomes[refuses].failure, outcomes[works]) == ("compile", "compile", None)
    assert "SIGABRT" in outcomes[aborts].reason
    assert "on purpose" in outcomes[refuses].reason

    shutil.move(tmp_path / "built", tmp_path / "moved")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "moved"))
    monkeypatch.setattr(triton, "compile", None)
    [binary] = toy.plan(works, problem, target, toy.inputs(problem, META))._binaries()
    assert binary.compile().name == "double_kernel"


def test_a_cache_serves_a_process_that_meets_the_kernels_in_another_order():
    program = """if True:
        from tunedb import hardware, registry
        from tunedb.runtime.plan import META
        from tunedb.shapes import problem_of
        target, entries = hardware.find("H100", []), set()
        for op in map(registry.load, sorted(registry.names())[::STEP]):
            problem = problem_of(op.spec, op.examples[0])
            for candidate in [*{c.backend: c for c in op.candidates(problem, target)}.values()][::STEP]:
                plan = op.plan(candidate, problem, target, op.inputs(problem, META))
                entries |= {binary._index().name for binary in plan._binaries()}
        print(*sorted(entries))
    """
    forwards, backwards = (run("-c", program.replace("STEP", step)).stdout.split() for step in ("1", "-1"))
    assert len(forwards) > 20
    assert forwards == backwards
