"""Every valid call of every op has a default on every known GPU, which fits there and is not far behind stock."""

import re
from functools import cache
from random import Random

import pytest
import torch

from tunedb import UsageError
from tunedb.core import hardware, registry
from tunedb.core.shapes import problem_of
from tunedb.lookup.catalog import Catalog
from tunedb.runtime.plan import META

OPS = sorted(name for name, module in registry.announced().items() if "tunedb_kernels" in str(module))
GPUS = [*{(target.arch, target.shared_memory): target for target in reversed(hardware.KNOWN)}.values()]
T4, MI300X = hardware.find("T4", []), hardware.find("MI300X", [])
WIDTHS = [8, 72, 128, 331, 768, 2048, 2880, 4096, 14336]
MATRIX_INSTRUCTION = re.compile(r"mma\.sync|wgmma\.mma_async|tcgen05\.mma|v_mfma")
each_gpu = pytest.mark.parametrize("target", GPUS, ids=lambda target: target.gpu)


def length(rng, most):
    """Small ones as often as large ones, and often just past a power of two."""
    power = 1 << rng.randrange(most.bit_length())
    return rng.choice([power, power + 1, rng.randint(1, power)])


def random_shape(rng, op):
    kv_heads = rng.choice([1, 2, 8, 32])
    values = {
        **{name: rng.choice([*values]) for name, values in op.traits.items() if values},
        **{name: length(rng, 1 << 17) for name in ("M", "L", "S")},
        **{name: rng.choice(WIDTHS) for name in ("N", "K")},
        "B": length(rng, 256),
        "batch": length(rng, 64),
        "Hkv": kv_heads,
        "Hq": kv_heads * rng.choice([1, 1, 4, 7, 16, 64]),
        "D": rng.choice([8, 32, 64, 80, 128, 128, 192, 256]),
        "page": rng.choice([0, 0, 1, 16, 256]),
        "E": rng.choice([1, 8, 60, 128, 1024]),
        "top_k": rng.choice([1, 2, 8]),
        "tf32": False,
    }
    if values.get("mask") != "window":
        values["window"] = 0
    return {name: values[name] for name in (*op.sizes, *op.traits)}


@cache
def calls(name, count):
    """Seeded problems, each with arguments that the op takes."""
    op, rng, found = registry.load(name), Random(name), []
    while len(found) < count:
        try:
            args = op.inputs(problem_of(op.spec, random_shape(rng, op)), META)
            found.append((op.problem(args), args))
        except UsageError:  # traits that do not go together
            continue
    return found


def default_of(problem, target):
    """What a call gets where nothing is tuned."""
    return next(Catalog([]).offers(problem, target)).candidate


def test_the_known_gpus_reach_from_a_t4_to_an_mi300x():
    wanted = {"sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120", "gfx90a", "gfx942"}
    assert wanted <= {target.arch for target in GPUS}
    assert len(OPS) == 19


@pytest.mark.parametrize("name", OPS)
def test_every_valid_call_has_a_legal_default_that_can_be_planned(name):
    op = registry.load(name)
    for number, (problem, args) in enumerate(calls(name, 60)):
        for target in GPUS:
            default = default_of(problem, target)
            assert default == op.default(problem, target)
            assert op.accepts(default, problem, target), (problem, target.gpu)
        for target in (MI300X, GPUS[number % len(GPUS)]):  # the first has the least shared memory
            assert op.plan(default_of(problem, target), problem, target, args).steps


@pytest.mark.parametrize("name", OPS)
def test_on_a_t4_no_product_of_ours_is_the_default(name):
    op = registry.load(name)
    for problem, _ in calls(name, 60):
        assert op.spec.is_vendor(default_of(problem, T4)) or name in ("rotary_append", "rotary_paged"), problem


