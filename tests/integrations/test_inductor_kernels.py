"""`torch.compile(backend="tunedb")`, on a GPU or under the interpreter."""

import json
import sqlite3
import sys
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from dropin_helpers import GPU, on_a_gpu
from helpers import H100, cli, cli_json, query, store, store_for
from inductor_helpers import baked, compiled, inductor, masks_dropped_everywhere, matches
from plain_kernels import DEVICE
from torch._dynamo.utils import counters
from torch._inductor import custom_graph_pass
from torch._inductor.runtime.benchmarking import benchmarker

import tunedb
from tunedb.core import registry
from tunedb.core.records import Candidate
from tunedb.integrations.inductor import adapter, choices, counting, generated, graph_pass
from tunedb.integrations.inductor.fusion_case import FusionCase
from tunedb.lookup import layers
from tunedb.lookup.catalog import Catalog
from tunedb.runtime import serving
from tunedb.workloads import tally

pytestmark = [pytest.mark.gpu, pytest.mark.interpretable, pytest.mark.torch]

DTYPE = torch.float16 if DEVICE == "cuda" else torch.float32
CLOSE = {"rtol": 1e-2, "atol": 1e-2} if DEVICE == "cuda" else {"rtol": 1e-4, "atol": 1e-4}


@pytest.fixture(autouse=True)
def fresh():
    with inductor():
        yield


@pytest.fixture
def benchmarks(monkeypatch):
    calls, stock = [], benchmarker.benchmark_gpu
    monkeypatch.setattr(benchmarker, "benchmark_gpu", lambda *a, **k: calls.append(a) or stock(*a, **k))
    return calls


def random(*shape, scale=1.0):
    return (scale * torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))).to(DEVICE, DTYPE)


def scaled(x):
    return x * 2 + 1


def layer(x, w, b):
    return F.relu(F.linear(x, w, b))


def operands(m=16, n=16):
    return random(m, 16), random(n, 16, scale=0.25), random(n)


def serve(db, **settings):
    tunedb.configure(db=db, **{"on_miss": None, **settings})
    tally.reset()


def rewritten(db, prefix, times, path=None, sizes=(), **target):
    """Made-up times for the one problem that was tuned, or for one of other sizes."""
    with Catalog(db) as catalog:
        [op] = [op for op in catalog.op_names() if op.startswith(prefix)]
        tuning = catalog.tunings(op)[0]
    run = replace(tuning.run, uid=f"{sizes}{times}", started_at=f"2999-{len(query(db, 'SELECT 1 FROM runs')):04}")
    where = tuning.problem.shape | dict(sizes)
    store(path or db, where, times, spec=tuning.origin.spec, target=replace(tuning.target, **target), run=run)


def block(size, backend="triton"):
    return Candidate.of(backend, {"XBLOCK": size, "num_stages": 1, "num_warps": 4})


def test_a_tuned_graph_is_served_with_no_benchmark_after_inductors_cache_is_gone(tuning, db, benchmarks):
    def model(x, w, b):
        return F.layer_norm(layer(x, w, b) @ w, [16])

    args = operands()
    torch.testing.assert_close(compiled(model, *args)[0], model(*args), **CLOSE)
    tried = {(row["op"].partition(".")[0], row["backend"]) for row in query(db, "SELECT op, backend FROM timings")}
    assert {("inductor_addmm", backend) for backend in ("inductor", "template", "tunedb")} <= tried
    assert ("inductor_reduction_layer_norm", "triton") in tried
    assert not query(db, "SELECT reason FROM timings WHERE failure IN ('wrong', 'error', 'overrun', 'compile')")

    serve(db, on_miss="error")
    benchmarks.clear()
    with inductor():
        y, code = compiled(model, *args)
    torch.testing.assert_close(y, model(*args), **CLOSE)
    assert (benchmarks, matches("inductor_"), None in baked(code)) == ([], {"exact"}, False)


def test_with_no_rows_the_code_is_the_default_modes():
    def body(code):
        return code[code.index("def call") :].partition(f"\nfrom {counting.__name__}")[0]

    args = operands(24)
    args = [arg.float() for arg in args]  # which no shipped row speaks for
    ours, theirs = (compiled(layer, *args, backend=backend)[1] for backend in ("tunedb", "inductor"))
    assert (body(ours), baked(ours), matches("inductor_")) == (body(theirs), [None], {"default"})
    tunedb.configure(on_miss="error")
    op = "inductor_mm" if DEVICE == "cuda" else "inductor_addmm"  # on a GPU, Inductor splits off a float32 bias
    with pytest.raises(Exception, match=rf"{op}.* is not tuned .* Run: tunedb tune -- YOUR COMMAND"):
        compiled(layer, *args)


