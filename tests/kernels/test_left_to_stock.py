"""Where the stock way serves a call, an accelerated module goes to it directly."""

import copy

import pytest
import torch
from tiny_models import any_model

import tunedb
from tunedb.runtime.op import Op
from tunedb_kernels import accelerate

pytestmark = pytest.mark.torch


@torch.no_grad()
def test_a_feed_forward_that_gains_nothing_runs_the_stock_calls_and_is_counted_once(monkeypatch):
    stock = any_model("bert", "base", num_hidden_layers=1).encoder.layer[0].intermediate
    accelerate(ours := copy.deepcopy(stock))
    x, planned, plan = torch.randn(2, 5, 64), [], Op.plan
    monkeypatch.setattr(Op, "plan", lambda *args: planned.append(args[2]["activation"]) or plan(*args))
    for _ in range(4):
        assert torch.equal(ours.dense(x), stock.dense(x))
    for _ in range(4):
        assert torch.equal(ours(x), stock(x))
    assert planned == [None, "gelu"]  # what was learnt of the layer alone does not decide for its fusion
    assert tunedb.stats(calls=True)["linear"]["default"] == 8
