"""Continuous batching on an accelerated model gives the stock tokens, and leaves the model as it found it."""

import copy
import gc

import pytest
import torch
from tiny_models import BATCH_LIMITS, CLOSE, any_model, batch_tokens, generated, prompts, transformers

import tunedb
from tunedb_kernels import accelerate
from tunedb_kernels.models import batching, interface

pytestmark = pytest.mark.torch

TEXTS = [[*range(3, end)] for end in (6, 14, 30)]  # within the window, past it, and past one batch
needs_unswitched_stock = pytest.mark.skipif(
    not batching.LAYERS_UPDATE, reason="this stock manager switches the model's attention while it runs"
)


def pair(kind, device="cpu", **changes):
    stock = any_model(kind, device=device, **{"num_hidden_layers": 2} | changes)
    accelerate(ours := copy.deepcopy(stock), warmup=False)
    return stock, ours


def new_manager(model):
    config = transformers.GenerationConfig(max_new_tokens=5, do_sample=False, eos_token_id=-1, pad_token_id=0)
    return model.init_continuous_batching(config, transformers.ContinuousBatchingConfig(**BATCH_LIMITS))


def answer(manager, text):
    manager.add_request(text)
    return manager.get_result(timeout=120).generated_tokens


def is_at_rest(model):
    return model.config.get_text_config()._attn_implementation == interface.NAME and not model._forward_pre_hooks


@pytest.mark.parametrize(
    ("kind", "changes", "is_tuned"),
    [
        ("qwen2_moe", {}, True),  # whose windows only the masks carry
        ("phimoe", {}, True),
        ("afmoe", {"layer_types": ["sliding_attention", "full_attention"]}, True),
        ("mistral", {"sliding_window": 1}, False),  # which the stock masks take for no window
        ("llama", {}, True),
        ("deepseek_v3", {}, False),
        ("deepseek_v3", {"v_head_dim": 32}, True),
    ],
)
def test_it_gives_the_stock_tokens_by_varlen_attention_only_where_that_takes_the_call(kind, changes, is_tuned, device):
    stock, ours = pair(kind, device, **changes)
    try:
        expected = batch_tokens(stock, TEXTS)
    except (KeyError, ValueError) as error:
        pytest.skip(f"the stock model refuses it: {error!r:.80}")
    before = ours.config._attn_implementation
    assert batch_tokens(ours, TEXTS) == expected
    assert ("varlen_attention" in tunedb.stats()) == is_tuned
    assert ours.config._attn_implementation == before


@pytest.mark.gpu
@pytest.mark.parametrize(("rope", "asked"), [("default", True), ("default", None), ("dynamic", None)])
def test_a_batch_captures_cuda_graphs_only_if_asked(rope, asked, monkeypatch):
    factor = {"factor": 2.0} if rope == "dynamic" else {}
    stock, ours = pair("mistral", "cuda", rope_parameters={"rope_type": rope, "rope_theta": 1e4, **factor})
    expected = batch_tokens(stock, TEXTS)
    monkeypatch.setitem(BATCH_LIMITS, "use_cuda_graph", asked)
    assert batch_tokens(ours, TEXTS, persistent_manager=True) == expected
    assert any(new_manager(ours).continuous_batching_config.cuda_graph_booleans) == bool(asked)
    assert torch.rand(2, device="cuda").isfinite().all()


def test_a_decoder_within_another_model_has_the_stock_tokens_and_is_tuned_again_afterwards():
    stock, ours = pair("llava", text_config={"num_hidden_layers": 2})
    assert batch_tokens(ours, TEXTS) == batch_tokens(stock, TEXTS)
    assert is_at_rest(ours)


def test_a_subclass_of_the_users_can_still_batch():
    class Own(transformers.LlamaForCausalLM):
        pass

    stock = any_model("llama", num_hidden_layers=1)
    (ours := copy.deepcopy(stock)).__class__ = Own
    accelerate(ours)
    assert batch_tokens(ours, TEXTS) == batch_tokens(stock, TEXTS)
    assert "varlen_attention" in tunedb.stats()


@pytest.mark.parametrize("change", ["a hook reads the mask", "a hook adds an argument"])
def test_a_model_with_a_hook_around_its_attention_has_the_stock_attention(change):
    def hide_the_first_key(module, args, named):
        if (mask := named["attention_mask"]) is not None:
            mask = mask.clone()
            mask[..., 1:, 0] = torch.finfo(mask.dtype).min if mask.is_floating_point() else False
        return args, named | {"attention_mask": mask}

    def add_a_bias(module, args, named):
        return args, named | {"position_bias": torch.arange(4.0).view(1, 4, 1, 1)}

    hook = hide_the_first_key if change == "a hook reads the mask" else add_a_bias
    stock, ours = pair("llama")
    for model in (stock, ours):
        model.model.layers[1].self_attn.register_forward_pre_hook(hook, with_kwargs=True)
    assert batch_tokens(ours, TEXTS) == batch_tokens(stock, TEXTS)
    assert "varlen_attention" not in tunedb.stats()


def test_a_manager_that_is_kept_serves_again():
    stock, ours = pair("qwen2_moe")
    expected = batch_tokens(stock, TEXTS)
    for _ in range(2):
        assert batch_tokens(ours, TEXTS, persistent_manager=True) == expected
        assert is_at_rest(ours)


@needs_unswitched_stock
def test_managers_may_overlap_start_again_and_run_beside_generate():
    stock, ours = pair("qwen2_moe")
    [expected], prompt = batch_tokens(stock, TEXTS[1:2]), prompts()[1]
    first, second = new_manager(ours), new_manager(ours)
    for manager in (first, second, first):
        manager.start()
        try:
            assert answer(manager, TEXTS[1]) == expected
            torch.testing.assert_close(generated(ours, prompt), generated(stock, prompt), **CLOSE)
        finally:
            manager.stop(block=manager is second, keep_for_next_session=False)
            manager.join(0)
    assert is_at_rest(ours)


def test_a_manager_that_is_dropped_or_cannot_be_made_leaves_the_model_as_it_was():
    _, ours = pair("llama")
    with pytest.raises(AttributeError):
        ours.init_continuous_batching("no config")
    assert is_at_rest(ours)
    new_manager(ours)
    gc.collect()
    assert batch_tokens(ours, TEXTS)
    assert is_at_rest(ours)


@needs_unswitched_stock
def test_a_batch_that_would_reach_the_tuned_attention_without_masks_is_refused():
    model = any_model("llava", text_config={"num_hidden_layers": 1})
    accelerate(model.model.language_model)
    with pytest.raises((tunedb.UsageError, KeyError)):
        batch_tokens(model, TEXTS)
