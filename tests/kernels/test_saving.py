"""A save is whole or changes nothing, other libraries read it right or stop, and what releases saved still loads."""

import itertools
import json
import os
import re
import resource
import shutil
import sys

import pytest
import torch
from checkpoint_helpers import (
    FOLDER,
    by_transformers,
    compressed,
    distance,
    edit,
    error,
    fp8,
    gptq,
    group,
    groups,
    load_file,
    logits,
    packed,
    projections,
    quantised,
    sample,
)
from tiny_models import build

from tunedb import UsageError
from tunedb_kernels import accelerate, from_pretrained
from tunedb_kernels.checkpoints import folders

RELEASED = FOLDER.with_name("saved-1")


@pytest.mark.parametrize("name", sorted(folder.name for folder in RELEASED.iterdir()))
def test_what_a_release_saved_still_loads(name):
    """Version 0.1 saved packed layout 1, and 0.2 compressed-tensors. Beside each are that version's logits."""
    model = from_pretrained(RELEASED / name)
    assert len(packed(model)) >= 4
    assert error(model, RELEASED / name) < 1e-4


def contents(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def source(tmp_path):
    folder = sample("gptq", tmp_path)
    (folder / "quantize_config.json").write_text("{}")
    return folder


def test_a_full_disk_leaves_the_folder_as_it_was(source, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # which the limit would cut short, for good
    before, model, limits = contents(source), from_pretrained(source), resource.getrlimit(resource.RLIMIT_FSIZE)
    for folder, most in itertools.product([source, source / "new" / "deeper"], [100, 20_000]):
        resource.setrlimit(resource.RLIMIT_FSIZE, (most, limits[1]))
        try:
            with pytest.raises(Exception, match="too large"):
                model.save_pretrained(folder)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert contents(source) == before
    assert not hasattr(model.config, "quantization_config")


def at_step(patch, step, fault):
    """The fault comes in place of the file system's call of that number."""
    steps = itertools.count()

    def failing(real):
        return lambda *args, **keywords: fault() if next(steps) == step else real(*args, **keywords)

    for name in ("replace", "fsync", "mkdir", "chmod"):
        patch.setattr(os, name, failing(getattr(os, name)))


def interrupt():
    raise KeyboardInterrupt


def test_a_fault_at_any_step_of_a_save_leaves_the_folder_as_it_was(source, monkeypatch):
    before, model = contents(source), from_pretrained(source, dtype=torch.float32)
    for step in itertools.count():
        try:
            with monkeypatch.context() as patch:
                at_step(patch, step, interrupt)
                model.save_pretrained(source, max_shard_size="30KB")
            break
        except KeyboardInterrupt:
            assert contents(source) == before
    assert step > 15
    after = contents(source)
    assert after["expected.json"] == before["expected.json"]
    assert not after.keys() & {"model.safetensors", "quantize_config.json", folders.WORK}
    assert logits(from_pretrained(source)).equal(logits(model))
    model.save_pretrained(source)
    assert [name for name in contents(source) if "safetensors" in name] == ["model.safetensors"]


def test_a_save_that_is_killed_at_any_step_is_undone_by_the_next_load(source, tmp_path, monkeypatch):
    """What a kill would leave is what the disk holds at that moment."""
    before, model, replace, moments = contents(source), from_pretrained(source), os.replace, []

    def copy_first(*paths):
        moments.append(shutil.copytree(source, tmp_path / str(len(moments))))
        replace(*paths)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", copy_first)
        model.save_pretrained(source)
    assert len(moments) == 7
    for left in moments:
        visible = {name: data for name, data in contents(left).items() if not name.startswith(folders.WORK)}
        assert "config.json" not in visible or visible in (before, contents(source))
        assert error(from_pretrained(left, dtype=torch.float32), left) < 2e-3
        assert contents(left) == before


def test_a_save_keeps_a_files_mode_and_does_not_write_through_a_link(source, tmp_path):
    shared = (source / "model.safetensors").rename(tmp_path / "blob")
    (source / "model.safetensors").symlink_to(shared)
    (source / "config.json").chmod(0o600)
    from_pretrained(source).save_pretrained(source)
    assert shared.read_bytes() == (FOLDER / "gptq" / "model.safetensors").read_bytes()
    assert (source / "config.json").stat().st_mode & 0o777 == 0o600


def test_a_save_that_would_spoil_something_is_refused(source):
    before, model = contents(source), from_pretrained(source)
    with pytest.raises(UsageError, match="another variant"):
        model.save_pretrained(source, variant="packed")
    with pytest.raises(UsageError, match="is a file"):
        model.save_pretrained(source / "config.json")
    assert contents(source) == before


def test_an_adapter_is_saved_alone_and_never_inside_the_model(tmp_path):
    peft = pytest.importorskip("peft")
    accelerate(model := build("qwen3", num_hidden_layers=1), "int8")
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["v_proj"]))
    with pytest.raises(UsageError, match="has an adapter"):
        model.save_pretrained(tmp_path)
    adapted.unload().add_adapter(peft.LoraConfig(target_modules=["q_proj"]))
    model.save_pretrained(tmp_path)
    assert all("q_proj.lora_" in key for key in load_file(tmp_path / "adapter_model.safetensors"))


