"""The one reader of a `quantization_config`, and what `--engine` makes of it."""

import json
import logging

import pytest

from tunedb import Quantization, UsageError
from tunedb.workloads import models
from tunedb.workloads.engine_models import shapes_of

LAYER = "model.layers.1.mlp.down_proj"
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
EIGHT = {"type": "float", "num_bits": 8}


def read(quantization):
    return Quantization.of({"quantization_config": quantization})


def groups(*listed, **fields):
    numbered = {f"group_{place}": each for place, each in enumerate(listed)}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": numbered, **fields}


def ints(target, size, **fields):
    return {"targets": [target], "weights": {"num_bits": 4, "group_size": size, **fields}}


def floats(target, strategy):
    block = {"block_structure": [128, 128]} if strategy == "block" else {}
    return {"targets": [target], "weights": EIGHT | {"strategy": strategy} | block, "input_activations": EIGHT}


OPTIMUM = {"batch_size": 1, "block_name_to_quantize": None, "cache_block_outputs": True, "damp_percent": 0.1}
OPTIMUM |= {"dataset": "c4", "exllama_config": {"version": 1}, "use_cuda_fp16": False, "use_exllama": True}
AUTO_ROUND = {"autoround_version": "0.5.1", "data_type": "int", "iters": 200, "lr": 0.005, "provider": "auto-round"}
LLM_COMPRESSOR = {"global_compression_ratio": 1.9, "quantization_status": "frozen", "version": "0.9.0"}
LLM_COMPRESSOR |= {"sparsity_config": {"format": "dense", "global_sparsity": 0.1}, "transform_config": {}}


@pytest.mark.parametrize(
    ("plain", "notes"),
    [
        (GPTQ, {"model_name_or_path": "a", "model_file_base_name": "model", "true_sequential": True}),
        (GPTQ, OPTIMUM),
        (GPTQ, AUTO_ROUND),
        (GPTQ, {"is_marlin_format": False, "lm_head": False, "pack_dtype": "int32", "meta": {"uri": "a"}, "new": None}),
        (AWQ, {"backend": "autoawq", "do_fuse": False, "version": "GEMM", "zero_point": True}),
        (FP8, {"fmt": "e4m3", "scale_fmt": "ue8m0", "weight_per_tensor": False, "modules_to_not_convert": ["visual"]}),
        (groups(ints("Linear", 128)), LLM_COMPRESSOR),
        (groups(ints("Linear", 128)), groups(ints("Linear", 128, observer="mse", actorder="weight", dynamic=False))),
        (groups(ints("Linear", 128)), {"config_groups": {"W4A16": ["Linear"]}}),
    ],
)
def test_the_notes_that_real_writers_add_change_nothing(plain, notes):
    assert read(plain | notes).scheme_of(LAYER) == read(plain).scheme_of(LAYER) is not None