@pytest.mark.parametrize("name", ["moe", "quant_moe", "varlen_attention", "decode_attention"])
def test_with_a_matrix_unit_a_16_bit_call_never_falls_to_the_slow_stock_way(name):
    for problem, _ in calls(name, 300):
        if problem["dtype"] != "float32" and not problem.shape.get("fp8_cache"):
            backends = {target.gpu: default_of(problem, target).backend for target in GPUS if target != T4}
            assert all(backend.startswith(("triton", "gluon")) for backend in backends.values()), (problem, backends)


def test_attention_keeps_to_pytorch_in_float32_and_on_amd_and_still_has_kernels_to_tune():
    op = registry.load("attention")
    for problem, _ in calls("attention", 60):
        for target in GPUS:
            if problem["dtype"] == "float32" or target.arch.startswith("gfx"):
                assert op.spec.is_vendor(default_of(problem, target)), (problem, target.gpu)
            assert any(candidate.backend == "triton" for candidate in op.candidates(problem, target))


@pytest.mark.parametrize(
    ("layout", "rows", "backend"), [("nt", 512, "cublaslt"), ("nt", 4, "triton"), ("nn", 512, "triton")]
)
def test_two_int8_matrices_are_not_multiplied_in_float64(layout, rows, backend):
    shape = f"batch=1,M={rows},N=4096,K=4096,a=int8,b=int8,layout={layout}"
    problem = problem_of(registry.load("matmul").spec, shape)
    assert default_of(problem, hardware.find("L4", [])).backend == backend


@pytest.mark.parametrize("shape", [(2, 1, 8, 1), (8, 1), (1,), ()])
def test_a_mask_that_repeats_along_the_keys_never_reaches_pytorchs_kernels_as_it_is(shape):
    op, q = registry.load("attention"), torch.empty(2, 4, 8, 64, dtype=torch.bfloat16, device=META)
    mask = torch.empty(shape, dtype=torch.bool, device=META)
    for given in (mask, mask.expand(2, 1, 8, 8)):
        problem = op.problem((q, q, q, given, False, None, False, False))
        assert {candidate.backend for candidate in op.candidates(problem, hardware.find("H100", []))} == {"triton"}


def test_an_additive_mask_reaches_pytorchs_kernels_only_where_it_is_kept_from_overflowing():
    op = registry.load("attention")
    problem = problem_of(op.spec, "B=2,Hq=8,Hkv=8,L=64,S=64,D=64,dtype=bf16,mask=additive")
    for target in GPUS:
        assert {candidate.backend for candidate in op.candidates(problem, target)} - {"gluon"} == {"torch", "triton"}


def assert_default_fits(problem, args, target):
    op = registry.load(problem.op)
    default = default_of(problem, target)
    compiled = [binary.compile() for binary in op.plan(default, problem, target, args).binaries]
    for kernel in compiled:
        assert kernel.metadata.shared <= target.shared_memory, (problem, default)
        if "tt.dot" in kernel.asm["ttir"] and "float32" not in problem.shape.values():
            assert MATRIX_INSTRUCTION.search(kernel.asm.get("ptx") or kernel.asm["amdgcn"]), (problem, default)
    return compiled


@pytest.mark.triton
@pytest.mark.parametrize(
    ("gpu", "name", "shape"),
    [
        ("L4", "quant_moe", "M=4096,E=128,N=768,K=2048,top_k=8,dtype=bf16,weights=int8_g32"),
        ("A10", "attention", "B=4,Hq=32,Hkv=8,L=512,S=512,D=128,dtype=bf16,mask=additive"),
        ("MI300X", "decode_attention", "B=4,Hq=32,Hkv=8,S=4096,D=128,dtype=bf16"),
    ],
)
def test_a_default_compiles_within_shared_memory(gpu, name, shape):
    op = registry.load(name)
    problem = problem_of(op.spec, shape)
    assert assert_default_fits(problem, op.inputs(problem, META), hardware.find(gpu, []))


@pytest.mark.release
@each_gpu
@pytest.mark.parametrize("name", OPS)
def test_a_sample_of_the_defaults_compiles_within_shared_memory(name, target):
    for problem, args in Random(target.gpu).sample(calls(name, 60), 4):
        assert_default_fits(problem, args, target)
