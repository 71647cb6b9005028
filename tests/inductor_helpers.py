"""Inductor in the tests. With no GPU it writes Triton kernels for the CPU, which Triton's interpreter runs."""

import os
import re
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch._inductor import config
from torch._inductor.utils import fresh_cache, run_and_get_code

import tunedb


def interpret():
    """Gives what undoes it. Inductor asks for a Triton driver in three places, and the interpreter has no libdevice."""
    if not os.environ.get("TRITON_INTERPRET"):
        return []
    import triton.language as tl
    from torch._inductor.runtime import triton_helpers

    functions = SimpleNamespace(erf=lambda x: tl.erf(x), rsqrt=lambda x: tl.rsqrt(x), exp=lambda x: tl.exp(x))
    patches = [
        patch("torch.utils._triton.has_triton", lambda **_: True),
        patch("torch.utils._triton.triton_hash_with_backend", lambda: "interpreter"),
        patch.multiple(triton_helpers, set_driver_to_cpu=lambda: None, libdevice=functions),
        config.patch({"cpu_backend": "triton", "cpp.vec_isa_ok": False}),
    ]
    for each in patches:
        each.__enter__()
    return patches


@contextmanager
def inductor():
    """With empty caches. Nothing may surprise the adapter."""
    from tunedb.integrations.inductor import adapter

    patches = interpret()
    try:
        with fresh_cache(), config.patch(compile_threads=1):
            torch.compiler.reset()
            yield
        assert adapter.surprises == []
    finally:
        adapter.surprises.clear()
        torch.compiler.reset()
        for each in reversed(patches):
            each.__exit__(None, None, None)


def compiled(function, *args, **options):
    """Its result, and the code that gave it. Dynamo starts afresh, as in a new process, but Inductor's cache stays."""
    torch.compiler.reset()
    result, codes = run_and_get_code(torch.compile(function, **{"backend": "tunedb", **options}), *args)
    return result, codes[-1]


def baked(code):
    """The config of each generated kernel, or None where Inductor is left to benchmark."""
    found = re.findall(r"@triton_heuristics\.(?:fixed_config\(\s+config=(.*),|pointwise|\w*reduction)", code)
    return [eval(config) if config else None for config in found]


def matches(prefix):
    """How the calls of the ops whose names begin so were served."""
    counts = [counts for op, counts in tunedb.stats().items() if op.startswith(prefix)]
    return {name for found in counts for name, count in found.items() if count} - {"compiles"}
