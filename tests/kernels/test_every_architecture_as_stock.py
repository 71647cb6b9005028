"""Each architecture of `transformers`, accelerated, against the stock one: the results, and what the report says."""

import copy
import random
import re
from functools import partial

import pytest
import torch
from tiny_models import AUTO, Unbuildable, any_inputs, any_model, architectures, batch_tokens, generated
from torch import nn

import tunedb
from tunedb.core import registry
from tunedb_kernels import accelerate
from tunedb_kernels.models.layers import calls

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore")]

KINDS = sorted({kind for task in AUTO for kind in architectures(task)})
# One for each way of calling attention: a window that only the mask has, values narrower than keys, a mask by its
# name, chunks, a mask of the layer's own making, an outer model's arguments, and a position bias.
TELLING = ["qwen2_moe", "deepseek_v3", "afmoe", "llama4_text", "doge", "llava", "t5"]
QUICK = {*TELLING, *random.Random(0).sample(architectures("causal"), 3)}
WATCHED = {name: name for name in ("attention", "decode_attention", "rotary", "gated_linear", "moe", "rms_norm")}
WATCHED["rms_norm_in_float32"] = "rms_norm"


def noisy_model(kind):
    """No weight is all ones or zeros, which would hide how it is used."""
    try:
        model = any_model(kind)
    except Unbuildable as error:
        pytest.skip(f"{error!s:.200}")
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data += 0.05 * torch.randn_like(parameter)
    return model


def forward(model, inputs):
    torch.manual_seed(0)
    outputs = model(**inputs)
    values = outputs.values() if isinstance(outputs, dict) else outputs
    return [value for value in values if isinstance(value, torch.Tensor) and value.is_floating_point()]


def uses_of(model, rng):
    """Calls of the model, by name. The prompts are longer than its window."""
    inputs = any_inputs(model)
    uses = {"forward": partial(forward, inputs=inputs)}
    if "input_ids" not in inputs:
        return uses
    ids = inputs["input_ids"]
    mask = torch.ones_like(ids)
    mask[1, : rng.randint(1, 5)] = 0
    uses["padded on the right"] = partial(forward, inputs=inputs | {"attention_mask": mask.flip(1)})
    if model.can_generate():
        padded = {"input_ids": ids, "attention_mask": mask}
        options = {"eos_token_id": None, "disable_compile": True}
        uses["generate"] = partial(generated, prompt={"input_ids": ids[:1, : rng.randint(2, 9)]}, **options)
        uses["generate, padded"] = partial(generated, prompt=padded, **options)
        uses["generate, static"] = partial(generated, prompt=padded, cache_implementation="static", **options)
        texts = [[rng.randrange(3, 200) for _ in range(length)] for length in (3, rng.randint(8, 15), 25)]
        uses["generate_batch"] = partial(batch_tokens, texts=texts)
    return uses


def stock_results(model, uses):
    """Of the uses that the stock model has, and the names of the modules that they call."""
    results, called = {}, set()
    for name, use in uses.items():
        seen = set()
        hooks = [
            module.register_forward_pre_hook(lambda *_, inner=inner, seen=seen: seen.add(inner))
            for inner, module in model.named_modules()
        ]
        try:
            results[name] = use(model)
            called |= seen
        except Exception as error:
            print(f"the stock model refuses {name}: {error!r:.200}")
        for hook in hooks:
            hook.remove()
    return results, called


def assert_alike(ours, theirs, use):
    if use == "generate_batch":
        assert ours == theirs
        return
    for given, wanted in zip(ours, theirs, strict=True):
        scale = float(wanted.nan_to_num(0, 0, 0).abs().max()) if wanted.numel() else 0
        torch.testing.assert_close(
            given, wanted, rtol=1e-3, atol=1e-3 * scale, equal_nan=True, msg=lambda text: f"{use}: {text}"
        )


def ops_by_module(model, uses, monkeypatch):
    """Which module calls which op. The hooks have a lean layer call its parts, and leave a feed-forward fused."""
    found, stack = set(), []

    def watched(op, call, *args):
        result = call(*args)
        if result is not None:
            found.add((stack[-1], op))
        return result

    def leave(*_):
        stack.pop()

    for function, op in WATCHED.items():
        monkeypatch.setattr(calls, function, partial(watched, op, getattr(calls, function)))
    for name, module in model.named_modules():
        is_fused = isinstance(module, nn.Linear | nn.Dropout) or type(module).__name__ == "Conv1D"
        if not (is_fused or hasattr(module, "tunedb_activation")):
            module.register_forward_pre_hook(lambda *_, name=name: stack.append(name))
            module.register_forward_hook(leave)
    for use in uses:
        use(model)
    return found


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=() if kind in QUICK else pytest.mark.release) for kind in KINDS]
)
@torch.no_grad()
def test_an_architecture_gives_the_stock_results_by_the_ops_that_its_report_names(kind, monkeypatch):
    stock = noisy_model(kind)
    ours, uses = copy.deepcopy(stock), uses_of(stock, random.Random(kind))
    report = accelerate(ours)
    expected, called = stock_results(stock, uses)
    if not expected:
        pytest.skip("the stock model takes none of these inputs")
    for name, result in expected.items():
        assert_alike(uses[name](ours), result, name)

    named = {
        (name, op)
        for name, text in report.replaced.items()
        for op in re.findall(r"\w+", text)
        if op in registry.names()
    }
    found = ops_by_module(ours, [uses[name] for name in expected if name != "generate_batch"], monkeypatch)
    assert found <= named
    assert {*tunedb.stats()} - {"varlen_attention"} <= {op for _, op in named}
    due = {(name, op) for name, op in named if name in called and (op != "decode_attention" or "generate" in expected)}
    assert {(name, op) for name, op in due if op in WATCHED} <= found
    assert {op for _, op in due} <= {*tunedb.stats()}
