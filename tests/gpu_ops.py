"""Ops that double a vector with Triton kernels, some of them broken on purpose."""

import time

import torch
import triton
import triton.language as tl

import tunedb


def declare(name):
    @tunedb.op(
        f"toy::{name}",
        sizes={"n": "pow2"},
        problem=lambda x: {"n": x.numel()},
        inputs=lambda problem, device: [torch.randn(problem["n"], device=device)],
    )
    def double(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    return double


@triton.constexpr_function
def abort_the_compiler():
    __import__("os").abort()  # Triton refuses a plain reference to the function


@triton.jit
def double_kernel(x, y, n, spins, FAULT: tl.constexpr, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = 2 * tl.load(x + places, places < n)
    idle = values
    for _ in range(spins):
        idle = tl.sin(idle)
    values = tl.where(idle > 1e30, 0.0, values)  # never true, but the loop has to run
    if FAULT == "aborts the compiler":
        abort_the_compiler()
    if FAULT == "does not compile":
        tl.static_assert(BLOCK < 0, "on purpose")
    if FAULT == "illegal address":
        y += 1 << 44
    end = n // 2 if FAULT == "half" else n + 8 if FAULT == "past the end" else n
    tl.store(y + places, values, places < end)


def build(plan, config, x):
    y = plan.empty(x.shape, x.dtype)
    if delay_us := config.get("delay_us"):
        plan.call(time.sleep, delay_us / 1e6)
    grid = (triton.cdiv(len(x), 1024),)
    plan.launch(double_kernel, grid, x, y, len(x), config.get("spins", 0), config.get("fault", ""), 1024)
    return y


def with_candidates(name, configs):
    op = declare(name)
    op.backend("stock", configs=[{"spins": 200}], default=True)(build)
    op.backend("tuned", configs=configs)(build)
    return op


FAULTS = ["half", "past the end", "does not compile", "aborts the compiler", "illegal address"]
SLOW_BUT_ENDS = {"spins": 40_000_000}  # several seconds
gpu_faulty = with_candidates("gpu_faulty", [*({"fault": fault} for fault in FAULTS), SLOW_BUT_ENDS, {"spins": 0}])
gpu_delayed = with_candidates("gpu_delayed", [{"spins": 0, "delay_us": 200}, {"spins": 16}])
gpu_failing = with_candidates("gpu_failing", [{"fault": "half", "attempt": attempt} for attempt in range(300)])


def reserved_bytes(worker):
    return torch.accelerator.memory_reserved()
