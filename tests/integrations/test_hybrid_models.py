"""vLLM's own `@triton.autotune` kernels, which hybrid models call, are tuned ahead and served from the database."""

import gc
import json
import re

import pytest
import real_vllm
import torch
import transformers
from helpers import cli, cli_json, query

import tunedb
from tunedb import UsageError
from tunedb.core.kernel_names import plain_name
from tunedb.tuner.engine_selection import record_prompt
from tunedb.workloads.hybrid_models import delta_head_sizes, is_hybrid, small_config

DELTA_KERNELS = {
    "chunk_local_cumsum_scalar_kernel",
    "chunk_scaled_dot_kkt_fwd_kernel",
    "merge_16x16_to_64x64_inverse_kernel",
    "recompute_w_u_fwd_kernel",
    "chunk_gated_delta_rule_fwd_kernel_h_blockdim64",
    "chunk_fwd_kernel_o",
}
MAMBA_KERNELS = {
    "_chunk_cumsum_fwd_kernel",
    "_chunk_state_fwd_kernel",
    "_state_passing_fwd_kernel",
    "_bmm_chunk_fwd_kernel",
    "_chunk_scan_fwd_kernel",
}


def config_of(family, **sizes):
    config = getattr(transformers, f"{family}Config")(architectures=[f"{family}ForCausalLM"], dtype="bfloat16", **sizes)
    return json.loads(config.to_json_string(use_diff=False))


@pytest.mark.parametrize("family", ["Qwen3Next", "Qwen3_5", "Mamba2", "FalconH1", "NemotronH", "Zamba2"])
def test_a_hybrid_models_small_config_is_a_sound_one(family, tmp_path):
    config = config_of(family)
    (tmp_path / "config.json").write_text(json.dumps(small_config(config, 2, 512)))
    assert is_hybrid(config)
    made = transformers.AutoConfig.from_pretrained(tmp_path).get_text_config()
    assert made.hidden_size == config.get("text_config", config)["hidden_size"] // 2
    assert 2 <= made.num_hidden_layers <= 8


@pytest.mark.parametrize("family", ["Llama", "Qwen3Moe", "Mamba", "Jamba"])
def test_other_models_call_no_such_kernel(family):
    assert not is_hybrid(config_of(family))


def test_the_small_config_has_one_gpus_heads_and_a_layer_of_each_kind():
    config = config_of("Qwen3Next") | {"quantization_config": {"quant_method": "fp8"}}
    small = small_config(config, 4, 512)
    assert (small["linear_num_value_heads"], small["linear_num_key_heads"], small["num_key_value_heads"]) == (8, 4, 1)
    assert delta_head_sizes(small) == delta_head_sizes({"text_config": config}) == (128, 128)
    assert small["layer_types"] == ["linear_attention"] * 3 + ["full_attention"]
    assert "quantization_config" not in small
    nemotron = {"hidden_size": 64, "mamba_num_heads": 8, "hybrid_override_pattern": "M-M*-M-ME-M*"}
    assert small_config(nemotron, 1, 512)["hybrid_override_pattern"] == "M-M*-M-ME"
    with pytest.raises(UsageError, match="linear_num_value_heads, 32, cannot be divided among 5"):
        small_config(config, 5, 512)


def instances_of(kind):
    gc.unfreeze()  # vLLM hides from the collector all that exists once it has started
    return [found for found in gc.get_objects() if type(found) is kind]


def tuners_imported():
    """The kernels under `triton.autotune` that exist by the time that vLLM loads plug-ins, in each kind of process."""
    import vllm.engine.arg_utils
    import vllm.v1.engine.core
    import vllm.v1.executor.multiproc_executor
    import vllm.v1.worker.gpu_worker  # noqa: F401
    from triton.runtime.autotuner import Autotuner

    before = [found.base_fn.__name__ for found in instances_of(Autotuner)]
    tunedb.patch_triton()
    from vllm.model_executor.layers.mamba.ops.ssd_bmm import _bmm_chunk_fwd_kernel
    from vllm.third_party.flash_linear_attention.ops.chunk_o import chunk_fwd_kernel_o

    return before, [type(kernel).__module__ for kernel in (_bmm_chunk_fwd_kernel, chunk_fwd_kernel_o.fn)]


