"""`generate()` with `graphs=True`. On the CPU the graphs' functions run as they are, with no capture."""

import copy
import gc
import pickle
import random
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from tiny_models import EXTRAS, Unbuildable, any_model, architectures, build, prompts, transformers

import tunedb
from tunedb_kernels import accelerate
from tunedb_kernels.models.generation import cache, generate, graphs

pytestmark = pytest.mark.torch


@pytest.fixture(autouse=True)
def small_graphs(monkeypatch):
    """So that a few tokens outgrow a cache, and the slack of a window."""
    monkeypatch.setattr(generate, "DEVICES", ["cpu", "cuda"])
    monkeypatch.setattr(graphs, "LEAST_ROOM", 16)
    monkeypatch.setattr(graphs, "MOST_BATCH", 4)
    monkeypatch.setattr(graphs, "PROMPTS", (4, 9, 16))
    monkeypatch.setattr(cache, "SLACK", 3)


@pytest.fixture
def replays(monkeypatch):
    """The names of what graphs served: "prompt" and "step"."""
    served = []

    def watch(name):
        def watched(*args):
            logits = method(*args)
            if logits is not None:
                served.append(name)
            return logits

        method = getattr(graphs.Graphs, name)
        monkeypatch.setattr(graphs.Graphs, name, watched)

    watch("prompt")
    watch("step")
    return served


def with_graphs(model, quantize=None, max_batch=4, max_context=32):
    return accelerate(model, quantize, warmup=False, graphs=True, max_batch=max_batch, max_context=max_context)


def pair(family, device="cpu", **changes):
    stock = build(family, device, max_position_embeddings=64, **changes)
    ours = copy.deepcopy(stock)
    report = with_graphs(ours)
    assert report.replaced.get("") == "graphs", report.left[""]
    return stock, ours


def scores_of(model, prompt, tokens=14, **options):
    """Each new token's, which show an error that does not change the likeliest."""
    seen = []

    def note(_, scores):
        seen.append(scores.clone())
        return scores

    model.generate(**prompt, max_new_tokens=tokens, do_sample=False, logits_processor=[note], **options)
    return torch.stack(seen)


def assert_same_scores(ours, stock, prompt, tokens=14, **options):
    found, wanted = (scores_of(model, prompt, tokens, **options) for model in (ours, stock))
    torch.testing.assert_close(found, wanted, rtol=2e-3, atol=2e-3)


def random_prompt(rng, device, batch, length):
    ids = torch.tensor([[rng.randrange(3, 200) for _ in range(length)] for _ in range(batch)])
    for row in ids:
        row[: rng.choice([0, rng.randrange(length)])] = 0
    return {"input_ids": ids.to(device), "attention_mask": (ids != 0).long().to(device)}


@pytest.mark.parametrize("family", [*EXTRAS, "gemma3_text", "gpt2"])
def test_replayed_prompts_and_steps_give_the_stock_scores_as_the_cache_grows(family, device, replays):
    if device == "cuda" and family in ("mixtral", "qwen3_moe"):
        pytest.skip("in float32 the stock experts wait for the GPU")
    stock, ours = pair(family, device)
    for prompt in prompts(device):
        assert_same_scores(ours, stock, prompt)
    assert replays == ["prompt", *["step"] * 26]


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma3_text"])
def test_any_batch_padding_and_length_gives_the_stock_scores(family, device):
    (stock, ours), rng = pair(family, device), random.Random(family)
    for batch, length, tokens in [(1, 1, 3), (1, 3, 9), (1, 15, 3), (1, 16, 3), (2, 5, 16), (3, 20, 16), (5, 4, 2)]:
        assert_same_scores(ours, stock, random_prompt(rng, device, batch, length), tokens)


@pytest.mark.parametrize("family", ["qwen2", "gemma3_text"])
def test_a_request_that_outgrows_the_graphs_goes_on_in_the_ordinary_way(family, device, replays):
    stock, ours = pair(family, device)
    assert_same_scores(ours, stock, prompts(device)[1], 30)
    assert replays == ["step"] * (32 - 9)


def test_windowed_layers_keep_only_their_window_at_any_length(replays):
    stock = build("mistral")
    report = with_graphs(ours := copy.deepcopy(stock), max_batch=1, max_context=4096)
    assert report.graph_bytes == 2 * 2 * 2 * (6 + cache.SLACK) * 16 * 4  # layers, K and V, heads, tokens, size, bytes
    assert_same_scores(ours, stock, {"input_ids": torch.arange(1, 150)[None]}, 12)
    assert replays == ["step"] * 11


