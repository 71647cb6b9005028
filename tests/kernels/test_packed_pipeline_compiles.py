"""What the assembler makes of Hopper's pipeline for packed weights. It needs no GPU."""

import pytest

from tunedb.core import hardware, registry
from tunedb.core.shapes import problem_of
from tunedb.runtime.plan import META

SLOW = pytest.mark.release


@pytest.mark.triton
@pytest.mark.parametrize(
    ("name", "shape", "backend"),
    [
        ("quant_linear", "M=64,N=4096,K=4096,dtype=bf16,weights=int4_g128", "gluon_stream_k"),
        pytest.param("quant_linear", "M=4096,N=4096,K=4096,dtype=fp16,weights=int4_g32", "gluon_stream_k", marks=SLOW),
        pytest.param("quant_gated_linear", "M=512,N=14336,K=4096,dtype=bf16,weights=fp8", "gluon_stream_k", marks=SLOW),
        pytest.param("quant_moe", "M=4096,E=8,N=512,K=512,top_k=2,dtype=bf16,weights=int4_g128", "gluon", marks=SLOW),
    ],
)
def test_it_fits_and_the_assembler_does_not_make_each_matrix_instruction_wait(name, shape, backend):
    op, target = registry.load(name), hardware.find("H100", [])
    problem = problem_of(op.spec, shape)
    candidate = next(each for each in op.candidates(problem, target) if each.backend == backend)
    compiled = [binary.compile() for binary in op.plan(candidate, problem, target, op.inputs(problem, META)).binaries]
    products = [kernel for kernel in compiled if kernel.name.startswith("multiply_")]
    assert products
    for kernel in products:
        assert kernel.metadata.shared <= target.shared_memory
        assert 0 < kernel.asm["sass"].count("WARPGROUP.DEPBAR") <= kernel.asm["sass"].count("HGMMA") // 4
