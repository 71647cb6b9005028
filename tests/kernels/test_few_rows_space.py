"""Which configs of the product for few rows a layer may get."""

import pytest

from tunedb.core import hardware, registry
from tunedb.core.shapes import problem_of

H100 = hardware.find("H100", [])
KNOBS = "BLOCK_N", "BLOCK_K", "num_warps"


def configs(shape, target=H100):
    op = registry.load("linear")
    found = op.candidates(problem_of(op.spec, f"{shape},dtype=bf16"), target)
    return {tuple(c.config[knob] for knob in KNOBS) for c in found if c.backend == "gluon_few_rows"}


@pytest.mark.parametrize("shape", ["M=17,N=4096,K=4096", "M=1,N=4104,K=4096", "M=1,N=4096,K=4112"])
def test_there_is_none_for_more_rows_or_for_sizes_that_its_tiles_do_not_divide(shape):
    assert not configs(shape)


def test_there_is_none_before_hopper():
    assert not configs("M=1,N=4096,K=4096", hardware.find("A100", []))


@pytest.mark.parametrize(
    ("config", "even", "uneven"),
    [
        ((32, 2048, 16), "N=4096,K=14336", "N=3840,K=15360"),
        ((32, 2048, 16), "N=4096,K=14336", "N=5120,K=14336"),
        ((32, 1024, 8), "N=4096,K=4096", "N=2048,K=4096"),
        ((16, 1024, 8), "N=4096,K=4096", "N=4544,K=4096"),
    ],
    ids=["a ragged step", "a second wave", "idle SMs", "a thin wave"],
)
def test_one_that_would_leave_the_memory_idle_is_not_offered(config, even, uneven):
    assert config in configs(f"M=1,{even}") - configs(f"M=1,{uneven}")
