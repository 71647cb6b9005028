"""Whole models: `accelerate`, and the workload that `tune --model` derives for them."""

import copy
import json
import pickle
import re
import runpy
from contextlib import nullcontext
from itertools import pairwise, product

import pytest
import torch
from helpers import TESTS, cli, cli_json, run
from tiny_models import CLOSE, EXTRAS, SMALL, build, generated, prompts, transformers, unfused
from torch import nn

import tunedb
from tunedb import UsageError
from tunedb.core import hardware, registry
from tunedb.lookup.buckets import bucket_of
from tunedb.lookup.catalog import Catalog
from tunedb.runtime import serving
from tunedb.tuner import warmup
from tunedb.workloads import models, workload
from tunedb_kernels import accelerate
from tunedb_kernels.models.generation import generate
from tunedb_kernels.models.lines import Limits, lines_by_device

pytestmark = pytest.mark.torch


@pytest.mark.parametrize("family", EXTRAS)
def test_generate_gives_the_stock_models_logits_padded_or_not_with_either_cache(family, device):
    stock = build(family, device)
    report = accelerate(ours := copy.deepcopy(stock))
    assert report.replaced["model.layers.1.self_attn"] == "rotary, attention, decode_attention"
    assert ours.state_dict().keys() == stock.state_dict().keys()
    for prompt in [*prompts(device), prompts(device, "right")[1]]:
        for cache in ("dynamic", "static"):
            options = {"cache_implementation": cache, "disable_compile": True}
            expected = generated(stock, prompt, **options)
            torch.testing.assert_close(generated(ours, prompt, **options), expected, **CLOSE)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen2", "mixtral"])
def test_in_bf16_the_logits_are_as_close_to_the_truth_as_the_stock_models(family):
    stock, ids = build(family, "cuda", torch.bfloat16), torch.randint(200, (2, 150), device="cuda")
    accelerate(ours := copy.deepcopy(stock))
    with torch.no_grad():
        truth = copy.deepcopy(stock).float()(ids).logits
        assert (ours(ids).logits - truth).abs().median() < 1.2 * (stock(ids).logits - truth).abs().median()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["Llama-3-8B", "Qwen2.5-1.5B", "Qwen3-30B-A3B"])
def test_at_real_widths_the_seed_serves_every_call_and_the_logits_are_as_close_as_the_stock_models(name):
    if not any(row["gpu"] == hardware.local_target().gpu for row in cli_json("list", "rotary")):
        pytest.skip("this GPU has no seed")
    sizes = runpy.run_path(TESTS.parent / "tools/models.py")["CONFIGS"][name] | {"num_hidden_layers": 2}
    with torch.device("cuda"):
        config = transformers.AutoConfig.for_model(**sizes, eos_token_id=None)
        stock = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    accelerate(ours := copy.deepcopy(stock))
    tunedb.configure(on_miss="error")

    @torch.no_grad()
    def logits(model, ids, mask):
        """Of the prompt, and of three tokens that are then decoded."""
        cache, steps = transformers.DynamicCache(config=config), []
        for start, end in pairwise([0, 297, 298, 299, 300]):
            steps.append(model(ids[:, start:end], mask[:, :end], past_key_values=cache, logits_to_keep=1).logits)
        return torch.cat(steps, 1)

    wide, ids = copy.deepcopy(stock).float(), torch.randint(1000, (4, 300), device="cuda")
    mask = torch.arange(300, device="cuda") >= torch.tensor([[0], [5], [100], [290]], device="cuda")
    for batch in (1, 4):
        truth, theirs, result = (logits(model, ids[:batch], mask[:batch]) for model in (wide, stock, ours))
        assert (result - truth).abs().median() < 1.2 * (theirs - truth).abs().median()


def test_generate_under_torch_compile(device):
    stock, prompt = build("qwen3", device), prompts(device)[1]
    accelerate(ours := copy.deepcopy(stock))
    torch.compiler.reset()
    if device == "cpu":  # on a GPU, `generate` itself compiles the decoding steps of a static cache
        ours.forward = torch.compile(ours.forward, fullgraph=True, backend="aot_eager")
    result = generated(ours, prompt, cache_implementation="static")
    torch.testing.assert_close(result, generated(stock, prompt), **CLOSE)
    assert "decode_attention" in tunedb.stats()


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_an_accelerated_model_can_be_accelerated_again_copied_and_pickled(quantize):
    model, prompt = build("qwen3_moe"), prompts()[1]
    report, expected = accelerate(model, quantize), generated(model, prompt)
    for again in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert accelerate(again, quantize) == report
        assert torch.equal(generated(again, prompt), expected)