def group_in_vllm(name, config):
    """Its rule: the ignored layers, then the first target that matches the name in the files, then the class."""

    def matches(target):
        return re.match(target[3:], name) if target.startswith("re:") else target == name

    listed = [*config["config_groups"].values()]
    if any(map(matches, config["ignore"])):
        return None
    return next((g for g in listed if any(map(matches, g["targets"]))), None) or next(
        g for g in listed if "Linear" in g["targets"]
    )


def assert_vllm_finds_each_layers_scheme(folder):
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    state = load_file(folder / "model.safetensors")
    for key, tensor in state.items():
        name, _, part = key.rpartition(".")
        if part in ("weight", "weight_packed") and tensor.ndim == 2:
            found = group_in_vllm(name, config)
            assert bool(found) == (f"{name}.weight_scale" in state), name
            if part == "weight_packed":
                assert tensor.shape[1] * 32 == state[f"{name}.weight_shape"][1] * found["weights"]["num_bits"]


@pytest.mark.parametrize(("family", "scheme"), [("mixtral", "int4"), ("mixtral", "fp8"), ("qwen3_moe", "int8")])
def test_others_read_a_mixture_whose_experts_are_plain(family, scheme, tmp_path):
    accelerate(model := build(family), scheme)
    model.save_pretrained(tmp_path)
    assert_vllm_finds_each_layers_scheme(tmp_path)
    pytest.importorskip("compressed_tensors")
    assert distance(logits(by_transformers(tmp_path)), logits(model)) < 1e-4


INT4, INT8 = (group([], 4), compressed(4)), (group([], 8, None), compressed(8, None))
FP8 = group([], 8, None, "float"), fp8()
W8A8 = INT8[0] | {"input_activations": {"num_bits": 8, "dynamic": True, "strategy": "token"}}, INT8[1]


@pytest.mark.parametrize(
    ("attention", "first", "second", "is_read"),
    [
        (INT8, INT4, INT4, True),
        (INT4, FP8, None, True),
        (INT4, INT4, None, False),
        (INT4, INT4, INT8, False),
        (INT4, W8A8, W8A8, False),
    ],
)
def test_others_read_packed_experts_right_or_stop(attention, first, second, is_read, tmp_path):
    """`first` and `second` are for the experts of the two layers."""
    schemes = {".*self_attn": attention, r".*\.0\.\w+\.experts": first, r".*\.1\.\w+\.experts": second}
    schemes = {pattern: scheme for pattern, scheme in schemes.items() if scheme}
    config = groups(*(fields | {"targets": [f"re:{pattern}"]} for pattern, (fields, _) in schemes.items()))

    def writer_of(name):
        return next((writer for pattern, (_, writer) in schemes.items() if re.match(pattern, name)), None)

    wanted = logits(quantised(build("mixtral", num_local_experts=2), tmp_path / "m", config, writer_of))
    from_pretrained(tmp_path / "m").save_pretrained(saved := tmp_path / "saved")
    assert distance(logits(from_pretrained(saved)), wanted) < 1e-4
    assert_vllm_finds_each_layers_scheme(saved)
    pytest.importorskip("compressed_tensors")
    if is_read:
        assert distance(logits(by_transformers(saved)), wanted) < 0.02  # it may widen fp8 to bfloat16
    else:
        with pytest.raises(ValueError, match="would misread this model's experts"):
            by_transformers(saved)


def test_others_stop_at_layers_that_their_architecture_lacks(tmp_path):
    config = {"quant_method": "gptq", "bits": 4, "group_size": 32}
    stock = build("gpt2")

    def transposed(w):
        wide, parts = gptq()(w.t())
        return wide.t(), parts

    wanted = logits(quantised(stock, tmp_path / "Conv1D", config, projections(transposed)))
    assert distance(logits(from_pretrained(tmp_path / "Conv1D")), wanted) < 1e-4
    quantised(build("qwen3"), tmp_path / "biases", config, projections(gptq()))
    edit(tmp_path / "biases", lambda state: state.update({"model.layers.0.mlp.down_proj.bias": torch.ones(64)}))
    for name in ("Conv1D", "biases"):
        (model := from_pretrained(tmp_path / name)).save_pretrained(tmp_path / name)
        assert logits(from_pretrained(tmp_path / name)).equal(logits(model))
        with pytest.raises((ImportError, ValueError), match=f"install compressed.tensors|{name}"):
            by_transformers(tmp_path / name)


def test_vllm_is_kept_from_joining_layers_of_different_kinds(tmp_path):
    special, usual = "model.layers.0.self_attn.k_proj", projections(compressed())
    config = groups(group(["Linear"]), group([special], bits=8))
    stock = quantised(build("qwen3"), tmp_path / "m", config, lambda n: compressed(8) if n == special else usual(n))
    from_pretrained(tmp_path / "m").save_pretrained(saved := tmp_path / "saved")
    config = json.loads((saved / "config.json").read_text())["quantization_config"]
    assert group_in_vllm("model.layers.0.self_attn.qkv_proj", config) is None
    assert group_in_vllm("model.layers.1.self_attn.qkv_proj", config)["weights"]["num_bits"] == 4
    pytest.importorskip("compressed_tensors")
    assert distance(logits(by_transformers(saved)), logits(stock)) < 1e-4
