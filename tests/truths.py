"""What each op must give, in fp64 and written apart from the ops' own references; and random arguments."""

import torch
import torch.nn.functional as F

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
ACTIVATIONS = {
    None: lambda z: z,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda z: F.gelu(z, approximate="tanh"),
    "silu": F.silu,
}


def random(*shape, dtype, device, scale=1.0):
    if dtype == torch.int8:
        return torch.randint(-128, 128, shape, dtype=dtype, device=device)
    return (torch.randn(shape, device=device) * scale).to(dtype)


def assert_close(y, expected, dtype, roundings=2):
    assert (y.shape, y.dtype, y.is_contiguous()) == (expected.shape, dtype, True)
    limit = max(roundings * torch.finfo(dtype).eps, 2e-5) if dtype.is_floating_point else 0
    typical = expected.nan_to_num(0, 0, 0).square().mean().sqrt().item() if expected.numel() else 0
    torch.testing.assert_close(y.double(), expected, rtol=limit, atol=limit * typical, equal_nan=True)


def linear(x, w, bias=None, activation=None, residual=None):
    y = ACTIVATIONS[activation](x.double() @ w.double().T + (0 if bias is None else bias.double()))
    return y if residual is None else y + residual.double()


def gated_linear(x, w_gate, w_up, activation="silu"):
    return linear(x, w_gate, None, activation) * linear(x, w_up)


def matmul(a, b):
    return a.double() @ b.double()


def quant_linear(x, w, bias=None, x_scale=None):
    x = x.double() if x_scale is None else x.double() * x_scale.squeeze(-1)[..., None]
    return linear(x, w.dequantize(torch.float64), bias)


def moe(x, w1, w2, weights, ids, activation="silu"):
    """Every expert on every token, and then the weighted choice."""
    y = torch.zeros(x.shape, dtype=torch.float64, device=x.device)
    for expert, (first, second) in enumerate(zip(w1, w2, strict=True)):
        result = linear(gated_linear(x, *first.chunk(2), activation), second)
        y += (weights.double() * (ids == expert)).sum(-1, keepdim=True) * result
    return y


def moe_arguments(tokens, experts, n, k, top_k, *, dtype, device):
    w1 = random(experts, 2 * n, k, dtype=dtype, device=device, scale=k**-0.5)
    w2 = random(experts, k, n, dtype=dtype, device=device, scale=n**-0.5)
    logits = torch.randn(*tokens, experts, device=device) + torch.linspace(2, 0, experts, device=device)
    return random(*tokens, k, dtype=dtype, device=device), w1, w2, *logits.softmax(-1).topk(top_k)


def attention(q, k, v, mask=None, is_causal=False, scale=None, enable_gqa=True, lower_right=False):
    k, v = (tensor.double().repeat_interleave(q.shape[1] // k.shape[1], 1) for tensor in (k, v))
    scores = q.double() @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    length, keys = scores.shape[2:]
    if is_causal:
        mask = torch.ones(length, keys, dtype=torch.bool, device=q.device).tril(keys - length if lower_right else 0)
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    return scores.softmax(-1).masked_fill(scores == -torch.inf, 0) @ v


def decode_attention(q, k, v, lengths=None, table=None, starts=None, scale=None):
    """A sequence at a time, from a list of its own keys."""
    results = []
    for b, query in enumerate(q):
        own = [cache[b] if table is None else torch.cat([*cache[table[b].clamp(0, len(k) - 1)]], 1) for cache in (k, v)]
        span = slice(None if starts is None else max(starts[b], 0), None if lengths is None else max(lengths[b], 0))
        results.append(attention(query.reshape(1, len(query), 1, -1), *(c[None, :, span] for c in own), scale=scale))
    return torch.cat(results).reshape(q.shape)


def paged(k, v, lengths, page):
    """The same caches in shuffled pages, whose unused slots hold NaN, and a table whose unused entries are no pages."""
    batch, heads, keys, size = k.shape
    table = torch.randperm(batch * keys // page, device=k.device).view(batch, -1)
    pools = [k.new_empty(table.numel(), page, heads, size) for _ in "kv"]
    for pool, cache in zip(pools, (k, v), strict=True):
        pool[table.flatten()] = cache.transpose(1, 2).reshape(pool.shape)
    unused = torch.arange(0, keys, page, device=k.device) >= lengths[:, None]
    return *(pool.transpose(1, 2) for pool in pools), lengths, table.masked_fill(unused, 2**30).int()


def rotary(x, cos, sin):
    """Each pair of values, half a head apart, is a complex number."""
    (low, high), (cos, _), (sin, _) = (tensor.double().chunk(2, -1) for tensor in (x, cos, sin))
    turned = torch.complex(low, high) * torch.complex(cos, sin)[:, :, None]
    return torch.cat([turned.real, turned.imag], -1)


def rms_norm(x, weight=None, eps=1e-5):
    y = x.double() / (x.double().square().mean(-1, keepdim=True) + eps).sqrt()
    return y if weight is None else y * weight.double()


def softmax_backward(grad, y, dim=-1):
    products = grad.double() * y.double()
    return products - y.double() * products.sum(dim, keepdim=True)


def packed(name, n, k, **options):
    """A weight of that form, with random codes, for results of the size of 1."""
    from tunedb_kernels.quant.packing import FORMS
    from tunedb_kernels.quant.weights import QuantizedWeight

    scheme, size, in_blocks = FORMS[name]
    scales = (torch.rand(-(-n // 128) if in_blocks else n, -(-k // (size or k))) + 0.5) * k**-0.5
    if scheme == "fp8":
        return QuantizedWeight.from_codes(torch.randn(n, k).to(E4M3), scales, scheme, size, **options)
    if scheme == "int8":
        return QuantizedWeight.from_codes(torch.randint(-128, 128, (n, k)), scales / 74, scheme, size, **options)
    zeros = torch.randint(16, scales.shape)
    return QuantizedWeight.from_codes(torch.randint(16, (n, k)), scales / 6, scheme, size, zeros=zeros, **options)


def one_sequence(q, k, v, left=None, right=None, softcap=None, sinks=None, scale=None):
    """Of q, [L, Hq, D], whose last query stands at the last of k and v, [S, Hkv, D]. With the log-sum-exp."""
    q, k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (q, k, v))
    scores = torch.einsum("lhd,shd->hls", q, k) * (q.shape[2] ** -0.5 if scale is None else scale)
    scores, seen = softcap * torch.tanh(scores / softcap) if softcap else scores, q.new_ones(len(q), len(k))
    seen = seen if right is None else seen.tril(len(k) - len(q) + right)
    seen = seen if left is None else seen.triu(len(k) - len(q) - left)
    powers = scores.exp() * seen
    totals = powers.sum(2) + (0 if sinks is None else sinks.double().exp()[:, None])
    return torch.einsum("hls,shd->lhd", powers / totals.clamp_min(1e-300)[..., None], v), totals.log()
