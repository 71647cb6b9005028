"""A model's calls, as found by running it without its weights."""

import pytest
import torch
from tiny_models import any_inputs, any_model, build
from torch import nn

import tunedb
from tunedb.core import registry
from tunedb.lookup.buckets import bucket_of
from tunedb.runtime import serving
from tunedb.workloads import models, workload
from tunedb_kernels import accelerate
from tunedb_kernels.models.lines import Limits, lines_by_device

pytestmark = pytest.mark.torch


def lines_of(model, batch=2, context=32):
    [lines] = lines_by_device(model, Limits(batch, context), all_logits=True).values()
    return lines


def buckets(problems):
    return {(p.op, p.traits, bucket_of(registry.spec(p.op), p)) for p in problems}


@pytest.mark.parametrize("kind", ["gemma3", "olmo2", "qwen2_moe", "mamba", "t5", "bert", "vit"])
@torch.no_grad()
def test_the_lines_cover_what_a_model_of_any_kind_calls(kind, monkeypatch):
    model, called = any_model(kind), set()
    accelerate(model)
    entries = [workload.entry_of(line, registry.spec) for line in workload.read(lines_of(model))]
    monkeypatch.setattr(serving, "_refuse_miss", lambda problem, *_: called.add(problem))
    model(**any_inputs(model))
    assert called
    assert buckets(called) <= buckets(workload.to_tune(entries))


def test_the_layers_of_a_module_whose_inputs_are_not_known_are_run_alone():
    layers = {"a": nn.Linear(8, 16), "b": nn.Linear(8, 16), "c": nn.Linear(16, 4, bias=False).half()}
    accelerate(model := nn.ModuleDict(layers))
    found = {
        (line["shape"]["M"], line["shape"]["N"], line["shape"]["dtype"]): line["count"] for line in lines_of(model)
    }
    assert found == {
        ("1..2", 16, "float32"): 512,
        ("3..64", 16, "float32"): 2,
        ("1..2", 4, "float16"): 256,
        ("3..64", 4, "float16"): 1,
    }


def test_layers_that_are_alike_run_once_and_count_each(monkeypatch):
    def runs_and_count(layers):
        accelerate(model := build("qwen2", num_hidden_layers=layers))
        runs, kind = [], type(model.model.layers[0])
        with monkeypatch.context() as patch:
            patch.setattr(kind, "is_lean", lambda _: runs.append(1))
            [count] = [line["count"] for line in lines_of(model) if line["op"] == "decode_attention"]
        return len(runs), count

    runs, count = runs_and_count(1)
    assert runs_and_count(5) == (runs, 5 * count)


def test_a_layer_that_differs_from_the_others_is_run_too():
    model = build("qwen2", num_hidden_layers=3)
    model.model.layers[2].mlp = build("qwen2", intermediate_size=48).model.layers[0].mlp
    accelerate(model)
    assert {line["shape"]["N"] for line in lines_of(model) if line["op"] == "gated_linear"} == {48, 96}


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_recording_leaves_no_trace(quantize, monkeypatch):
    model, seen = build("qwen3_moe", attention_dropout=0.5).train(), []
    accelerate(model, quantize)
    expected = lines_of(model)
    model.model.norm.register_forward_hook(lambda *_: seen.append("hook"))
    monkeypatch.setattr(serving, "resolve", lambda *_: seen.append("lookup"))
    state, stats = torch.get_rng_state(), tunedb.stats()
    with torch.autocast("cpu"), torch.inference_mode(), torch.device("meta"):
        assert lines_of(model) == expected
    with nn.modules.module.register_module_forward_hook(lambda *_: seen.append("global hook")):
        assert lines_of(model)
    assert (seen, model.training, tunedb.stats()) == ([], True, stats)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("family", ["qwen2", "phi3"])
def test_each_gpu_has_its_share_of_the_heads_and_of_a_tied_head(family):
    config = build(family, tie_word_embeddings=True).config.to_dict()
    lines = [line for line in models.workload_of(config, models.Serving(tensor_parallel=2)) if "op" in line]
    assert {(line["shape"]["Hq"], line["shape"]["Hkv"]) for line in lines if "attention" in line["op"]} == {(2, 1)}
    assert {100, 200} & {line["shape"]["N"] for line in lines if line["op"] == "linear"} == {100}


def test_each_gpu_has_its_share_of_every_expert():
    lines = models.workload_of(build("mixtral").config.to_dict(), models.Serving(tensor_parallel=2))
    assert {(line["shape"]["E"], line["shape"]["N"]) for line in lines if line.get("op") == "moe"} == {(4, 48)}


def test_a_decoder_has_a_chain_of_one_layer_for_each_batch_size():
    def chains(config):
        lines = workload.of_ops(models.workload_of(config, models.Serving(max_batch=3, max_context=64)))
        return workload.chains_of(lines, registry.spec)

    one, two = chains(build("qwen3", num_hidden_layers=8).config.to_dict())
    layer = "rms_norm linear rotary_append decode_attention linear rms_norm gated_linear linear"
    assert " ".join(problem.op for problem in one) in f"{layer} {layer}" and len(one) == 8
    assert {problem.shape.get("M") or problem["B"] for problem in two} == {2}
    assert chains(any_model("bert").config.to_dict() | {"architectures": ["BertModel"]}) == []
