"""What only a GPU can show."""

import json
import sys
from functools import partial

import gpu_ops
import pytest
import torch
from helpers import query, run, store_for
from linear_cases import SPLIT, TILED, UNSPLIT, assert_right, cases, launch
from triton import knobs

import tunedb
from tunedb.core import registry, settings
from tunedb.core.records import Candidate
from tunedb.core.shapes import problem_of
from tunedb.runtime import devices, triton_adapter
from tunedb.tuner.execute.processes import ForkServer
from tunedb.tuner.execute.worker_client import WorkerClient
from tunedb.tuner.measure.clocks import IDLE_BYTES
from tunedb.tuner.measure.op_case import OpCase
from tunedb.tuner.measure.worker import Worker
from tunedb_kernels import linear
from tunedb_kernels.gemm.linear import op

pytestmark = pytest.mark.gpu
random = partial(torch.randn, device="cuda", dtype=torch.bfloat16)


@pytest.fixture
def serve(db, monkeypatch):
    """Make `candidate` the winner at M=16 and N=48, and the only one that was measured."""
    monkeypatch.setattr(settings, "shipped_databases", list)

    def make_winner(candidate, k=320):
        shape = f"M=16,N=48,K={k},dtype=bf16"
        assert op.accepts(candidate, problem_of(op.spec, shape), devices.target_of(devices.pick("cuda")))
        store_for(op, db, shape, {candidate: 1.0}, "cuda")
        tunedb.configure(db=db)

    return make_winner


def test_the_stable_launch_path_is_right_too(monkeypatch):
    monkeypatch.setattr(triton_adapter, "DIRECT_LAUNCH", set())
    monkeypatch.setattr(triton_adapter, "_binaries", {})
    args = cases(torch.bfloat16, "cuda")["bias"]
    assert_right(launch(SPLIT, args), *args)


def test_no_sampled_candidate_fails_on_odd_sizes_layouts_or_a_long_reduction(db):
    shapes = [
        "M=17,N=1001,K=4100,dtype=fp16,bias=true",
        "M=40,N=512,K=1024,dtype=fp32",
        "M=16,N=512,K=32768,dtype=bf16",
        "M=16,N=512,K=1024,dtype=bf16,layout=w_transposed",
    ]
    report = tunedb.tune("linear", shapes, db=db, quick=True)
    assert query(db, "SELECT backend, config, reason FROM timings WHERE failure NOT NULL") == []
    assert report.timed > 30 * len(shapes)


def test_the_finalists_are_timed_at_the_bottom_of_the_bucket(db):
    tunedb.tune("linear", "M=192,N=512,K=1024,dtype=bf16", db=db, quick=True)
    sql = "SELECT backend, config FROM timings WHERE stage = 'final' AND json_extract(sizes, '$.M') = ? ORDER BY 1, 2"
    assert query(db, sql, 129) == query(db, sql, 192)
    assert query(db, "SELECT reason FROM timings WHERE failure NOT NULL") == []
    assert tunedb.Database(db).lookup("linear", "M=129,N=512,K=1024,dtype=bf16").match == "exact"


def test_more_than_two_billion_elements():
    x, w = random(2**23 + 5, 320), random(272, 320) / 16
    assert_right(launch(TILED, (x, w, None))[-40:], x[-40:], w)
    assert_right(launch(SPLIT, (w[:16], x, None))[:, -40:].contiguous(), w[:16], x[-40:])


def test_broken_kernels_are_each_recorded_and_the_rest_are_tuned(db):
    [result] = tunedb.tune("gpu_faulty", "n=1000", db=db, timeout=3).results
    rows = query(
        db, "SELECT json_extract(config, '$.fault') AS fault, failure, reason FROM timings WHERE failure NOT NULL"
    )
    assert {row["fault"]: row["failure"] for row in rows} == {
        "half": "wrong",
        "past the end": "overrun",
        "does not compile": "compile",
        "aborts the compiler": "compile",
        "illegal address": "crash",
        None: "timeout",
    }
    assert any("illegal memory access" in row["reason"] for row in rows)
    assert result.config == {"spins": 0}


def test_a_host_delay_before_each_launch_does_not_cost_the_best_candidate_its_win(db):
    [result] = tunedb.tune("gpu_delayed", "n=1000", db=db).results
    assert result.config == {"spins": 0, "delay_us": 200}


def test_hundreds_of_failing_candidates_do_not_grow_gpu_memory():
    problem = problem_of(gpu_ops.gpu_failing.spec, "n=4000000")
    candidates = gpu_ops.gpu_failing.backends["tuned"].configs
    with ForkServer() as forks:
        client, reserved = WorkerClient(forks, ("gpu_ops",), "cuda", 60), []
        client.open(OpCase(problem))
        for candidate in candidates:
            assert client.attempt(Worker.screen, candidate, None).failure == "wrong"
            reserved.append(client.ask(gpu_ops.reserved_bytes))
    assert (reserved[-1], client.restarts) == (reserved[2], 0)


