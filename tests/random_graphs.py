"""Seeded random programs around the parts that the compiler swaps, and near misses of them, with awkward inputs."""

import math
import random
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

INF, NAN = math.inf, math.nan


def _largest(y):
    return torch.finfo(y.dtype).max


# These are exact on exact operands, so a floor of 1e-30 shows.
LINEAR_PIECES = {
    "identity": lambda y: y,
    "relu": F.relu,
    "clamp(min=0)": lambda y: y.clamp(min=0),
    "widened relu": lambda y: y.float().relu().to(y.dtype),
    "relu + 1e-8": lambda y: y.relu() + 1e-8,
    "relu + 1e-30": lambda y: y.relu() + 1e-30,
    "clamp(min=1e-12)": lambda y: y.clamp(min=1e-12),
    "clamp(min=-1e-9)": lambda y: y.clamp(min=-1e-9),
    "finite": lambda y: y.clamp(-_largest(y), _largest(y)),
    "finite relu": lambda y: y.clamp(0, _largest(y)),
    "nan_to_num": torch.nan_to_num,
    "relu of nan_to_num": lambda y: y.nan_to_num(0, INF, -INF).relu(),
    "y * (y > 0)": lambda y: y * (y > 0),
    "where(y > 0)": lambda y: torch.where(y > 0, y, y * 0),
    "leaky_relu(0)": lambda y: F.leaky_relu(y, 0.0),
    "leaky_relu(1e-12)": lambda y: F.leaky_relu(y, 1e-12),
    "(y + |y|) / 2": lambda y: (y + y.abs()) / 2,
    "-relu(-y)": lambda y: -(-y).relu(),
    "y + (y - y)": lambda y: y + (y - y),
}
CURVES = {
    "gelu": F.gelu,
    "gelu_tanh": lambda y: F.gelu(y, approximate="tanh"),
    "silu": F.silu,
    "y * sigmoid": lambda y: y * y.sigmoid(),
    "gelu by erf": lambda y: y * 0.5 * (1 + torch.erf(y / math.sqrt(2))),
    "gelu by tanh": lambda y: 0.5 * y * (1 + torch.tanh(0.7978845608 * (y + 0.044715 * y**3))),
    "quick gelu": lambda y: y * (1.702 * y).sigmoid(),
    "finite silu": lambda y: F.silu(y).clamp(max=_largest(y)),
    "silu of finite": lambda y: F.silu(y.clamp(min=-_largest(y))),
}
OURS = "relu", "gelu", "gelu_tanh", "silu"

# What a program does with a result. Each only moves its elements.
USES = {
    "nothing": lambda y: y,
    "its memory": lambda y: y.as_strided([y.numel() - 1], [1], 1),
    "its own strides": lambda y: y.as_strided([*y.shape[:-1], y.shape[-1] - 1], y.stride()),
    "the memory of a later step": lambda y: y.neg().neg().flip(0).as_strided([y.numel()], [1]),
    "a transpose": lambda y: y.transpose(-1, -2).reshape(-1),
    "windows": lambda y: y.unfold(-1, 2, 1),
}


class Program(NamedTuple):
    """`body(*inputs)` gives a result, and the size of what may have been rounded on the way to each element."""

    description: str
    body: Callable
    inputs: list
    use: Callable

    def __call__(self, *inputs):
        return self.use(self.body(*inputs)[0])

    def wrong(self, result, expected):
        """Which elements are further off than rounding explains. An infinity or a NaN must be the same."""
        y, rounded = self.body(*fresh(self.inputs))
        sizes = torch.empty_like(y, dtype=torch.float64).copy_(torch.as_tensor(rounded).nan_to_num(0, 0, 0))
        limits = torch.finfo(y.dtype)
        result, expected = result.double(), expected.double()
        allowed = 4 * limits.eps * (expected.abs() + self.use(sizes).abs() + limits.tiny)
        is_close = expected.isfinite() & ((result - expected).abs() <= allowed)
        return ~(is_close | (result == expected) | (result.isnan() & expected.isnan()))


def fresh(inputs):
    """Copies with the same strides, since a program may write into its inputs."""

    def copy(x):
        storage = x.untyped_storage().clone()
        return x.new_empty(0).set_(storage, x.storage_offset(), x.shape, x.stride())

    return [*map(copy, inputs)]


