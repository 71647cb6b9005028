"""A Helion kernel as a back end. Its generated kernels compile with no GPU, and run under Triton's interpreter."""

from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from importlib.util import find_spec

import pytest
import torch
from helpers import H100, TESTS, query, store
from torch.testing._internal.distributed.fake_pg import FakeStore

import tunedb
from tunedb.core import registry
from tunedb.core.records import Candidate
from tunedb.core.shapes import problem_of
from tunedb.runtime import devices, fingerprint
from tunedb.runtime.codegen import bind
from tunedb.runtime.plan import Allocate, Launch, trace
from tunedb.tuner.measure.op_case import OpCase

pytestmark = pytest.mark.skipif(not find_spec("helion"), reason="needs Helion")

SHAPE = "rows=300,columns=2048,dtype=bfloat16"
CHUNKED = Candidate.of("helion", {"ROWS": 2, "CHUNK": 1024, "num_warps": 4})


@pytest.fixture
def example():
    registry.import_ops(str(TESTS.parent / "examples/helion_softmax.py"))
    return registry.load("helion_softmax")


@pytest.fixture
def kernels():
    return import_module("helion_ops")


def planned(kernel, config, *args):
    target = H100 if args[0].is_meta else devices.target_of(args[0].device)
    return trace(lambda plan, config, *given: plan.helion(kernel, config, *given), config, None, target, args, False)


def test_the_example_is_one_allocation_and_one_launch_that_compiles_ahead(example):
    def plan_of(rows):
        case = OpCase(problem_of(example.spec, f"rows={rows},columns=2048,dtype=bfloat16"))
        return example.plan(CHUNKED, case.problem, H100, case.stand_ins)

    plan = plan_of(300)
    assert [*map(type, plan.steps)] == [Allocate, Launch]
    assert plan.steps[1].grid == (150, 1, 1)
    assert plan_of(300_002).binaries == plan.binaries
    assert plan.binaries[0].compile().metadata.num_warps == 4


def test_a_fingerprint_covers_the_kernel_and_helions_version_but_not_its_code(example, monkeypatch):
    source = example.backends["helion"].source
    assert source.mentions("amax")
    assert source.mentions("static_shapes")
    assert not source.mentions("CompileEnvironment")
    before = source.fingerprint
    monkeypatch.setattr(fingerprint, "installed", lambda package: "99.0")
    assert fingerprint.BackendSource(example.backends["helion"].build).fingerprint != before


def test_work_outside_the_loops_and_a_plain_function_are_refused(kernels):
    x = torch.ones(4, 8)
    with pytest.raises(tunedb.UsageError, match=r"shifted runs aten\.add outside its loops"):
        planned(kernels.shifted, {"block_sizes": [4, 8]}, x)
    with pytest.raises(tunedb.UsageError, match=r"takes a function under @helion\.kernel"):
        planned(torch.relu, {}, x)


def test_a_persistent_kernel_has_a_program_for_each_of_the_targets_sms_in_a_distributed_job_too(kernels):
    a, config = torch.empty(512, 512, device="meta"), {"block_sizes": [64, 64, 32], "pid_type": "persistent_blocked"}
    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        assert planned(kernels.product, config, a, a).steps[-1].grid == (132, 1, 1)
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.gpu
def test_a_persistent_kernel_with_tensor_descriptors_runs_in_another_thread(kernels):
    a, b = (torch.randn(shape, dtype=torch.float16, device="cuda") for shape in ((200, 256), (256, 320)))
    config = {"block_sizes": [64, 64, 32], "pid_type": "persistent_interleaved", "indexing": "tensor_descriptor"}
    run = bind(planned(kernels.product, config, a, b), a.device)
    with ThreadPoolExecutor(1) as thread:
        torch.testing.assert_close(thread.submit(run, a, b).result(), a @ b, atol=0.05, rtol=0.01)


@pytest.mark.gpu
@pytest.mark.interpretable
def test_what_the_host_fills_copies_and_views_is_done_in_every_call(kernels):
    device = devices.pick(None)
    x = torch.randn(3, 7, 10, device=device)
    run = bind(planned(kernels.sums_and_doubles, {"block_sizes": [4, 8]}, x), device)
    for given in (x, -x):
        sums, doubles = run(given)
        torch.testing.assert_close(sums, 5 + given.sum((0, 1)))
        assert torch.equal(doubles, 2 * given)


@pytest.mark.gpu
def test_the_example_is_tuned_and_then_serves_a_bucket_with_no_compile(example, db):
    tunedb.tune("helion_softmax", SHAPE, db=db)
    rows = query(db, "SELECT * FROM timings WHERE backend = 'helion'")
    assert len({row["config"] for row in rows}) == 18
    assert {row["reason"] for row in rows if row["failure"]} == set()
    assert all(row["registers"] > 0 for row in rows)

    db = db.with_name("chosen.db")
    target = devices.target_of(devices.pick("cuda"))
    store(db, SHAPE, {CHUNKED: 2.0}, spec=example.spec, target=target, sources={"helion": example.source("helion")})
    tunedb.configure(db=db)
    tunedb.warmup([{"op": "helion_softmax", "shape": "rows=257..512,columns=2048,dtype=bfloat16"}])
    for count in (300, 257, 400, 512):
        x = torch.randn(count, 2048, dtype=torch.bfloat16, device="cuda")
        torch.testing.assert_close(example(x), x.softmax(1))
    counts = tunedb.stats()["helion_softmax"]
    assert (counts["compiles"], counts["default"]) == (0, 0)