def test_a_model_that_a_release_pickled_still_opens():
    model, prompt = build("qwen3_moe"), prompts()[1]
    accelerate(model, "int8")
    del model.tunedb_saveable  # which no release gave a model
    stored = pickle.dumps(model, protocol=2)  # as `torch.save` does; it ends each module's name with a newline
    former = {"layers.overlays": "modules", "layers.rotary": "rope_patch", "generation.generate": "generating"}
    for name in {*re.findall(rb"tunedb_kernels\.models\.([\w.]+)\n", stored)}:
        then = former.get(name.decode(), name.decode().rpartition(".")[2])
        stored = stored.replace(b"models.%s\n" % name, b"models.%s\n" % then.encode())
    assert b"tunedb_kernels.models.modules\n" in stored
    assert torch.equal(generated(pickle.loads(stored), prompt), generated(model, prompt))


@torch.no_grad()
def test_hidden_states_and_with_eager_attention_its_weights_are_still_given():
    stock, ids = build("llama"), prompts()[0]["input_ids"]
    accelerate(ours := copy.deepcopy(stock))
    torch.testing.assert_close(*(m(ids, output_hidden_states=True).hidden_states for m in (ours, stock)), **CLOSE)
    for model in (ours, stock):
        model.set_attn_implementation("eager")
    weights = [model(ids, output_attentions=True).attentions for model in (ours, stock)]
    assert len(weights[0]) == 2
    torch.testing.assert_close(*weights, **CLOSE)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@torch.no_grad()
def test_under_autocast_the_logits_are_as_close_to_the_truth_as_the_stock_models(family, device):
    stock, ids = build(family, device), torch.randint(200, (2, 50), device=device)
    accelerate(ours := copy.deepcopy(stock))
    truth = stock(ids).logits
    with torch.autocast(device, torch.bfloat16):
        assert (ours(ids).logits - truth).abs().median() < 1.2 * (stock(ids).logits - truth).abs().median()


@torch.no_grad()
def test_only_the_accelerated_model_calls_the_tuned_rotary_embedding(monkeypatch):
    stock, ids, called = build("llama"), prompts()[0]["input_ids"], []
    expected = stock(ids).logits
    accelerate(ours := copy.deepcopy(stock))
    monkeypatch.setattr(serving, "_refuse_miss", lambda problem, *_: called.append(problem.op))
    with unfused(ours):
        ours(ids)
    assert "rotary" in called
    monkeypatch.setattr("tunedb_kernels.models.layers.calls.rotary", None)
    assert torch.equal(stock(ids).logits, expected)


@pytest.mark.parametrize("family", ["qwen2", "mixtral"])
def test_gradients_still_flow(family):
    stock, ids = build(family), prompts()[0]["input_ids"]
    accelerate(ours := copy.deepcopy(stock))
    gradients = (torch.autograd.grad(m(ids, labels=ids).loss, [*m.parameters()]) for m in (ours, stock))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(("family", "quantize"), [*((family, None) for family in EXTRAS), ("qwen2", "int4")])
def test_the_derived_workload_is_what_the_accelerated_model_calls(family, quantize, tmp_path, monkeypatch):
    model, called = build(family), set()
    model.config.save_pretrained(tmp_path)
    monkeypatch.setattr(serving, "_refuse_miss", lambda problem, *_: called.add(problem))
    report = accelerate(model, quantize)
    for way in (nullcontext(), unfused(model)):
        with way:
            for prompt, cache in product(prompts(), ("dynamic", "static")):
                generated(model, prompt, cache_implementation=cache, disable_compile=True)
    how = models.Serving(quantize=quantize, max_batch=3, max_context=16)
    lines = workload.read(models.workload_of(models.read_config(tmp_path), how))
    derived = workload.to_tune(workload.entry_of(line, registry.spec) for line in lines)

    def buckets(problems):
        return {(p.op, p.traits, bucket_of(registry.spec(p.op), p)) for p in problems}

    def layers(problems):
        return {(p.op, *(p.shape.get(name) for name in ("N", "K", "Hq"))) for p in problems}

    assert buckets(called) <= buckets(derived)
    assert layers(called) == layers(p for p in derived if p.op not in ("draw", "top_k_top_p"))  # which sample
    assert {problem.op for problem in called} - {"add_rms_norm"} == {*re.findall(r"\w+", str(report.replaced))} & {
        *registry.names()
    }


