"""An accelerated model against the stock one: customised, hooked, and called in every way that the stock one takes."""

import copy
import functools
import random
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from tiny_models import CLOSE, EXTRAS, build, generated, prompts, transformers
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import prune

import tunedb
from tunedb_kernels import accelerate

pytestmark = pytest.mark.torch

llama = transformers.models.llama.modeling_llama
BF16 = torch.bfloat16


def plain_llama(device="cpu", dtype=torch.float32, **changes):
    return build("llama", device, dtype, **{"mlp_bias": False} | changes)


def layer(model):
    return model.model.layers[1]


def by_hand(self, hidden_states, position_embeddings, attention_mask=None, **_):
    """An attention that reads the mask itself, and as its model's implementation makes it."""
    heads = (projection(hidden_states) for projection in (self.q_proj, self.k_proj, self.v_proj))
    q, k, v = (x.unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for x in heads)
    causal = attention_mask is None and self.config._attn_implementation != "eager"
    out = F.scaled_dot_product_attention(q, k, v, attention_mask, is_causal=causal, enable_gqa=True)
    return self.o_proj(out.transpose(1, 2).flatten(2)), None


class OwnAttention(llama.LlamaAttention):
    forward = by_hand


class OwnNorm(llama.LlamaRMSNorm):
    def forward(self, x):
        return super().forward(x) + 1


class Shifted(nn.SiLU):
    def forward(self, x):
        return super().forward(x - 1)


def interleaved(x):
    return torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)


def interleaved_rotation(q, k, cos, sin):
    return tuple(x * cos[:, None] + interleaved(x) * sin[:, None] for x in (q, k))


def wrapped(patch, kind):
    stock = kind.forward
    patch.setattr(kind, "forward", functools.wraps(stock)(lambda *args: stock(*args) * 1.5))


def hide_a_key(module, args, named):
    if (mask := named["attention_mask"]) is not None:
        mask[..., -2] = False


def doubled(module, args, result):
    return 2 * result


# Each changes a model or its library. The second item is a module that must then be left, with a part of the reason.
CHANGES = {
    "an attention's class": (
        lambda m, _: setattr(layer(m).self_attn, "__class__", OwnAttention),
        ("self_attn", "OwnAttention"),
    ),
    "an attention's forward": (
        lambda m, _: setattr(layer(m).self_attn, "forward", functools.partial(by_hand, layer(m).self_attn)),
        ("self_attn", "replaced its forward"),
    ),
    "the rotary embedding": (
        lambda _, patch: patch.setattr(llama, "apply_rotary_pos_emb", interleaved_rotation),
        ("self_attn", "apply_rotary_pos_emb"),
    ),
    "its helper": (lambda _, patch: patch.setattr(llama, "rotate_half", interleaved), ("self_attn", "helper")),
    "its helper, by one of torch's": (
        lambda _, patch: patch.setattr(llama, "rotate_half", torch.neg),
        ("self_attn", "another result than rotary"),
    ),
    "an activation that the op has": (lambda m, _: setattr(layer(m).mlp, "act_fn", nn.ReLU()), None),
    "one that it lacks": (lambda m, _: setattr(layer(m).mlp, "act_fn", nn.ReLU6()), ("mlp", "ReLU6")),
    "one of the user's": (lambda m, _: setattr(layer(m).mlp, "act_fn", Shifted()), ("mlp", "Shifted")),
    "a norm's class": (
        lambda m, _: setattr(layer(m).input_layernorm, "__class__", OwnNorm),
        ("input_layernorm", "OwnNorm"),
    ),
    "every norm": (lambda _, patch: wrapped(patch, llama.LlamaRMSNorm), ("input_layernorm", "replaced its forward")),
    "every feed-forward": (lambda _, patch: wrapped(patch, llama.LlamaMLP), ("mlp", "replaced its forward")),
    "every linear layer": (lambda _, patch: wrapped(patch, nn.Linear), ("mlp.up_proj", "replaced its forward")),
    "pruning": (lambda m, _: prune.l1_unstructured(layer(m).mlp.up_proj, "weight", 0.5), ("mlp.up_proj", "computed")),
    "a bias": (lambda m, _: setattr(layer(m).mlp.up_proj, "bias", nn.Parameter(torch.ones(96, device=m.device))), None),
    "a hook on a fused layer": (lambda m, _: layer(m).mlp.gate_proj.register_forward_hook(doubled), None),
    "a hook on an activation": (lambda m, _: layer(m).mlp.act_fn.register_forward_hook(doubled), None),
    "a hook on a merged layer": (lambda m, _: layer(m).self_attn.k_proj.register_forward_hook(doubled), None),
    "a hook on a layer that adds": (lambda m, _: layer(m).mlp.down_proj.register_forward_hook(doubled), None),
    "a merged weight's values": (lambda m, _: layer(m).self_attn.v_proj.weight.data.mul_(2), None),
    "a merged weight": (lambda m, _: setattr(w := layer(m).self_attn.k_proj.weight, "data", w.flip(0)), None),
    "a hook that writes to the mask": (
        lambda m, _: layer(m).register_forward_pre_hook(hide_a_key, with_kwargs=True),
        None,
    ),
}


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_customised_model_keeps_its_results(change, when, device, monkeypatch):
    (apply, left), models = CHANGES[change], [plain_llama(device), plain_llama(device)]
    ours = models[0]
    if when == "after":
        accelerate(ours)
        generated(ours, prompts(device)[1])
    for model in models:
        monkeypatch.undo()
        apply(model, monkeypatch)
    if when == "before":
        report = accelerate(ours)
        assert not left or left[1] in report.left[f"model.layers.1.{left[0]}"]
    for prompt in prompts(device):
        with torch.inference_mode():
            options = {"use_cache": "attention's" not in change}
            torch.testing.assert_close(*(generated(model, prompt, **options) for model in models), **CLOSE)