@pytest.mark.vllm
@pytest.mark.release
def test_a_plug_in_is_early_enough_to_patch_every_kernel():
    assert real_vllm.call(tuners_imported) == ([], ["tunedb.dropin.kernel"] * 2)


def rows_in(db):
    return query(db, "SELECT count(*) AS count FROM timings")[0]["count"]


def serve(model, db):
    """With the plug-in. Gives the count of rows before a request, and the configs that each kernel got."""
    return real_vllm.call(_serve, model, db, env={"TUNEDB_VLLM": "1", "TUNEDB_DB": str(db)})


def _serve(model, db):
    from tunedb.dropin.kernel import Kernel

    sizes = {"max_model_len": 601, "max_num_batched_tokens": 300, "kv_cache_memory_bytes": 1 << 28}
    engine = real_vllm.engine(model, load_format="dummy", gdn_prefill_backend="triton", **sizes)
    rows = rows_in(db)
    real_vllm.greedy(engine, [[3 + place % 100 for place in range(600)]], 1)
    kernels = [kernel for kernel in instances_of(Kernel) if kernel.cache]
    return rows, {k.base_fn.__name__: [config.all_kwargs() for config in k.cache.values()] for k in kernels}


@pytest.mark.vllm
@pytest.mark.release
@pytest.mark.skipif(torch.cuda.is_available(), reason="the next test covers it")
def test_the_calls_of_a_prompt_are_recorded_in_place_of_the_warm_ups(tmp_path, monkeypatch):
    for name, value in real_vllm.environment().items():
        monkeypatch.setenv(name, value)
    config = config_of("Mamba2", hidden_size=64, num_heads=4, head_dim=32, n_groups=2, state_size=16, chunk_size=32)
    calls = record_prompt(small_config(config, 2, 512), "float16", tmp_path, step=96)
    assert {plain_name(call.entry["op"]) for call in calls} == MAMBA_KERNELS
    scans = [call.entry for call in calls if plain_name(call.entry["op"]) == "_chunk_scan_fwd_kernel"]
    chunks = [scan["configs"][0]["grid"][1] for scan in scans]
    assert chunks == [3, 3]  # with a state to start from, and with none. A warm-up has one chunk


@pytest.mark.release
def test_a_model_that_vllm_cannot_run_is_left_out_with_vllms_error(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config_of("Mamba2") | {"architectures": ["Novelty"]}))
    words = "tune", "--engine", "vllm", "--model", tmp_path, "_bmm_chunk_fwd_kernel"
    said = cli(*words, env=real_vllm.environment(), expect=2).stderr
    assert re.search("could not run the model: .*Novelty", said)
    assert "Traceback" not in said


@pytest.mark.gpu
@pytest.mark.release
@pytest.mark.parametrize(
    ("family", "sizes", "kernels"),
    [("Qwen3Next", {"num_experts": 16}, DELTA_KERNELS), ("Mamba2", {}, MAMBA_KERNELS)],
    ids=["delta", "mamba"],
)
def test_a_server_gets_the_tuned_configs_and_tunes_nothing(db, tmp_path, family, sizes, kernels):
    config = config_of(family, **sizes)
    (tmp_path / "whole.json").write_text(json.dumps(config))
    words = "tune", "--engine", "vllm", "--model", tmp_path / "whole.json", "--tensor-parallel", 2
    results = cli_json(*words, *kernels, "--db", db, env=real_vllm.environment())["results"]
    rows = rows_in(db)
    (tmp_path / "config.json").write_text(json.dumps(small_config(config, 2, 1024)))
    _, served = serve(tmp_path, db)
    assert served.keys() == kernels
    for name, configs in served.items():
        winners = [result["config"] for result in results if plain_name(result["op"]) == name]
        assert all(config in winners for config in configs), name
    assert rows_in(db) == rows


@pytest.mark.gpu
@pytest.mark.release
def test_with_no_rows_a_server_tunes_as_it_starts_and_not_in_a_request(db, tmp_path):
    config = config_of("Mamba2", hidden_size=512, num_heads=16, n_groups=1)
    (tmp_path / "config.json").write_text(json.dumps(small_config(config, 1, 1024)))
    rows, served = serve(tmp_path, db)
    assert served.keys() == MAMBA_KERNELS
    assert rows_in(db) == rows > 0
    assert not query(db, "SELECT op, reason FROM timings WHERE failure = 'wrong'")