def test_a_quantised_models_steps_are_replayed(device, replays):
    model = build("qwen2", device, hidden_size=128, head_dim=64, max_position_embeddings=64)
    with_graphs(model, "int8")
    for prompt in prompts(device):
        replayed = model.generate(**prompt, max_new_tokens=6)
        assert torch.equal(replayed, model.generate(**prompt, max_new_tokens=6, return_dict_in_generate=True).sequences)
    assert replays.count("step") == 10


def test_replayed_steps_sample_stop_and_stream_as_the_stock_loop_does(device, replays):
    class Streamer(list):
        put = list.append

        def end(self):
            self.append(torch.zeros(()))

    (stock, ours), prompt, results = pair("qwen2", device), prompts(device)[1], []
    options = {"do_sample": True, "top_k": 20, "repetition_penalty": 1.3, "eos_token_id": [*range(1, 60)]}
    for model in (stock, ours):
        torch.manual_seed(1)
        results.append([model.generate(**prompt, **options, max_new_tokens=40, streamer=(seen := Streamer())), *seen])
    assert replays
    assert results[0][0].shape[1] < 49
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("case", ["beams", "scores", "static", "right padding", "a cache", "a large batch"])
def test_what_a_graph_cannot_serve_takes_the_ordinary_path(case, replays):
    (stock, ours), results = pair("llama"), []
    for model in (stock, ours):
        options = {
            "beams": {"num_beams": 2},
            "scores": {"return_dict_in_generate": True, "output_scores": True},
            "static": {"cache_implementation": "static"},
            "a cache": {"past_key_values": transformers.DynamicCache()},
            "a large batch": {"do_sample": True, "top_k": 1, "num_return_sequences": 3},
        }.get(case, {})
        prompt = prompts(side="right" if case == "right padding" else "left")[1]
        result = model.generate(**prompt, **options, max_new_tokens=4)
        results.append(getattr(result, "sequences", result))
    assert not replays
    assert torch.equal(*results)
    ours.generate(**prompts()[0], max_new_tokens=2)
    assert replays == ["prompt", "step"]


def halve_the_values(module, args, result):
    return result / 2


