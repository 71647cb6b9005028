"""`top_k_top_p` keeps the tokens that transformers keeps, and `generate()` on graphs draws the stock tokens."""

import pytest
import torch
from test_graphs import pair, small_graphs  # noqa: F401
from test_warm_up import buckets
from tiny_models import build, prompts, transformers

import tunedb
from tunedb import UsageError
from tunedb.core import registry
from tunedb.runtime import serving
from tunedb.workloads import models
from tunedb_kernels import accelerate, top_k_top_p

pytestmark = pytest.mark.torch


def by_transformers(logits, k, p):
    warpers = [transformers.TopKLogitsWarper(k)] if k else []
    warpers += [transformers.TopPLogitsWarper(p)] if p else []
    return transformers.LogitsProcessorList(warpers)(None, logits)


@pytest.mark.parametrize(("k", "p"), [(40, None), (None, 0.9), (40, 0.7), (10**12, 1e-9), (None, None)])
def test_it_keeps_what_transformers_keeps_ties_included(k, p, device):
    torch.manual_seed(0)
    logits = (torch.randn(5, 5000) * 3).round(decimals=1).to(device)
    wanted = by_transformers(logits.clone(), k, p)
    assert top_k_top_p(logits, k, p) is logits
    assert torch.equal(logits.sort().values, wanted.sort().values)
    assert device == "cpu" or torch.equal(logits, wanted)  # on the CPU its sort leaves equal logits in any order


def test_each_row_takes_its_own_k_and_p_in_any_type(device):
    torch.manual_seed(0)
    logits, k, p = torch.randn(3, 300, device=device), [5, -1, 2**40], [1.0, 0.5, 0.25]
    wanted = torch.cat([by_transformers(logits[[row]], max(k[row], 0), p[row]) for row in range(3)])
    top_k_top_p(logits, torch.tensor(k, device=device), torch.tensor(p, dtype=torch.float16, device=device))
    assert torch.equal(logits, wanted)


@pytest.mark.parametrize("shape", [(0, 8), (3, 0)])
def test_empty_logits_stay_empty(shape, device):
    assert top_k_top_p(torch.empty(shape, device=device), 2, 0.5).shape == shape


@pytest.mark.parametrize(
    ("logits", "k", "p", "message"),
    [
        (torch.zeros(8), 1, None, r"logits of shape \[M, N\]"),
        (torch.zeros(2, 8, dtype=torch.int64), 1, None, "got .* in torch.int64"),
        (torch.zeros(8).expand(2, 8), 1, None, "give it a clone"),
        (torch.zeros(2, 8), 0.9, None, "a k that is an int"),
        (torch.zeros(2, 8), None, "0.9", "a p that is a float"),
        (torch.zeros(2, 8), torch.ones(2), None, "a k for each row"),
        (torch.zeros(2, 8), None, torch.ones(3), "a p for each row"),
    ],
)
def test_a_wrong_call_is_refused(logits, k, p, message):
    with pytest.raises(UsageError, match=message):
        top_k_top_p(logits, k, p)


def calls_of_the_op():
    counts = tunedb.stats(calls=True).get("top_k_top_p", {})
    return sum(counts.get(match, 0) for match in ("pinned", "exact", "bucket", "nearest", "default"))


def drawn(model, device, **options):
    torch.manual_seed(1)
    return model.generate(**prompts(device)[1], do_sample=True, max_new_tokens=6, **options)


def test_tuning_a_model_covers_its_sampling(monkeypatch):
    (_, model), called = pair("llama"), set()
    monkeypatch.setattr(serving, "_refuse_miss", lambda problem, *_: called.add(problem))
    for options in ({"top_k": 5}, {"top_k": 0, "top_p": 0.5}, {"top_k": 5, "top_p": 0.5}):
        drawn(model, "cpu", **options)
    sampling = [{"op": p.op, "shape": p.shape} for p in called if p.op in ("draw", "top_k_top_p")]
    assert len(sampling) == 4
    assert buckets(sampling) <= buckets(models.workload_of(model.config.to_dict(), models.Serving(max_batch=3)))


@pytest.mark.gpu
def test_after_accelerate_no_sampling_compiles():
    model = build("llama", "cuda", vocab_size=4096)
    accelerate(model, graphs=True, max_batch=4, max_context=32)
    for options in ({"top_k": 5}, {"top_k": 0, "top_p": 0.5}, {"top_k": 5, "top_p": 0.5, "num_return_sequences": 4}):
        drawn(model, "cuda", **options)
    assert [tunedb.stats()[op]["compiles"] for op in ("draw", "top_k_top_p")] == [0, 0]


def test_generate_draws_the_stock_tokens_and_leaves_what_it_does_not_know_to_transformers(device):
    stock, ours = pair("llama", device)
    kept = torch.randn(3, stock.config.vocab_size, device=device)
    unchanged = kept.clone()
    for options, cuts in [
        ({"top_k": 0}, 0),
        ({"top_k": 0, "top_p": 0.5}, 1),
        ({"top_k": 30, "top_p": 0.8, "temperature": 0.1, "min_p": 0.05}, 1),
        ({"top_k": 5, "logits_processor": [lambda ids, scores: kept]}, 1),
        ({"top_k": 5, "logits_processor": [lambda ids, scores: scores.double()]}, 0),
        ({"top_k": 30, "logits_processor": [transformers.TopPLogitsWarper(0.5)]}, 2),
        ({"top_k": 0, "logits_processor": [transformers.TopPLogitsWarper(0.01, min_tokens_to_keep=9)]}, 0),
        ({"top_k": 0, "logits_processor": [transformers.TopKLogitsWarper(3, filter_value=-1.0)]}, 0),
    ]:
        before = calls_of_the_op()
        assert torch.equal(drawn(ours, device, **options), drawn(stock, device, **options)), options
        assert calls_of_the_op() - before == 6 * cuts, options
    assert torch.equal(kept, unchanged)

    for spoilt in (torch.nan, torch.inf, -torch.inf):
        kept[1] = spoilt
        with pytest.raises(RuntimeError, match="a token cannot be drawn"):
            drawn(ours, device, top_p=0.9, logits_processor=[lambda ids, scores: kept])


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda: torch.arange(6.0).unfold(0, 4, 1), "overlap"),
        (lambda: torch.arange(4.0)[None].requires_grad_(), "no gradient"),
        (lambda: torch.arange(4.0)[None].numpy(), "in a tensor"),
    ],
)
def test_logits_that_it_cannot_write_are_refused_as_they_were(make, complaint):
    logits = make()
    with pytest.raises(UsageError, match=complaint):
        top_k_top_p(logits, 2)
    assert logits.tolist() == make().tolist()


@pytest.mark.parametrize("part", [lambda leaf: leaf, lambda leaf: leaf[:1]])
def test_an_op_refuses_a_leaf_that_needs_a_gradient_before_it_writes(part):
    leaf, k = torch.arange(4.0)[None].clone().requires_grad_(), torch.ones(1, dtype=torch.int32)
    for _ in range(2):  # the second call takes the hot path
        with pytest.raises(RuntimeError, match="leaf"):
            registry.load("top_k_top_p")(part(leaf), k, None)
        assert leaf.tolist() == [[0, 1, 2, 3]]
