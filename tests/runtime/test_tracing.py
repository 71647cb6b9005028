"""Decorated and patched kernels whose launch `torch.compile` traces."""

import sys

import pytest
import torch
import triton
import triton.language as tl
from dropin_helpers import allow_tracing
from helpers import cli, query, run, store
from plain_kernels import DEVICE, blocks, configs, marked, scale, vectors
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table
from torch.fx.experimental.proxy_tensor import make_fx
from triton.runtime.interpreter import InterpretedFunction

import tunedb
from tunedb.dropin.identity import candidates_of
from tunedb.dropin.launcher import Launcher
from tunedb.runtime import devices, serving

pytestmark = [pytest.mark.torch, pytest.mark.triton]


@pytest.fixture(autouse=True)
def traceable(monkeypatch):
    allow_tracing(monkeypatch)
    torch.compiler.reset()


def blocks_in(graph):
    [node] = [node for node in graph.graph.nodes if "kernel_idx" in node.kwargs]
    found = [config.kwargs["BLOCK"] for config in kernel_side_table.get_kernel(node.kwargs["kernel_idx"]).configs]
    assert [grid[0] for grid in node.kwargs["grid"]] == [triton.cdiv(100, block) for block in found]
    return found


def by_dynamo(kernel):
    def backend(graph, inputs):
        seen.extend(blocks_in(graph))
        return lambda *_: inputs[:1]

    def launch(x, y):
        kernel[lambda meta: (triton.cdiv(100, meta["BLOCK"]),)](x, y, 100)
        return y + 1

    seen = []
    torch.compiler.reset()
    torch.compile(launch, backend=backend, fullgraph=True)(*vectors(100))
    return seen


def as_in_a_triton_op(kernel):
    def launch(x, y):
        torch.library.wrap_triton(kernel)[blocks(100)](x, y, 100)

    return blocks_in(make_fx(launch, tracing_mode="fake")(*vectors(100)))


def tuned(db, kernel, times, n=100):
    call = kernel._call([*vectors(n), n], {}, None, kernel.configs)
    by_block = {config.kwargs["BLOCK"]: candidate for candidate, config in candidates_of(kernel.configs).items()}
    target, sources = devices.target_at(-1 if DEVICE == "cpu" else 0), {"triton": call.op.source("triton")}
    times = {by_block[block]: time for block, time in times.items()}
    store(db, call.problem.shape, times, spec=call.op.spec, target=target, sources=sources)
    tunedb.configure(db=db)


WRONG = {"stage": "screen", "failure": "wrong"}


@pytest.mark.parametrize("trace", [by_dynamo, as_in_a_triton_op])
def test_the_graph_gets_the_databases_choice_and_with_no_rows_all_the_configs(db, trace, caplog):
    kernel = tunedb.autotune(configs(16, 32, 64), ["n"])(scale)
    assert trace(kernel) == [16, 32, 64]
    assert "torch.compile benchmarks its configs" in caplog.text
    tuned(db, kernel, {16: WRONG, 32: 2.0, 64: 1.0}, n=90)
    assert trace(kernel) == [64]
    tuned(db, kernel, {16: WRONG, 32: 1.0, 64: 2.0})
    assert trace(kernel) == [32]
    [counts] = tunedb.stats().values()
    assert (counts["nearest"], counts["exact"], len(kernel.configs)) == (1, 1, 3)


def test_so_does_a_patched_kernel_with_heuristics_and_pruning(db):
    with tunedb.patch_triton():
        pruning = {"early_config_prune": lambda configs, named, **_: configs[:2]}
        beneath = triton.heuristics({"EVEN": lambda named: named["n"] % named["BLOCK"] == 0})(marked)
        kernel = triton.autotune(configs(16, 32, 64), ["n"], pruning)(beneath)
        tuned(db, kernel, {16: 3.0, 32: 2.0, 64: 1.0})
        assert as_in_a_triton_op(kernel) == [32]


def test_a_config_that_was_wrong_for_another_key_is_not_left_to_inductor(db):
    kernel = tunedb.autotune(configs(16, 32, 64), ["n"], interpolate=False)(scale)
    tuned(db, kernel, {16: WRONG, 32: 1.0}, n=50)
    serving.forget()
    assert by_dynamo(kernel) == [32, 64]


@triton.jit
def one_block(x, y, n, BLOCK: tl.constexpr):
    """Right only where BLOCK >= n."""
    places = tl.arange(0, BLOCK)
    tl.store(y + places, 2 * tl.load(x + places, places < n), places < n)


def with_a_wrong_config(db, sizes=(32, 64, 128), **options):
    """Tuned for n=50. With no GPU, its checks are interpreted."""
    kernel = tunedb.autotune(configs(*sizes), ["n"], **options)(one_block)
    if DEVICE == "cpu":
        kernel._launcher = Launcher(InterpretedFunction(one_block.fn))
    tuned(db, kernel, {32: WRONG, 64: 1.0, 128: 2.0}, n=50)
    return kernel


@pytest.mark.parametrize("trace", [by_dynamo, as_in_a_triton_op])
def test_a_kernel_with_a_wrong_config_is_checked_for_the_key_that_is_traced(db, trace):
    assert trace(with_a_wrong_config(db)) == [128]


