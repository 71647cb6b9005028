"""Passes through public libraries, unmodified, most of whose Triton kernels list no configs.

python -m tools.benchmarks.widened_passes LENGTH NAME...
"""

import sys
from collections.abc import Callable
from functools import partial
from pkgutil import resolve_name
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import library_passes
from .library_passes import DEVICE, leaf

HEADS, WIDTH, PAGE = 32, 4096, 16


def _length() -> int:
    return library_passes.TOKENS[1]


def _data(*shape: int) -> Tensor:
    return torch.randn(shape, device=DEVICE, dtype=library_passes.DTYPE)


def _lengths(count: int, longest: int) -> Tensor:
    """From half of the longest to all of it."""
    return torch.linspace(longest // 2, longest, count, device=DEVICE).int()


def _starts(lengths: Tensor) -> Tensor:
    return F.pad(lengths.cumsum(0), (1, 0)).int()


def _liger(module: str, name: str, *args: Any) -> Any:
    return resolve_name(f"liger_kernel.ops.{module}:Liger{name}Function.apply")(*args)


def _rows(width: int = WIDTH) -> Tensor:
    """Not a leaf, since some kernels write into their input."""
    return leaf(2 * _length(), width) * 1


def _rope() -> Any:
    q, k = (leaf(2, heads, _length(), 128) * 1 for heads in (HEADS, 8))
    return _liger("rope", "Rope", q, k, _data(1, _length(), 128), _data(1, _length(), 128))


def _cross_entropy() -> Any:
    targets = torch.randint(32000, (2 * _length(),), device=DEVICE)
    return _liger("cross_entropy", "CrossEntropy", _rows(32000), targets, None)


def _group_norm(side: int) -> Any:
    """Over square images of 128 channels."""
    images = leaf(_length() * 64 // side**2, 128, side**2)
    return _liger("group_norm", "GroupNorm", images, leaf(128), leaf(128), 128, 32, 1e-6)


def _state_update() -> Any:
    batch, update = _length() // 32, resolve_name("mamba_ssm.ops.triton.selective_state_update:selective_state_update")
    x, steps = _data(batch, 48, 64), _data(batch, 48, 1).expand(-1, -1, 64)
    decay = -torch.rand(48, 1, 1, device=DEVICE).expand(-1, 64, 128)
    bias, skip = (_data(48, 1).expand(-1, 64) for _ in range(2))
    b, c = _data(batch, 1, 128), _data(batch, 1, 128)
    return update(_data(batch, 48, 64, 128), x, steps, decay, b, c, skip, None, bias, True)


def _gated_norm() -> Any:
    return resolve_name("mamba_ssm.ops.triton.layernorm_gated:rmsnorm_fn")(_rows(), leaf(WIDTH), None, _rows())


def _recurrent(name: str, is_gated: bool, has_beta: bool) -> Any:
    """One step of decoding, for a batch."""
    shape = _length() // 32, 1, 16
    q, k, v = (_data(*shape, 128) / 11 for _ in range(3))
    more: dict[str, Any] = {"beta": _data(*shape).sigmoid()} if has_beta else {}
    if is_gated:
        more |= {"g": -_data(*shape).float().abs()} if has_beta else {"gk": -_data(*shape, 128).float().abs()}
    state = torch.randn(shape[0], 16, 128, 128, device=DEVICE)
    return resolve_name(f"fla.ops:fused_recurrent_{name}")(
        q, k, v, initial_state=state, output_final_state=True, **more
    )


def _sglang(module: str, name: str) -> Any:
    return resolve_name(f"sglang.srt.layers.attention.triton_ops.{module}_attention:{name}_attention_fwd")


def _sglang_decoding(key_heads: int, size: int) -> Any:
    lengths, splits = _lengths(_length() // 64, 2048), 8
    batch, total = len(lengths), int(lengths.sum())
    q, k, v = _data(batch, HEADS, size), _data(total, key_heads, size), _data(total, key_heads, size)
    out, places = torch.empty_like(q), torch.randperm(total, device=DEVICE)
    partial_sums = (torch.zeros(batch, HEADS, splits, *last, device=DEVICE) for last in ([size], []))
    shares = torch.full_like(lengths, splits)
    _sglang("decode", "decode")(q, k, v, out, _starts(lengths), places, *partial_sums, shares, splits, size**-0.5)
    return out


def _sglang_extending(size: int) -> Any:
    new, old = _lengths(4, _length()), _lengths(4, 1024)
    q, k, v = (_data(int(new.sum()), heads, size) for heads in (HEADS, 8, 8))
    out, cache = torch.empty_like(q), [_data(int(old.sum()), 8, size) for _ in range(2)]
    places = torch.randperm(len(cache[0]), device=DEVICE)
    _sglang("extend", "extend")(q, k, v, out, *cache, _starts(new), _starts(old), places, None, True, None, _length())
    return out


def _sglang_prefill() -> Any:
    lengths = _lengths(4, _length())
    q, k, v = (_data(int(lengths.sum()), heads, 128) for heads in (HEADS, 8, 8))
    _sglang("prefill", "context")(q, k, v, out := torch.empty_like(q), _starts(lengths), lengths, _length())
    return out


def _vllm_attention(share: int, context: int, size: int, is_decoding: bool = True) -> Any:
    """A batch of the length over `share`. Small batches are decoded in segments."""
    keys = _lengths(_length() // share if is_decoding else 4, context if is_decoding else _length())
    queries, pages = torch.ones_like(keys) if is_decoding else keys, -(-int(keys.max()) // PAGE)
    q, (k, v) = _data(int(queries.sum()), HEADS, size), _data(2, len(keys) * pages, PAGE, 8, size)
    table, out = torch.randperm(len(k), device=DEVICE).int().view(-1, pages), torch.empty_like(q)
    segments = [torch.zeros(16, HEADS, 16, *last, device=DEVICE) for last in ([size], [], [])]
    attend = resolve_name("vllm.v1.attention.ops.triton_unified_attention:unified_attention")
    lengths = _starts(queries), int(queries.max()), keys, int(keys.max())
    attend(q, k, v, out, *lengths, size**-0.5, True, (-1, -1), table, 0, None, None, None, 16, 16, *segments)
    return out


def _sage(size: int, is_causal: bool) -> Any:
    q, k, v = (_data(2, 16, _length(), size).half() for _ in range(3))
    return resolve_name("sageattention:sageattn")(q, k, v, is_causal=is_causal)


def _listed(*names: str) -> dict[str, Callable[[], Any]]:
    return {name: library_passes.PASSES[name] for name in names}


# By the library's package.
LIBRARIES: dict[str, dict[str, Callable[[], Any]]] = {
    "sglang": {
        "sglang_grouped": partial(_sglang_decoding, 8, 128),
        "sglang_grouped_64": partial(_sglang_decoding, 8, 64),
        "sglang_multi_head": partial(_sglang_decoding, HEADS, 128),
        "sglang_extend": partial(_sglang_extending, 128),
        "sglang_extend_64": partial(_sglang_extending, 64),
        "sglang_prefill": _sglang_prefill,
    },
    "vllm": {
        "vllm_segments": partial(_vllm_attention, 256, 16384, 128),
        "vllm_segments_64": partial(_vllm_attention, 256, 16384, 64),
        "vllm_batch": partial(_vllm_attention, 32, 2048, 128),
        "vllm_prefill": partial(_vllm_attention, 1, 0, 128, is_decoding=False),
    },
    "liger_kernel": {
        "rms_norm": lambda: _liger("rms_norm", "RMSNorm", _rows(), leaf(WIDTH), 1e-6),
        "add_norm": lambda: sum(_liger("fused_add_rms_norm", "FusedAddRMSNorm", _rows(), _rows(), leaf(WIDTH), 1e-6)),
        "layer_norm": lambda: _liger("layer_norm", "LayerNorm", _rows(), leaf(WIDTH), leaf(WIDTH), 1e-6),
        "poly_norm": lambda: _liger("poly_norm", "PolyNorm", _rows(), leaf(3), leaf()),
        "group_norm": partial(_group_norm, 64),
        "group_norm_wide": partial(_group_norm, 128),  # whose forward kernel spills, as Liger launches it
        "silu": lambda: _liger("swiglu", "SiLUMul", _rows(11008), _rows(11008)),
        "gelu": lambda: _liger("geglu", "GELUMul", _rows(11008), _rows(11008)),
        "softmax": lambda: _liger("softmax", "Softmax", _rows()),
        "kl": lambda: _liger("kl_div", "KLDivLoss", _rows().log_softmax(1), _data(2 * _length(), WIDTH).softmax(1)),
        "rope": _rope,
        "loss": _cross_entropy,
    },
    "mamba_ssm": {"state_update": _state_update, "gated_rms_norm": _gated_norm, **_listed("state_space")},
    "fla": {
        "recurrent_gated_delta": partial(_recurrent, "gated_delta_rule", True, True),
        "recurrent_delta": partial(_recurrent, "delta_rule", False, True),
        "recurrent_gla": partial(_recurrent, "gla", True, False),
        **_listed("delta_rule", "gla", "hgrn", "gated_norm", "norm", "rotary"),
    },
    "sageattention": {"sage": partial(_sage, 128, False), "sage_causal": partial(_sage, 64, True)},
}
PASSES = {name: one for passes in LIBRARIES.values() for name, one in passes.items()}


def run(name: str, length: int) -> list[Tensor]:
    library_passes.TOKENS = 2, length, 16
    return library_passes.run(name, passes=PASSES)


if __name__ == "__main__":
    for name in sys.argv[2:]:
        run(name, int(sys.argv[1]))
