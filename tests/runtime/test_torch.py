"""A tuned op among PyTorch's other features."""

import logging
import multiprocessing
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch
import torch.nn.functional as F
import toy_ops
from helpers import served, store_for
from linear_cases import SPLIT, TILED, assert_right
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import tunedb
from tunedb import TunedbError, UsageError
from tunedb.core.records import Candidate
from tunedb.runtime import serving
from tunedb_kernels import linear
from tunedb_kernels.gemm.linear import op

pytestmark = pytest.mark.torch


def blocked(block):
    return Candidate.of("torch_blocked", {"BLOCK_N": block, "swap": False, "upcast": True})


@pytest.fixture
def tuned(db, device, caplog):
    """Different winners at M=8 and M=2048; gives them, and a maker of arguments."""
    small, large = (SPLIT, TILED) if device == "cuda" else (blocked(256), blocked(1024))
    store_for(op, db, "M=8,N=48,K=640,dtype=bf16", {small: 1, large: 2}, device)
    store_for(op, db, "M=2048,N=48,K=640,dtype=bf16", {large: 1}, device)
    tunedb.configure(db=db)
    torch._dynamo.reset()
    caplog.set_level(logging.DEBUG, "tunedb")
    w = torch.randn(48, 640, device=device).bfloat16() / 25
    return small, large, lambda m: (torch.randn(m, 640, device=device).bfloat16(), w)


def test_compiled_at_one_size_and_called_at_another_uses_that_sizes_config_with_no_recompile(tuned, caplog):
    small, large, arguments = tuned
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(lambda x, w: linear(x, w), fullgraph=True, dynamic=True, backend=counter)
    for m in (2048, 8, 24, 300):
        x, w = arguments(m)
        assert_right(compiled(x, w), x, w)
    assert counter.frame_count == 1
    assert f"M=2048,N=48,K=640,dtype=bfloat16: {large} (exact)" in caplog.text
    assert f"M=8,N=48,K=640,dtype=bfloat16: {small} (exact)" in caplog.text


def test_compiled_gradients_equal_eager_ones(device):
    args = [torch.randn(shape, device=device, requires_grad=True) for shape in [(5, 16), (8, 16), (8,)]]
    compiled = torch.compile(linear, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(*(torch.autograd.grad(f(*args).square().sum(), args) for f in (compiled, linear)))


def test_an_exported_program_keeps_the_op_and_chooses_at_run_time(tuned, tmp_path):
    *_, arguments = tuned

    class Layer(torch.nn.Module):
        def forward(self, x, w):
            return linear(x, w)

    program = torch.export.export(Layer(), arguments(2048), dynamic_shapes=({0: torch.export.Dim("m")}, None))
    assert "torch.ops.tunedb.linear.default" in program.graph_module.code
    torch.export.save(program, tmp_path / "layer.pt2")
    x, w = arguments(8)
    assert_right(torch.export.load(tmp_path / "layer.pt2").module()(x, w), x, w)
    assert served("linear") == {"exact": 1}


def test_a_cached_plan_does_not_hide_the_op_from_tracing_or_ignore_a_lazy_negation(tuned):
    x, w = tuned[2](8)
    for _ in range(3):
        linear(x, w)
    assert "tunedb.linear" in make_fx(lambda x, w: linear(x, w))(x, w).code
    assert_right(linear(x, torch._neg_view(w)), x, -w)
    assert_right(torch.func.functionalize(linear)(x, w), x, w)


def test_a_cached_plan_hides_the_op_from_no_profiler_mode_subclass_or_transform(tuned, device):
    x, w = (tensor.float() for tensor in tuned[2](8))
    for _ in range(3):
        linear(x, w)
    seen = []

    class Watcher(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), keywords=None):
            seen.append(function)
            return function(*args, **(keywords or {}))

    class Marked(torch.Tensor):
        pass

    with Watcher():
        linear(x, w)
    assert torch.ops.tunedb.linear.default in seen
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        linear(x, w)
    assert "tunedb::linear" in [event.name for event in profile.events()]
    for _ in range(3):
        with torch.autocast(device, torch.bfloat16):
            assert linear(x, w).dtype == torch.bfloat16
        assert type(linear(x.as_subclass(Marked), w)) is Marked
        assert linear(x.detach().requires_grad_(), w).requires_grad
    assert_right(torch.vmap(lambda rows: linear(rows, w))(torch.stack([x, -x]))[1], -x, w)
    with pytest.raises(RuntimeError, match="Expected a value of type 'Tensor'"):
        linear(x, [1.0])


