"""Awkward calls of `linear`, and small configs of its back ends."""

import inspect

import torch

from tunedb.core.records import Candidate, Target
from tunedb.runtime import devices
from tunedb.runtime.codegen import bind
from tunedb_kernels.gemm.linear import op

TILE = {"BLOCK_M": 16, "BLOCK_N": 32, "BLOCK_K": 64, "num_warps": 4, "num_stages": 3}
TILED = Candidate.of("triton", TILE | {"GROUP_M": 8})
UNSPLIT = Candidate.of("triton_split_k", TILE | {"SPLIT_K": 1})
SPLIT = Candidate.of("triton_split_k", TILE | {"SPLIT_K": 4})


def cases(dtype, device):
    def random(*shape):
        return torch.randn(shape, device=device).to(dtype)

    w = random(48, 320) / 16
    return {
        "even": (random(16, 320), w, None),
        "bias": (random(16, 320), w, random(48)),
        "odd sizes": (random(17, 331), random(37, 331) / 16, random(37)),
        "K a multiple of four": (random(3, 324), random(48, 324) / 16, None),
        "several bands": (random(150, 320), w, None),
        "a vector": (random(320), w, random(48)),
        "leading dimensions": (random(2, 3, 4, 320), w, random(48)),
        "leading dimensions that do not merge": (random(3, 5, 320).transpose(0, 1), w, random(48)),
        "the last token": (random(4, 5, 320)[:, -1], w, None),
        "one row repeated": (random(1, 320).expand(5, 320), w, None),
        "w transposed": (random(16, 320), w.T.contiguous().T, None),
        "x transposed": (random(320, 16).T, w, None),
        "misaligned": (random(16 * 320 + 1)[1:].view(16, 320), w, random(49)[1:]),
        "every other column": (random(16, 640)[:, ::2], w, random(96)[::2]),
    }


def assert_right(y, x, w, bias=None):
    expected = torch.nn.functional.linear(x.double(), w.double(), None if bias is None else bias.double())
    limit = max(2 * torch.finfo(x.dtype).eps, 1e-5)
    assert y.dtype == x.dtype
    assert y.is_contiguous()
    torch.testing.assert_close(y.double(), expected, rtol=limit, atol=limit * 2)


def launch(candidate, args, op=op):
    """On the CPU, a Triton candidate needs the interpreter."""
    bound = inspect.signature(op.reference).bind(*args)
    bound.apply_defaults()
    device, args = args[0].device, bound.args
    target = Target("interpreter") if device.type == "cpu" else devices.target_of(device)
    return bind(op.plan(candidate, op.problem(args), target, args), device)(*args)