@pytest.mark.parametrize(
    ("quantization", "named"),
    [
        (GPTQ | {"rotation": "hadamard"}, "rotation"),
        (GPTQ | {"adapter": {"name": "lora"}}, "adapter"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype"),
        (GPTQ | {"bits": 4.5}, "bits"),
        (GPTQ | {"group_size": 0}, "group_size"),
        (GPTQ | {"awq_gemm_checkpoint": True}, "awq_gemm_checkpoint"),
        (GPTQ | {"format": "gptq", "checkpoint_format": "gptq_v2"}, "contradicts"),
        (GPTQ | {"dynamic": {"+:.*up_proj": {"shift": 1}}}, "shift"),
        (AWQ | {"krot": 8}, "krot"),
        (AWQ | {"modules_to_not_convert": "visual"}, "modules_to_not_convert"),
        (FP8 | {"weight_scale_semantics": "logarithm"}, "weight_scale_semantics"),
        (FP8 | {"expert_dtype": "fp4"}, "expert_dtype"),
        (FP8 | {"fmt": "e5m2"}, "fmt"),
        (FP8 | {"transposed": False}, "transposed"),
        (groups(ints("Linear", 128), moe_sparsity_config={"method": "prune"}), "moe_sparsity_config"),
        (groups(ints("Linear", 128), transform_config={"config_groups": {"a": {}}}), "transform_config"),
        (groups(ints("Linear", 128) | {"offset": 1}), "group_0.offset"),
        (groups(ints("Linear", 128, sub_block_structure=[1, 8])), "weights.sub_block_structure"),
        (groups(ints("Linear", 128, dynamic=True)), "dynamic"),
        (groups(ints("re:(", 128)), "cannot be read"),
    ],
)
def test_an_unknown_key_or_value_is_refused_by_name(quantization, named):
    with pytest.raises(UsageError, match=named):
        read(quantization)


def test_a_target_is_found_by_name_then_by_pattern_then_by_class():
    found = read(groups(ints("Linear", 256), ints("re:.*mlp.*", 128), ints("re:.*down_proj", 64), ints(LAYER, 32)))
    names = LAYER, "model.layers.0.mlp.down_proj", "model.layers.0.mlp.up_proj", "lm_head"
    assert [found.scheme_of(name).group_size for name in names] == [32, 64, 128, 256]
    assert found.scheme_of("model.embed_tokens", classes=["Embedding"]) is None


@pytest.mark.parametrize(
    "quantization",
    [
        GPTQ | {"dynamic": {"-:.*mlp.*": {}}},
        GPTQ | {"modules_in_block_to_quantize": [["self_attn.q_proj"]]},
        AWQ | {"modules_to_not_convert": ["model.layers.1.mlp."]},
        FP8 | {"modules_to_not_convert": ["model.layers.*.mlp"]},
        FP8 | {"ignored_layers": [LAYER]},
        groups(ints("Linear", 32), {"targets": [LAYER], "input_activations": EIGHT}),
    ],
)
def test_each_formats_way_to_leave_a_layer_plain_is_read(quantization):
    found = Quantization.of({"text_config": {"quantization_config": quantization}})
    assert found.scheme_of(LAYER) is None
    assert found.scheme_of("model.layers.1.self_attn.q_proj") is not None


SPARSE = {"model_type": "qwen3_moe", "hidden_size": 1024, "moe_intermediate_size": 512, "intermediate_size": 512}
SPARSE |= {"num_experts": 8, "num_experts_per_tok": 2, "num_attention_heads": 8, "num_hidden_layers": 3}
ATTENTION = [(3072, "128x128"), (1024, "128x128")]


def scales(quantization, **changes):
    shapes = shapes_of(SPARSE | changes | {"quantization_config": quantization}, models.Serving(), "vllm")
    return [(shape["N"], shape["scales"]) for shape in shapes]


@pytest.mark.parametrize(
    ("quantization", "wanted"),
    [
        (groups(floats("Linear", "channel"), ignore=["re:.*mlp.*"]), [(512, None)]),
        (groups(floats("re:.*attn.*", "block"), floats("re:.*experts.*", "channel")), [(512, "channel"), *ATTENTION]),
        (groups(floats("re:.*attn.*", "channel"), floats("Linear", "block")), [(512, "128x128")]),
        (groups(floats("Linear", "tensor"), ignore=[r"re:model\.layers\.2\."]), [(512, "tensor"), (512, None)]),
        (FP8 | {"modules_to_not_convert": ["experts", "o_proj"]}, [(512, None), ATTENTION[0]]),
        ({"quant_method": "modelopt", "quant_algo": "FP8", "ignore": ["*mlp*"]}, [(512, None)]),
        ({"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}, [(512, "channel")]),
    ],
)
def test_an_engine_is_tuned_for_each_layers_own_scheme(quantization, wanted):
    assert scales(quantization) == wanted


def test_an_engines_layers_go_by_their_familys_names():
    assert scales(groups(floats(r"re:.*block_sparse_moe.*w\d", "channel")), model_type="mixtral") == [(512, "channel")]
    dense_first = groups(floats("Linear", "channel"), ignore=[r"re:model\.layers\.0\."])
    assert scales(dense_first, first_k_dense_replace=1) == [(512, "channel")]


def test_layers_that_an_engines_kernels_do_not_run_are_named(caplog):
    with caplog.at_level(logging.WARNING, "tunedb"):
        assert scales(groups(floats("Linear", "block"), ints("re:.*experts.*", 128))) == ATTENTION
    assert "int4" in caplog.text
    with pytest.raises(UsageError, match=r"experts\.0\.gate_proj .* quantised differently"):
        scales(groups(floats("Linear", "channel"), ignore=["re:.*down_proj"]))


def test_a_config_of_several_megabytes_is_read(tmp_path):
    roles = "gate_proj", "up_proj", "down_proj"
    plain = [f"model.layers.{n}.mlp.experts.{e}.{role}" for n in range(64) for e in range(384) for role in roles]
    config = SPARSE | {"quantization_config": groups(floats("Linear", "channel"), ignore=plain)}
    assert (tmp_path / "config.json").write_text(json.dumps(config)) > 3e6
    assert [shape["scales"] for shape in shapes_of(models.read_config(tmp_path), models.Serving(), "vllm")] == [None]
