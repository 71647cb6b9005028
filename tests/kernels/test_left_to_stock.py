"""What gains nothing is left to the stock code, by the shortest way."""

import pytest
import torch
from tiny_models import any_model, build
from torch import nn

import tunedb
from tunedb_kernels import accelerate
from tunedb_kernels.models.layers import calls
from tunedb_kernels.models.recorder import Recorder

pytestmark = pytest.mark.torch


@torch.no_grad()
def test_a_layer_that_the_stock_product_serves_skips_the_op_and_is_counted_until_the_settings_change(monkeypatch):
    accelerate(layer := nn.Linear(8, 24))
    x = torch.randn(2, 5, 8)
    for _ in range(3):
        wanted = layer(x)
    with monkeypatch.context() as patches:
        patches.delattr(calls, "linear_unless_stock")
        assert torch.equal(layer(x), wanted)
    assert tunedb.stats(calls=True)["linear"]["default"] == 4
    tunedb.configure(on_miss="error")
    with pytest.raises(tunedb.MissError):
        layer(x)


@torch.no_grad()
def test_what_was_learnt_of_a_layer_hides_no_call_from_the_recorder_or_in_another_dtype():
    accelerate(layer := nn.Linear(8, 24))
    x = torch.randn(2, 3, 8)
    for _ in range(3):
        layer(x)
    assert len(Recorder(layer).calls(3)) == 1
    layer.bfloat16()(x.bfloat16())
    assert tunedb.stats()["linear"]["default"] == 2


def test_a_plain_feed_forward_is_fused_in_a_decoder_and_not_in_an_encoder():
    assert accelerate(build("gpt_neox")).replaced["gpt_neox.layers.0.mlp"] == "linear"
    report = accelerate(any_model("bert", "base", num_hidden_layers=1))
    assert "encoder.layer.0.intermediate" not in report.replaced
    assert report.replaced["encoder.layer.0.intermediate.dense"] == "linear"
