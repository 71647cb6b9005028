"""Which parts of a graph are taken for our ops. The graphs are Inductor's own, and are run without being compiled."""

from collections import Counter
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from helpers import H100, store
from inductor_helpers import uncompiled

import tunedb
from tunedb.core import registry
from tunedb.core.records import Candidate
from tunedb.core.shapes import problem_of
from tunedb.integrations.inductor import graph_pass

pytestmark = pytest.mark.torch


def swapped(function, *args, dynamic=False, first=lambda graph: None, like=None):
    """The fusions that were found. With every swap made, the result is eager's, or that of `like`."""
    result, found = uncompiled(function, *args, dynamic=dynamic, first=first)
    with torch.no_grad():
        torch.testing.assert_close(result, (like or function)(*args), rtol=1e-4, atol=1e-4, equal_nan=True)
    return found


def calls(fusions):
    """Each op, with its arguments that are not tensors and the number of those that are."""
    return [
        (f.swap.op, sum(isinstance(a, torch.fx.Node | tuple) for a in f.swap.args), *filter(is_word, f.swap.args))
        for f in fusions
        if f.swap
    ]


def is_word(arg):
    return isinstance(arg, str)


def spelt_out(x):
    return 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x**3)))


def norm(x, weight=1):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * weight


torch.manual_seed(0)
X, W, U, B = torch.randn(2, 5, 8), torch.randn(8, 8), torch.randn(8, 8), torch.randn(8)
LARGEST = torch.finfo(torch.float32).max
PLAIN, BIASED = ("linear", 2), ("linear", 3)
PRODUCTS = {
    "a bias and an activation": (lambda x, w, u, b: F.gelu(F.linear(x, w, b)), [("linear", 3, "gelu")]),
    "an activation spelt out": (lambda x, w, u, b: spelt_out(x @ w + b), [("linear", 3, "gelu_tanh")]),
    "all three": (lambda x, w, u, b: x + F.linear(x, w, b).relu(), [("linear", 4, "relu")]),
    "a residual alone": (lambda x, w, u, b: F.linear(x, w) + x, [("linear", 3)]),
    "a gate": (lambda x, w, u, b: F.linear(x, u) * F.silu(F.linear(x, w)), [("gated_linear", 3, "silu")]),
    "an activation that differs only far out": (lambda x, w, u, b: (x @ w).clamp(0, 3e4), [PLAIN]),
    "a near miss of GELU": (lambda x, w, u, b: (y := x @ w) * (1.702 * y).sigmoid(), [PLAIN]),
    "a scaled residual": (lambda x, w, u, b: torch.add(x @ w, x, alpha=2), [PLAIN]),
    "a bias by row": (lambda x, w, u, b: ((x @ w).view(2, 8, 5) + b[:, None]).relu(), [PLAIN]),
    "a residual before the activation": (lambda x, w, u, b: (x @ w + x).relu(), [PLAIN]),
    "a rounding on the way": (lambda x, w, u, b: (x @ w).int().float().relu(), [PLAIN]),
    "a value that is also returned": (lambda x, w, u, b: (y := F.linear(x, w, b), y.relu()), [BIASED]),
    "an epilogue that rides in a norm": (lambda x, w, u, b: F.layer_norm(x @ w + x, [8]), [PLAIN]),
    "a gate of another input": (lambda x, w, u, b: F.silu(x @ w) * (x.cos() @ u), [PLAIN, PLAIN]),
    "a scaled product": (lambda x, w, u, b: torch.addmm(b, x[0], w, alpha=2), []),
    "a floor after ReLU": (lambda x, w, u, b: (x @ w).relu() + 1e-8, [PLAIN]),
    "a floor in ReLU's place": (lambda x, w, u, b: (x @ w).clamp(min=1e-8), [PLAIN]),
    "a floor of zero": (lambda x, w, u, b: (x @ w).clamp(min=0), [("linear", 2, "relu")]),
    "a clamp that removes only infinities": (lambda x, w, u, b: (x @ w).clamp(-LARGEST, LARGEST), [PLAIN]),
    "a ReLU that turns -inf into NaN": (lambda x, w, u, b: (y := x @ w) * (y > 0), [PLAIN]),
    "steps that cancel on paper": (lambda x, w, u, b: (x @ w + 1e4 - 1e4).relu(), [PLAIN]),
    "a floor in a gate": (lambda x, w, u, b: (x @ w).clamp(min=1e-8) * (x @ u), [PLAIN, PLAIN]),
    "a step with two results": (lambda x, w, u, b: torch.frexp(x @ w)[0], [PLAIN]),
    "a weight at an odd address": (lambda x, w, u, b: x @ torch.cat([w, u]).view(-1)[1:65].view(8, 8), []),
    "a bias of one number": (lambda x, w, u, b: torch.addmm(b[:1], x[0], w), []),
    "a norm that is its own weight": (lambda x, w, u, b: norm(total := b + w[0], total), []),
    "a norm": (lambda x, w, u, b: norm(x, b), [("rms_norm", 2)]),
    "a norm of a sum": (lambda x, w, u, b: (y := norm(total := w + u, b), total - y), [("add_rms_norm", 3)]),
    "a norm of columns": (lambda x, w, u, b: w * torch.rsqrt(w.pow(2).mean(0, keepdim=True) + 1e-6), []),
    "a norm with a scale by row": (lambda x, w, u, b: norm(w, b[:, None]), []),
    "a norm that Inductor fuses more into": (lambda x, w, u, b: norm(x.sin(), b), []),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_or_a_norm_is_swapped_with_just_what_the_op_computes(name):
    function, expected = PRODUCTS[name]
    assert calls(swapped(function, X, W, U, B)) == expected


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("gelu_python", "gelu"),
        ("gelu_new", "gelu_tanh"),
        ("gelu_fast", "gelu_tanh"),
        ("gelu_accurate", "gelu_tanh"),
        ("gelu_pytorch_tanh", "gelu_tanh"),
        ("swish", "silu"),
    ],
)
def test_an_activation_is_known_as_transformers_spells_it(spelling, name):
    activation = pytest.importorskip("transformers.activations").ACT2FN[spelling]
    found = swapped(lambda x, w: activation(F.linear(x, w)), X, W)
    assert calls(found) == [("linear", 2, name)]