def test_the_activation_is_the_modules_and_not_the_configs():
    model = plain_llama()
    layer(model).mlp.act_fn = nn.GELU("tanh")
    assert accelerate(model).replaced["model.layers.1.mlp"] == "gated_linear"
    assert [block.mlp.fused_activation() for block in model.model.layers] == ["silu", "gelu_tanh"]


def test_library_code_that_computes_something_else_is_caught_by_the_probe(monkeypatch):
    """As after a change in a later version of `transformers`."""
    model, stock = plain_llama(), llama.LlamaRMSNorm.forward
    code = stock.__code__.replace(co_consts=tuple(4 if value == 2 else value for value in stock.__code__.co_consts))
    monkeypatch.setattr(stock, "__code__", code)
    assert accelerate(model).left["model.norm"] == "it gives another result than rms_norm"


@torch.no_grad()
def test_customised_experts_keep_their_results():
    stock, ids = build("mixtral"), prompts()[0]["input_ids"]
    stock.model.layers[0].mlp.experts.act_fn = nn.Tanh()
    layer(stock).mlp.experts._apply_gate = lambda both: both.chunk(2, -1)[0]
    report = accelerate(ours := copy.deepcopy(stock))
    assert "Tanh" in report.left["model.layers.0.mlp.experts"]
    assert "_apply_gate" in report.left["model.layers.1.mlp.experts"]
    torch.testing.assert_close(ours(ids).logits, stock(ids).logits, **CLOSE)


@pytest.mark.parametrize("change", ["an attention's class", "an attention's forward", None])
@torch.no_grad()
def test_eager_attention_stays_causal_and_gives_its_maps(change, monkeypatch):
    stock, ours = (plain_llama(attn_implementation="eager") for _ in range(2))
    for model in (stock, ours) if change else ():
        CHANGES[change][0](model, monkeypatch)
    assert "model.layers.0.self_attn" in accelerate(ours).left
    theirs, result = (model(prompts()[0]["input_ids"], output_attentions=True) for model in (stock, ours))
    assert len(result.attentions) == (1 if change else 2)
    torch.testing.assert_close((result.logits, result.attentions), (theirs.logits, theirs.attentions), **CLOSE)


