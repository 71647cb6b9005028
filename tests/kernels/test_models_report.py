"""The report says what runs, the dry run behind it leaves no trace, and a strict database's miss is the real one."""

import copy

import pytest
import torch
from tiny_models import CLOSE, any_model, build, generated, prompts, transformers
from torch import nn

import tunedb
from tunedb_kernels import accelerate

pytestmark = pytest.mark.torch

ATTENTION = {"attention", "decode_attention"}


def attention_in(part):
    return {name: text for name, text in part.items() if name.endswith(".self_attn")}


@pytest.mark.parametrize(
    ("kind", "changes", "reason"),
    [
        ("deepseek_v3", {}, "keys of 32 and values of 16"),
        ("llama", {"head_dim": 12}, "keys of 12"),
        ("llama", {"dtype": torch.float64}, "float64"),
    ],
)
def test_attention_that_the_ops_do_not_take_is_left_with_the_reason(kind, changes, reason):
    model = any_model(kind, num_hidden_layers=2, **changes)
    report = accelerate(model)
    generated(model, prompts()[1])
    assert not attention_in(report.replaced)
    assert [reason in text for text in attention_in(report.left).values()] == [True, True]
    assert not ATTENTION & {*tunedb.stats()}
    assert model.config._attn_implementation == "sdpa"


def test_soft_capped_attention_is_left():
    report = accelerate(any_model("gemma2", num_hidden_layers=1))
    assert not attention_in(report.replaced)
    assert attention_in(report.left)


def test_a_layer_with_an_argument_that_the_ops_lack_is_left():
    report = accelerate(any_model("deepseek_v32", num_hidden_layers=1, v_head_dim=32))
    assert not attention_in(report.replaced)
    assert attention_in(report.left)


def test_a_decoder_behind_a_vision_tower_runs_the_attention_that_is_reported():
    stock = any_model("llava", text_config={"num_hidden_layers": 2}, vision_config={"num_hidden_layers": 2})
    report = accelerate(ours := copy.deepcopy(stock))
    ids = torch.tensor([[stock.config.image_token_id] * 16 + [5, 6, 7]])
    prompt = {"input_ids": ids, "pixel_values": torch.randn(1, 3, 16, 16)}
    torch.testing.assert_close(generated(ours, prompt), generated(stock, prompt), **CLOSE)
    assert [*attention_in(report.replaced)] == [f"model.language_model.layers.{n}.self_attn" for n in (0, 1)]
    assert {*tunedb.stats()} >= ATTENTION


class OnlyOnAGpu(nn.Module):
    def __init__(self):
        super().__init__()
        self.seen = []

    def forward(self, x):
        self.seen.append(torch.rand(()))
        raise RuntimeError("no kernel for the CPU")


def test_a_module_beside_the_attention_need_not_run_on_the_cpu_and_sees_no_call():
    model, calls = build("llama").train(), []
    model.model.layers[0].mlp = own = OnlyOnAGpu()
    state = torch.get_rng_state()
    with nn.modules.module.register_module_forward_hook(lambda module, *_: calls.append(type(module))):
        report = accelerate(model)
    assert len(attention_in(report.replaced)) == 2
    assert (own.seen, model.training) == ([], True)
    assert not {*calls} & {OnlyOnAGpu, nn.Linear, nn.Embedding}
    assert torch.equal(torch.get_rng_state(), state)


def test_the_report_is_the_same_under_the_callers_modes():
    expected, model = accelerate(build("gpt2")), build("gpt2")
    with torch.autocast("cpu"), torch.inference_mode(), torch.device("meta"):
        assert accelerate(model) == expected


def test_a_model_of_any_size_is_looked_at_without_its_weights():
    config = transformers.AutoConfig.for_model("qwen2_moe", num_hidden_layers=2, num_experts=512, hidden_size=16384)
    config.num_attention_heads, config.moe_intermediate_size = 128, 65536
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    assert model.num_parameters() > 10**12
    assert len(attention_in(accelerate(model).replaced)) == 2
    assert model.model.layers[1].self_attn.tunedb_heads == (128, 16, 128)


@pytest.mark.parametrize("limit", [{"max_batch": 0}, {"max_context": "4k"}])
def test_a_limit_that_is_no_size_is_refused(limit):
    with pytest.raises(tunedb.UsageError, match=next(iter(limit))):
        accelerate(nn.Linear(8, 8), **limit)


@torch.no_grad()
def test_a_strict_database_names_the_fused_call_that_it_lacks_each_time(db):
    accelerate(gpt2 := build("gpt2"))
    accelerate(qwen := build("qwen2"))
    tunedb.tune("rms_norm", "M=1,N=64,dtype=float32", device="cpu", db=db)
    tunedb.configure(db=db, on_miss="error")
    for _ in range(2):
        with pytest.raises(tunedb.MissError, match="activation=gelu_tanh"):
            gpt2.transformer.h[0].mlp(torch.ones(1, 64))
        with pytest.raises(tunedb.MissError, match="N=128,K=64"):  # Q, K and V together
            qwen(torch.tensor([[5]]))


@pytest.mark.gpu
@pytest.mark.parametrize("graphs", [False, True])
def test_a_strict_database_stops_a_model_that_is_not_tuned_at_start_up(graphs, db):
    model = build("qwen2", "cuda", torch.float32, hidden_size=96, num_attention_heads=4)
    tunedb.configure(on_miss="error")
    with pytest.raises(tunedb.MissError, match=r"(?s)=96\b.*is not tuned.*tunedb tune --model"):
        accelerate(model, graphs=graphs)