CHANGES = {
    "new data": lambda model: setattr(model.model.norm.weight, "data", model.model.norm.weight.data * 2),
    "a new parameter": lambda model: setattr(model.lm_head, "weight", torch.nn.Parameter(model.lm_head.weight * 2)),
    "a new buffer": lambda model: setattr(model.model.rotary_emb, "inv_freq", model.model.rotary_emb.inv_freq / 2),
    "a new module": lambda model: setattr(model.model.layers[0].mlp, "act_fn", torch.nn.Tanh()),
    "a number": lambda model: setattr(model.model.layers[1].self_attn, "scaling", 0.9),
    "the config": lambda model: setattr(model.config, "num_hidden_layers", 1),
    "a hook": lambda model: model.model.layers[0].self_attn.v_proj.register_forward_hook(halve_the_values),
    "a forward": lambda model: setattr(model.model.norm, "forward", torch.tanh),
    "training": lambda model: model.train(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_is_noticed(change, device, replays, caplog):
    stock, ours = pair("llama", device)
    for model in (stock, ours):
        CHANGES[change](model)
    assert_same_scores(ours, stock, prompts(device)[0], 3)
    assert_same_scores(ours, stock, prompts(device)[1], 3)
    assert not replays
    assert caplog.text.count("has changed since `accelerate`") == 1


def test_patched_code_and_another_mode_are_noticed_for_as_long_as_they_last(monkeypatch, replays):
    (stock, ours), prompt = pair("llama"), prompts()[0]
    home = sys.modules[type(stock).__module__]
    with monkeypatch.context() as patches:
        patches.setattr(home, "rotate_half", torch.neg)
        assert_same_scores(ours, stock, prompt, 3)
    with monkeypatch.context() as patches:
        patches.setattr(home.LlamaRMSNorm, "forward", lambda _, x: x.tanh())
        assert_same_scores(ours, stock, prompt, 3)
    tunedb.configure(batch_invariant=True)
    with pytest.raises(tunedb.UsageError, match="cannot promise batch-invariant results"):
        scores_of(ours, prompt, 3)
    assert not replays
    tunedb.configure(batch_invariant=False)
    assert_same_scores(ours, stock, prompt, 3)
    assert replays


def test_a_model_that_prepares_its_inputs_in_another_way_is_noticed(replays):
    (stock, ours), prompt = pair("llama"), prompts()[0]

    def reversed_prompt(prepare, ids, **named):
        return prepare(ids.flip(1) if named.get("is_first_iteration") else ids, **named)

    for model in (stock, ours):
        model.prepare_inputs_for_generation = partial(reversed_prompt, model.prepare_inputs_for_generation)
    found, wanted = (model.generate(prompt["input_ids"], max_new_tokens=4) for model in (ours, stock))
    assert torch.equal(found, wanted)
    assert not replays


def test_a_model_that_stops_in_another_way_is_noticed(replays):
    ours, prompt = pair("llama")[1], prompts()[0]
    ours._has_unfinished_sequences = lambda *_, **__: False
    assert torch.equal(ours.generate(**prompt, max_new_tokens=4), prompt["input_ids"])
    assert not replays


def test_a_tuned_prompt_of_peft_is_not_passed_over(replays):
    peft = pytest.importorskip("peft")
    (stock, ours), prompt, wrapped = pair("llama"), prompts()[0], []
    for model in (ours, stock):
        torch.manual_seed(0)
        config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
        wrapped.append(peft.get_peft_model(model, config).eval())
    assert_same_scores(*wrapped, prompt, 3)
    assert not replays


def test_what_programs_usually_do_to_a_model_keeps_its_graphs(device, replays, tmp_path):
    stock = build("llama", device, max_position_embeddings=64)
    with torch.inference_mode():
        with_graphs(ours := copy.deepcopy(stock).train())
    assert ours.training
    for model in (stock, ours):
        model.eval().to(device).requires_grad_(False)
        model.config.pad_token_id = 3
        model.generation_config = transformers.GenerationConfig(pad_token_id=3)
        model.tokenizer = object()
        model.save_pretrained(tmp_path)
        with torch.inference_mode():
            model.load_state_dict({name: tensor * 0.9 for name, tensor in model.state_dict().items()})
    assert_same_scores(ours, stock, prompts(device)[0], 3)
    with torch.inference_mode():
        assert_same_scores(ours, stock, prompts(device)[0], 3)
    assert replays == ["prompt", "step", "step"] * 2


def test_a_copy_has_no_graphs_until_it_is_accelerated(device, replays):
    stock, ours = pair("qwen3", device)
    for other in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert_same_scores(other, stock, prompts(device)[0], 3)
        assert not replays
    with_graphs(other)
    assert_same_scores(other, stock, prompts(device)[0], 3)
    assert replays


@pytest.mark.parametrize("leave", [lambda model: model.half(), lambda model: accelerate(model, warmup=False)])
def test_graphs_that_can_serve_no_more_are_freed(leave):
    model = pair("llama")[1]
    held = weakref.ref(model.tunedb_captured)
    leave(model)
    gc.collect()
    assert held() is None


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_requests_take_turns_and_one_that_fails_or_stalls_holds_up_no_other(family, device):
    (stock, ours), (short, padded) = pair(family, device), prompts(device)

    def interrupt(ids, scores):
        assert_same_scores(ours, stock, short, 3)
        if ids.shape[1] == 11:
            with pytest.raises(ZeroDivisionError):
                ours.generate(**short, max_new_tokens=4, logits_processor=[lambda x, s: s * (1 / (x.shape[1] - 11))])
        return scores

    found = ours.generate(**padded, max_new_tokens=9, logits_processor=[interrupt])
    assert torch.equal(found, stock.generate(**padded, max_new_tokens=9))


def test_threads_get_the_stock_tokens(device):
    (stock, ours), rng = pair("gemma3_text", device), random.Random(0)
    requests = [random_prompt(rng, device, rng.randint(1, 4), rng.randint(2, 14)) for _ in range(8)]

    def answer(model, prompt):
        stream = torch.cuda.Stream() if device == "cuda" and prompt["input_ids"].shape[1] % 2 else None
        with torch.cuda.stream(stream):
            return model.generate(**prompt, max_new_tokens=10).tolist()

    wanted = [answer(stock, prompt) for prompt in requests]
    with ThreadPoolExecutor(8) as threads:
        assert [*threads.map(answer, [ours] * 8, requests)] == wanted


def test_a_model_that_cannot_have_graphs_is_told_why(monkeypatch):
    assert "its attention is not the tuned one" in with_graphs(build("llama", attn_implementation="eager")).left[""]
    assert "no generate()" in accelerate(torch.nn.Sequential(), graphs=True).left[""]
    hooked = build("llama")
    hooked.model.norm.register_forward_hook(lambda *_: pytest.fail("a hook was called"))
    assert with_graphs(hooked).left[""] == "no graphs: model.norm has a hook"
    monkeypatch.setattr(generate, "DEVICES", ["cuda"])
    assert "it is not on one GPU" in with_graphs(build("llama")).left[""]


def test_a_prompt_that_sees_later_tokens_is_not_padded(replays):
    stock, ours = pair("llama", is_causal=False)
    assert_same_scores(ours, stock, {"input_ids": torch.arange(3, 9)[None]}, 1)
    assert not replays


def check_architecture(kind, replays):
    try:
        stock = any_model(kind, "causal")
        requests = [*prompts(), {"input_ids": torch.arange(3, 9)[None]}]
        wanted = [scores_of(stock, prompt, eos_token_id=None) for prompt in requests]
    except Exception as error:
        pytest.skip(f"{'cannot be built' if isinstance(error, Unbuildable) else 'stock fails'}: {error}")
    report = with_graphs(stock)
    found = [scores_of(stock, prompt, eos_token_id=None) for prompt in requests]
    torch.testing.assert_close(found, wanted, rtol=2e-3, atol=2e-3)
    assert bool(replays) == (report.replaced.get("") == "graphs")


@pytest.mark.parametrize("kind", ["opt", "cohere2", "olmo3", "starcoder2"])
def test_other_architectures_give_the_stock_scores(kind, replays):
    check_architecture(kind, replays)


@pytest.mark.release
@pytest.mark.parametrize("kind", architectures("causal"))
def test_every_architecture_gives_the_stock_scores(kind, replays):
    check_architecture(kind, replays)


@pytest.mark.gpu
def test_a_request_never_captures_so_sampling_and_synchronising_threads_are_undisturbed(monkeypatch, replays):
    model, prompt, done = pair("llama", "cuda")[1], prompts("cuda")[1], threading.Event()
    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_begin", lambda *_, **__: pytest.fail("a request captured"))

    def bystander():
        while not done.wait(0.001):
            torch.randn(8, device="cuda")
            torch.cuda.synchronize()

    with ThreadPoolExecutor(49) as threads:
        beside = threads.submit(bystander)
        try:
            answers = [*threads.map(lambda _: model.generate(**prompt, max_new_tokens=12, do_sample=True), range(96))]
        finally:
            done.set()
        beside.result()
    assert {answer.shape for answer in answers} == {(3, 21)}
    assert replays.count("step") == 96 * 11


@pytest.mark.gpu
def test_a_thread_for_each_request_keeps_no_memory_and_a_dropped_model_frees_its_graphs():
    model, prompt, sizes = pair("llama", "cuda")[1], prompts("cuda")[1], []
    for _ in range(60):
        thread = threading.Thread(target=model.generate, kwargs=prompt | {"max_new_tokens": 6})
        thread.start()
        thread.join()
        sizes.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
    assert sizes[-1] == sizes[20]
    held = weakref.ref(model.tunedb_captured)
    del model
    gc.collect()
    assert held() is None


@pytest.mark.gpu
def test_after_a_step_that_cannot_be_captured_memory_is_freed_and_sampling_works():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    stock = build("llama", "cuda", rope_parameters=rope)
    ours = copy.deepcopy(stock)
    assert "cannot be captured" in with_graphs(ours).left[""]
    assert_same_scores(ours, stock, prompts("cuda")[1], 4)
    ours.generate(**prompts("cuda")[1], max_new_tokens=2, do_sample=True)
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    torch.empty(2**28, dtype=torch.uint8, device="cuda")
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == before
    pair("llama", "cuda")


@pytest.mark.gpu
def test_a_mixture_in_16_bits_is_replayed(replays):
    model, prompt = pair("qwen3_moe", "cuda", dtype=torch.bfloat16)[1], prompts("cuda")[1]
    replayed = model.generate(**prompt, max_new_tokens=6)
    assert replays == ["step"] * 5
    logits = model(replayed[:1, :-1]).logits[0, 8:].float()
    assert (logits.amax(1) - logits.gather(1, replayed[0, 9:, None])[:, 0]).max() < 0.3
