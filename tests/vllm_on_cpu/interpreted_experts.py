"""vLLM's Triton experts on a CPU. The compiled steps around its two products are written here in PyTorch."""

import torch
from vllm import _custom_ops
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend


def topk_softmax(weights, ids, sources, logits, renormalize=False, bias=None, *_, **__):
    assert bias is None
    best = logits.float().softmax(-1).topk(ids.shape[1])
    weights.copy_(best.values / best.values.sum(-1, keepdim=True) if renormalize else best.values)
    ids.copy_(best.indices)


def moe_align_block_size(ids, experts, height, pairs, tile_experts, length, *_, **__):
    pairs.fill_(ids.numel())
    tiles = 0
    for expert in range(experts):
        [chosen] = torch.where(ids.flatten() == expert)
        pairs[tiles * height : tiles * height + len(chosen)] = chosen
        tile_experts[tiles:] = expert
        tiles += -(-len(chosen) // height)
    length.fill_(tiles * height)


def moe_sum(parts, output, *_):
    torch.sum(parts, 1, out=output)


def silu_and_mul(output, x):
    gate, up = x.chunk(2, -1)
    output.copy_(torch.nn.functional.silu(gate) * up)


def install():
    for function in (topk_softmax, moe_align_block_size, moe_sum):
        setattr(_custom_ops, function.__name__, function)
    torch.ops._C.silu_and_mul = silu_and_mul
    choice = UnquantizedMoeBackend.TRITON, TritonExperts
    unquantized_fused_moe_method.select_unquantized_moe_backend = lambda moe_config: choice
