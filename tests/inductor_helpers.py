"""Inductor in the tests. With no GPU it writes Triton kernels for the CPU, which Triton's interpreter runs."""

import os
import re
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor import compile_fx, config
from torch._inductor.utils import fresh_cache, run_and_get_code
from torch._inductor.virtualized import V

import tunedb
from tunedb.integrations.inductor import adapter, graph_pass, row_masks
from tunedb.integrations.inductor.fusions import fusions_of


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


def uncompiled(function, *args, dynamic=False, first=lambda graph: None, swaps=True):
    """Runs Inductor's last graph as it is, with each swap made that our op takes. Gives its result and its fusions."""
    found = []

    def swap_all(graph):
        first(graph)
        for fusion in fusions_of(graph) if swaps else ():
            found.append(fusion if graph_pass._our_problem(fusion) else fusion._replace(swap=None))
        for fusion in reversed(found):
            if fusion.swap:
                fusion.swap.apply()

    def without_codegen(module, inputs, **_):
        compile_fx.view_to_reshape(module)
        mode = compile_fx.fake_tensor_prop(module, inputs)
        with V.set_fake_mode(mode), config.patch(post_grad_custom_post_pass=swap_all):
            compile_fx.post_grad_passes(module, True)
        return make_boxed_func(module.forward)

    def backend(module, inputs):
        if swaps:
            with masks_dropped_everywhere():
                row_masks.rewrite(module)
        return compile_fx.compile_fx(module, inputs, without_codegen)

    assert adapter.install()
    torch.compiler.reset()
    with config.patch({"fx_graph_cache": False, "cpp.vec_isa_ok": False}), torch.no_grad():
        return torch.compile(function, backend=backend, dynamic=dynamic, fullgraph=True)(*args), found


def masks_dropped_everywhere():
    """Only a GPU gains by that rewrite, but it is the same on any device."""
    return patch.object(row_masks, "DEVICES", ("cuda", "cpu"))


def baked(code):
    """The config of each generated kernel, or None where Inductor is left to benchmark."""
    found = re.findall(r"@triton_heuristics\.(?:fixed_config\(\s+config=(.*),|pointwise|\w*reduction)", code)
    return [eval(config) if config else None for config in found]


def matches(prefix):
    """How the calls of the ops whose names begin so were served."""
    counts = [counts for op, counts in tunedb.stats().items() if op.startswith(prefix)]
    return {name for found in counts for name, count in found.items() if count} - {"compiles"}
