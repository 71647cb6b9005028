"""Whole engines of the real vLLM with the plug-in on, against transformers' model in float32."""

import pytest
import real_vllm
import served
import torch
from served import COMPILED, ON, ON_GPU

pytestmark = pytest.mark.vllm

BOUND = 0.12 if ON_GPU else 1e-3  # in bfloat16, and in float32. Another model's answers are off by over 1
MIXTURE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
FUSED = {"linear", "gated_linear", "add_rms_norm", "rotary_paged", *(["varlen_attention"] if ON_GPU else [])}


def serve(folder, options):
    """Twice, since the second time its prompts are in the cache."""
    import tunedb

    served.win_every_race()
    llm, lines = served.start(folder, **options)
    before, at_start = served.calls(), tunedb.stats()
    found = [served.answers(llm), served.answers(llm)]
    used = {op for op, count in served.calls().items() if count > before.get(op, 0)}
    work = ("compiles", "benchmarks")
    late = {op for op, counts in tunedb.stats().items() for n in work if counts[n] > at_start.get(op, {}).get(n, 0)}
    return found, used, lines, late


def check(model, folder, options, bound=BOUND, run=serve):
    found, used, [line], late = real_vllm.call(run, folder, options, env=ON)
    assert max(served.error(model, each) for each in found) < bound
    assert not late
    return used, line


def test_a_compiled_engine_gives_the_models_answers_through_every_fusion(tmp_path):
    used, line = check(served.save(tmp_path, "Qwen3"), tmp_path, COMPILED)
    assert used == FUSED
    assert "8 linear (to 16 tokens), 1 LM head (to 16 tokens)" in line
    assert "has them: gated activation (to 16 tokens), norm (to 16 tokens), rotary embedding. Left" in line


def test_an_eager_mixture_has_our_products_and_experts_and_says_what_it_left(tmp_path):
    used, line = check(served.save(tmp_path, "Qwen3Moe", **MIXTURE), tmp_path, {}, bound=3 * BOUND)
    assert used == {"linear", "moe"}
    assert "2 rotary embedding (it is not compiled)" in line.partition("Left")[2]


def serve_with_a_field_gone(folder):
    from tunedb_kernels.vllm import server

    server.Server.of = lambda config: config.a_field_that_is_gone
    llm, [line] = served.start(folder)
    return served.answers(llm), served.calls(), line


def test_an_engine_whose_fields_differ_runs_as_stock(tmp_path):
    model = served.save(tmp_path)
    found, calls, line = real_vllm.call(serve_with_a_field_gone, tmp_path, env=ON)
    assert served.error(model, found) < BOUND
    assert not calls
    assert "took: nothing, since this vLLM is not one that tunedb knows" in line


@pytest.mark.release
@pytest.mark.parametrize(
    ("family", "sizes", "ops"),
    [
        ("Qwen2", {}, FUSED),
        ("Mistral", {"sliding_window": 8}, FUSED),
        ("Gemma2", {"sliding_window": 8}, FUSED - {"add_rms_norm"}),
        ("Qwen3Moe", MIXTURE, FUSED - {"gated_linear"} | {"moe"}),
        ("Phi3", {"partial_rotary_factor": 0.5, "pad_token_id": 0}, FUSED - {"rotary_paged"}),
    ],
)
def test_other_families_get_the_fusions_that_their_graphs_show(tmp_path, family, sizes, ops):
    model = served.save(tmp_path, family, attn_implementation="eager", **sizes)
    assert check(model, tmp_path, COMPILED, bound=3 * BOUND)[0] == ops


def serve_with_drafts(folder, options):
    """A graph that decodes is replayed only when every sequence has a whole draft."""
    from vllm.v1.spec_decode.ngram_proposer import NgramProposer

    NgramProposer.batch_propose = lambda _, count, valid, *__: [[1, 2, 3] * (i in valid) for i in range(count)]
    return serve(folder, options)


@pytest.mark.gpu
def test_drafts_are_checked_in_graphs_of_several_queries(tmp_path):
    drafts = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2, "prompt_lookup_min": 1}
    options = COMPILED | {"speculative_config": drafts}
    assert check(served.save(tmp_path), tmp_path, options, run=serve_with_drafts)[0] == FUSED


def serve_through_changes(folder, other):
    served.win_every_race()
    llm, [line] = served.start(folder, **COMPILED, enable_sleep_mode=True)
    first = served.answers(llm)
    llm.sleep(level=1)
    llm.wake_up()
    woken = served.answers(llm)
    llm.sleep(level=2)
    llm.wake_up()
    llm.collective_rpc("reload_weights", kwargs={"weights_path": str(other)})
    return first, woken, served.answers(llm), served.calls(), line


@pytest.mark.gpu
@pytest.mark.parametrize("form", served.FORMATS)
def test_quantised_weights_are_read_rightly_and_survive_sleep_and_a_reload(tmp_path, form):
    models = {}
    for seed, name in enumerate(("first", "second")):
        models[name] = served.save(tmp_path / name, seed=seed, num_key_value_heads=2)
        served.quantise(tmp_path / name, models[name], form)
    first, woken, reloaded, calls, line = real_vllm.call(serve_through_changes, *(tmp_path / n for n in models), env=ON)
    bound = 5 * BOUND if "fp8" in form else BOUND  # its activations are rounded too
    assert served.error(models["first"], first) < bound
    assert served.error(models["first"], woken) < bound
    assert served.error(models["second"], reloaded) < bound < served.error(models["first"], reloaded)
    assert calls["quant_linear"] and calls["quant_gated_linear"]
    assert ("8 fp8 linear" if "fp8" in form else "8 int4 linear") in line.partition("Left")[0]


def serve_adapter(folder, adapter):
    from vllm.lora.request import LoRARequest

    served.win_every_race()
    llm, _ = served.start(folder, **COMPILED, enable_lora=True, max_lora_rank=8)
    return served.answers(llm), served.answers(llm, lora_request=LoRARequest("one", 1, str(adapter))), served.calls()


@pytest.mark.gpu
def test_an_adapter_is_added_to_our_products(tmp_path):
    peft = pytest.importorskip("peft")
    model = served.save(tmp_path / "base")
    torch.manual_seed(1)
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "adapter")
    plain, with_adapter, calls = real_vllm.call(serve_adapter, tmp_path / "base", tmp_path / "adapter", env=ON)
    assert served.error(adapted, with_adapter) < BOUND < served.error(adapted, plain)
    with adapted.disable_adapter():
        assert served.error(adapted, plain) < BOUND
    assert calls["linear"] and "gated_linear" not in calls
