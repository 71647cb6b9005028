"""Every call is counted once: under threads, with gradients, compiled, and at each replay of a graph."""

import gc
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import toy_ops
import triton
from dropin_helpers import marks, preferring
from helpers import store_for
from plain_kernels import configs, scale, vectors

import tunedb
from tunedb.core.records import Candidate
from tunedb.runtime import devices, graphs, serving
from tunedb.workloads import tally
from tunedb_kernels import accelerate, linear, rms_norm


def calls(op="limited"):
    return sum(tunedb.stats(calls=True).get(op, {}).get(match, 0) for match in tally.MATCHES)


def as_a_kernel_test(test):
    for mark in marks:
        test = mark(test)
    return test


def test_a_thousand_calls_are_one_signature_and_a_thousand_calls(db):
    store_for(toy_ops.limited, db, "n=8", {Candidate.of("tuned", {"ms": 0.01}): 1}, torch="1.0.0")
    tunedb.configure(db=db, on_miss="default")
    for n, times in ((8, 1000), (6, 20), (300, 3)):
        for _ in range(times):
            toy_ops.limited(torch.ones(n))
    none = dict.fromkeys(tally.COUNTERS, 0)
    assert tunedb.stats() == {"limited": none | {"exact": 1, "bucket": 1, "default": 1, "stale": 2}}
    assert tunedb.stats(calls=True) == {"limited": none | {"exact": 1000, "bucket": 20, "default": 3, "stale": 1020}}


def test_the_count_is_exact_while_threads_call_read_and_reconfigure():
    x, w, done, seen = torch.ones(2, 8), torch.ones(4, 8), threading.Event(), []

    def read():
        while not done.is_set():
            seen.append(calls("linear"))
            if len(seen) % 200 == 0:
                tunedb.configure()

    def call(route):
        for _ in range(4000):
            route(x, w)

    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(7) as pool:
            reader = pool.submit(read)
            try:
                [*pool.map(call, [linear, torch.ops.tunedb.linear] * 3)]
            finally:
                done.set()
            reader.result()
    finally:
        sys.setswitchinterval(before)
    assert calls("linear") == 24_000
    assert seen == sorted(seen)


def test_calls_count_where_the_reference_runs_in_place_of_the_plan():
    layer = torch.nn.Linear(8, 8)
    accelerate(layer, warmup=False)
    for _ in range(10):
        linear(torch.ones(3, 8), layer.weight).sum().backward()
    assert calls("linear") == 10
    with torch.no_grad():
        for _ in range(10):
            layer(torch.ones(2, 8))
    assert calls("linear") == 20


def test_a_dropped_plan_keeps_its_calls_and_frees_its_tally(monkeypatch):
    monkeypatch.setattr(serving, "MAX_PLANS", 4)
    toy_ops.limited(torch.ones(1))
    first = weakref.ref(next(iter(tally._unsettled)).calls.copy().popitem()[0].problem)
    for n in range(2, 101):
        toy_ops.limited(torch.ones(n))
    gc.collect()
    assert first() is None
    assert calls() == 100


@pytest.mark.torch
def test_each_run_of_a_compiled_function_counts_and_tracing_does_not():
    compiled = torch.compile(lambda x: toy_ops.limited(toy_ops.limited(x) + 1), backend="aot_eager", fullgraph=True)
    for _ in range(7):
        compiled(torch.ones(4))
    assert calls() == 14


@as_a_kernel_test
def test_each_launch_of_a_patched_kernel_counts_and_a_warmup_does_not():
    grid, do_bench = preferring()
    with tunedb.patch_triton():
        kernel = triton.autotune(configs(16, 32), ["n"], do_bench=do_bench)(scale)
    x, y = vectors(50)
    for _ in range(6):
        kernel[grid](x, y, 50)
    kernel.run(x, y, 50, grid=grid, warmup=True)
    [counts] = tunedb.stats(calls=True).values()
    assert counts["exact"] == 6
    kernel.cache.update(dict.fromkeys(kernel.cache, kernel.configs[0]))  # the program's own choice
    for _ in range(3):
        kernel[grid](x, y, 50)
    [counts] = tunedb.stats(calls=True).values()
    assert (counts["exact"], counts["default"]) == (6, 3)