def test_inductors_cache_serves_the_same_rows_and_hides_no_change(tuning, db):
    compiled(scaled, x := random(2048))
    for size, hits in ((32, 0), (32, 1), (64, 0)):
        if not hits:
            rewritten(db, "inductor_pointwise", {block(size): 1.0})
        counters.clear()
        serve(db) if size == 32 else None  # the last change is made behind the process's back
        y, code = compiled(scaled, x)
        assert (baked(code), counters["inductor"]["fxgraph_cache_hit"]) == ([block(size).config], hits)
        assert torch.equal(y, scaled(x))


def test_rows_of_another_torch_serve_as_stale_and_an_illegal_config_never_does(tuning, db, tmp_path):
    compiled(scaled, x := random(8192))
    # Inductor has left out the mask, which a block that does not divide the size would need.
    times = {block(16384): 1.0, block(96): 2.0, Candidate.of("triton", {"XBLOCK": "1) or exit("}): 3.0, block(64): 4.0}
    rewritten(db, "inductor_pointwise", times, old := tmp_path / "old.db", torch="2.1.0")
    serve(old)
    assert baked(compiled(scaled, x)[1]) == [block(64).config]
    assert matches("inductor_") == ({"exact", "stale"} if DEVICE == "cuda" else {"exact"})


def test_an_unseen_size_takes_a_sure_gain_from_nearby_and_otherwise_the_default_mode(tuning, db, tmp_path):
    compiled(scaled, random(2048))
    for name, time in (("sure", 0.5), ("unsure", 0.995)):
        for size in (1024, 2048, 8192, 16384):
            times = {block(64): time, block(256, "inductor"): 1.0}
            rewritten(db, "inductor_pointwise", times, tmp_path / name, {"x": size})
    for name, size, expected in (("sure", 4000, block(64).config), ("unsure", 4000, None), ("sure", 100_000, None)):
        serve(tmp_path / name)
        y, code = compiled(scaled, x := random(size))
        assert (baked(code), torch.equal(y, scaled(x))) == ([expected], True)


def test_a_descent_keeps_to_tiles_that_fit_in_the_registers(monkeypatch):
    cases, stock = [], generated.GeneratedCase.served
    monkeypatch.setattr(generated.GeneratedCase, "served", lambda case: cases.append(case) or stock(case))
    compiled(scaled, random(8192))
    near = cases[0].neighbours(Candidate.of("triton", {"XBLOCK": 4096, "num_stages": 1, "num_warps": 2}), H100)
    assert {(c.config["XBLOCK"], c.config["num_warps"]) for c in near} == {(2048, 2), (4096, 4), (2048, 1)}


def test_each_back_end_of_a_fusion_serves_when_it_has_won(tuning, db, benchmarks):
    compiled(layer, *(args := operands()))
    [row] = query(db, "SELECT config FROM timings WHERE backend = 'template' AND config LIKE '%BLOCK%' LIMIT 1")
    unknown = Candidate.of("template", json.loads(row["config"]) | {"BLOCK_M": 48})
    signs = {
        Candidate("template", row["config"]): "@triton_heuristics.template",
        Candidate("tunedb"): "torch.ops.tunedb.linear",
        choices.DEFAULT: "extern_kernels.",
    }
    for winner, sign in signs.items():
        rewritten(db, "inductor_addmm", {unknown: 1.0, winner: 2.0})
        serve(db)
        for mode in ("default", "max-autotune-no-cudagraphs"):
            counters.clear()
            y, code = compiled(layer, *args, mode=mode)
            torch.testing.assert_close(y, layer(*args), **CLOSE)
            assert [other for other in signs.values() if other in code.split("async_compile = ", 1)[-1]] == [sign]
            assert len(baked(code)) == (winner == choices.DEFAULT)  # the others take the epilogue in
            assert not counters["inductor"]["select_algorithm_autotune"]


@pytest.mark.parametrize("kind", ["gated_mm", "convolution"])
def test_our_op_agrees_in_its_race_and_serves_where_it_takes_views(tuning, db, monkeypatch, kind):
    def model(x, w):
        if kind == "convolution":
            return F.conv2d(x.view(2, 4, 4, 8), w.view(32, 4, 2, 2), stride=2)
        return F.silu(F.linear(x, w)) * F.linear(x, w.flip(0))

    monkeypatch.setattr(FusionCase, "_templates", [])
    compiled(model, *(args := (random(2, 8, 16), random(32, 16, scale=0.25))))
    raced = query(db, f"SELECT DISTINCT backend, failure FROM timings WHERE op LIKE 'inductor_{kind}.%'")
    assert {row["backend"]: row["failure"] for row in raced} == {"inductor": None, "tunedb": None}
    rewritten(db, f"inductor_{kind}", {Candidate("tunedb"): 1.0, choices.DEFAULT: 2.0})
    serve(db)
    y, code = compiled(model, *args)
    torch.testing.assert_close(y, model(*args), check_stride=True, **CLOSE)
    assert "torch.ops.tunedb." in code


