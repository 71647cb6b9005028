"""Counting the calls in graphs. What is called during a capture belongs to its graph, and counts at each replay.

PyTorch has no hook for this, so three public methods of its graph classes are wrapped. Every library captures with
those: `torch.cuda.graph`, Inductor's trees, vLLM, and `accelerate`.
"""

from functools import wraps
from typing import Any

import torch

from ..workloads.tally import Capture
from . import devices
from .dynamo import hidden_from_dynamo


def count_replays() -> None:
    kinds = torch.cuda.CUDAGraph, getattr(torch.xpu, "XPUGraph", None), getattr(torch.accelerator, "Graph", None)
    for kind in filter(None, kinds):
        watch(kind)


def watch(kind: Any) -> None:
    stock_begin, stock_end, stock_replay = kind.capture_begin, kind.capture_end, kind.replay

    def capture_begin(graph: Any, *args: Any, **keywords: Any) -> None:
        stock_begin(graph, *args, **keywords)
        graph.tunedb_capture = Capture(devices.is_capturing)

    def capture_end(graph: Any, *args: Any, **keywords: Any) -> None:
        if capture := vars(graph).pop("tunedb_capture", None):
            graph.tunedb_tally = capture.end()
        stock_end(graph, *args, **keywords)

    def replay(graph: Any) -> None:
        stock_replay(graph)
        tally = graph.tunedb_tally
        if tally is not None:
            next(tally.ticks)

    kind.tunedb_tally = None
    for ours in (capture_begin, capture_end, replay):
        setattr(kind, ours.__name__, wraps(getattr(kind, ours.__name__))(hidden_from_dynamo(ours)))