def test_so_it_is_in_a_graph_for_any_size():
    def block(x, w, u, b):
        return x + (F.silu(x @ w) * (x @ u)) @ w

    found = swapped(block, X, torch.nn.Parameter(W), torch.nn.Parameter(U), B, dynamic=True)
    assert calls(found) == [("gated_linear", 3, "silu"), ("linear", 3)]


@pytest.mark.parametrize(
    ("pixels", "window", "options", "is_swapped"),
    [
        ((8, 12), (2, 3), {}, True),
        ((8,), (4,), {}, True),
        ((2, 4, 6), (1, 2, 3), {}, True),
        ((9, 12), (2, 3), {}, False),
        ((8, 12), (2, 3), {"stride": 2}, False),
        ((8, 12), (2, 3), {"padding": 1}, False),
        ((8, 12), (2, 3), {"dilation": 2}, False),
        ((8, 12), (2, 3), {"groups": 2}, False),
        ((8, 12), (1, 1), {}, False),
    ],
)
def test_a_convolution_whose_windows_tile_the_image_is_a_product(pixels, window, options, is_swapped):
    layer = getattr(torch.nn, f"Conv{len(window)}d")(4, 6, window, **{"stride": window, **options})
    found = swapped(lambda x: layer(x).flatten(2).transpose(1, 2).relu(), torch.randn(3, 4, *pixels))
    assert calls(found) == [("linear", 3)] * is_swapped


def test_attention_gets_its_boolean_mask_and_its_key_heads_back_and_keeps_any_other_mask():
    def model(q, k, mask):
        keys, values = (x[:, :, None].expand(2, 2, 3, 5, 8).reshape(2, 6, 5, 8) for x in (k, k + 1))
        lowest = torch.where(mask, 0.0, torch.finfo(torch.float32).min)
        return [F.scaled_dot_product_attention(q, keys, values, mask), F.scaled_dot_product_attention(q, q, q, lowest)]

    mask = torch.rand(2, 1, 5, 5) > 0.4
    mask[0, 0, 1] = False
    [fusion] = swapped(model, torch.randn(2, 6, 5, 8), torch.randn(2, 2, 5, 8), mask)
    assert (fusion.traits["mask"], fusion.traits["group"]) == ("boolean", 3)


def test_a_boolean_mask_is_known_by_its_origin_where_pytorch_hides_keys_from_cudnn_by_a_finite_number():
    def as_for_cudnn(graph):
        for node in graph.nodes:
            node.args = tuple(-65504.0 if arg == -torch.inf else arg for arg in node.args)

    def model(q, mask):
        return [F.scaled_dot_product_attention(q, q, q, m) for m in (mask, torch.where(~mask, 0.0, -65504.0))]

    def as_cudnn(q, mask):
        """There, a query that is hidden from every key sees them all."""
        return [model(q, mask | ~mask.any(-1, keepdim=True))[0], model(q, mask)[1]]

    mask = torch.rand(2, 1, 5, 5) > 0.4
    mask[0, 0, 1] = False
    [fusion] = swapped(model, torch.randn(2, 6, 5, 8), mask, first=as_for_cudnn, like=as_cudnn)
    assert fusion.traits["mask"] == "boolean"


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_mask_that_is_broadcast_along_the_keys_is_dropped_and_its_blind_queries_give_zeros(dynamic):
    def model(q, rows):
        mask = rows.expand(-1, -1, -1, q.shape[2])
        by_place = F.scaled_dot_product_attention(q, q, q, mask)
        return by_place.view(-1), F.scaled_dot_product_attention(q, q / 2, q, attn_mask=mask, scale=0.2)

    torch._dynamo.mark_static(q := torch.randn(2, 6, 5, 8), 3)
    found = swapped(model, q, torch.arange(10).view(2, 1, 5, 1) % 3 > 0, dynamic=dynamic)
    assert [fusion.traits["mask"] for fusion in found] == ["", ""]


