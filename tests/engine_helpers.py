"""The engines' ops: on an installed engine, or else for vLLM on a stand-in."""

import importlib
import json
import shutil
import sys
from importlib.util import find_spec

import pytest
from helpers import TESTS

from tunedb.core import registry
from tunedb.formats.vllm import kernel_ops

SHIPPED = {"BLOCK_SIZE_M": 64, "BLOCK_SIZE_N": 16, "BLOCK_SIZE_K": 32, "GROUP_SIZE_M": 7}
_ops = {}


def install_toy(folder):
    layers = folder / "vllm/model_executor/layers"
    for name in ("fused_moe/fused_moe.py", "quantization/utils/fp8_utils.py"):
        (layers / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(TESTS / "toy_engine.py", layers / name)
    (folder / "vllm/__init__.py").write_text("raise ImportError('it needs its compiled extensions')")
    (configs := layers / "fused_moe/configs").mkdir()
    body = {"1": SHIPPED, "64": SHIPPED | {"GROUP_SIZE_M": 9}}
    (configs / "E=8,N=64,device_name=NVIDIA_H100_80GB_HBM3.json").write_text(json.dumps(body))
    return folder


def ops_of(engine, tmp_path_factory):
    """Its MoE and block-fp8 ops. They are kept out of the registry, where other tests would meet them."""
    if engine not in _ops:
        if not find_spec(engine) and engine != "vllm":
            pytest.skip(f"needs {engine}")
        sys.path.append(str(install_toy(tmp_path_factory.mktemp("engine"))))
        try:
            importlib.import_module(f"tunedb.integrations.engines.{engine}")
        finally:
            sys.path.pop()
        _ops[engine] = [*map(registry.declared.pop, kernel_ops(engine))]
    return _ops[engine]
