"""Lean layers, replayed steps, continuous batches, training, and models of other families."""

import copy

import pytest
import torch
from safetensors.torch import load_file, save_model
from tiny_models import CLOSE, EXTRAS, OTHERS, SMALL, build, generated, prompts, transformers

import tunedb
from tunedb.runtime import serving
from tunedb_kernels import accelerate, gated_linear, linear
from tunedb_kernels.models import calls, generating, stepping

pytestmark = pytest.mark.torch


@pytest.fixture
def steps(monkeypatch):
    """The stepper of each step. On the CPU they run without a graph."""
    taken, step = [], stepping.Stepper.__call__
    monkeypatch.setattr(generating, "DEVICES", ["cpu", "cuda"])
    monkeypatch.setattr(stepping, "SPARE", 4)
    monkeypatch.setattr(stepping.Stepper, "__call__", lambda self, tokens: taken.append(self) or step(self, tokens))
    return taken


def pair(family, device="cpu", quantize=None, graphs=False, **changes):
    stock = build(family, device, **changes)
    return stock, (ours := copy.deepcopy(stock)), accelerate(ours, quantize, graphs=graphs, warmup=False)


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
    model.model.layers[0].tunedb_is_lean = False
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


def test_a_strict_database_that_has_only_the_unfused_calls_still_serves(monkeypatch):
    def refuse(problem, *_):
        if problem.op == "rotary_append" or problem.shape.get("residual") or problem.shape.get("N") == 128:
            raise tunedb.MissError(str(problem))

    stock, ours, _ = pair("qwen2")
    monkeypatch.setattr(serving, "_refuse_miss", refuse)
    torch.testing.assert_close(generated(ours, prompts()[1]), generated(stock, prompts()[1]), **CLOSE)


@pytest.mark.parametrize("family", [*EXTRAS, "gemma3_text", "gpt2"])
def test_replayed_steps_give_the_stock_tokens_as_the_cache_grows(family, device, steps):
    stock, ours, _ = pair(family, device)
    for prompt in prompts(device):
        assert accelerate(ours, warmup=False, graphs=True).replaced[""] == "graphs"
        steps.clear()
        assert torch.equal(*(model.generate(**prompt, max_new_tokens=14, do_sample=False) for model in (ours, stock)))
        assert len(steps) == 13
        waits = family in ("mixtral", "qwen3_moe")  # as the stock experts do in float32
        assert steps[0].is_capturable == (device == "cuda" and not waits)


@pytest.mark.gpu
def test_the_step_of_a_mixture_in_16_bits_is_captured(steps):
    model, prompt = pair("qwen3_moe", "cuda", graphs=True, dtype=torch.bfloat16)[1], prompts("cuda")[1]
    replayed = model.generate(**prompt, max_new_tokens=6)
    assert steps[0].is_capturable
    logits = model(replayed[:1, :-1]).logits[0, 8:].float()
    assert (logits.amax(1) - logits.gather(1, replayed[0, 9:, None])[:, 0]).max() < 0.3


def test_a_quantised_models_steps_are_replayed(device, steps):
    _, model, _ = pair("qwen2", device, "int8", graphs=True)
    for prompt in prompts(device):
        steps.clear()
        replayed = model.generate(**prompt, max_new_tokens=6)
        assert len(steps) == 5
        assert torch.equal(replayed, model.generate(**prompt, max_new_tokens=6, return_dict_in_generate=True).sequences)


def test_replayed_steps_sample_stop_and_stream_as_the_stock_loop_does(device, steps):
    class Streamer(list):
        put, end = list.append, lambda self: self.append(torch.zeros(()))

    (stock, ours, _), prompt, results = pair("qwen2", device, graphs=True), prompts(device)[1], []
    options = {"do_sample": True, "top_k": 20, "repetition_penalty": 1.3, "eos_token_id": [*range(1, 60)]}
    for model in (stock, ours):
        torch.manual_seed(1)
        results.append([model.generate(**prompt, **options, max_new_tokens=40, streamer=(seen := Streamer())), *seen])
    assert steps
    assert results[0][0].shape[1] < 49
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("case", ["beams", "scores", "static", "right padding", "a hook", "a cache"])
def test_what_a_graph_cannot_serve_takes_the_ordinary_path(case, steps):
    (stock, ours, _), results = pair("llama", graphs=True), []
    for model in (stock, ours):
        options = {
            "beams": {"num_beams": 2},
            "scores": {"return_dict_in_generate": True, "output_scores": True},
            "static": {"cache_implementation": "static"},
            "a cache": {"past_key_values": transformers.DynamicCache()},
        }.get(case, {})
        if case == "a hook":
            model.model.norm.register_forward_hook(lambda *_: None)
        prompt = prompts(side="right" if case == "right padding" else "left")[1]
        result = model.generate(**prompt, **options, max_new_tokens=4)
        results.append(getattr(result, "sequences", result))
    assert not steps
    assert torch.equal(*results)


def test_a_model_that_cannot_have_graphs_is_told_why():
    assert "its attention is not the tuned one" in pair("llama", graphs=True, attn_implementation="eager")[2].left[""]
    assert "no generate()" in accelerate(torch.nn.Sequential(), graphs=True).left[""]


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


@pytest.mark.parametrize(("family", "fused"), [("bert", "encoder.layer.1.intermediate"), ("gpt2", "h.1.mlp")])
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
