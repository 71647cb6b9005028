"""Every tensor of a checkpoint is read, or the checkpoint is refused: those that it has, and those that it needs."""

import copy

import pytest
import torch
from checkpoint_helpers import (
    FOLDER,
    IDS,
    awq,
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
from tiny_models import any_model, build, transformers

import tunedb
from tunedb import UsageError
from tunedb.workloads import models
from tunedb_kernels import accelerate, from_pretrained

Q = "model.layers.0.self_attn.q_proj"
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True}


def assert_is(folder, stock, tmp_path):
    """Also once it has been saved."""
    model = from_pretrained(folder)
    assert distance(logits(model), logits(stock)) < 1e-4
    model.save_pretrained(tmp_path / "saved")
    assert distance(logits(from_pretrained(tmp_path / "saved")), logits(stock)) < 1e-4
    return model


def test_awqs_scales_for_activations_are_applied(tmp_path):
    folder, names = tmp_path / "awq", [f"model.layers.{index}.mlp" for index in range(2)]
    config = {"quant_method": "awq", "group_size": 32}
    stock = quantised(any_model("starcoder2", num_hidden_layers=2), folder, config, projections(awq))
    scales = {name: torch.rand(128) + 0.5 for name in names}
    edit(folder, lambda state: state.update({f"{name}.act.scales": scales[name] for name in names}))
    for name in names:
        stock.get_submodule(name).c_proj.weight.data /= scales[name]
    assert_is(folder, stock, tmp_path)
    with pytest.raises((ImportError, ValueError), match=r"compressed.tensors|scales for activations"):
        by_transformers(tmp_path / "saved")
    with pytest.raises(UsageError, match=r"lacks model\.layers\.1\.mlp\.act\.scales"):
        from_pretrained(edit(folder, lambda state: state.pop(f"{names[1]}.act.scales")))


@pytest.mark.parametrize(("method", "block"), [("row", None), ("block", 32)])
def test_gptqmodels_fp8_scales_divide(method, block, tmp_path):
    config = {"quant_method": "fp8", "method": "fp8", "bits": 8, "format": "float8_e4m3fn"}
    config |= {"weight_scale_method": method, "weight_scale_semantics": "inverse"}
    config["weight_block_size"] = block and [block, block]
    writer = fp8("weight_scale_inv", block, lambda scales: 1 / scales.squeeze(1))
    assert_is(tmp_path / "fp8", quantised(build("qwen3"), tmp_path / "fp8", config, projections(writer)), tmp_path)


@pytest.mark.parametrize(
    ("kind", "layer", "is_packed"),
    [
        ("phimoe", "gate", False),
        ("falcon", "dense", True),
        ("mamba", "dt_proj", False),
        ("bloom", "dense_4h_to_h", True),
        ("qwen2", "embed_tokens", False),
    ],
)
def test_a_layer_is_packed_only_if_it_is_just_a_product(kind, layer, is_packed, tmp_path):
    """A router that is an `nn.Linear`, a subclass that adds nothing, a weight that is read, and a tied embedding."""
    plain = any_model(kind, num_hidden_layers=1, tie_word_embeddings=True)
    stock = quantised(plain, tmp_path / kind, {"quant_method": "fp8"}, lambda name: name.endswith(layer) and fp8())
    assert bool(packed(assert_is(tmp_path / kind, stock, tmp_path))) == is_packed


def test_a_quantised_head_is_not_tied_to_the_embedding(tmp_path):
    stock = quantised(build("qwen3"), tmp_path / "m", GPTQ, lambda name: name == "lm_head" and gptq())
    edit(tmp_path / "m", config=lambda fields: fields.update(tie_word_embeddings=True))
    assert_is(tmp_path / "m", stock, tmp_path)


def test_a_group_that_names_a_layer_outranks_an_earlier_pattern(tmp_path):
    config = groups(group(["re:.*_proj$"]), group([Q], bits=8))
    others = projections(compressed())
    stock = quantised(build("qwen3"), tmp_path / "m", config, lambda n: compressed(8) if n == Q else others(n))
    assert packed(assert_is(tmp_path / "m", stock, tmp_path))[f"{Q}.weight"].scheme == "int8"