def test_our_op_is_swapped_in_for_any_size_where_its_own_rows_put_it_ahead(db):
    op, where = registry.load("linear"), f"M=16,N=16,K=16,dtype={str(DTYPE)[6:]},bias=true,activation=relu"
    own = next(c for c in op.every_candidate() if c.backend == ("triton" if DEVICE == "cuda" else "torch_blocked"))
    vendor = op.spec.defaults[DEVICE]
    for times, is_swapped in (({own: 2.0, vendor: 1.0}, False), ({own: 1.0, vendor: 2.0}, True)):
        store_for(op, db, where, times, DEVICE)
        serve(db)
        assert ("torch.ops.tunedb.linear" in compiled(layer, *operands())[1]) == is_swapped
    torch.compiler.reset()
    dynamic = torch.compile(lambda x, w, b: layer(x, w, b), backend="tunedb")
    x, w, b = operands()
    torch._dynamo.mark_dynamic(x := x.view(2, 8, 16), 1)
    for x, stance in ((x, "default"), (random(2, 21, 16), "fail_on_recompile")):  # noqa: B020
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(dynamic(x, w, b), layer(x, w, b), **CLOSE)
    assert sum(tunedb.stats()["linear"][match] for match in ("exact", "nearest", "default")) == 2


WRONG = {"failure": "wrong", "reason": "error 1 is over the tolerance"}


def test_a_back_end_with_a_wrong_config_serves_only_where_it_passed_and_inductor_may_not_benchmark(tuning, db):
    compiled(scaled, random(2048))
    stock = query(db, "SELECT DISTINCT config FROM timings WHERE backend = 'inductor'")
    stock = [Candidate("inductor", row["config"]) for row in stock]
    rewritten(db, "inductor_pointwise", {block(64): 1.0, stock[0]: WRONG, block(32): WRONG})
    serve(db)
    configs = {size: baked(compiled(scaled, random(size))[1])[0] for size in (2048, 2000, 100_000)}
    assert configs.pop(2048) == block(64).config
    for config in configs.values():
        assert config not in (None, block(64).config, block(32).config, stock[0].config)


def ahead_by_its_own_rows(db):
    op, where = registry.load("linear"), f"M=16,N=16,K=16,dtype={str(DTYPE)[6:]},bias=true,activation=relu"
    own = next(c for c in op.every_candidate() if c.backend == ("triton" if DEVICE == "cuda" else "torch_blocked"))
    store_for(op, db, where, {own: 1.0, op.spec.defaults[DEVICE]: 2.0}, DEVICE)


def test_our_op_is_not_predicted_once_it_was_wrong_in_a_race_even_if_that_database_is_locked(
    tuning, db, tmp_path, monkeypatch
):
    monkeypatch.setattr(FusionCase, "_templates", [])
    compiled(layer, *operands())
    ahead_by_its_own_rows(hopeful := tmp_path / "hopeful.db")
    serve(hopeful)
    assert "torch.ops.tunedb." in compiled(layer, *operands())[1]

    times = {choices.DEFAULT: 1.0, Candidate("tunedb"): WRONG}
    rewritten(db, "inductor_addmm", times, races := tmp_path / "races.db", {"M": 4096})
    monkeypatch.setattr(layers, "SERVING_LOCK_WAIT_S", 0)
    serve([hopeful, races])
    holder = sqlite3.connect(races, check_same_thread=False)
    holder.execute("BEGIN EXCLUSIVE")
    wait, waits = serving.catch_up, []

    def unlocking(wait_s=0):
        if wait_s:
            waits.append(holder.close())
        wait(wait_s)

    monkeypatch.setattr(serving, "catch_up", unlocking)
    assert "torch.ops.tunedb." not in compiled(layer, *operands())[1]
    assert len(waits) == 1