def test_a_graph_that_was_cached_before_a_rejection_has_another_key(db):
    with torch.compiler.config.patch(cache_key_tag="mine"):
        as_in_a_triton_op(tunedb.autotune(configs(32, 64, 128), ["n"])(one_block))
        assert torch.compiler.config.cache_key_tag == "mine"
        as_in_a_triton_op(with_a_wrong_config(db))
        assert torch.compiler.config.cache_key_tag.startswith("mine+tunedb:")


def test_inductor_benchmarks_only_the_configs_that_pass_that_check(db):
    assert by_dynamo(with_a_wrong_config(db, (32, 64, 128, 256), interpolate=False)) == [128, 256]


def test_a_key_for_which_all_were_wrong_is_not_compiled(db):
    kernel = with_a_wrong_config(db)
    tuned(db, kernel, dict.fromkeys((32, 64, 128), WRONG))
    with pytest.raises(RuntimeError, match=r"n=100,dtype=float32 has no config that is right"):
        by_dynamo(kernel)


def test_its_dynamic_graph_serves_no_other_key(db):
    def backend(graph, inputs):
        [node] = [node for node in graph.graph.nodes if "kernel_idx" in node.kwargs]
        seen.extend(
            config.kwargs["BLOCK"] for config in kernel_side_table.get_kernel(node.kwargs["kernel_idx"]).configs
        )
        return lambda *values: values[-1:]

    def launch(x, y):
        kernel[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, y, x.numel())
        return y + 1

    kernel, seen = with_a_wrong_config(db), []
    compiled = torch.compile(launch, backend=backend, fullgraph=True, dynamic=True)
    for n in (50, 100, 50):
        compiled(*vectors(n))
    assert seen == [64, 128]


def test_indices_cannot_be_made_up_so_it_keeps_to_a_default_that_was_never_wrong(db):
    def traced(kernel):
        def launch(x, y):
            torch.library.wrap_triton(kernel)[blocks(100)](x, y, 100)

        return blocks_in(make_fx(launch, tracing_mode="fake")(*(tensor.int() for tensor in vectors(100))))

    assert traced(with_a_wrong_config(db, default={"BLOCK": 128})) == [128]
    with pytest.raises(tunedb.TunedbError, match=r"cannot be checked, since torch.compile traces it"):
        traced(with_a_wrong_config(db))


@pytest.mark.gpu
@pytest.mark.parametrize("through_an_op", [False, True])
def test_a_compiled_kernel_with_a_wrong_config_is_right_for_each_size(db, through_an_op):
    def doubled(x: torch.Tensor) -> torch.Tensor:
        y = torch.zeros_like(x)
        (torch.library.wrap_triton(kernel) if through_an_op else kernel)[(1,)](x, y, x.numel())
        return y

    kernel = with_a_wrong_config(db)
    function = torch.library.triton_op("tests::one_block", doubled, mutates_args=()) if through_an_op else doubled
    compiled = torch.compile(lambda x: function(x), fullgraph=True, dynamic=True)
    for n in (50, 100):
        x = vectors(n)[0]
        assert torch.equal(compiled(x), 2 * x)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["tunedb", "inductor"])
def test_a_compiled_program_is_tuned_and_then_launches_the_winner_alone(db, tmp_path, backend):
    (program := tmp_path / "program.py").write_text("""
import sys, torch, triton, tunedb
from plain_kernels import scale, vectors
from torch._inductor.utils import run_and_get_code

listing = [triton.Config({"BLOCK": 128, "FAULT": fault}) for fault in ("half", "", "")]
listing[2].kwargs["BLOCK"] = 256
kernel = tunedb.autotune(listing, ["n"])(scale)

@torch.library.triton_op("tests::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    y = torch.zeros_like(x)
    torch.library.wrap_triton(kernel)[lambda meta: (triton.cdiv(1000, meta["BLOCK"]),)](x, y, 1000, 2.0)
    return y

x = vectors(1000)[0]
y, codes = run_and_get_code(torch.compile(lambda x: doubled(x), backend=sys.argv[1]), x)
if sys.argv[2:]:
    assert torch.equal(y, 2 * x) and "'FAULT': 'half'" not in codes[-1]
    assert [counts["exact"] for op, counts in tunedb.stats().items() if "scale" in op] != [0]
""")
    assert "again without torch.compile" in cli("tune", "--db", db, "--", sys.executable, program, backend).stderr
    assert query(db, "SELECT failure FROM timings WHERE failure NOT NULL") == [{"failure": "wrong"}]
    run(program, backend, "check", env={"TUNEDB_DB": db})


@pytest.mark.gpu
def test_tuning_gets_past_a_traced_key_that_cannot_be_checked(db, tmp_path):
    (program := tmp_path / "program.py").write_text("""
import torch, tunedb
from plain_kernels import configs, vectors
from runtime.test_tracing import one_block

kernel = tunedb.autotune(configs(32, 64, 128), ["n"])(one_block)

def doubled(x):
    y = torch.zeros_like(x)
    kernel[(1,)](x, y, x.numel())
    return y

doubled(vectors(50)[0].int())
x = vectors(100)[0].int()
assert torch.equal(torch.compile(doubled, backend="eager")(x), 2 * x)
""")
    said = run("-m", "tunedb", "tune", "--db", db, "--", sys.executable, program).stderr
    assert "cannot be checked" in said and "again without torch.compile" in said
    run(program, env={"TUNEDB_DB": db})