@pytest.mark.parametrize(("family", "quantize"), [("qwen3", None), ("qwen2", "int4"), ("gemma3_text", None)])
def test_the_warm_up_covers_every_binary_that_generating_needs_on_an_h100(family, quantize, monkeypatch):
    model = build(family, dtype=torch.bfloat16, hidden_size=256, head_dim=128, max_position_embeddings=16)
    monkeypatch.setattr(generate, "DEVICES", ["cpu"])
    accelerate(model, quantize, graphs=True, max_batch=4, max_context=16)
    [lines] = lines_by_device(model, Limits(4, 16), all_logits=True).values()
    catalog, needed, plan = Catalog(), set(), serving._plan
    target = catalog.target("H100")

    def choice(op, problem):
        return next(serving.offers(op, problem, target, catalog)).candidate

    def watched(op, problem, device, args):
        needed.update(op.plan(choice(op, problem), problem, target, args).binaries)
        return plan(op, problem, device, args)

    monkeypatch.setattr(serving, "_plan", watched)
    for prompt in prompts():
        generated(model, prompt)
        model.generate(**prompt, max_new_tokens=3)
    entries = [workload.entry_of(line, registry.spec) for line in workload.read(lines)]
    cases = warmup._op_cases(entries, target, catalog)
    assert len(needed) > 4
    assert needed <= {binary for case in cases for binary in case.binaries(choice(case.op, case.problem), target)}


def test_a_feed_forward_with_a_hook_on_its_activation_is_warmed_up_unfused():
    model = build("qwen3", num_hidden_layers=1)
    model.model.layers[0].mlp.act_fn.register_forward_hook(lambda *_: None)
    accelerate(model)
    [lines] = lines_by_device(model, Limits(1, 8)).values()
    assert (96, 64) in {(line["shape"]["N"], line["shape"]["K"]) for line in lines if line.get("op") == "linear"}


@pytest.mark.gpu
def test_after_accelerate_no_call_compiles():
    accelerate(model := build("qwen3", "cuda", torch.bfloat16, hidden_size=256, head_dim=128))
    for prompt in prompts("cuda"):
        generated(model, prompt)
    assert {counts["compiles"] for counts in tunedb.stats().values()} == {0}


def test_compile_and_warmup_take_a_model(tmp_path):
    build("qwen3", head_dim=128).config.save_pretrained(tmp_path)
    options = "--dtype", "bf16", "--max-batch", "1", "--max-context", "1"
    built = cli_json("compile", "rotary", "--model", tmp_path, *options, "--gpu", "H100", "-o", tmp_path / "cache")
    assert (built["binaries"], built["compiled"]) == (1, 1)
    tunedb.configure(on_miss="error")
    with pytest.raises(tunedb.MissError, match="rms_norm M=1,N=64,dtype=float16"):
        tunedb.warmup(model=tmp_path, dtype="fp16", device="cpu")
    with pytest.raises(UsageError, match="only with --model"):
        tunedb.warmup([], max_batch=2)


