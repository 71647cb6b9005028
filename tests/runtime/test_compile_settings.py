"""Triton's compile settings reach our compiles, and the index in front of its cache."""

import json

import pytest
import torch
import triton
from helpers import run
from plain_kernels import awkward, blocks, configs, keyword_only, scale, variadic
from triton.backends.nvidia.compiler import get_ptxas

import tunedb
from tunedb.core import hardware, registry
from tunedb.core.shapes import problem_of
from tunedb.runtime import devices, triton_adapter
from tunedb.runtime.plan import META

pytestmark = pytest.mark.triton


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("TRITON_DEFAULT_FP_FUSION", raising=False)


def binary(kernel=scale, args=(8,), **keywords):
    """As a new process would find it."""
    triton_adapter._binaries.clear()
    return triton_adapter.specialise(kernel, "sm_90", (torch.ones(8), torch.ones(8), *args), keywords)[0]


def rotary():
    triton_adapter._binaries.clear()
    op, target = registry.load("rotary"), hardware.find("H100", [])
    problem = problem_of(op.spec, op.examples[0])
    return op.plan(op.candidates(problem, target)[-1], problem, target, op.inputs(problem, META)).binaries[0]


@pytest.mark.parametrize("make", [binary, rotary])
def test_fp_fusion_follows_tritons_setting(make, monkeypatch):
    for setting in ("0", "1"):
        monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", setting)
        assert make().compile().metadata.enable_fp_fusion == (setting == "1")


def test_with_no_setting_an_ops_kernels_are_fused_whatever_tritons_default_is(monkeypatch):
    monkeypatch.setitem(vars(triton.knobs.language), "default_fp_fusion", False)
    assert rotary().compile().metadata.enable_fp_fusion
    assert not binary().compile().metadata.enable_fp_fusion


@pytest.mark.parametrize(
    ("name", "value"),
    [("DISABLE_PTXAS_OPT", "1"), ("TRITON_DISABLE_LINE_INFO", "1")],
)
def test_a_setting_that_changes_the_binary_misses_a_warm_cache(name, value, monkeypatch):
    before = binary().compile().kernel
    assert binary().is_compiled()
    monkeypatch.setenv(name, value)
    assert not binary().is_compiled()
    assert binary().compile().kernel != before


def test_debugging_and_listeners_are_not_hidden_by_a_warm_cache(monkeypatch):
    binary().compile()
    heard = []
    monkeypatch.setattr(triton.knobs.compilation, "listener", lambda **named: heard.append(named["cache_hit"]))
    binary().compile()
    monkeypatch.setattr(triton.knobs.runtime, "debug", True)
    assert binary().compile().metadata.debug
    assert heard == [True, False]


def test_assembler_options_and_another_assembler_miss_a_warm_cache(tmp_path):
    """Triton reads these once in a process."""
    own, other = get_ptxas(90).path, tmp_path / "ptxas"
    other.write_text(f'#!/bin/sh\n[ "$1" = --version ] && echo patched || touch {tmp_path}/ran\nexec {own} "$@"\n')
    other.chmod(0o755)
    program = """if True:
        import json, torch
        from plain_kernels import scale
        from tunedb.runtime.triton_adapter import specialise
        binary = specialise(scale, "sm_90", (torch.ones(8), torch.ones(8), 8), {})[0]
        print(json.dumps([binary.is_compiled(), binary.compile().metadata.ptx_options]))
    """
    binary().compile()
    assert json.loads(run("-c", program).stdout) == [True, None]
    assert json.loads(run("-c", program, env={"PTXAS_OPTIONS": "--opt-level 0"}).stdout) == [False, "--opt-level 0"]
    paths = {"TRITON_PTXAS_PATH": other, "TRITON_PTXAS_BLACKWELL_PATH": other}  # Triton's versions differ in which
    assert json.loads(run("-c", program, env=paths).stdout) == [False, None]
    assert (tmp_path / "ran").exists()


def test_an_edited_external_library_misses_a_warm_cache(tmp_path):
    keys = set()
    for name, content in (("a.bc", b"one"), ("b.bc", b"two"), ("moved.bc", b"one")):
        (tmp_path / name).write_bytes(content)
        keys.add(binary(extern_libs={"mine": str(tmp_path / name)})._key)
    assert len(keys) == 2


def test_a_parameter_with_an_options_name_sets_that_option_too():
    assert binary(awkward, (2.0, 8), num_warps=2, BLOCK=64).compile().metadata.num_warps == 2


@pytest.fixture
def launches(monkeypatch):
    """The arguments of each launch on a GPU that is not here."""
    seen = []

    def load(binary, index):
        return triton_adapter.Loaded(lambda *args: seen.append(args[4:]), (), 0, binary.compile(), True)

    monkeypatch.setattr(triton_adapter.Binary, "load", load)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(devices, "current_gpu", lambda: lambda: 0)
    monkeypatch.setattr(devices, "raw_stream", lambda: lambda index: 0)
    monkeypatch.setattr(devices, "target_of", lambda device: hardware.find("H100", []))
    return seen


def test_keyword_only_and_variadic_parameters_and_dict_options_reach_the_launch(launches):
    x, y = torch.ones(8), torch.ones(8)
    calls = [
        (keyword_only, (x, y, 8), {}, (x, y, 8, 16, 2.0)),
        (keyword_only, (x, y), {"factor": 3.0, "n": 8}, (x, y, 8, 16, 3.0)),
        (variadic, (y, 8, x, y), {}, (y, 8, (x, y), 16)),
        (scale, (x, y, 8), {"extern_libs": {}}, (x, y, 8, 2.0, 16, "")),
    ]
    if triton.__version__.startswith("3.6"):  # which cannot compile the others
        del calls[:-1]
    for kernel, args, keywords, expected in calls:
        tuned = tunedb.autotune(configs(16, 32), ["n"])(kernel)
        for _ in range(2):
            tuned[blocks(8)](*args, **keywords)
            assert launches.pop() == expected