def mixture(**changes):
    return build("mixtral", num_hidden_layers=1, hidden_size=128, intermediate_size=64, **changes)


@pytest.mark.parametrize(
    ("odd", "bits", "size", "form"),
    [("w2", 4, 32, "int4_g32"), ("w2", 8, 64, "int8_g64"), ("w3", 8, -1, "int8_g64"), ("2.w1", 4, 32, "int4_g32")],
)
def test_experts_layers_may_differ_in_groups_and_bits(odd, bits, size, form, tmp_path):
    config = GPTQ | {"group_size": 64, "dynamic": {f"+:.*{odd}$": {"bits": bits, "group_size": size}}}
    special, usual = gptq(bits, max(size, 0)), projections(gptq(4, 64))
    stock = quantised(mixture(), tmp_path / "m", config, lambda name: special if name.endswith(odd) else usual(name))
    experts = assert_is(tmp_path / "m", stock, tmp_path).model.layers[0].mlp.experts
    assert experts.gate_up_proj.form.name == experts.down_proj.form.name == form
    lines = models.workload_of(models.read_config(tmp_path / "m"), models.Serving())
    assert {line["shape"]["weights"] for line in lines if line.get("op") == "quant_moe"} == {form}


@pytest.mark.gpu
@pytest.mark.parametrize(("bits", "size"), [(4, 32), (8, 64)])
def test_experts_that_differ_run_on_a_gpu(bits, size, tmp_path):
    config = GPTQ | {"group_size": 64, "dynamic": {"+:.*w2$": {"bits": bits, "group_size": size}}}
    special, usual = gptq(bits, size), projections(gptq(4, 64))
    plain = mixture(num_local_experts=2)  # all are chosen, so rounding cannot change the routing
    stock = quantised(plain, tmp_path / "m", config, lambda name: special if name.endswith("w2") else usual(name))
    model = from_pretrained(tmp_path / "m", dtype=torch.float16, warmup=False).cuda()
    assert distance(logits(model), logits(stock)) < 0.02
    assert "quant_moe" in tunedb.stats()
    model.save_pretrained(tmp_path / "saved")
    assert distance(logits(from_pretrained(tmp_path / "saved", dtype=torch.float32)), logits(stock)) < 0.02


def test_experts_may_be_narrower_than_a_block(tmp_path):
    config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    assert_is(tmp_path / "m", quantised(mixture(), tmp_path / "m", config, projections(fp8(block=128))), tmp_path)


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("awq", f"{Q}.pre_quant_scale"),
        ("awq", f"{Q}.g_idx"),
        ("awq", "model.layers.0.mlp.act_fn.scales"),
        ("gptq", f"{Q}.lora_A.weight"),
        ("gptq", f"{Q}.weight"),
        ("gptq", "model.layers.0.input_layernorm.bias"),
        ("w4a16", f"{Q}.weight_global_scale"),
        ("w4a16", "model.rotation.weight"),
        ("w4a16", "model.layers.1.input_layernorm.weight"),
        ("fp8-experts", "model.layers.0.mlp.experts.0.up_proj.bias"),
        ("fp8-experts", f"{Q}.weight_scale"),
    ],
)
def test_an_unknown_tensor_is_refused_by_name(name, key, tmp_path):
    with pytest.raises(UsageError, match=f"know the tensor .*{key.rpartition('.')[2]}"):
        from_pretrained(sample(name, tmp_path, lambda state: state.update({key: torch.ones(128)})))


def test_tensors_that_change_nothing_are_passed_over(tmp_path):
    keys = ["model.layers.0.self_attn.k_scale", f"{Q}.input_scale", "model.layers.0.self_attn.rotary_emb.inv_freq"]
    keys += ["mtp.fc.weight", "model.layers.1.eh_proj.weight"]
    folder = sample("w4a16", tmp_path, lambda state: state.update({key: torch.ones(1) for key in keys}))
    edit(folder, config=lambda fields: fields.update(num_nextn_predict_layers=1))
    assert error(from_pretrained(folder, dtype=torch.float32), FOLDER / "w4a16") < 2e-3