def test_a_blind_query_that_is_nan_stays_nan_when_its_mask_is_dropped():
    q, k = torch.randn(2, 1, 1, 64, 8)
    q[0, 0, 0, 0] = torch.nan
    rows = torch.arange(64).view(64, 1) > 1
    [fusion] = swapped(lambda q, k, rows: F.scaled_dot_product_attention(q, k, k, rows.expand(64, 64)), q, k, rows)
    assert fusion.traits["mask"] == ""


def test_attention_on_heads_of_any_size_is_left_alone_since_our_op_takes_only_some():
    assert swapped(lambda q: F.scaled_dot_product_attention(q, q, q), torch.randn(2, 3, 5, 8), dynamic=True) == []


def test_a_swap_keeps_the_strides_that_the_program_saw():
    def model(x, w):
        y = F.conv2d(x, w, stride=4)
        return y.as_strided((2, 16, 3, 3), y.stride())

    assert calls(swapped(model, torch.randn(2, 3, 16, 16), torch.randn(16, 3, 4, 4))) == [PLAIN]


def test_a_swap_keeps_the_programs_annotations_and_does_not_cross_them():
    graphs = []

    def model(x, w, u):
        with torch.fx.traceback.annotate({"stage": 1}):
            y, z = (x @ w).relu(), x @ u
        return y, z.relu()

    found = swapped(model, X, W, U, first=graphs.append)
    assert calls(found) == [("linear", 2, "relu")]
    assert [node.meta["custom"] for node in graphs[0].nodes if "tunedb" in str(node.target)] == [{"stage": 1}]


@pytest.fixture
def tf32_restored():
    before = torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32
    yield
    torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32 = before


@pytest.mark.parametrize("is_allowed", [False, True])
def test_tf32_is_a_trait_of_products_and_of_convolutions_each_by_its_own_setting(tf32_restored, is_allowed):
    torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32 = is_allowed, not is_allowed
    found = swapped(lambda x, w: F.conv1d(x @ w, w[:, :5, None]), X, W)
    assert {fusion.name: fusion.traits["tf32"] for fusion in found} == {"mm": not is_allowed, "convolution": is_allowed}


def test_nothing_is_swapped_in_a_program_that_asks_for_eagers_roundings():
    with torch._inductor.config.patch(emulate_precision_casts=True):
        assert calls(swapped(lambda x, w: (x @ w).relu(), X, W)) == []


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("gemma3_text", {"linear": 5, "gated_linear": 1, "attention": 1}),
        ("gpt2", {"linear": 4, "attention": 1}),
    ],
)
def test_a_model_that_accelerate_does_not_know_gets_our_ops(family, expected):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 4}
    sizes |= {"num_key_value_heads": 2, "head_dim": 8, "vocab_size": 50, "use_cache": False}
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, **sizes)).eval()
    found = swapped(lambda ids: model(ids)[0], torch.randint(1, 50, (2, 6)))
    assert Counter(op for op, *_ in calls(found) if "norm" not in op) == expected


@pytest.mark.parametrize(
    ("epilogue", "winner", "is_swapped"),
    [
        ("bias=true,activation=gelu_tanh", "cublaslt", True),
        ("bias=true,activation=gelu_tanh", "cublas_triton", False),
        ("bias=true,activation=relu,residual=true", "cublaslt", False),
        ("residual=true", "cublaslt", False),
    ],
)
def test_the_vendors_epilogue_is_swapped_in_where_it_saves_a_kernel(db, monkeypatch, epilogue, winner, is_swapped):
    op, where = registry.load("linear"), f"M=512,N=4608,K=1152,dtype=bfloat16,{epilogue}"
    times = {Candidate("cublas"): 2.0, Candidate(winner): 1.0}
    store(db, where, times, spec=op.spec, sources={name: op.source(name) for name in op.backends})
    tunedb.configure(db=db)
    monkeypatch.setattr(graph_pass.devices, "target_of", lambda device: H100)
    fusion = SimpleNamespace(name="addmm", device=torch.device("cuda", 0), traits={})
    assert graph_pass._is_predicted_ahead(fusion, problem_of(op.spec, where)) == is_swapped


@pytest.mark.parametrize("winner", ["torch", "triton"])
def test_a_norm_on_a_gpu_is_swapped_only_for_a_kernel_of_ours(db, monkeypatch, winner):
    op, where = registry.load("rms_norm"), "M=64,N=2048,dtype=bfloat16"
    times = {next(c for c in op.every_candidate() if c.backend == winner and c.config.get("VALUES", 8) == 8): 1.0}
    store(db, where, times, spec=op.spec, sources={name: op.source(name) for name in op.backends})
    tunedb.configure(db=db)
    monkeypatch.setattr(graph_pass.devices, "target_of", lambda device: H100)
    fusion = SimpleNamespace(name="rms_norm", device=torch.device("cuda", 0))
    assert graph_pass._is_pytorchs_norm(fusion, problem_of(op.spec, where)) == (winner == "torch")
