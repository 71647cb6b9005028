"""What `quantize` reaches, and checkpoints whose files say a thing twice, or in another place."""

import json

import pytest
import torch
from checkpoint_helpers import by_transformers, distance, edit, error, load_file, logits, packed, sample, save_file
from helpers import run
from tiny_models import any_model, build
from torch import nn

from tunedb import UsageError
from tunedb_kernels import accelerate, from_pretrained

DOWN = "model.layers.0.mlp.down_proj"


@pytest.mark.parametrize("part", ["model", "model.layers.0.mlp", DOWN])
def test_a_model_with_a_quantised_part_is_saved_for_every_reader(part, tmp_path):
    accelerate((model := build("qwen3")).get_submodule(part), "int8")
    model.save_pretrained(tmp_path)
    assert packed(again := from_pretrained(tmp_path)).keys() == packed(model).keys()
    assert distance(logits(again), logits(model)) < 1e-5
    pytest.importorskip("compressed_tensors")
    assert distance(logits(by_transformers(tmp_path)), logits(model)) < 1e-5


def test_a_model_with_a_quantised_part_is_saved_so_by_a_process_that_unpickles_it(tmp_path):
    accelerate((model := build("qwen3")).get_submodule(DOWN), "int8")
    torch.save(model, tmp_path / "model.pt")
    run("-c", "import torch; torch.load('model.pt', weights_only=False).save_pretrained('saved')", cwd=tmp_path)
    config = json.loads((tmp_path / "saved" / "config.json").read_text())
    assert config["quantization_config"]["quant_method"] == "compressed-tensors"
    assert distance(logits(from_pretrained(tmp_path / "saved")), logits(model)) < 1e-5


@pytest.mark.parametrize("kind", ["gpt2", "falcon"])
@pytest.mark.parametrize("was_accelerated", [False, True])
def test_a_librarys_own_linear_layers_are_quantised(kind, was_accelerated):
    wanted = logits(model := any_model(kind))
    if was_accelerated:
        accelerate(model)
    accelerate(model, "int8")
    assert len(packed(model)) == 4 * model.config.num_hidden_layers
    assert 0 < distance(logits(model), wanted) < 0.03


def test_a_quantize_that_packs_nothing_says_so(caplog):
    with pytest.raises(UsageError, match="no linear layer that can be quantised"):
        accelerate(nn.Conv1d(4, 4, 1), "int8")
    accelerate(layer := nn.Linear(32, 32), "int8")
    accelerate(layer, "int4")
    assert "'int4' changes nothing" in caplog.text


@pytest.mark.parametrize(
    ("tuner", "options", "count"),
    [
        ("Lora", {"use_dora": True}, 6),
        ("HRA", {}, 6),
        ("AdaLora", {"total_step": 9}, 7),
        ("OFT", {}, 7),
        ("Vera", {}, 7),
    ],
)
def test_a_layer_is_spared_if_its_adapter_may_read_its_weight(tuner, options, count):
    peft = pytest.importorskip("peft")
    config = getattr(peft, f"{tuner}Config")(target_modules=["q_proj"], **options)
    wanted = logits(model := peft.get_peft_model(build("qwen3", num_hidden_layers=1), config).eval())
    accelerate(model, "int8")
    assert len(packed(model)) == count
    assert distance(logits(model), wanted) < 0.05


@pytest.mark.parametrize(
    ("name", "part", "change", "message"),
    [
        ("w8a8", "weight_scale", lambda scales: scales[:1], "need scales of shape"),
        ("fp8-channel", "weight_scale", lambda scales: scales[0, 0], "need scales of shape"),
        ("gptq-v2-ordered", "g_idx", lambda g_idx: g_idx.fill_(-1), "g_idx must"),
        ("w4a16-zeros", "weight_zero_point", lambda _: torch.ones(1, dtype=torch.int8), "its zero points are"),
    ],
)
def test_a_tensor_that_does_not_fit_the_config_is_refused(name, part, change, message, tmp_path):
    key = f"{DOWN}.{part}"
    with pytest.raises(UsageError, match=f"{DOWN}: .*{message}"):
        from_pretrained(sample(name, tmp_path, lambda state: state.update({key: change(state[key])})))


def test_notes_on_calibration_are_passed_over(tmp_path):
    notes = {"hyb_act": False, "v2": True, "v2_alpha": 0.25, "dynamic": {".*q_proj": {"hyb_act": True}}}
    folder = sample("gptq", tmp_path, quantization=lambda fields: fields.update(notes))
    assert error(from_pretrained(folder, dtype=torch.float32), folder) < 2e-3


def described(name, tmp_path, file="quantize_config.json"):
    folder = sample(name, tmp_path)
    (folder / file).write_text(json.dumps(json.loads((folder / "config.json").read_text())["quantization_config"]))
    return folder


def test_a_format_in_quantize_config_json_counts_and_must_not_be_contradicted(tmp_path):
    folder, short = described("gptq-v2-ordered", tmp_path), {"quant_method": "gptq", "bits": 4, "group_size": 32}
    edit(folder, config=lambda fields: fields.update(quantization_config=short))
    assert error(from_pretrained(folder, dtype=torch.float32), folder) < 2e-3
    edit(folder, config=lambda fields: fields.update(quantization_config=short | {"format": "gptq"}))
    with pytest.raises(UsageError, match=r"quantize_config\.json has format='gptq_v2'"):
        from_pretrained(folder)


@pytest.mark.parametrize(
    ("name", "file", "stem", "fields"),
    [
        ("auto-gptq", "quantize_config.json", "gptq_model-4bit-32g", {"bits": 4, "group_size": 32}),
        ("auto-gptq", "quantize_config.json", "own", {"bits": 4, "group_size": 32, "model_file_base_name": "own"}),
        ("awq", "quant_config.json", "model", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
    ],
)
def test_a_folder_may_be_described_only_beside_its_config(name, file, stem, fields, tmp_path):
    folder = edit(sample(name, tmp_path), config=lambda config: config.pop("quantization_config"))
    (folder / file).write_text(json.dumps(fields))
    (folder / "model.safetensors").rename(folder / f"{stem}.safetensors")
    from_pretrained(folder, dtype=torch.float32).save_pretrained(tmp_path / "saved")
    assert error(from_pretrained(tmp_path / "saved"), folder) < 2e-3


def test_a_plain_model_is_read_whatever_lies_beside_it(tmp_path):
    (model := build("qwen3")).save_pretrained(tmp_path)
    (tmp_path / "quantize_config.json").write_text('{"bits": 3}')
    assert distance(logits(from_pretrained(tmp_path)), logits(model)) < 1e-5


@pytest.mark.parametrize(("quantize", "key"), [(None, f"{DOWN}.weight"), ("fp8", f"{DOWN}.weight_scale")])
def test_a_tensor_may_be_in_two_shards_only_with_the_same_values(quantize, key, tmp_path):
    accelerate(model := build("qwen3"), quantize)
    model.save_pretrained(tmp_path, max_shard_size="30KB")
    files = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    other, tensor = tmp_path / max({*files.values()} - {files[key]}), load_file(tmp_path / files[key])[key]
    state = {name: t.clone() for name, t in load_file(other).items()}
    save_file(state | {key: tensor}, other, {"format": "pt"})
    assert distance(logits(from_pretrained(tmp_path)), logits(model)) < 1e-5
    save_file(state | {key: tensor * 3}, other, {"format": "pt"})
    with pytest.raises(UsageError, match=f"{key} is in .* another shard"):
        from_pretrained(tmp_path)