def test_a_win_of_our_op_is_not_taken_for_a_like_fusion_that_it_cannot_compute(tuning, db, monkeypatch):
    def model(x, w, b):
        return layer(x, w, b), torch.addmm(b[:1], x, w.t()).relu()

    monkeypatch.setattr(FusionCase, "_templates", [])
    compiled(layer, *(args := operands()))
    rewritten(db, "inductor_addmm", {Candidate("tunedb"): 1.0, choices.DEFAULT: 2.0})
    serve(db)
    y, code = compiled(model, *args)
    torch.testing.assert_close(y, model(*args), **CLOSE)
    assert "torch.ops.tunedb." in code


def test_a_swap_leaves_in_memory_what_eager_does(monkeypatch):
    def model(q):
        q = q.permute(2, 1, 0, 3)
        return F.scaled_dot_product_attention(q, q, q)[1].as_strided([200], [1], 5)

    monkeypatch.setattr(graph_pass, "_choice", lambda open_, case: graph_pass.OURS)
    y, code = compiled(model, q := random(3, 2, 8, 16))
    torch.testing.assert_close(y, model(q), **CLOSE)
    assert "torch.ops.tunedb.attention" in code


def test_a_training_step_is_tuned_forward_and_backward_and_the_random_state_is_left_alone(tuning, db):
    def loss(x, w):
        return (x @ w).sigmoid().sum()

    x, w = random(16, 16), random(16, 16, scale=0.25).requires_grad_()
    states = torch.get_rng_state(), *([torch.cuda.get_rng_state()] if DEVICE == "cuda" else [])
    with tunedb.patch_inductor():
        [ours] = torch.autograd.grad(torch.compile(loss)(x, w), w)
    torch.testing.assert_close(ours, torch.autograd.grad(loss(x, w), w)[0], **CLOSE)
    assert all(map(torch.equal, states, (torch.get_rng_state(), DEVICE == "cuda" and torch.cuda.get_rng_state())))
    found = query(db, "SELECT op, json_extract(traits, '$.layout') AS layout FROM problems WHERE op LIKE 'inductor%'")
    assert {row["layout"] for row in found} == {"nn", "tn", None}
    assert any("sigmoid_backward" in row["op"] for row in found)
    tally.reset()
    compiled(scaled, x, backend="inductor")
    assert tunedb.stats() == {}


@pytest.mark.release
def test_a_program_is_tuned_unmodified_and_every_command_reads_its_rows(db, tmp_path):
    program = "import inductor_helpers as h, torch; h.interpret(); "
    program += f"torch.compile(lambda x: x * 2 + 1)(torch.ones(2048, device='{DEVICE}'))"
    command = "--db", db, "--", sys.executable, "-c", program
    [result] = cli_json("tune", "--json", "--patch-inductor", *command)["results"]
    assert result["op"].startswith("inductor_pointwise_add_mul.")
    [listed] = cli_json("list", "--db", db, *GPU)
    assert listed["check"] == "agreement"
    shape = "--shape", "x=2000,dtype=float32"
    assert cli_json("explain", "inductor_pointwise_add_mul", *shape, "--db", db, *GPU)["match"] == "bucket"
    assert "inductor_pointwise_add_mul" in cli("report", "--db", db, *GPU).stdout
    cli("export", tmp_path / "rows.jsonl", "--db", db)
    cli("merge", copy := tmp_path / "copy.db", tmp_path / "rows.jsonl")
    cli("diff", db, copy, "--fail-on-regression")
    assert cli_json("list", "--db", copy, *GPU)[0]["config"] == listed["config"]


def test_the_programs_own_pass_and_options_still_apply():
    seen = []
    options = {"post_grad_custom_post_pass": seen.append, "size_asserts": False}
    assert "assert_size_stride(" not in compiled(scaled, random(64), options=options)[1]
    assert (len(seen), matches("inductor_pointwise_add_mul")) == (1, {"default"})
    assert "assert_size_stride(" in compiled(scaled, random(64))[1]


def test_a_pass_that_asks_is_told_whether_the_graph_is_for_inference():
    if not hasattr(custom_graph_pass, "CustomInferenceAwareGraphPass"):
        pytest.skip("this torch has no such pass")
    seen = []

    class Aware(custom_graph_pass.CustomInferenceAwareGraphPass):
        def __call__(self, graph, is_inference):
            seen.append(is_inference)

        def uuid(self):
            return None

    for x in (random(64), random(64).requires_grad_()):
        assert torch.equal(compiled(scaled, x, options={"post_grad_custom_post_pass": Aware()})[0], scaled(x))
    assert seen[:2] == [True, False]


