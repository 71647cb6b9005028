"""On random programs, with every swap made, the result is eager's."""

import pytest
import torch
from inductor_helpers import inductor, uncompiled
from random_graphs import KINDS, fresh, program

import tunedb
from tunedb.core import registry
from tunedb.integrations.inductor import graph_pass, swaps
from tunedb.lookup.catalog import Catalog
from tunedb.lookup.offers import Offer

pytestmark = pytest.mark.torch


def check(case, ours, theirs):
    """Where Inductor itself leaves eager's values, as by skipping a rounding, either will do."""
    inputs, eagers = fresh(case.inputs), fresh(case.inputs)
    expected, result = case(*eagers), ours(inputs)
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype), case.description
    wrong = case.wrong(result, expected)
    if wrong.any():
        wrong &= case.wrong(result, theirs(fresh(case.inputs)))
    assert not wrong.any(), f"{case.description}: {result[wrong][:4].tolist()} for {expected[wrong][:4].tolist()}"
    for after, right in zip(inputs, eagers, strict=True):
        if "in place" not in case.description:  # or else it is the result
            torch.testing.assert_close(after, right, rtol=0, atol=0, equal_nan=True, msg=case.description)


def ops_swapped_in(seeds):
    found = set()
    for case in map(program, seeds):

        def ours(inputs, case=case):
            result, fusions = uncompiled(lambda *inputs: case(*inputs), *inputs)
            found.update(fusion.swap.op for fusion in fusions if fusion.swap)
            return result

        check(case, ours, lambda inputs, case=case: uncompiled(lambda *inputs: case(*inputs), *inputs, swaps=False)[0])
    return found


def test_a_sample_of_rewritten_graphs():
    assert ops_swapped_in(range(6 * len(KINDS))) == {*swaps.OPS}


@pytest.mark.release
@pytest.mark.parametrize("first", range(100, 1100, 200))
def test_many_rewritten_graphs(first):
    assert ops_swapped_in(range(first, first + 200)) == {*swaps.OPS}


@pytest.fixture
def forced(monkeypatch):
    """Each swap is made, as if it had won its race, and on a GPU it runs a Triton kernel of ours."""
    made, stock = [], Catalog.legal_offers

    def choice(open_, case):
        if open_.ours:
            made.append(open_.ours.op)
            return graph_pass.OURS
        return None

    def offers(catalog, problem, target, **how):
        op = registry.load(problem.op)
        ours = (c for c in op.every_candidate() if c.backend == "triton" and op.accepts(c, problem, target))
        if first := next(ours, None):
            yield Offer(first, "pinned")
        yield from stock(catalog, problem, target, **how)

    monkeypatch.setattr(graph_pass, "_choice", choice)
    monkeypatch.setattr(Catalog, "legal_offers", offers)
    with inductor(), torch.no_grad():
        yield made


def check_compiled(seeds, device):
    for case in (program(seed, device) for seed in seeds):

        def by(backend, case=case):
            def run(inputs):
                torch.compiler.reset()
                return torch.compile(lambda *inputs: case(*inputs), backend=backend, fullgraph=True)(*inputs)

            return run

        check(case, by("tunedb"), by("inductor"))


@pytest.mark.gpu
@pytest.mark.parametrize("first", range(0, 4 * len(KINDS), len(KINDS)))
def test_a_sample_of_compiled_graphs_on_a_gpu(forced, first):
    check_compiled(range(first, first + len(KINDS)), "cuda")
    assert any(counts["pinned"] for counts in tunedb.stats().values())


@pytest.mark.release
def test_many_compiled_graphs(forced, device):
    check_compiled(range(2000, 2070), device)
    assert {*forced} == {*swaps.OPS}
