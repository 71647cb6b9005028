"""Ops whose candidates send some of their work to another stream, rightly or not."""

from functools import cache

import torch

import tunedb

IDLE_CYCLES = 2_000_000  # about a millisecond


@cache
def side_stream():
    return torch.cuda.Stream()


@cache
def kept_buffer(n):
    return torch.empty(n, device="cuda")


def on_the_current_stream(x, y):
    torch.mul(x, 2, out=y)


def forked_and_joined(x, y):
    side_stream().wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side_stream()):
        torch.mul(x, 2, out=y)
    torch.cuda.current_stream().wait_stream(side_stream())


def idles_on_a_side_stream(x, y):
    torch.mul(x, 2, out=y)
    with torch.cuda.stream(side_stream()):
        torch.cuda._sleep(IDLE_CYCLES)


def on_the_default_stream(x, y):
    with torch.cuda.stream(torch.cuda.default_stream()):
        torch.mul(x, 2, out=y)


def half_on_a_side_stream(x, y):
    half = len(x) // 2
    torch.mul(x[:half], 2, out=y[:half])
    with torch.cuda.stream(side_stream()):
        torch.mul(x[half:], 2, out=y[half:])


def through_a_kept_buffer(x, y):
    """It is right in eager use, since it waits. In a capture it leaves only the copy."""
    buffer = kept_buffer(len(x))
    on_the_default_stream(x, buffer)
    if not torch.cuda.is_current_stream_capturing():
        torch.cuda.synchronize()
    y.copy_(buffer)


def cleared_on_the_default_stream(x, y):
    total = kept_buffer(len(x))
    with torch.cuda.stream(torch.cuda.default_stream()):
        total.zero_()
    if not torch.cuda.is_current_stream_capturing():
        torch.cuda.synchronize()
    y.copy_(total.add_(x, alpha=2))


def skipped_in_a_capture(x, y):
    if not torch.cuda.is_current_stream_capturing():
        torch.mul(x, 2, out=y)


def forked_and_not_joined(x, y):
    side_stream().wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side_stream()):
        torch.mul(x, 2, out=y)


RIGHT = [on_the_current_stream, forked_and_joined, idles_on_a_side_stream]
ESCAPING = [
    on_the_default_stream,
    half_on_a_side_stream,
    through_a_kept_buffer,
    cleared_on_the_default_stream,
    skipped_in_a_capture,
]
WAYS = {way.__name__: way for way in (*RIGHT, *ESCAPING, forked_and_not_joined)}


@tunedb.op(
    "toy::streamed",
    sizes={"n": "pow2"},
    problem=lambda x: {"n": x.numel()},
    inputs=lambda problem, device: [torch.randn(problem["n"], device=device)],
)
def streamed(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


@streamed.backend("torch", configs=tunedb.space(way=WAYS), default=True)
def build(plan, config, x):
    y = plan.empty(x.shape, x.dtype)
    plan.call(WAYS[config["way"]], x, y)
    return y


@tunedb.op(
    "toy::streamed_into",
    sizes={"n": "pow2"},
    problem=lambda x, y: {"n": x.numel()},
    inputs=lambda problem, device: [torch.randn(problem["n"], device=device) for _ in range(2)],
    mutates=["y"],
)
def streamed_into(x: torch.Tensor, y: torch.Tensor) -> None:
    y.copy_(2 * x)


@streamed_into.backend("torch", configs=tunedb.space(way=WAYS), default=True)
def build_into(plan, config, x, y):
    plan.call(WAYS[config["way"]], x, y)