def test_probing_leaves_no_trace():
    model, calls = build("qwen3_moe"), []
    for module in model.modules():
        module.register_forward_hook(lambda *_: calls.append(1))
    tunedb.configure(on_miss="error")
    state = torch.get_rng_state()
    assert {*accelerate(model).left} == {"model.embed_tokens", "model.layers.1.mlp.gate"}
    assert (calls, tunedb.stats()) == ([], {})
    assert torch.equal(torch.get_rng_state(), state)


def assert_as_close_to_the_truth(ours, theirs, truth):
    assert (ours.shape, ours.dtype, type(ours)) == (theirs.shape, theirs.dtype, type(theirs))
    our_error, their_error = ((x.double() - truth).abs().median() for x in (ours, theirs))
    assert our_error <= 2 * their_error + 1e-4


def random_mask(rng, batch, length, heads, dtype, device):
    shape = [rng.choice([1, size]) for size in (batch, heads, length)] + [rng.choice([1, length, length, length])]
    kind, seen = rng.choice(["none", "padding", "boolean", "additive", "float32", "least"]), torch.rand(shape) < 0.8
    if kind == "padding":
        return (torch.arange(length) >= torch.randint(length, (batch, 1))).to(device)
    masks = {"none": None, "boolean": seen, "additive": torch.randn(shape).to(dtype), "float32": torch.randn(shape)}
    masks["least"] = torch.zeros(shape, dtype=dtype).masked_fill(~seen, torch.finfo(dtype).min)
    seen[..., 0] = True  # for a row of a boolean mask that sees nothing, SDPA's kernels differ among themselves
    return masks[kind] if kind == "none" else masks[kind].to(device)


@pytest.mark.parametrize("seed", range(48))
@torch.no_grad()
def test_a_random_model_takes_a_random_call_as_the_stock_one_does(seed, device):
    rng, family = random.Random(seed), [*EXTRAS][seed % len(EXTRAS)]
    dtype, heads = rng.choice([torch.float32, torch.float32, BF16, torch.float16]), rng.choice([2, 4])
    changes = {"num_attention_heads": heads, "num_key_value_heads": rng.choice([1, heads])}
    changes |= {"head_dim": rng.choice([8, 12, 16, 64]), "hidden_act": rng.choice(["silu", "gelu_new", "relu", "mish"])}
    stock = build(family, device, dtype, **changes, initializer_range=0.1)
    accelerate(ours := copy.deepcopy(stock))
    truth, later = copy.deepcopy(stock).double(), rng.choice([None, None, None, torch.float64, BF16])
    for model in (stock, ours) if later else ():
        model.to(dtype := later)
    if "moe" in family or family == "mixtral":
        for model in (truth, stock, ours) if dtype == torch.float64 else [truth]:
            model.set_experts_implementation("eager")  # the default has no float64
    batch, length = rng.choice([1, 3]), rng.choice([1, 2, 17])
    ids, mask = (
        torch.randint(200, (batch, length), device=device),
        random_mask(rng, batch, length, heads, dtype, device),
    )
    whole = mask if mask is None else mask.expand(*mask.shape[:-1], length).contiguous()  # or SDPA faults on a GPU
    narrow = rng.choice([None, None, BF16, torch.float16])
    with torch.autocast(device, narrow) if narrow else nullcontext():
        try:
            theirs = stock(ids, whole).logits
        except RuntimeError as error:
            pytest.skip(f"the stock model refuses it: {error!s:.80}")
        result = ours(ids, mask).logits
    wide = whole.double().clamp(min=-1e30) if mask is not None and mask.is_floating_point() else whole
    assert_as_close_to_the_truth(result, theirs, truth(ids, wide).logits)


@torch.no_grad()
def test_a_mask_broadcasts_over_keys_and_one_that_is_too_short_is_refused(device):
    stock, ids = plain_llama(device), prompts(device)[1]["input_ids"]
    accelerate(ours := copy.deepcopy(stock))
    for dtype in (torch.bool, torch.float32):
        mask = torch.ones(3, 1, 9, 1, dtype=dtype, device=device)
        expected = stock(ids, mask.expand(3, 1, 9, 9).contiguous()).logits
        torch.testing.assert_close(ours(ids, mask).logits, expected, **CLOSE)
        with pytest.raises(RuntimeError):
            ours(ids, mask.expand(3, 1, 9, 5))


