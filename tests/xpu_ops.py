"""An op for the stand-in XPU. Each process that imports it, a tuner's worker too, gets that device."""

import stand_in_xpu  # noqa: F401
import torch
from plain_kernels import scale

import tunedb


@tunedb.op(
    "xpu_ops::twice",
    sizes={"n": "pow2"},
    problem=lambda x: {"n": x.numel()},
    inputs=lambda problem, device: [torch.randn(problem["n"], device=device)],
)
def twice(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


@twice.backend("torch", devices=["cuda"], default=True, vendor=True)
def stock(plan, config, x):
    return plan.call(torch.mul, x, 2)


@twice.backend(
    "triton",
    configs=[{"num_warps": 4, "FAULT": ""}, {"num_warps": 1, "FAULT": "half"}],
    more_configs={
        "intel": [{"num_warps": 8, "FAULT": "", "grf_mode": "256"}],
        "amd": [{"num_warps": 4, "FAULT": "", "waves_per_eu": 2}],
    },
)
def ours(plan, config, x):
    y = plan.empty(x.shape, x.dtype)
    plan.launch(scale, (1,), x, y, len(x), 2.0, 1024, config["FAULT"], num_warps=config["num_warps"])
    return y
