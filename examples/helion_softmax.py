"""A Helion kernel as a back end. tunedb tunes its configs and stores them, and Helion's own autotuner never runs.

tunedb tune helion_softmax --import examples/helion_softmax.py --shape rows=4096,columns=2048,dtype=bfloat16
"""

import helion
import helion.language as hl
import torch

import tunedb


@helion.kernel(static_shapes=False)  # or each number of rows would be compiled anew
def softmax_kernel(x: torch.Tensor) -> torch.Tensor:
    y = torch.empty_like(x)
    for rows in hl.tile(x.size(0)):
        values = x[rows, :].to(torch.float32)
        powers = torch.exp(values - torch.amax(values, dim=1, keepdim=True))
        y[rows, :] = (powers / torch.sum(powers, dim=1, keepdim=True)).to(y.dtype)
    return y


def problem(x):
    rows, columns = x.shape
    return {"rows": rows, "columns": columns, "dtype": str(x.dtype).removeprefix("torch.")}


def inputs(problem, device):
    return [torch.randn(problem["rows"], problem["columns"], dtype=getattr(torch, problem["dtype"]), device=device)]


@tunedb.op(
    "mine::helion_softmax",
    sizes={"rows": "pow2", "columns": "exact"},
    traits={"dtype": ["float32", "bfloat16"]},
    problem=problem,
    inputs=inputs,
    reduction="columns",
)
def helion_softmax(x: torch.Tensor) -> torch.Tensor:
    return torch.softmax(x, 1)


@helion_softmax.backend("torch", devices=["cpu", "cuda"], default=True, vendor=True)
def stock(plan, config, x):
    return plan.call(torch.softmax, x, 1)


def fits(problem, config, target):
    """A CHUNK of 0 holds whole rows at once, which must then fit in the registers."""
    held = config["ROWS"] * (config["CHUNK"] or problem["columns"])
    return problem.work > 0 and config["CHUNK"] < problem["columns"] and held <= 4096 * config["num_warps"]


@helion_softmax.backend(
    "helion",
    configs=tunedb.space(ROWS=[1, 2, 4], CHUNK=[0, 1024], num_warps=[2, 4, 8]),
    constraint=fits,
    tiles={"rows": "ROWS"},
)
def by_tiles(plan, config, x):
    knobs = {"block_sizes": [config["ROWS"]], "reduction_loops": [config["CHUNK"] or None]}
    return plan.helion(softmax_kernel, knobs | {"num_warps": config["num_warps"]}, x)