LLAMA_70B = {"model_type": "llama", "hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
LLAMA_70B |= {"num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 128256, "torch_dtype": "bfloat16"}


@pytest.mark.parametrize(("ranks", "kv_heads"), [(4, 2), (16, 1)])
def test_tensor_parallel_sizes(ranks, kv_heads):
    lines = models.workload_of(LLAMA_70B | {"num_hidden_layers": 2}, models.Serving(tensor_parallel=ranks))
    sizes = {(line["shape"]["N"], line["shape"]["K"]) for line in lines if line.get("op") == "linear"}
    columns = [8192 // ranks, 128 * kv_heads, 8192 // ranks + 256 * kv_heads, 128256 // ranks]
    assert sizes == {*((n, 8192) for n in columns), (8192, 8192 // ranks), (8192, 28672 // ranks)}


def test_tune_takes_a_models_folder(db, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen2", **SMALL}), encoding="utf-16")
    words = ["--model", tmp_path, "--max-batch", 1, "--max-context", 2, "--dtype", "fp32", "--device", "cpu"]
    results = cli_json("tune", "rms_norm", "decode_attention", *words, "--db", db)["results"]
    assert sorted(result["op"] for result in results) == ["decode_attention", "rms_norm", "rms_norm"]
    assert "only with --model" in cli("tune", "--max-batch", 4, expect=2).stderr


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ('{"model_type": "unheard_of"}', {}, "unheard_of.*tunedb record"),
        ("{}", {}, "type is None.*tunedb record"),
        (json.dumps(LLAMA_70B | {"quantization_config": {"quant_method": "hqq"}}), {}, "method 'hqq'. It runs GPTQ"),
        ('{"model_type": "llama", "hidden_size": "wide"}', {}, "cannot build the model.*hidden_size"),
        (json.dumps(LLAMA_70B | {"hidden_act": "SiLU"}), {}, "cannot build the model: 'SiLU'"),
        ("[]", {}, "not a JSON object"),
        ('{"model_type": ', {}, "is not a model's config.json"),
        (json.dumps(LLAMA_70B), {"tensor_parallel": 3}, "num_attention_heads, 64, cannot be divided among 3"),
        (json.dumps(LLAMA_70B), {"max_batch": 0}, "max_batch=0 is not a size"),
        (json.dumps(LLAMA_70B), {"quantize": "int3"}, "cannot quantize to 'int3'"),
    ],
)
def test_a_config_that_cannot_be_derived_is_explained(tmp_path, text, options, message):
    (config := tmp_path / "config.json").write_text(text)
    with pytest.raises(UsageError, match=message):
        tunedb.tune(model=config, dry_run=True, **options)


def test_any_modules_linears_are_switched_and_the_rest_is_named():
    layers = nn.Linear(32, 32), nn.LayerNorm(32), nn.Linear(32, 32), nn.Linear(32, 32), nn.Linear(32, 8).double()
    layers[3].weight, model, x = layers[2].weight, nn.Sequential(*layers), torch.randn(5, 32)
    expected, report = model[:4](x), accelerate(model, quantize="int8")
    assert report.replaced == {"0": "quant_linear, int8", "2": "linear (not quantised)", "3": "linear (not quantised)"}
    assert "no tuned op for this LayerNorm" in str(report)
    assert "torch.float64" in report.left["4"]
    torch.testing.assert_close(model[:4](x), expected, rtol=0.02, atol=0.02)
    assert accelerate(model, quantize="int8") == report


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base, self.halves = nn.Linear(32, 32), nn.Linear(32, 64)
        self.adapter = nn.ModuleDict({"default": nn.Linear(32, 32)})
        nn.init.orthogonal_(self.base.weight)

    def first_half(self, x):
        return x @ self.halves.weight[:32].T

    @torch.no_grad()
    def forward(self, x):
        adapter = self.adapter["default"]
        return self.base(x) + adapter(x.to(adapter.weight.dtype)) + self.first_half(x)


@torch.no_grad()
def test_a_weight_that_another_module_reads_is_not_quantised():
    encoder = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    model, x = nn.Sequential(Adapted(), encoder).eval(), torch.randn(2, 5, 32)
    expected, report = model(x), accelerate(model, "int8")
    assert [name for name, op in report.replaced.items() if op.startswith("quant_linear")] == ["0.base"]
    torch.testing.assert_close(model(x), expected, rtol=0.05, atol=0.05)


def test_a_model_can_be_quantised_after_it_was_accelerated():
    accelerate(model := build("qwen2"))
    assert accelerate(model, "int8") == accelerate(build("qwen2"), "int8")


def test_int4_spends_all_its_levels_on_a_groups_own_range():
    model = nn.Linear(128, 4, bias=False)
    expected = nn.init.uniform_(model.weight, 0, 1).detach().clone()
    accelerate(model, "int4")
    assert (model(torch.eye(128)).T - expected).abs().max() < 1.001 / 30


def test_a_failed_quantisation_leaves_the_model_as_it_was():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    nn.init.constant_(model[1].weight, torch.nan)
    with pytest.raises(UsageError, match="NaN"):
        accelerate(model, "int4")
    assert [type(layer) for layer in model] == [nn.Linear] * 2


def test_in_a_checkout_the_folder_kernels_gives_way_to_the_other_project_of_that_name(tmp_path):
    (tmp_path / "kernels.py").write_text("THEIRS = True")
    run("-c", "from kernels import THEIRS", cwd=TESTS.parent, env={"PYTHONPATH": tmp_path})


def test_tune_takes_a_hugging_face_id(db, smol):
    [result] = tunedb.tune("rotary", model=smol, max_batch=1, max_context=1, db=db, device="cpu").results
    assert result.shape == {"M": 1, "Hq": 9, "Hkv": 3, "D": 64, "dtype": "bfloat16"}


def test_a_real_model_gives_the_same_greedy_tokens(smol, monkeypatch):
    tokenizer = transformers.AutoTokenizer.from_pretrained(smol, padding_side="left", pad_token="<|endoftext|>")
    model = transformers.AutoModelForCausalLM.from_pretrained(smol, dtype=torch.float32)
    batch = tokenizer(
        ["The capital of France is", "def fibonacci(n):\n    if n < 2:\n"], padding=True, return_tensors="pt"
    )
    expected = model.generate(**batch, max_new_tokens=16, do_sample=False)
    assert set(accelerate(model).left) == {"model.embed_tokens"}
    assert torch.equal(model.generate(**batch, max_new_tokens=16, do_sample=False), expected)
    monkeypatch.setattr(generate, "DEVICES", ["cpu"])
    assert accelerate(model, graphs=True, max_batch=2, max_context=32).replaced[""] == "graphs"
    assert torch.equal(model.generate(**batch, max_new_tokens=16, do_sample=False), expected)
