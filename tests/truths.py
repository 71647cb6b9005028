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
