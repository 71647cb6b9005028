"""A running vLLM launches its experts with the configs of a file that tunedb exported."""

import json

import pytest
import real_vllm
import torch
from engine_helpers import ops_of, tune_by_hand
from helpers import cli

from tunedb.core.records import Candidate
from tunedb.formats.vllm import BATCHES
from tunedb.integrations.engines.shipped import nearest, plain
from tunedb.sharing.exporting import export

pytestmark = [pytest.mark.vllm, pytest.mark.release]
KNOBS = "BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M", "num_warps", "num_stages"
BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def launches(model, lengths, options):
    """For a prompt of each length: the configs of the two products, and the next token."""
    from vllm.model_executor.layers.fused_moe import fused_moe
    from vllm.platforms import current_platform

    if not torch.cuda.is_available():
        type(current_platform).get_device_name = lambda *_: "NVIDIA H100 80GB HBM3"
    engine = real_vllm.engine(model, enable_prefix_caching=False, **options)
    seen, run = [], fused_moe.fused_moe_kernel.run

    def note_and_run(*args, **keywords):
        seen.append(plain({knob: keywords[knob] for knob in KNOBS if knob in keywords}))
        return run(*args, **keywords)

    fused_moe.fused_moe_kernel.run = note_and_run
    answers = [real_vllm.greedy(engine, [[place % 100 for place in range(length)]], 1)[0] for length in lengths]
    return seen, answers


def wanted(file, lengths):
    return [plain(nearest(json.loads(file.read_text()), length)) for length in lengths for _product in range(2)]


def test_the_launches_have_the_files_configs_and_the_answers_are_right(db, tmp_path):
    if torch.cuda.is_available() and "H100 80GB HBM3" not in torch.cuda.get_device_name():
        pytest.skip("its rows are an H100's")
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    model = real_vllm.save_model(tmp_path / "model", "Qwen3Moe", **sizes).half()
    tile = {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 32, "num_warps": 4, "num_stages": 2}
    times = {m: {Candidate.of("triton", tile | {"GROUP_SIZE_M": 100 + m}): 1.0} for m in BATCHES}
    tune_by_hand(db, ops_of("vllm")[0], "E=4,N=64,K=64,top_k=2,dtype=float16", times, None)
    [file] = export(tmp_path / "files", db=db, kind="vllm").files
    folder = {"VLLM_TUNED_CONFIG_FOLDER": str(file.parent)}
    seen, answers = real_vllm.call(launches, tmp_path / "model", [1, 7], {"dtype": "float16"}, env=folder)
    assert [config["GROUP_SIZE_M"] for config in seen] == [101, 101, 108, 108]
    assert seen == wanted(file, [1, 7])
    assert answers == [[model(torch.arange(length)[None]).logits[0, -1].argmax().item()] for length in (1, 7)]


@pytest.mark.gpu
@pytest.mark.parametrize("quantization", [None, BLOCKS], ids=["bfloat16", "block-fp8"])
def test_a_models_file_is_tuned_exported_and_launched(db, tmp_path, quantization):
    import transformers

    sizes = {"hidden_size": 1024, "moe_intermediate_size": 384, "num_experts": 32, "num_experts_per_tok": 4}
    config = transformers.Qwen3MoeConfig(**sizes, num_hidden_layers=1, head_dim=128, vocab_size=1024, dtype="bfloat16")
    config.update({"architectures": ["Qwen3MoeForCausalLM"]})
    if quantization:
        config.quantization_config = quantization
    config.save_pretrained(model := tmp_path / "model")
    words = "tune", "--engine", "vllm", "vllm_moe_kernel", "--model", model, "--budget", "20s", "--db", db
    for _ in range(6):  # on a busy machine, one budget may not reach every batch
        done = cli(*words, "--json", env=real_vllm.environment())
        assert "would not open" not in done.stderr
        if len(results := json.loads(done.stdout)["results"]) == len(BATCHES):
            break
    assert len(results) == len(BATCHES), done.stderr
    [file] = export(tmp_path / "files", db=db, kind="vllm").files
    lengths = [m for m in BATCHES if m <= 1024]
    options = {"load_format": "dummy", "max_model_len": 1025, "max_num_batched_tokens": 1025}
    seen, _ = real_vllm.call(launches, model, lengths, options, env={"VLLM_TUNED_CONFIG_FOLDER": str(file.parent)})
    assert seen == wanted(file, lengths)
    gains = {result["shape"]["M"]: round(result["gain"], 2) for result in results}
    assert any(gains[m] > 1 for m in lengths), "every config is vLLM's own, so this proves nothing"
