"""When the plug-in changes vLLM, and what it finds to tune."""

import logging
import sys

import pytest
import real_vllm
import served
from served import ON

import tunedb

pytestmark = pytest.mark.vllm


def load_plugins(break_a_hook=False):
    import torch
    from vllm.model_executor.layers.activation import GeluAndMul
    from vllm.model_executor.layers.linear import UnquantizedLinearMethod
    from vllm.plugins import load_general_plugins

    lines, handler, stock = [], logging.Handler(), UnquantizedLinearMethod.apply
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("tunedb").addHandler(handler)
    if break_a_hook:
        GeluAndMul.forward_native = lambda self, x, limit=None: x
    load_general_plugins()
    is_changed = UnquantizedLinearMethod.apply is not stock
    return is_changed, "tunedb_kernels" in sys.modules, lines, torch.cuda.is_initialized()


@pytest.mark.parametrize("variables", [{"TUNEDB_VLLM": "0"}, ON | {"TUNEDB_DISABLE": "1"}], ids=["off", "disabled"])
def test_it_does_nothing_unless_it_is_on(variables):
    assert real_vllm.call(load_plugins, env=variables)[:3] == (False, False, [])


def test_every_hook_is_as_it_is_known_and_the_process_can_still_fork():
    assert real_vllm.call(load_plugins, env=ON) == (True, True, [], False)


def test_one_hook_that_differs_leaves_all_unchanged():
    is_changed, _, [warning], _ = real_vllm.call(load_plugins, True, env=ON)
    assert not is_changed
    assert "GeluAndMul.forward_native takes (self, x, limit)" in warning


def hashes():
    from vllm.config import VllmConfig
    from vllm.plugins import load_general_plugins

    config = VllmConfig()
    key = getattr(config, "compile_factors", None) or config.compute_hash
    found = [str(key())]
    load_general_plugins()
    found.append(str(key()))
    config.compilation_config.tunedb_choices = "others"
    return [*found, str(key())]


def test_its_graphs_are_cached_apart_from_stocks_and_from_those_of_other_choices():
    assert len({*real_vllm.call(hashes, env=ON)}) == 3


def workload(config, ranks):
    from tunedb_kernels.vllm.workload import workload_of

    return workload_of(config, tensor_parallel=ranks, quantize=None, dtype="float16", max_batch=None, max_context=None)


def test_the_workload_is_one_ranks_share(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 192, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = served.save(tmp_path, "Qwen3", **sizes, head_dim=16, attention_bias=True).config.to_dict()
    lines = real_vllm.call(workload, config | {"architectures": ["Qwen3ForCausalLM"]}, 2, env=ON)
    products = {(s["N"], s["K"], s["bias"]): line["count"] for line in lines if "bias" in (s := line["shape"])}
    assert products == {
        (64, 64, True): 2,
        (64, 32, False): 2,
        (192, 64, False): 2,
        (64, 96, False): 2,
        (64, 64, False): 1,
    }
    [rotation] = (line["shape"] for line in lines if line["op"] == "rotary_paged")
    assert (rotation["Hq"], rotation["Hkv"], rotation["D"]) == (2, 1, 16)


def refusal_and_workload(config):
    with pytest.raises(tunedb.UsageError) as refusal:
        workload(config, 3)
    return str(refusal.value), workload(config, 1)


def test_a_tied_head_with_no_module_is_found_and_a_bad_share_is_refused_plainly(tmp_path):
    config = served.save(tmp_path, "Cohere", vocab_size=320).config.to_dict() | {"architectures": ["CohereForCausalLM"]}
    refusal, lines = real_vllm.call(refusal_and_workload, config, env=ON)
    assert refusal.startswith("vLLM cannot build the model: Total number of attention heads")
    assert refusal.endswith("(3)")
    assert [line["count"] for line in lines if line["op"] == "linear" and line["shape"]["N"] == 320] == [1]
    assert sum(line["op"] == "top_k_top_p" and line["shape"]["N"] == 320 for line in lines) == 3
