"""Experts are known by what they compute, whatever model they are in."""

import copy

import pytest
import torch
from tiny_models import CLOSE, any_model, prompts

import tunedb
from tunedb_kernels import accelerate

pytestmark = pytest.mark.torch


def experts_in(part):
    return [text for name, text in part.items() if name.endswith(".experts")]


@pytest.mark.parametrize("kind", ["deepseek_v2", "glm4_moe"])
@torch.no_grad()
def test_the_experts_of_any_family_run_on_moe(kind):
    stock = any_model(kind, num_hidden_layers=2)
    report = accelerate(ours := copy.deepcopy(stock))
    assert experts_in(report.replaced) == ["moe"]
    torch.testing.assert_close(ours(**prompts()[0]).logits, stock(**prompts()[0]).logits, **CLOSE)
    assert "moe" in tunedb.stats()


def test_experts_with_a_clamp_are_left_even_if_no_probe_reaches_it():
    model = any_model("deepseek_v4", num_hidden_layers=1, swiglu_limit=1e9)
    assert experts_in(accelerate(model).left) == ["its result may depend on clamp"]


def test_experts_that_are_called_in_another_way_are_left():
    [reason] = experts_in(accelerate(any_model("llama4_text", num_hidden_layers=1)).left)
    assert "not called with each token's experts" in reason


def test_experts_whose_weights_lie_in_another_way_are_left():
    model = any_model("glm4_moe", num_hidden_layers=2)
    model.model.layers[1].mlp.experts.is_transposed = True
    [reason] = experts_in(accelerate(model).left)
    assert "moe" in reason


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["deepseek_v3", "glm4_moe"])
@torch.no_grad()
def test_a_router_in_float32_feeds_experts_in_16_bits(kind):
    stock = any_model(kind, device="cuda", dtype=torch.bfloat16, num_hidden_layers=2)
    accelerate(ours := copy.deepcopy(stock), warmup=False)
    x = torch.randn(2, 9, 64, device="cuda", dtype=torch.bfloat16)
    found, wanted = (model.model.layers[1].mlp(x) for model in (ours, stock))
    torch.testing.assert_close(found, wanted, rtol=0, atol=0.03 * wanted.abs().max().item())
    assert "moe" in tunedb.stats()