@pytest.mark.parametrize("route", [linear, torch.ops.tunedb.linear], ids=["function", "torch.ops"])
@pytest.mark.parametrize(("dtype", "node"), [(torch.bfloat16, "TunedBackward"), (torch.float32, "MmBackward0")])
def test_a_warm_call_has_gradients_by_the_formula_or_by_pytorch_where_the_reference_won(tuned, route, dtype, node):
    for _ in range(4):
        x, w = (tensor.to(dtype).detach().requires_grad_() for tensor in tuned[2](8))
        y = route(x, w)
        assert y.grad_fn.name() == node
        grad = torch.randn_like(y)
        torch.testing.assert_close(*(torch.autograd.grad(out, (x, w), grad) for out in (y, F.linear(x, w))))
        with torch.no_grad():
            assert not route(x, w).requires_grad


def test_a_default_device_keeps_the_hot_path_and_hides_the_op_from_no_other_mode(tuned, monkeypatch):
    (x, w), seen = tuned[2](8), []

    class Watcher(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), keywords=None):
            seen.append(function)
            return function(*args, **(keywords or {}))

    expected = [linear(x, w) for _ in range(3)][-1]
    with torch.device("meta"):
        with Watcher():
            linear(x, w)
        with pytest.raises(UsageError):
            linear(x, w.T)
        monkeypatch.setattr(serving, "resolve", None)
        found, made = linear(x, w), torch.empty(1)
    assert (torch.equal(found, expected), made.is_meta, torch.ops.tunedb.linear.default in seen) == (True, True, True)


def test_calls_that_differ_only_in_strides_alignment_or_aliasing_each_get_a_right_plan(tuned):
    x, w = tuned[2](48)
    shifted = torch.cat([x.flatten()[:1], x.flatten()])[1:].view_as(x)
    for _ in range(3):
        for args in [
            (x, w),
            (x.T.contiguous().T, w),
            (shifted, w),
            (w, w),
            (x.view(6, 8, 640), w),
            (x.half(), w.half()),
        ]:
            assert_right(linear(*args), *args)


def test_inference_mode_and_parameters(tuned):
    x, w = tuned[2](8)
    for mode in (torch.inference_mode, torch.no_grad):
        with mode():
            for _ in range(3):
                y = linear(x.clone(), torch.nn.Parameter(w))
                assert_right(y, x, w)
                assert not y.requires_grad
    assert served("linear") == {"exact": 1}


def test_autocast_casts_as_for_f_linear_and_picks_that_dtypes_config(tuned, device):
    x, w = (tensor.float().requires_grad_() for tensor in tuned[2](8))
    with torch.autocast(device, torch.bfloat16):
        y, expected = linear(x, w), F.linear(x, w)
        assert torch.is_autocast_enabled(device)
    torch.testing.assert_close(y, expected, rtol=0.02, atol=0.02)
    assert torch.autograd.grad(y.sum(), w)[0].dtype == torch.float32
    assert served("linear") == {"exact": 1}


def test_eight_cold_threads_get_right_results_from_one_choice(tuned):
    calls, barrier = [tuned[2](8) for _ in range(8)], Barrier(8)

    def call(args):
        barrier.wait()
        return [linear(*args) for _ in range(20)]

    with ThreadPoolExecutor(8) as threads:
        for args, results in zip(calls, threads.map(call, calls), strict=True):
            for y in results:
                assert_right(y, *args)
    assert served("linear") == {"exact": 1}