def test_the_memory_of_one_problems_graphs_is_not_kept_from_the_next():
    spec = registry.load("softmax").spec
    with ForkServer() as forks:
        client = WorkerClient(forks, (), "cuda", 60)
        for rows in range(1000, 5000, 100):  # no result fits in a block of those before it, and they add up to 7 GiB
            client.open(OpCase(problem_of(spec, f"M={rows},N=32768,dtype=bf16")))
            assert not client.attempt(Worker.screen, Candidate("torch"), None).failure
        client.ask(Worker.close)
        assert client.ask(gpu_ops.reserved_bytes) < IDLE_BYTES + (1 << 30)


def test_views_are_right_after_a_plan_was_cached_for_the_aligned_case(serve):
    serve(TILED)
    for args in cases(torch.bfloat16, "cuda").values():
        assert_right(linear(*args), *args)
        assert_right(linear(*args), *args)
    assert tunedb.stats()["linear"]["exact"] == 1


def test_a_plan_runs_on_the_current_stream(serve):
    serve(SPLIT, k=640)
    x, w, side = random(16, 640), random(48, 640) / 25, torch.cuda.Stream()
    linear(x, w)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(20_000_000)
        x.neg_()  # a launch on any other stream would overtake this
        y = linear(x, w)
    side.synchronize()
    assert_right(y, x, w)


def test_a_miss_during_graph_capture_works(serve, monkeypatch):
    monkeypatch.setattr(triton_adapter, "_binaries", {})  # so the binary is loaded during the capture too
    serve(SPLIT, k=640)
    x, w, graph = random(13, 640), random(48, 640) / 25, torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = linear(x, w)
    x.normal_()
    graph.replay()
    assert_right(y, x, w)
    assert tunedb.stats()["linear"]["bucket"] == 1


def test_a_miss_with_64_mib_free_works(serve, monkeypatch):
    monkeypatch.setattr(triton_adapter, "_binaries", {})
    serve(SPLIT, k=640)
    x, w = random(24, 640), random(48, 640) / 25
    torch.cuda.empty_cache()
    hog = torch.empty(torch.cuda.mem_get_info()[0] - 64 * 2**20, dtype=torch.uint8, device="cuda")
    y = linear(x, w)
    del hog
    torch.cuda.empty_cache()
    assert_right(y, x, w)
    assert tunedb.stats()["linear"]["nearest"] == 1


def test_tensors_on_the_second_gpu_run_there_while_the_first_is_current(serve):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    serve(SPLIT, k=640)
    x, w = random(16, 640, device="cuda:1"), random(48, 640, device="cuda:1") / 25
    y = linear(x, w)
    assert (y.device, torch.cuda.current_device()) == (x.device, 0)
    assert_right(y, x, w)


def test_tensors_on_different_devices_are_named():
    with pytest.raises(tunedb.UsageError, match="on cuda:0, cpu"):
        linear(random(2, 8), random(4, 8).cpu())


def test_no_length_compiles_or_loads_after_warm_up(monkeypatch):
    monkeypatch.setattr(triton_adapter, "_binaries", {})
    report = tunedb.warmup([{"op": "linear", "shape": "M=1..300,N=1280,K=2048,dtype=bf16"}])
    events = []
    monkeypatch.setattr(knobs.compilation, "listener", lambda **_: events.append("compile"))
    monkeypatch.setattr(knobs.runtime, "kernel_load_start_hook", lambda *_: events.append("load"))
    w = random(1280, 2048) / 45
    for m in (1, 15, 16, 17, *range(18, 301, 7)):
        x = random(m, 2048)
        assert_right(linear(x, w), x, w)
    assert (events, tunedb.stats()["linear"]["compiles"], tunedb.stats()["linear"]["benchmarks"]) == ([], 0, 0)
    assert report["binaries"] > 0 or tunedb.stats()["linear"]["nearest"] == 0


def test_a_winner_that_does_not_fit_this_gpu_gives_way_to_the_next_best(serve, db, monkeypatch, caplog):
    serve(TILED)
    store_for(op, db, "M=16,N=48,K=320,dtype=bf16", {TILED: 1.0, UNSPLIT: 2.0}, "cuda")
    load = triton_adapter.Binary.load

    def load_unless_tiled(binary, index):
        if (binary._source.fn.arg_names.index("SWAP"),) not in [k for k, v in binary._source.constants.items() if v]:
            raise triton_adapter.OutOfResources(232448, 101376, "shared memory")
        return load(binary, index)

    monkeypatch.setattr(triton_adapter.Binary, "load", load_unless_tiled)
    x, w = random(16, 320), random(48, 320) / 16
    assert_right(linear(x, w), x, w)
    assert tunedb.stats()["linear"]["exact"] == 1
    assert "trying the next best" in caplog.text


def test_a_recording_holds_the_shapes_captured_in_cuda_graphs(tmp_path):
    program = """if True:
        import torch
        from tunedb_kernels import linear
        x, w = (torch.ones(rows, 256, device="cuda", dtype=torch.bfloat16) for rows in (7, 256))
        x @ w
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = linear(x, w)
        graph.replay()
        assert y.eq(256).all()
    """
    run("-m", "tunedb", "record", "-o", tmp_path / "w.jsonl", "--", sys.executable, "-c", program)
    assert json.loads((tmp_path / "w.jsonl").read_text())["shape"] == {"M": 7, "N": 256, "K": 256, "dtype": "bfloat16"}