def test_where_inductors_hooks_differ_it_compiles_as_plain_inductor_with_one_warning(monkeypatch, caplog):
    monkeypatch.setitem(adapter._NAMES, "Selector", "torch._inductor.select_algorithm:Gone")
    monkeypatch.setattr(adapter, "install", adapter.install.__wrapped__)
    for size in (64, 96):
        y, code = compiled(scaled, x := random(size), options={"size_asserts": False})
        assert (torch.equal(y, scaled(x)), "assert_size_stride(" in code, tunedb.stats()) == (True, False, {})
    assert caplog.text.count("Inductor's own choices serve") == 1
    adapter.surprises.clear()


@on_a_gpu
@pytest.mark.parametrize("on_miss", ["tune", "nearest"])
def test_cuda_graphs_replay_it(db, on_miss):
    def model(x, w, b):
        return F.layer_norm(layer(x, w, b), [2304])

    tunedb.configure(db=db, on_miss=on_miss)
    counters.clear()
    graphed, w, b = torch.compile(model, backend="tunedb", mode="reduce-overhead"), random(2304, 768) / 28, random(2304)
    for step in range(4):
        x = random(16, 768) + step
        torch.testing.assert_close(graphed(x, w, b), model(x, w, b), rtol=2e-2, atol=2e-2)
    assert not counters["inductor"]["cudagraph_skips"]


def test_a_mask_that_is_broadcast_along_the_keys_gets_a_fused_kernel_and_the_same_gradient():
    def model(q, rows):
        return F.scaled_dot_product_attention(q, q / 2, q, rows.expand(2, 1, 16, 16))

    q, rows = random(2, 2, 16, 16).requires_grad_(), random(2, 1, 16, 1) > 0
    with torch.enable_grad(), masks_dropped_everywhere():
        (y, code), right = compiled(model, q, rows), model(q, rows)
        gradients = [torch.autograd.grad(result, q, q.detach().cos()) for result in (y, right)]
    torch.testing.assert_close([y, gradients[0]], [right, gradients[1]], **CLOSE)
    assert "_scaled_dot_product" in code and '"-inf"' not in code


@on_a_gpu
def test_a_tiny_floor_is_kept_where_the_shipped_rows_put_our_op_ahead():
    def model(x, w, b):
        return layer(x, w, b) + 1e-8, F.linear(x + 1, w, b).clamp(min=1e-8)

    args = [random(*shape).bfloat16() for shape in ((16, 4096), (4096, 4096), (4096,))]
    assert [y.min().item() for y in compiled(model, *args)[0]] == [y.min().item() for y in model(*args)]


@on_a_gpu
def test_our_kernels_are_compiled_beside_inductors_and_not_in_the_first_call(db):
    op, (x, w) = registry.load("linear"), (random(24, 208), random(272, 208) / 14)
    own = next(c for c in op.every_candidate() if c.backend == "triton" and c.config["BLOCK_M"] == 32)
    store_for(
        op, db, "M=24,N=272,K=208,dtype=float16,activation=silu", {own: 1.0, op.spec.defaults[DEVICE]: 2.0}, DEVICE
    )
    serve(db)
    torch.testing.assert_close(compiled(lambda x, w: F.silu(F.linear(x, w)), x, w)[0], F.silu(x @ w.T), **CLOSE)
    assert (tunedb.stats()["linear"]["exact"], tunedb.stats()["linear"]["compiles"]) == (1, 0)


@on_a_gpu
@pytest.mark.parametrize("kind", ["convolution", "flex_attention", "padding"])
def test_inductors_other_searches_are_stored_and_served(tuning, db, benchmarks, kind):
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    if kind == "convolution":
        args = random(4, 128, 14, 14), random(128, 128, 3, 3) / 34, random(128, 128, 1, 1) / 11

        def model(x, wide, narrow):
            return F.conv2d(F.conv2d(x, wide, padding=1).relu(), narrow).relu()
    elif kind == "flex_attention":
        args, mask = [random(1, 4, 512, 64)], create_block_mask(lambda b, h, q, k: q >= k, 1, 1, 512, 512)

        def model(q):
            return flex_attention(q, q / 8, q, block_mask=mask)
    else:
        args, model = (random(2048, 2047) / 45, random(2047, 2049)), torch.mm
    compiled(model, *args)
    tried = query(db, f"SELECT DISTINCT config FROM timings WHERE op LIKE 'inductor_{kind}.%' AND failure IS NULL")
    assert len(tried) > 1
    assert not query(db, "SELECT reason FROM timings WHERE failure IN ('wrong', 'error', 'overrun')")
    serve(db, on_miss="error")
    benchmarks.clear()
    with inductor():
        torch.testing.assert_close(compiled(model, *args)[0], model(*args), rtol=2e-2, atol=2e-2)
    assert benchmarks == []