def test_a_plain_checkpoint_may_have_other_heads_but_no_unknown_tensor_in_a_layer(tmp_path):
    (stock := build("qwen3")).save_pretrained(tmp_path)
    edit(tmp_path, lambda state: state.update({"reward.weight": torch.ones(1, 64)}))
    assert distance(logits(from_pretrained(tmp_path)), logits(stock)) < 1e-4
    with pytest.raises(UsageError, match=r"q_proj\.bias"):
        from_pretrained(edit(tmp_path, lambda state: state.update({f"{Q}.bias": torch.ones(128)})))


@pytest.mark.parametrize("name", ["awq", "gptq-v2-ordered", "w4a16-zeros", "fp8-tensor"])
def test_without_any_one_tensor_a_checkpoint_is_refused_or_the_same(name, tmp_path):
    for key in [key for key in load_file(FOLDER / name / "model.safetensors") if key.startswith(Q)]:
        folder = sample(name, tmp_path / key, lambda state, key=key: state.pop(key))
        if key.endswith(("weight_shape", "input_scale")):
            assert error(from_pretrained(folder, dtype=torch.float32), FOLDER / name) < 2e-3
        else:
            with pytest.raises(UsageError, match="q_proj"):
                from_pretrained(folder)


@pytest.mark.parametrize(
    ("name", "key", "change", "message"),
    [
        ("w4a16", f"{Q}.weight_shape", lambda t: t - 1, "weight_shape"),
        ("w4a16-zeros", f"{Q}.weight_scale", lambda t: t[:1, :1], "need scales of shape"),
        ("w4a16", "model.norm.weight", lambda t: t[:1], r"model\.norm\.weight"),
        ("w8a8", f"{Q}.weight", lambda t: t.view(torch.uint8), "uint8"),
        ("awq", f"{Q}.qweight", torch.flatten, "no matrix"),
    ],
)
def test_a_tensor_that_contradicts_the_config_is_refused(name, key, change, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        from_pretrained(sample(name, tmp_path, lambda state: state.update({key: change(state[key])})))


def test_zero_points_that_contradict_the_config_are_refused(tmp_path):
    with pytest.raises(UsageError, match="checkpoint_format"):
        from_pretrained(sample("gptq-8", tmp_path, None, lambda q: q.update(format=None, checkpoint_format="gptq_v2")))
    symmetric = groups(group(["Linear"], size=64))
    with pytest.raises(UsageError, match="weight_zero_point is not 0"):
        from_pretrained(sample("w4a16-zeros", tmp_path, None, lambda q: q.update(symmetric)))


def test_a_quantised_layer_that_no_group_targets_is_refused(tmp_path):
    with pytest.raises(UsageError, match="no group"):
        from_pretrained(sample("w4a16", tmp_path, None, lambda q: q.update(groups(group([Q], size=128)))))


def as_bin(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    return folder


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int32, torch.float8_e4m3fn])
@pytest.mark.parametrize("is_bin", [True, False])
def test_codes_are_never_taken_for_weights(dtype, is_bin, tmp_path):
    build("qwen3").save_pretrained(tmp_path)
    edit(tmp_path, lambda state: state.update({f"{Q}.weight": (100 * state[f"{Q}.weight"]).to(dtype)}))
    with pytest.raises(UsageError, match=r"q_proj\.weight, which is in"):
        from_pretrained(as_bin(tmp_path) if is_bin else tmp_path)


def test_a_bin_checkpoint_is_read_only_with_its_quantization_config(tmp_path):
    folder = as_bin(sample("w8a8", tmp_path))
    assert error(from_pretrained(folder, dtype=torch.float32), FOLDER / "w8a8") < 2e-3
    with pytest.raises(UsageError, match="no quantization_config"):
        from_pretrained(edit(folder, config=lambda fields: fields.pop("quantization_config")))