@pytest.fixture
def graph_class(monkeypatch):
    """A graph for a machine that has none. It captures on one thread, and runs nothing."""
    local = threading.local()
    monkeypatch.setattr(devices, "is_capturing", lambda: getattr(local, "is_capturing", False))

    class Graph:
        def capture_begin(self):
            local.is_capturing = True

        def capture_end(self, error=None):
            local.is_capturing = False
            if error:
                raise error

        def replay(self):
            pass

    graphs.watch(Graph)
    return Graph


def test_a_capture_holds_its_own_calls_and_not_those_of_other_threads(graph_class):
    def capture(times, meanwhile=None):
        (graph := graph_class()).capture_begin()
        with ThreadPoolExecutor(1) as pool:
            other = pool.submit(meanwhile).result() if meanwhile else None
            pool.submit(toy_ops.limited, torch.ones(4)).result()
        for _ in range(times):
            toy_ops.limited(torch.ones(4))
        graph.capture_end()
        return graph, other

    three, (five, _) = capture(3, lambda: capture(5))
    assert calls() == 2
    tunedb.configure()  # a graph outlives the plans that it captured
    for graph in (three, three, five):
        graph.replay()
    assert calls() == 2 + 3 + 3 + 5


def test_a_failed_capture_ends_and_a_new_one_replaces_the_old(graph_class):
    (graph := graph_class()).capture_begin()
    toy_ops.limited(torch.ones(4))
    with pytest.raises(RuntimeError, match="spoilt"):
        graph.capture_end(RuntimeError("spoilt"))
    assert not tally._captures
    graph.capture_begin()
    graph.capture_end()
    graph.replay()
    assert calls() == 0


def operands():
    return (torch.ones(rows, 256, device="cuda", dtype=torch.bfloat16) for rows in (16, 256))


@pytest.mark.gpu
def test_each_replay_of_a_cuda_graph_counts_beside_another_threads_calls():
    x, w = operands()
    grid, _ = preferring()
    kernel, (a, b) = tunedb.autotune(configs(16, 32), ["n"])(scale), vectors(50)

    def step():
        kernel[grid](a, b, 50)
        return rms_norm(linear(linear(x, w), w), w[0], 1e-6)

    step()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(linear, x, w).result()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
            step()
            pool.submit(linear, x, w).result()
            with torch.cuda.stream(side := torch.cuda.Stream()):
                side.wait_stream(torch.cuda.graph.default_capture_stream)
                linear(x, w)
            torch.cuda.current_stream().wait_stream(side)
    assert (calls("linear"), calls("rms_norm")) == (4, 1)
    for _ in range(100):
        graph.replay()
    [launched] = (op for op in tunedb.stats() if op.startswith("scale"))
    assert (calls("linear"), calls("rms_norm"), calls(launched)) == (304, 101, 101)


@pytest.mark.gpu
def test_a_backward_pass_that_is_captured_on_autograds_thread_counts():
    from tunedb_kernels import softmax

    x = torch.randn(8, 512, device="cuda", requires_grad=True)
    graphed = torch.cuda.make_graphed_callables(lambda x: softmax(x) * 2, (x,))
    tally.reset()
    for _ in range(5):
        graphed(x).square().sum().backward()
    eager = calls("softmax"), calls("softmax_backward")
    tally.reset()
    for _ in range(5):
        (softmax(x) * 2).square().sum().backward()
    assert eager == (calls("softmax"), calls("softmax_backward"))
    assert eager[0] == 5


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_each_run_under_inductor_counts_with_and_without_its_graph_trees(mode):
    x, w = operands()
    torch.compiler.reset()
    compiled = torch.compile(lambda x: linear(linear(x, w), w), mode=mode, fullgraph=True)
    for _ in range(20):
        compiled(x)
    assert calls("linear") == 40


@pytest.mark.gpu
def test_generate_counts_the_steps_that_it_replays():
    from tiny_models import build, prompts

    model = build("qwen3", "cuda", torch.bfloat16, max_position_embeddings=16)
    assert accelerate(model, warmup=False, graphs=True, max_batch=1, max_context=16).graph_bytes
    tally.reset()
    model.generate(**prompts("cuda")[0], max_new_tokens=6, do_sample=False)
    assert calls("decode_attention") == 5 * model.config.num_hidden_layers
