"""The engines' kernels against the ops' references: on the GPU, or else under Triton's interpreter."""

import json

import pytest
import torch
from engine_helpers import ENGINES, ops_of, source_of
from helpers import cli, cli_json, query
from linear_cases import launch
from plain_kernels import DEVICE

from tunedb.core.records import Candidate, Target
from tunedb.core.shapes import problem_of
from tunedb.formats.vllm import BATCHES
from tunedb.tuner.measure.judge import Expectation, widened

pytestmark = [pytest.mark.gpu]
TILE = {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 32, "GROUP_SIZE_M": 1}


@pytest.fixture(params=ENGINES)
def ops(request):
    torch.manual_seed(0)
    return ops_of(request.param)


def failures(op, shape, config=None):
    problem = problem_of(op.spec, shape + ",dtype=float16")
    args = op.inputs(problem, torch.device(DEVICE))
    assert op.problem(args) == problem
    candidate = Candidate.of("triton", config) if config else op.default(problem, Target("H100 SXM"))
    found, right = launch(candidate, args, op), op.reference(*map(widened, args))
    pairs = zip(found, right, strict=True) if isinstance(right, tuple) else [(found, right)]
    return {Expectation(expected, op.tolerance(problem)).compare(y).failure for y, expected in pairs} - {None}


@pytest.mark.interpretable
@pytest.mark.parametrize(("m", "scales"), [(1, None), (21, None), (5, "tensor"), (5, "channel"), (5, "64x64")])
def test_a_mixture_is_as_its_reference(ops, m, scales):
    assert not failures(ops[0], f"M={m},E=8,N=64,K=128,top_k=2,scales={scales}", TILE)


@pytest.mark.interpretable
def test_a_product_is_as_its_reference_unless_a_step_crosses_a_block(ops):
    shape = "M=19,N=160,K=256,scales=64x64"
    assert not failures(ops[1], shape)
    assert not failures(ops[1], shape, TILE)
    assert failures(ops[1], shape, TILE | {"BLOCK_SIZE_K": 128}) == {"wrong"}


def test_a_tuned_file_has_every_batch_and_no_slower_config(db, tmp_path):
    env = {"PYTHONPATH": source_of("vllm").parent}
    shapes = "--shape", "E=8,N=128,K=256,top_k=2", "--shape", "N=256,K=256"
    for _ in range(6):  # on a busy machine, one budget may not reach every batch
        results = cli_json("tune", "--engine", "vllm", *shapes, "--budget", "20s", "--db", db, env=env)["results"]
        if len(results) == 2 * len(BATCHES):
            break
    assert [result["gain"] >= 1 for result in results] == [True] * 2 * len(BATCHES)
    assert not query(db, "SELECT reason FROM timings WHERE failure IN ('wrong', 'error', 'overrun')")
    files = cli("export", tmp_path / "out", "--format", "vllm", "--db", db).stdout.splitlines()
    assert [[*map(int, json.loads((tmp_path / file).read_text()))] for file in files] == [BATCHES] * 2