class Maker:
    def __init__(self, seed, device):
        self.random, self.generator = random.Random(seed), torch.Generator().manual_seed(seed)
        self.device, self.words = device, []
        halves = [torch.bfloat16, torch.bfloat16, torch.float16]
        self.dtype = self.pick([*halves, torch.float32] if device == "cpu" else halves)

    def pick(self, options):
        chosen = self.random.choice([*options])
        self.words.append(str(chosen))
        return options[chosen] if isinstance(options, dict) else chosen

    def function(self):
        """Half the time one that our ops have. Also whether it rounds."""
        name = self.pick(OURS if self.random.random() < 0.5 else [*LINEAR_PIECES, *CURVES])
        return (LINEAR_PIECES | CURVES)[name], name in CURVES

    def whole(self, *shape):
        """Small whole numbers, whose sums of products are exact."""
        return torch.randint(-2, 3, shape, generator=self.generator).double()

    def normal(self, *shape):
        return torch.randn(shape, generator=self.generator).double()

    def awkward(self, x):
        """Along the first dimension, in turn: ordinary, tiny, huge, and with an infinity of each sign or a NaN."""
        reach = 2.0**6 if self.dtype == torch.float16 else 2.0**40
        x[1::8] /= reach
        x[2::8] *= reach
        for place, special in ((3, INF), (4, -INF), (5, NAN)):
            x[place::8, ..., 0] = special
        return x

    def placed(self, x, dtype=None):
        """In its dtype and on the device, with one of several layouts."""
        x = x.to(self.device, dtype or self.dtype)
        layout = self.pick(["dense"] * 5 + ["permuted", "padded", "every other", "offset"])
        if layout == "permuted":
            dims = self.random.sample(range(x.ndim), x.ndim)
            return x.permute(dims).contiguous().permute([dims.index(dim) for dim in range(x.ndim)])
        if layout == "padded":
            return torch.cat([x, x], -1)[..., : x.shape[-1]]
        if layout == "every other":
            return torch.stack([x, x], -1)[..., 0]
        if layout == "offset":
            return torch.cat([x.flatten()[:1], x.flatten()])[1:].view(x.shape)
        return x


def _if_huge(x, result):
    """Beside huge terms, a bias is lost or kept according to the order of the sum."""
    sizes = x.double().nan_to_num(0, 0, 0).abs().flatten(1).amax(1)
    return (sizes * (sizes > 2**20)).view(-1, *[1] * (result.ndim - 1))


def product(make):
    lead, n, (function, rounds) = make.pick([(8,), (8, 3), (8, 1, 2)]), make.pick([8, 16, 24]), make.function()
    how_biased = make.pick(["none", "inside", "inside", "after", "one number", "wider"])
    how_added = make.pick(["none", "none", "after", "first", "before", "doubled", "broadcast", "in place"])
    rewrites_x = make.pick([False, False, True])

    def body(x, w, bias, residual):
        z = F.linear(x, w, bias if how_biased == "inside" else None)
        if rewrites_x:
            x.mul_(2)
        if how_biased in ("after", "one number", "wider"):
            z = (z + (bias[:1] if how_biased == "one number" else bias)).to(z.dtype)
        y = function(z + residual if how_added == "before" else z)
        rounded = z.abs() + 2 * (how_added != "none") if rounds else 0.0
        if how_added == "after":
            y = y + residual
        elif how_added == "first":
            y = residual + y
        elif how_added == "doubled":
            y = torch.add(y, residual, alpha=2)
        elif how_added == "broadcast":
            y = y + residual[:1]
        elif how_added == "in place":
            y = residual.add_(y).contiguous().clone()
        return y, rounded + _if_huge(x, y)

    x, w = make.placed(make.awkward(make.whole(*lead, 16))), make.placed(make.whole(n, 16))
    bias = make.placed(make.whole(n), torch.float32 if how_biased == "wider" else None)
    return body, [x, w, bias, make.placed(make.whole(*lead, n))]


def gate(make):
    lead, (function, rounds) = make.pick([(8,), (8, 3)]), make.function()
    on_up = make.pick({"plain": lambda y: y, "also plain": lambda y: y, "floored": lambda y: y + 1e-20})
    is_first = make.pick([True, False])

    def body(x, w_gate, w_up):
        z, up = F.linear(x, w_gate), on_up(F.linear(x, w_up))
        y = function(z) * up if is_first else up * function(z)
        return y, (z.double() * up).abs() if rounds else 0.0

    weights = [make.placed(make.whole(16, 16) / 8) for _ in range(2)]
    return body, [make.placed(make.awkward(make.whole(*lead, 16))), *weights]


def patches(make):
    window, is_biased = make.pick([(4,), (2, 4), (4, 4), (1, 2, 4)]), make.pick([True, False])
    options = make.pick([{}, {}, {}, {}, {"padding": 1}, {"stride": 2}])
    convolve, (function, rounds) = getattr(F, f"conv{len(window)}d"), make.function()
    pixels = [size * make.pick([1, 2, 3]) for size in window[:-1]] + [2 * window[-1]]

    def body(x, w, bias):
        z = convolve(x, w, bias if is_biased else None, **{"stride": window, **options})
        return function(z), (z.abs() if rounds else 0.0) + _if_huge(x, z)

    x = make.awkward(make.whole(8, 2, *pixels))
    return body, [*map(make.placed, (x, make.whole(8, 2, *window), make.whole(8)))]


