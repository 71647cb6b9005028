"""What a machine lacks, such as a home folder or a module, is not held against a user or a candidate."""

import os
import pwd
import subprocess
import tempfile

import gpu_ops
import pytest
import torch
from helpers import H100, new_run
from triton import knobs

from tunedb import DatabaseError
from tunedb.core import settings
from tunedb.core.records import Candidate, Measurement
from tunedb.core.shapes import problem_of
from tunedb.runtime.plan import META
from tunedb.tuner.measure.outcome import failed, may_pass_next_time
from tunedb_kernels import linear


@pytest.fixture
def homeless(monkeypatch):
    def unknown(uid):
        raise KeyError(uid)

    monkeypatch.setattr(pwd, "getpwuid", unknown)
    monkeypatch.delenv("HOME", raising=False)
    monkeypatch.delenv("XDG_DATA_HOME")


def test_a_user_with_no_home_is_served_from_the_shipped_databases(homeless):
    assert settings.layers() == settings.shipped_databases()
    assert linear(torch.ones(2, 8), torch.ones(4, 8)).eq(8).all()


def test_a_user_with_no_home_tunes_into_a_named_database_and_is_otherwise_told_to_name_one(homeless, db, monkeypatch):
    with pytest.raises(DatabaseError, match="no home folder: name one with --db or TUNEDB_DB"):
        settings.writable_database()
    monkeypatch.setenv("TUNEDB_DB", str(db))
    assert settings.writable_database() == db


@pytest.mark.triton
@pytest.mark.parametrize(("home", "squatted"), [("~/", False), (os.devnull, False), (os.devnull, True)])
def test_a_kernel_compiles_for_a_user_who_cannot_write_to_tritons_cache(home, squatted, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    usual = tmp_path / f"tunedb-triton-{os.getuid()}"
    if squatted:
        usual.mkdir()
        usual.chmod(0o777)
    op, problem = gpu_ops.gpu_delayed, problem_of(gpu_ops.gpu_delayed.spec, "n=64")
    [binary] = op.plan(op.default(problem, H100), problem, H100, op.inputs(problem, META)).binaries
    with knobs.cache.scope():
        knobs.cache.dir = f"{home}/.triton/cache"
        assert binary.compile().kernel
        assert binary.is_compiled()
        assert (knobs.cache.dir == str(usual)) != squatted
    assert not (tmp_path / "~").exists()


def caused_by(cause):
    error = RuntimeError("the extension is not available")
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "again"),
    [
        (ModuleNotFoundError("No module named 'cupy'"), True),
        (ImportError("undefined symbol: cublasLtMatmul"), True),
        (FileNotFoundError(2, "No such file or directory", "nvcc"), True),
        (PermissionError(13, "Permission denied", "/home/someone/.cache"), True),
        (OSError("CUDA_HOME environment variable is not set"), True),
        (KeyError("CUDA_HOME"), True),
        (RuntimeError("Ninja is required to load C++ extensions"), True),
        (subprocess.CalledProcessError(127, "nvcc k.cu"), True),
        (caused_by(ModuleNotFoundError("flash_attn")), True),
        (type("NotInstalled", (ImportError,), {})("install it"), True),
        (caused_by(ZeroDivisionError()), False),
        (ValueError("BLOCK must be a power of 2"), False),
        (KeyError("BLOCK"), False),
    ],
)
def test_only_a_failure_for_want_of_something_is_tried_again(error, again):
    assert may_pass_next_time(Measurement(Candidate("mine"), "", new_run(), "screen", *failed("error", error))) == again