@pytest.mark.parametrize(("dtype", "narrow"), [(torch.float32, BF16), (BF16, torch.float16)])
@pytest.mark.parametrize("quantize", [None, "int8"])
def test_generate_under_autocast(dtype, narrow, quantize, device):
    stock = build("qwen3", device, dtype, attention_bias=True, initializer_range=0.05)
    accelerate(ours := copy.deepcopy(stock), quantize)
    for prompt in prompts(device):
        with torch.autocast(device, narrow):
            try:
                expected = generated(stock, prompt)[0]
            except RuntimeError as error:
                pytest.skip(f"the stock model refuses it: {error!s:.80}")
            torch.testing.assert_close(generated(ours, prompt)[0], expected, atol=0.06, rtol=0.06)
    assert "decode_attention" in tunedb.stats()


@torch.no_grad()
def test_a_float32_embedding_among_16_bit_layers(device):
    stock, ids = plain_llama(device, BF16, initializer_range=0.05), prompts(device)[0]["input_ids"]
    stock.model.embed_tokens.float()
    accelerate(ours := copy.deepcopy(stock))
    with torch.autocast(device, BF16):
        torch.testing.assert_close(ours(ids).logits, stock(ids).logits, atol=0.05, rtol=0.05)


class Logged(torch.Tensor):
    calls = 0

    @classmethod
    def __torch_function__(cls, function, types, args=(), keywords=None):
        cls.calls += function is F.linear
        return super().__torch_function__(function, types, args, keywords)


def tangent(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x))).tangent


WAYS = {
    "double": lambda model, x: model.double()(x.double()),
    "nested": lambda model, x: model(torch.nested.nested_tensor([x[:2], x])).unbind()[0],
    "jagged": lambda model, x: model(torch.nested.nested_tensor([x[:2], x], layout=torch.jagged)).values(),
    "sparse": lambda model, x: model(x.to_sparse()),
    "a subclass": lambda model, x: (model(x.as_subclass(Logged)).as_subclass(torch.Tensor), Logged.calls > 0),
    "torch.func.grad": lambda model, x: torch.func.grad(lambda x: model(x).sum())(x),
    "vmap": lambda model, x: torch.vmap(model)(x),
    "forward mode": tangent,
    "meta": lambda model, x: torch.tensor(model.to("meta")(x.to("meta")).shape),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize("way", WAYS)
def test_a_linear_layer_takes_what_it_took(way, quantize, device):
    stock, x = nn.Sequential(nn.Linear(16, 8)).to(device), torch.randn(3, 16, device=device)
    accelerate(ours := copy.deepcopy(stock), quantize)
    results = []
    for model in (ours, stock):
        Logged.calls = 0
        results.append(WAYS[way](model, x))
    torch.testing.assert_close(*results, atol=0.02 if quantize else 1e-5, rtol=0)


@torch.no_grad()
def test_a_global_hook_sees_every_layer_and_an_export_keeps_the_ops():
    stock, ids, seen = plain_llama(), prompts()[0]["input_ids"], []
    accelerate(ours := copy.deepcopy(stock))
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        counts = [model(ids) and sum(isinstance(m, nn.Linear) for m in seen) for model in (stock, ours)]
    assert counts == [15, 30]
    assert "tunedb.gated_linear" in torch.export.export(layer(ours).mlp, (torch.ones(2, 64),)).graph_module.code


@torch.no_grad()
def test_a_compiled_model_can_be_accelerated_and_a_wrapped_layer_is_not_reported_as_fused():
    stock, ids = plain_llama(), prompts()[0]["input_ids"]
    layer(stock).mlp.up_proj = nn.Sequential(layer(stock).mlp.up_proj, nn.Tanh())
    report = accelerate(ours := torch.compile(copy.deepcopy(stock), backend="eager"))
    assert [name for name, op in report.replaced.items() if op == "gated_linear"] == ["_orig_mod.model.layers.0.mlp"]
    torch.testing.assert_close(ours(ids).logits, stock(ids).logits, **CLOSE)