def norm(make):
    eps, lead = make.pick([1e-5, 1e-6, 1e-30, 0.0, 1.0]), make.pick([(8,), (8, 3)])
    spelling = make.pick(["library", "llama", "llama", "weight in float32", "no weight", "eps outside", "floored"])
    adds = make.pick(["nothing", "a residual", "a residual", "twice a residual"])

    def body(x, residual, weight):
        if adds != "nothing":
            x = x + residual if adds == "a residual" else torch.add(x, residual, alpha=2)
        if spelling == "library":
            return F.rms_norm(x, x.shape[-1:], weight, eps), 0.0
        wide = x.float()
        squares = wide.pow(2).mean(-1, keepdim=True)
        unit = wide * (squares.rsqrt() + eps if spelling == "eps outside" else (squares + eps).rsqrt())
        if spelling == "weight in float32":
            return (unit * weight.float()).to(x.dtype), 0.0
        if spelling == "floored":
            return (unit + 1e-20).to(x.dtype), 0.0
        return unit.to(x.dtype) if spelling == "no weight" else weight * unit.to(x.dtype), 0.0

    x, residual = (make.awkward(make.whole(*lead, 16)) for _ in range(2))
    x[6], residual[6] = 0, 0
    return body, [*map(make.placed, (x, residual, make.normal(16)))]


def attention(make):
    (length, keys), groups = make.pick([(8, 8), (8, 8), (1, 16), (5, 11)]), make.pick([1, 2])
    masking = make.pick(["none", "causal", "boolean", "boolean", "by row", "by key", "lowest", "-inf"])
    scale, repeats = make.pick([None, None, 0.1, 1e-20]), make.pick(["by the kernel", "each head", "all heads"])
    by_token = make.pick([True, False])

    def repeated(x):
        if repeats == "each head":
            return x[:, :, None].expand(-1, -1, groups, -1, -1).flatten(1, 2)
        return x[:, None].expand(-1, groups, -1, -1, -1).flatten(1, 2) if repeats == "all heads" else x

    def body(q, k, v, shown):
        mask = shown if masking == "boolean" else None
        if masking in ("by row", "by key"):
            mask = (shown[..., :1] if masking == "by row" else shown[..., :1, :]).expand(shown.shape)
        elif masking in ("lowest", "-inf"):
            mask = torch.where(shown, 0.0, -INF if masking == "-inf" else -_largest(q)).to(q.dtype)
        options = {"is_causal": masking == "causal", "scale": scale, "enable_gqa": repeats == "by the kernel"}
        y = F.scaled_dot_product_attention(q, repeated(k), repeated(v), mask, **options)
        return y, 2 * v.double().nan_to_num(0, 0, 0).abs().amax((1, 2, 3), keepdim=True)

    def heads(x):
        x = make.placed(x)
        x = x.clone() if x.storage_offset() else x  # PyTorch's own kernels may crash on an odd address
        return x.transpose(1, 2).contiguous().transpose(1, 2) if by_token else x

    # What a hidden key or value that is not finite does differs among PyTorch's own kernels.
    v = make.normal(8, 2, keys, 16)
    v = make.awkward(v) if masking in ("none", "by row") else v
    shown = make.normal(8, 1, length, keys) > -0.5
    shown[0, 0, 0] = False
    q, k = make.normal(8, 2 * groups, length, 16), make.normal(8, 2, keys, 16)
    return body, [*map(heads, (q, k, v)), make.placed(shown, torch.bool)]


def blocks(make):
    """Swaps that feed one another."""
    kinds = [make.pick(["norm", "layer", "gate", "residual", "attention", "skip"]) for _ in range(5)]

    def body(x, w, u, bias):
        y, earlier = x, x
        for kind in kinds:
            if kind == "norm":
                y = F.rms_norm(y, [16], bias, 1e-6)
            elif kind == "layer":
                y = F.gelu(F.linear(y, w, bias))
            elif kind == "gate":
                y = F.silu(F.linear(y, w)) * F.linear(y, u)
            elif kind == "residual":
                y = earlier = earlier + F.linear(y, u)
            elif kind == "attention":
                q = y.view(8, 4, 2, 8).transpose(1, 2)
                y = F.scaled_dot_product_attention(q / 4, q, q, is_causal=True).transpose(1, 2).reshape(8, 4, 16)
            else:
                y = earlier = y + earlier
        y = y + earlier
        return y, 4 * y.abs().amax((1, 2), keepdim=True)

    x = make.normal(8, 4, 16).to(make.device, make.dtype)
    return body, [x, *map(make.placed, (make.normal(16, 16) / 4, make.normal(16, 16) / 4, make.normal(16)))]


KINDS = [product, attention, patches, product, gate, norm, blocks]


def program(seed, device="cpu"):
    make, kind = Maker(seed, device), KINDS[seed % len(KINDS)]
    body, inputs = kind(make)
    use = make.pick(USES)
    return Program(f"seed {seed}, {kind.__name__}: {', '.join(make.words)}", body, inputs, use)
