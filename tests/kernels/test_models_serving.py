"""Lean layers, continuous batches, training, and models of other families."""

import copy

import pytest
import torch
from safetensors.torch import load_file, save_model
from tiny_models import CLOSE, OTHERS, SMALL, build, generated, prompts, transformers, unfused

import tunedb
from tunedb_kernels import accelerate, gated_linear, linear
from tunedb_kernels.models.layers import calls

pytestmark = pytest.mark.torch


def pair(family, device="cpu", quantize=None, **changes):
    stock = build(family, device, **changes)
    return stock, (ours := copy.deepcopy(stock)), accelerate(ours, quantize, warmup=False)


@pytest.mark.parametrize(
    ("quantize", "ops"),
    [
        (None, "rms_norm linear rotary_append decode_attention linear rms_norm gated_linear linear"),
        ("int4", "rms_norm quant_linear rotary_append decode_attention quant_linear add_rms_norm"),
    ],
)
@torch.no_grad()
def test_a_lean_layer_makes_few_calls_and_gives_what_its_parts_do(quantize, ops, monkeypatch):
    _, model, _ = pair("qwen3", quantize=quantize, num_hidden_layers=1, hidden_size=128, head_dim=64)
    made, ids = [], torch.tensor([[5]])
    for name in {*ops.split()}:
        call = getattr(calls, name)
        monkeypatch.setattr(calls, name, lambda *args, name=name, call=call: made.append(name) or call(*args))
    lean = model.model(ids).last_hidden_state
    assert " ".join(made).startswith(ops)
    with unfused(model):
        torch.testing.assert_close(lean, model.model(ids).last_hidden_state, **CLOSE)


def test_merged_weights_are_held_once_and_saved_and_loaded_as_before(tmp_path):
    stock, ours, _ = pair("llama")
    own = ours.model.layers[0].self_attn
    assert own.k_proj.weight.data_ptr() == own.q_proj.weight.data_ptr() + own.q_proj.weight.nbytes
    held = {p.untyped_storage().data_ptr(): p.untyped_storage().nbytes() for p in ours.parameters()}
    assert sum(held.values()) == sum(p.nbytes for p in stock.parameters())
    save_model(ours, tmp_path / "plain.safetensors")
    ours.save_pretrained(tmp_path)
    for name in ("plain", "model"):
        torch.testing.assert_close(load_file(tmp_path / f"{name}.safetensors"), stock.state_dict(), rtol=0, atol=0)
    for tensor in [*ours.state_dict().values(), *stock.state_dict().values()]:
        tensor.mul_(0.5)
    torch.testing.assert_close(generated(ours, prompts()[0]), generated(stock, prompts()[0]), **CLOSE)


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_generate_batch_gives_the_stock_tokens_by_varlen_attention(family, device):
    stock, ours, _ = pair(family, device)
    inputs = [[*range(1, n)] for n in (3, 30, 12)]
    expected = [
        stock.generate(torch.tensor([x], device=device), max_new_tokens=6)[0, len(x) :].tolist() for x in inputs
    ]
    config = transformers.GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1, pad_token_id=0)
    limits = transformers.ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=20)
    results = ours.generate_batch(inputs, config, continuous_batching_config=limits, progress_bar=False)
    assert {(*r.prompt_ids,): r.generated_tokens for r in results.values()} == dict(
        zip(map(tuple, inputs), expected, strict=True)
    )
    assert "varlen_attention" in tunedb.stats()
    assert ours.generate(torch.tensor(inputs[:1], device=device), max_new_tokens=6)[0, 2:].tolist() == expected[0]


@pytest.mark.parametrize(
    ("family", "ops"),
    [
        ("gemma3_text", {"rms_norm", "gated_linear", "decode_attention"}),
        ("phi3", {"rms_norm", "gated_linear", "decode_attention"}),
        ("gpt2", {"decode_attention"}),
        ("gpt_neox", {"decode_attention"}),
        ("olmo2", {"rms_norm", "gated_linear", "decode_attention"}),
        ("gpt_oss", {"rms_norm"}),
    ],
)
def test_other_decoders_are_recognised_by_what_they_compute(family, ops, device):
    stock = build(family, device)
    for parameter in stock.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    report = accelerate(ours := copy.deepcopy(stock), warmup=False)
    assert family == "gpt_oss" or any(name.endswith(".mlp") for name in report.replaced)
    for prompt in prompts(device):
        torch.testing.assert_close(generated(ours, prompt), generated(stock, prompt), **CLOSE)
    assert {*tunedb.stats()} - {"attention", "linear"} == ops


@pytest.mark.parametrize(("family", "fused"), [("gpt_neox", "layers.1.mlp"), ("gpt2", "h.1.mlp")])
@pytest.mark.parametrize("training", [False, True])
def test_a_plain_feed_forward_fuses_its_activation_and_keeps_its_dropout(family, fused, training):
    stock = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, **SMALL)).train(training)
    report = accelerate(ours := copy.deepcopy(stock))
    assert report.replaced[fused] == "linear"
    results = []
    for model in (ours, stock):
        torch.manual_seed(0)
        with torch.set_grad_enabled(training):
            results.append(model(**prompts()[1]).last_hidden_state)
    torch.testing.assert_close(*results, **CLOSE)


@pytest.mark.parametrize("op", [gated_linear, lambda x, w, _: linear(x, w, None, "gelu")], ids=["gated", "plain"])
def test_a_backward_computes_no_product_of_the_forward_again(op, formulas):
    x, gate, up = (torch.randn(8, 8, requires_grad=True) for _ in range(3))
    y = op(x, gate, up).sum()
    with torch.profiler.profile() as profile:
        y.backward()
    assert sum(event.name == "aten::mm" for event in profile.events()) == (4 if op is gated_linear else 2)


@pytest.mark.parametrize("family", [*OTHERS][:3])
def test_other_families_have_the_stock_gradients(family, device, formulas):
    (stock, ours, _), ids = pair(family, device), prompts(device)[0]["input_ids"]
    gradients = (torch.autograd.grad(m(ids, labels=ids).loss, [*m.parameters()]) for m in (ours, stock))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)
