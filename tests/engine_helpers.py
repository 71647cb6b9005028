"""The engines' ops, which read the engines' source files and import nothing of them."""

import importlib
import sys
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import pytest
import real_vllm
from helpers import H100, new_run

from tunedb.core import registry
from tunedb.core.records import Measurement
from tunedb.core.shapes import problem_of
from tunedb.formats.vllm import kernel_ops
from tunedb.store.writer import Writer

ENGINES = [pytest.param("vllm", marks=pytest.mark.vllm), pytest.param("sglang", marks=pytest.mark.sglang)]
_ops = {}


def source_of(engine):
    """The folder of its package. Only `make release-check` installs SGLang."""
    with patch.object(sys, "path", [*sys.path, *real_vllm.folders()]):
        spec = find_spec(engine)
    if not (spec and spec.origin):
        pytest.skip(f"needs {engine}")
    return Path(spec.origin).parent


def module_of(engine, suffix=""):
    with patch.object(sys, "path", [*sys.path, str(source_of(engine).parent)]):
        return importlib.import_module(f"tunedb.integrations.engines.{engine}{suffix}")


def ops_of(engine):
    """Its MoE and block-fp8 ops. They are kept out of the registry, where other tests would meet them."""
    if engine not in _ops:
        module_of(engine)
        _ops[engine] = [*map(registry.declared.pop, kernel_ops(engine))]
    return _ops[engine]


def tune_by_hand(db, op, shape, times, default):
    """`times` has, for each M, the time of each candidate on an H100."""
    run = new_run()
    with Writer(db) as writer:
        writer.declare(op.spec)
        for m, timed in times.items():
            rows = [
                Measurement(candidate, "source", run, "final", time, samples=16) for candidate, time in timed.items()
            ]
            writer.add(problem_of(op.spec, f"M={m},{shape}"), H100, run, rows, finished=True, default=default)
