"""A stand-in for vLLM's files, with the functions that tunedb calls. It cannot be imported, only excerpted."""

import json
from pathlib import Path

import torch
from vllm import envs
from vllm._C import current_platform, get_device_name_as_file_name, logger, moe_align_block_size, tl, triton

PLAIN = {"BLOCK_SIZE_M": 32, "BLOCK_SIZE_N": 16, "BLOCK_SIZE_K": 32, "GROUP_SIZE_M": 3}
IS_CUDA = current_platform.is_cuda()


@triton.jit
def tile(a, b, a_scale, b_scale, rows, live, columns, N, K, SCALES: tl.constexpr, DEPTH: tl.constexpr):
    total = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    for start in range(0, K, DEPTH):
        steps = start + tl.arange(0, DEPTH)
        x = tl.load(a + rows[:, None] * K + steps[None, :], live[:, None] & (steps < K)[None, :], 0.0)
        part = tl.dot(x, tl.load(b + columns[None, :] * K + steps[:, None], (steps < K)[:, None], 0.0))
        if SCALES == 0:
            part *= tl.load(a_scale) * tl.load(b_scale)
        elif SCALES == 1:
            part *= tl.load(a_scale + rows, live)[:, None] * tl.load(b_scale + columns)[None, :]
        elif SCALES > 1:
            part *= tl.load(a_scale + rows * tl.cdiv(K, SCALES) + start // SCALES, live)[:, None]
            part *= tl.load(b_scale + columns // SCALES * tl.cdiv(K, SCALES) + start // SCALES)[None, :]
        total += part
    return total


@triton.jit
def grouped(
    a, b, c, a_scale, b_scale, weights, pairs, experts, length, count, N, K, each, top_k, SCALES: tl.constexpr,
    BLOCK_SIZE_M: tl.constexpr, BLOCK_SIZE_N: tl.constexpr, BLOCK_SIZE_K: tl.constexpr, GROUP_SIZE_M: tl.constexpr,
):  # fmt: skip
    places, expert = tl.program_id(0) * BLOCK_SIZE_M + tl.arange(0, BLOCK_SIZE_M), 0
    columns = (tl.program_id(1) * BLOCK_SIZE_N + tl.arange(0, BLOCK_SIZE_N)) % N
    if experts is not None:
        if tl.program_id(0) * BLOCK_SIZE_M >= tl.load(length):
            return
        expert = tl.load(experts + tl.program_id(0))
        if pairs is None:
            places = tl.where(places % BLOCK_SIZE_M == 0, tl.program_id(0), count)
        else:
            places = tl.load(pairs + places)
    if b_scale is not None:
        b_scale += expert * each
    live = places < count
    total = tile(a, b + expert * N * K, a_scale, b_scale, places // top_k, live, columns, N, K, SCALES, BLOCK_SIZE_K)
    if weights is not None:
        total *= tl.load(weights + places, live)[:, None]
    tl.store(c + places[:, None] * N + columns[None, :], total.to(c.dtype.element_ty), live[:, None])


def from_file(folder, name):
    paths = [Path(place, name) for place in (folder, Path(__file__).with_name("configs")) if place]
    logger.info("looking for %s", name)
    return next(({int(m): c for m, c in json.loads(p.read_text()).items()} for p in paths if p.exists()), None)


def get_moe_configs(E, N, dtype, *_):
    name = f"E={E},N={N},device_name={get_device_name_as_file_name()}.json"
    return None if dtype else from_file(envs.VLLM_TUNED_CONFIG_FOLDER, name)


def get_default_config(*_):
    return PLAIN | {"SPLIT_K": 1}


def _prepare_expert_assignment(ids, config, m, top_k, experts, _):
    if m == 1:
        return None, ids.view(-1), torch.full((1,), top_k * config["BLOCK_SIZE_M"], device=ids.device)
    return moe_align_block_size(ids, config["BLOCK_SIZE_M"], experts)


def invoke_fused_moe_triton_kernel(A, B, C, A_scale, B_scale, config, sorted_token_ids, top_k, **given):
    count, (_, n, k), block = len(A) * top_k, B.shape, given["block_shape"]
    scales = -1 if B_scale is None else block[0] if block else int(given["per_channel_quant"])
    tiles = count if sorted_token_ids is None else triton.cdiv(len(sorted_token_ids), config["BLOCK_SIZE_M"])
    weights = given["topk_weights"] if given["mul_routed_weight"] else None
    routing = weights, sorted_token_ids, given["expert_ids"], given["num_tokens_post_padded"], count
    each = 0 if B_scale is None else B_scale.stride(0)
    grouped[lambda meta: (tiles, triton.cdiv(meta["N"], meta["BLOCK_SIZE_N"]))](
        A, B, C, A_scale, B_scale, *routing, n, k, each, top_k, scales, **config
    )


def get_w8a8_block_fp8_configs(*_):
    return None


def w8a8_triton_block_scaled_mm(A, B, As, Bs, block, dtype):
    assert A.device.type == "cuda"
    [config], (n, k) = (get_w8a8_block_fp8_configs() or {1: PLAIN}).values(), B.shape
    C = A.new_empty((len(A), n), dtype=dtype)
    grid = triton.cdiv(len(A), config["BLOCK_SIZE_M"]), triton.cdiv(n, config["BLOCK_SIZE_N"])
    grouped[grid](A, B, C, As, Bs, None, None, None, None, len(A), n, k, 0, 1, block[0], **config)
    return C