@pytest.mark.parametrize("family", ["llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe"])
def test_what_a_config_omits_has_its_librarys_default(family):
    sizes = {"num_attention_heads": 64, "hidden_size": 4096, "num_hidden_layers": 1}
    whole = transformers.AutoConfig.for_model(family, **sizes).to_dict()
    short = {key: value for key, value in whole.items() if key not in ("num_key_value_heads", "head_dim")}
    assert models.workload_of(short, models.Serving()) == models.workload_of(whole, models.Serving())


@pytest.fixture
def theirs():
    """As `transformers` holds an FP8 checkpoint on a GPU."""
    replace = pytest.importorskip("transformers.integrations.finegrained_fp8").replace_with_fp8_linear
    config = transformers.AutoConfig.from_pretrained(FOLDER / "fp8-experts")
    quantization, config.quantization_config = config.quantization_config, None
    model = replace(
        transformers.AutoModelForCausalLM.from_config(config), ["lm_head"], transformers.FineGrainedFP8Config()
    )
    state = load_file(FOLDER / "fp8-experts" / "model.safetensors")
    experts = "model.layers.0.mlp.experts"
    for name, roles in {"gate_up_proj": ["gate_proj", "up_proj"], "down_proj": ["down_proj"]}.items():
        for ending in ("", "_scale_inv"):
            each = [torch.cat([state.pop(f"{experts}.{e}.{role}.weight{ending}") for role in roles]) for e in range(2)]
            state[f"{experts}.{name}{ending}"] = torch.stack(each)
    state = {key: tensor.float() if tensor.element_size() == 2 else tensor for key, tensor in state.items()}
    model.load_state_dict(state | {"lm_head.weight": state["model.embed_tokens.weight"]}, assign=True)
    model.config.quantization_config = copy.deepcopy(quantization)
    return model.eval()


def test_another_librarys_fp8_layers_are_converted(theirs):
    accelerate(theirs)
    assert len(packed(theirs)) == 6
    assert error(theirs, FOLDER / "fp8-experts") < 2e-3


def test_another_librarys_layer_is_left_if_anything_of_it_is_unknown(theirs, tmp_path):
    theirs.get_submodule(Q).register_buffer("smoothing", torch.ones(128))
    theirs.model.layers[0].mlp.experts._apply_gate = lambda x: x.chunk(2, -1)[0]
    left = accelerate(theirs).left
    assert "smoothing" in left[Q]
    assert "gate" in left["model.layers.0.mlp.experts"]
    with pytest.raises(UsageError, match="still another library's"):
        theirs.save_pretrained(tmp_path)


def test_another_librarys_model_is_left_if_its_config_has_an_unknown_key(theirs):
    theirs.config.quantization_config["rotation"] = "hadamard"
    assert "rotation" in accelerate(theirs).left[Q]
    assert not packed(theirs)


@pytest.mark.parametrize("safe", [True, False])
@pytest.mark.parametrize(("tuner", "is_first"), [("lora", True), ("lora", False), ("ia3", False)])
def test_an_adapter_is_not_merged_into_codes(tuner, is_first, safe):
    peft, model = pytest.importorskip("peft"), build("qwen3", num_hidden_layers=1)
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    if tuner == "ia3":
        config = peft.IA3Config(target_modules=["v_proj"], feedforward_modules=[], init_ia3_weights=False)
    if not is_first:
        accelerate(model, "int8")
    model = peft.get_peft_model(model, config)
    if is_first:
        accelerate(model, "int8")
    adapted = model(IDS).logits
    with pytest.raises(UsageError, match="cannot be merged"):
        model.merge_and_unload(safe_merge=safe)
    assert model(IDS).logits.equal(adapted)


def test_the_caller_may_cut_layers_off_or_map_them_to_devices(tmp_path):
    stock = quantised(build("qwen2"), tmp_path / "m", GPTQ, projections(gptq()))
    short = from_pretrained(tmp_path / "m", num_hidden_layers=1, layer_types=["full_attention"])
    assert len(packed(short)) == 7
    pytest.importorskip("accelerate")
    mapped = from_pretrained(tmp_path / "m", device_map="auto", warmup=False)
    assert distance(logits(mapped.cpu()), logits(stock)) < 1e-4
