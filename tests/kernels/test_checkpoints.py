"""Quantised checkpoints. Those in tests/checkpoints are from their own libraries: see tools/write_checkpoints.py."""

import json
import shutil

import pytest
import torch
from checkpoint_helpers import FOLDER, load_file, packed, save_file
from tiny_models import build, prompts, transformers, unfused
from torch import nn

import tunedb
from tunedb import UsageError
from tunedb.core import registry
from tunedb.lookup.buckets import bucket_of
from tunedb.runtime import serving
from tunedb.workloads import models, workload
from tunedb_kernels import accelerate, from_pretrained

NAMES = sorted(folder.name for folder in FOLDER.iterdir())
IDS = prompts()[0]["input_ids"]


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def error(model, name):
    """Against what the checkpoint's own library computes."""
    ids, logits = map(torch.tensor, json.loads((FOLDER / name / "expected.json").read_text()).values())
    return (model(ids.to(model.device)).logits.cpu() - logits).norm() / logits.norm()


def changed(tmp_path, name, tensors=lambda state: state, **fields):
    folder = shutil.copytree(FOLDER / name, tmp_path / name)
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = fields.get("quant_method", True) and config["quantization_config"] | fields
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors(load_file(FOLDER / name / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize("name", NAMES)
def test_a_checkpoint_gives_its_librarys_logits_and_is_saved_without_loss(name, tmp_path):
    model = from_pretrained(FOLDER / name, dtype=torch.float32)
    assert len(packed(model)) >= 6
    assert error(model, name) < 2e-3  # the libraries round each weight to float16
    model.save_pretrained(tmp_path)
    again = packed(from_pretrained(tmp_path, dtype=torch.float32))
    assert all(torch.equal(again[layer].dequantize(), weight.dequantize()) for layer, weight in packed(model).items())
    theirs, ours = (load_file(folder / "model.safetensors") for folder in (FOLDER / name, tmp_path))
    if "compressed-tensors" in (FOLDER / name / "config.json").read_text():
        assert {*ours} == {key for key in theirs if "input_scale" not in key}
        assert all((ours[key].double() == theirs[key].double()).all() for key in ours)


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
def test_a_checkpoint_runs_on_a_gpu(name):
    model = from_pretrained(FOLDER / name, dtype=torch.float16, warmup=False).cuda()
    assert error(model, name) < (0.1 if any(weight.rounds_activations for weight in packed(model).values()) else 0.01)


@pytest.mark.parametrize("name", ["w4a16-zeros", "fp8-experts"])
def test_the_derived_workload_follows_the_quantization_config(name, monkeypatch):
    called, model = set(), from_pretrained(FOLDER / name, dtype=torch.float16)
    monkeypatch.setattr(serving, "_refuse_miss", lambda problem, *_: called.add(problem))
    model.generate(IDS % 32, max_new_tokens=2)
    with unfused(model):
        model.generate(IDS % 32, max_new_tokens=2)
    assert_derived(called, models.read_config(FOLDER / name), dtype="float16")


@pytest.mark.parametrize("family", ["gpt_neox", "phi3", "gemma2"])
def test_any_architectures_workload_is_derived(family, monkeypatch):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 4}
    config = transformers.AutoConfig.for_model(family, **sizes, vocab_size=200, pad_token_id=0)
    called, model = set(), transformers.AutoModelForCausalLM.from_config(config)
    accelerate(model, "int8")
    monkeypatch.setattr(serving, "_refuse_miss", lambda problem, *_: called.add(problem))
    model.generate(IDS, max_new_tokens=2)
    assert_derived(called, config.to_dict(), dtype="float32", quantize="int8")


def test_a_built_model_takes_a_dtypes_short_name():
    config = models.read_config(FOLDER / "w8a8")
    short, full = (models.workload_of(config, models.Serving(dtype=name)) for name in ("bf16", "bfloat16"))
    assert short == full


def assert_derived(called, config, **how):
    lines = workload.read(models.workload_of(config, models.Serving(**how, max_batch=1, max_context=16)))
    derived = workload.to_tune(workload.entry_of(line, registry.spec) for line in lines)

    def buckets(problems):
        return {(p.op, p.traits, bucket_of(registry.spec(p.op), p)) for p in problems}

    assert buckets(called) <= buckets(derived)
    greedy = [problem for problem in derived if problem.op not in ("draw", "top_k_top_p")]
    assert {(p.op, p.shape.get("N")) for p in called} == {(p.op, p.shape.get("N")) for p in greedy}


@pytest.mark.parametrize("ranks", [2, 8])
def test_a_quantised_checkpoint_is_divided_among_gpus_as_a_plain_model_is(ranks):
    def sizes(config, quantize=None):
        lines = models.workload_of(config, models.Serving(tensor_parallel=ranks, quantize=quantize))
        return {(line["shape"]["N"], line["shape"]["K"]) for line in lines if "linear" in line.get("op", "")}

    plain = build("qwen3", num_attention_heads=8, num_key_value_heads=4).config.to_dict()
    assert sizes(plain | {"quantization_config": {"quant_method": "awq"}}) == sizes(plain, "int4")


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("awq", {"quant_method": "bitsandbytes"}, "method 'bitsandbytes'. It runs GPTQ in 4 or 8 bits; AWQ"),
        ("awq", {"version": "gemv"}, "AWQ of the version 'gemv'"),
        ("awq", {"group_size": 64}, "need scales of shape"),
        ("awq", {"quant_method": None}, "no quantization_config that says how"),
        ("auto-gptq", {"bits": 3}, "GPTQ in 3 bits"),
        ("auto-gptq", {"bits": 8}, "where the model has"),
        ("w4a16", {"config_groups": {"a": {"weights": {}, "targets": 3}, "b": 4}}, "cannot be read"),
        ("w4a16", {"format": "nvfp4-pack-quantized", "sparsity_config": {"format": "sparse-24"}}, "sparse format"),
    ],
)
def test_another_scheme_is_refused_by_name(name, fields, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        from_pretrained(changed(tmp_path, name, **fields))


@pytest.mark.parametrize("lost", ["q_proj.", "q_proj.weight_scale", "experts.1.up_proj", "model.norm"])
def test_a_missing_tensor_is_never_replaced_by_a_random_one(lost, tmp_path):
    folder = changed(tmp_path, "fp8-experts", lambda state: {key: t for key, t in state.items() if lost not in key})
    with pytest.raises(UsageError, match=lost.split(".")[0]):
        from_pretrained(folder)


@pytest.mark.parametrize(("family", "quantize"), [("llama", "int4"), ("qwen2", "int8"), ("mixtral", "fp8")])
def test_a_model_that_we_quantised_loads_in_every_way(family, quantize, tmp_path):
    accelerate(model := build(family), quantize)
    model.save_pretrained(tmp_path / "new")
    type(model).save_pretrained(model, tmp_path / "old")  # as version 0.1 did
    loaded = [from_pretrained(tmp_path / form) for form in ("new", "old")]
    for form in ("new", "old") if family != "mixtral" else ():  # whose files name its experts otherwise
        accelerate(other := build(family, initializer_range=0.1), quantize)
        other.load_state_dict(load_file(tmp_path / form / "model.safetensors"), strict=family != "qwen2")
        loaded.append(other)
    for other in loaded:
        torch.testing.assert_close(other(IDS).logits, model(IDS).logits)
    with pytest.raises(UsageError, match="is quantised, and takes only"):
        model.load_state_dict(build(family).state_dict(), strict=False)


def test_a_plain_checkpoint_is_loaded_and_accelerated(tmp_path):
    (stock := build("qwen3")).save_pretrained(tmp_path)
    torch.testing.assert_close(from_pretrained(tmp_path)(IDS).logits, stock(IDS).logits, atol=1e-3, rtol=1e-3)
    assert "gated_linear" in tunedb.stats()
    assert len(packed(from_pretrained(tmp_path, quantize="int8"))) == 14


@pytest.mark.parametrize("name", [name for name in NAMES if "ordered" not in name])
def test_transformers_reads_what_we_save_and_accelerate_converts_that(name, tmp_path):
    pytest.importorskip("compressed_tensors")
    from_pretrained(FOLDER / name, dtype=torch.float32).save_pretrained(tmp_path)
    theirs, ours = (transformers.AutoModelForCausalLM.from_pretrained(tmp_path) for _ in range(2))
    accelerate(ours)
    assert error(theirs, name) < (0.1 if "8" in name else 2e-3)  # it rounds activations
    assert len(packed(ours)) >= 4
    assert error(ours, name) < (0.02 if "experts" in name else 2e-3)  # it may have widened those to bfloat16


@pytest.mark.parametrize("is_first", [True, False])
def test_lora_goes_on_before_or_after_quantising_and_stays_exact(is_first):
    peft, model = pytest.importorskip("peft"), build("qwen3")
    config = peft.LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    if not is_first:
        accelerate(model, "int8")
    accelerate(model := peft.get_peft_model(model, config), "int8" if is_first else None)
    assert len(packed(model)) == 14
    assert not any("lora_" in name for name in packed(model))
    with torch.enable_grad():
        model(IDS, labels=IDS).loss.backward()
    assert all(p.grad.any() for name, p in model.named_parameters() if "lora_" in name)
    with model.disable_adapter():
        without = model(IDS).logits
    assert not torch.allclose(model(IDS).logits, without)


def test_an_adapters_layers_are_not_quantised():
    model = nn.ModuleDict({"base_layer": nn.Linear(32, 32), "lora_A": nn.ModuleDict({"default": nn.Linear(32, 32)})})
    accelerate(model, "int8")
    assert [*packed(model)] == ["base_layer.weight"]