def choose_in_child(n):
    before = tunedb.stats()["growing"]["exact"]
    return toy_ops.growing(torch.ones(n)).sum().item(), tunedb.stats()["growing"]["exact"] - before


@pytest.mark.filterwarnings("ignore:This process.*is multi-threaded")
def test_eight_forked_processes_serve_old_and_new_signatures(db):
    for n in (8, 64):
        store_for(toy_ops.growing, db, {"n": n}, {Candidate.of("tuned", {"ms": 4}): 1})
    tunedb.configure(db=db)
    toy_ops.growing(torch.ones(8))
    with multiprocessing.get_context("fork").Pool(8, maxtasksperchild=1) as pool:
        assert pool.map(choose_in_child, [8, 64] * 4, chunksize=1) == [(16, 0), (128, 1)] * 4


def test_backward_with_no_formula_is_an_error():
    x = torch.ones(4, requires_grad=True)
    y = toy_ops.limited(x)
    with pytest.raises(TunedbError, match="toy::limited has no backward formula"):
        y.sum().backward()
    with pytest.raises(Exception, match="no backward formula"):
        torch.compile(lambda x: toy_ops.limited(x), fullgraph=True, backend="aot_eager")(x).sum().backward()


def test_a_tangent_is_never_dropped_silently():
    x, w = torch.ones(2, 8), torch.ones(4, 8)
    for _ in range(3):
        linear(x, w)
    with forward_ad.dual_level():
        assert linear(x, w).eq(8).all()
        with pytest.raises(NotImplementedError, match="jvp"):
            linear(x, forward_ad.make_dual(w, w))
    with pytest.raises(RuntimeError):
        torch.func.jvp(linear, (x, w), (x, w))
    with pytest.raises(RuntimeError):
        torch.func.grad(lambda x: linear(x, w).sum())(x)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("n", [520, 8192])
def test_in_batch_invariant_mode_a_row_is_bitwise_the_same_in_any_batch(device, dtype, n):
    tunedb.configure(batch_invariant=True)
    rows, k = (2100, 4096) if device == "cuda" else (70, 130)
    x, w, bias = (torch.randn(shape, device=device).to(dtype) / 8 for shape in [(rows, k), (n, k), (n,)])
    whole = linear(x, w, bias)
    assert_right(whole[:4], x[:4], w, bias)
    for start, count in [(0, 0), (0, 1), (5, 1), (3, 16), (1, 17), (2, 65), (0, rows // 2)]:
        assert torch.equal(linear(x[start : start + count], w, bias), whole[start : start + count])


def test_an_op_that_cannot_promise_batch_invariance_says_so():
    tunedb.configure(batch_invariant=True)
    with pytest.raises(UsageError, match="limited cannot promise batch-invariant results"):
        toy_ops.limited(torch.ones(4))


def test_where_asks_of_each_new_kind_of_call_and_gives_none_for_those_refused(tuned):
    (x, w), asked = tuned[2](8), []
    narrow = op.where(lambda x, *_: asked.append(x.dtype) or (x.dtype == torch.bfloat16 and not x.requires_grad))
    for _ in range(5):
        assert_right(narrow(x, w, None, None, None), x, w)
    assert len(asked) == 2
    assert narrow(x.float(), w.float(), None, None, None) is None
    assert narrow(x.clone().requires_grad_(), w, None, None, None) is None


def test_where_leaves_a_kind_of_call_to_its_caller_once_the_reference_has_served_it(db):
    store_for(op, db, "M=8,N=48,K=320,dtype=bf16", {blocked(256): 1})
    tunedb.configure(db=db, on_miss="default")
    call = op.where(lambda *_: True, lambda x, *_: len(x))

    def served_calls(rows):
        x, w = torch.ones(rows, 320).bfloat16(), torch.ones(48, 320).bfloat16()
        return [call(x, w, None, None, None) is not None for _ in range(5)]

    assert served_calls(8) == [True] * 5
    assert served_calls(100) == [True, True, False, False, False]
    tunedb.configure(on_miss="error")
    with pytest.raises(tunedb.MissError):
        served_calls(100)
