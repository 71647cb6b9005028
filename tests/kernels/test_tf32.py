"""TF32 is a trait of the products in float32."""

from functools import partial

import pytest
import torch
import truths
from helpers import query, served, store_for

import tunedb
from tunedb.core import registry
from tunedb.core.records import Candidate
from tunedb.core.shapes import problem_of
from tunedb.runtime import devices, tf32
from tunedb.runtime.plan import META
from tunedb.tuner.measure.op_case import OpCase
from tunedb_kernels import linear

SHAPES = {
    "linear": "M=200,N=256,K=512,dtype=fp32,bias=true,activation=relu",
    "gated_linear": "M=200,N=256,K=512,dtype=fp32,activation=silu",
    "matmul": "batch=1,M=200,N=256,K=512,a=fp32,b=fp32",
    "quant_linear": "M=200,N=256,K=512,dtype=fp32,weights=int4_g128",
    "quant_gated_linear": "M=200,N=256,K=512,dtype=fp32,weights=int4_g128",
    "moe": "M=200,E=4,N=128,K=256,top_k=2,dtype=fp32",
    "quant_moe": "M=200,E=4,N=128,K=256,top_k=2,dtype=fp32,weights=int8",
}
WAYS = {
    "allow_tf32": lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
    "matmul_precision": lambda: torch.set_float32_matmul_precision("high"),
    "fp32_precision": lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
    "every_backend": lambda: setattr(torch.backends, "fp32_precision", "tf32"),
}
BLOCKED = Candidate.of("torch_blocked", {"BLOCK_N": 256, "swap": False, "upcast": False})


@pytest.fixture(autouse=True)
def restored():
    yield
    tf32.set_for(problem_of(registry.spec("softmax"), "M=1,N=1,dtype=fp32"))  # which ends a case's setting
    torch.set_float32_matmul_precision("highest")
    for scope in (torch.backends, torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):
        scope.fp32_precision = "none"


@pytest.mark.parametrize("way", WAYS)
def test_each_way_to_turn_it_on_makes_another_problem_of_float32_alone(way):
    def traits(dtype):
        found = []
        for name, shape in SHAPES.items():
            op = registry.load(name)
            problem = op.problem(op.inputs(problem_of(op.spec, shape.replace("fp32", dtype)), META))
            found.append(dict(problem.traits).get("tf32"))
        return set(found)

    assert traits("fp32") == {None}  # as rows that were stored without the trait
    WAYS[way]()
    assert (traits("fp32"), traits("bf16")) == ({True}, {None})


def test_a_warm_call_follows_the_setting_there_and_back(db):
    op, shape = registry.load("linear"), "M=4,N=8,K=16,dtype=fp32"
    store_for(op, db, shape, {BLOCKED: 1, Candidate("torch"): 2})
    tunedb.configure(db=db, on_miss="error")
    x, w = torch.randn(4, 16), torch.randn(8, 16)
    calls = [linear, torch.ops.tunedb.linear] * 4
    for _ in range(2):
        torch.backends.cuda.matmul.allow_tf32 = False
        for call in calls:
            truths.assert_close(call(x, w), truths.linear(x, w), torch.float32)
        torch.backends.cuda.matmul.allow_tf32 = True
        for call in calls:
            with pytest.raises(tunedb.MissError, match="dtype=float32,tf32=true"):
                call(x, w)
    assert served("linear") == {"exact": 1}


def test_a_worker_has_the_setting_that_its_problem_names_and_then_its_own_again():
    def opened(name, shape):
        OpCase(problem_of(registry.load(name).spec, shape)).open(torch.device("cpu"))
        return torch.backends.cuda.matmul.allow_tf32

    for own in (False, True):
        torch.backends.cuda.matmul.allow_tf32 = own
        assert opened("linear", "M=64,N=256,K=256,dtype=fp32,tf32=true")
        assert not opened("linear", "M=64,N=256,K=256,dtype=fp32")
        assert opened("softmax", "M=64,N=1024,dtype=fp32") == own


def test_a_program_with_tf32_tunes_and_is_served_rows_of_its_own(db, device):
    shape = "M=64,N=256,K=256,dtype=fp32"
    tunedb.tune("linear", f"{shape},tf32=true", db=db, device=device, quick=True)
    assert query(db, "SELECT backend, reason FROM timings WHERE failure NOT IN ('resources')") == []
    tunedb.configure(db=db)
    x, w = torch.randn(64, 256, device=device), torch.randn(256, 256, device=device)
    linear(x, w)
    assert served("linear") == {"default": 1}
    torch.backends.cuda.matmul.allow_tf32 = True
    linear(x, w)
    assert served("linear") == {"default": 1, "exact": 1}


@pytest.mark.gpu
@pytest.mark.parametrize("name", SHAPES)
def test_the_stock_result_in_tf32_is_coarser_and_passes_the_check(name):
    op, errors = registry.load(name), []
    for shape in (SHAPES[name] + ",tf32=true", SHAPES[name]):
        case = OpCase(problem_of(op.spec, shape))
        harness = case.open(device := torch.device("cuda", 0))
        outcome = harness.judge.check(partial(harness.launched, op.default(case.problem, devices.target_of(device))))
        assert not outcome.failure, outcome.reason
        errors.append(outcome.error)
    assert errors[0] > 20 * errors[1]
