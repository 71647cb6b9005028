"""`rotary_paged`, and a gated product of one weight's halves: on the GPU, or else under Triton's interpreter."""

import torch
import truths
from test_kernels import DEVICE, HALF, each, pytestmark, random, run, seeded  # noqa: F401

from tunedb.core.records import Candidate
from tunedb_kernels import quantize
from tunedb_kernels.attention import rotary_paged

FUSED = Candidate.of("triton", {"PAIRS": 4, "num_warps": 4})


@each("normed", [False, True])
@each("by_head", [False, True])
def test_each_token_turns_by_its_position_and_goes_to_its_slot_if_it_has_one(normed, by_head):
    q, k, v = random(6, 7 * 80).split([3 * 80, 2 * 80, 2 * 80], 1)
    turns = random(50, 40, dtype=torch.float32, scale=3)
    angles = torch.cat([turns.cos(), turns.sin()], 1).to(HALF)
    cache = random(3, 2, 4, 160) if by_head else random(3, 4, 2, 160).transpose(1, 2)
    positions = torch.tensor([7, 0, 49, 3, 3, 12], device=DEVICE)
    slots = torch.tensor([11, -1, 0, 12, 6], device=DEVICE)  # padding, one past the end, and a token with none
    weights = [random(80) if normed else None for _ in "qk"]
    tables = [half.repeat(1, 2)[None] for half in angles[positions].chunk(2, 1)]
    heads, expected = [x.unflatten(1, (-1, 80))[None] for x in (q, k, v)], cache.double()
    for n, weight in enumerate(weights):
        heads[n] = truths.rotary(truths.rms_norm(heads[n], weight) if normed else heads[n], *tables)
    for token, page, place in [(0, 2, 3), (2, 0, 0), (4, 1, 2)]:
        expected[page, :, place] = torch.cat([heads[1][0, token], heads[2][0, token]], 1)

    for call in (lambda *args: run("rotary_paged", FUSED, *args), rotary_paged.op.reference):
        written = cache.clone()
        rotated = call(q, k, v, positions, angles, written, slots, *weights, 1e-5)
        truths.assert_close(rotated, heads[0][0].flatten(1), HALF, 8)
        truths.assert_close(written.contiguous(), expected, HALF, 8)


def test_halves_of_one_packed_weight_keep_their_own_scales():
    x, weight = random(3, 256), quantize(random(256, 256, scale=0.06), "int4", 64, zero_points=True)
    (gate, up), (of_gate, of_up) = weight.data.chunk(2), weight.scales.chunk(2, 1)
    tile = {"BLOCK_M": 16, "BLOCK_N": 64, "BLOCK_K": 128, "SPLIT_K": 1, "num_warps": 4, "num_stages": 3}
    y = run("quant_gated_linear", Candidate.of("triton", tile), x, gate, of_gate, up, of_up, "silu", False)
    gates, ups = (x.double() @ weight.dequantize().double().T).chunk(2, 1)
    truths.assert_close(y, torch.nn.functional.silu(gates) * ups, HALF, 8)
