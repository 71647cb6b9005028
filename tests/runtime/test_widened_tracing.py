"""A widened kernel whose launch `torch.compile` traces."""

from dataclasses import replace

import pytest
import torch
import triton
from dropin_helpers import allow_tracing
from helpers import store
from plain_kernels import DEVICE, vectors
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table
from widened_kernels import doubled

import tunedb
from tunedb.core.records import Candidate
from tunedb.dropin.widening.call import Settled
from tunedb.dropin.widening.space import config_of
from tunedb.runtime import devices

pytestmark = [pytest.mark.torch, pytest.mark.triton]


@pytest.fixture(autouse=True)
def traceable(monkeypatch):
    allow_tracing(monkeypatch)


def tuned(db, times, **options):
    """`times` are by what each config changes."""
    widened = tunedb.autotune(widen=True)(triton.jit(doubled.fn)).tunedb_plain.widened
    keywords = {"BLOCK": 64, **options}
    call = widened._call(config_of({}), Settled([*vectors(256), 256, 3], keywords, keywords, (4,)), (4,))
    rows = {Candidate.of("triton", call.own.config | dict(changes)): time for changes, time in times.items()}
    target, sources = devices.target_at(-1 if DEVICE == "cpu" else 0), {"triton": call.op.source("triton")}
    spec = replace(call.op.spec, defaults={target.device: call.own})
    store(db, call.problem.shape, {call.own: 10} | rows, spec=spec, target=target, sources=sources)
    tunedb.configure(db=db)


def launching(kernel, **options):
    def launch(x, y):
        kernel[(triton.cdiv(len(x), 64),)](x, y, len(x), 3, BLOCK=64, **options)
        return y + 1

    return launch


def warps(launch, n=256, dynamic=False):
    def backend(graph, inputs):
        [node] = [node for node in graph.graph.nodes if "kernel_idx" in node.kwargs]
        configs = getattr(kernel_side_table.get_kernel(node.kwargs["kernel_idx"]), "configs", [triton.Config({})])
        seen.extend(config.num_warps for config in configs)
        return lambda *_: inputs[-1:]

    seen = []
    torch.compiler.reset()
    x, y = vectors(n)
    if dynamic:
        torch._dynamo.maybe_mark_dynamic(x, 0)
    torch.compile(launch, backend=backend, fullgraph=True, dynamic=None if dynamic else False)(x, y)
    return seen


@pytest.mark.parametrize(("options", "own"), [({}, 4), ({"num_warps": 2}, 2)])
def test_the_graph_gets_the_winner_only_at_static_sizes_that_were_checked(db, options, own):
    tuned(db, {(("num_warps", 8),): 5}, **options)
    launch = launching(triton.jit(doubled.fn), **options)
    with tunedb.patch_triton():
        assert [warps(launch), warps(launch, 240), warps(launch, dynamic=True)] == [[8], [own], [own]]
        later = launching(triton.jit(doubled.fn), **options)
        assert warps(launching(triton.heuristics({})(triton.jit(doubled.fn)), **options)) == [8]
    assert [warps(launch), warps(later)] == [[own], [8]]


def test_a_winner_with_an_option_that_inductor_drops_gives_way_to_the_next(db):
    tuned(db, {(("num_warps", 8), ("maxnreg", 64)): 4, (("num_warps", 16),): 5})
    with tunedb.patch_triton():
        assert warps(launching(triton.jit(doubled.fn))) == [16]


@pytest.mark.gpu
def test_inductor_runs_it(db):
    tuned(db, {(("num_warps", 8),): 5})
    torch.compiler.reset()
    with tunedb.patch_triton():
        x, y = vectors(256)
        result, [code] = torch._inductor.utils.run_and_get_code(torch.compile(launching(triton.jit(doubled.fn))), x, y)
    assert torch.equal(result, 2 * x + 4) and "'num_warps': 8" in code
