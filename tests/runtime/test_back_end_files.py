"""A back end's fingerprint follows the files that it reads, and not the place where its package lies."""

import importlib
import itertools
import shutil
import sys
from contextlib import contextmanager

import pytest
from helpers import cli, cli_json, query

from tunedb.core import registry
from tunedb.runtime.fingerprint import BackendSource, Source

numbers = itertools.count()

HEAD = """
import functools, os
from importlib.resources import files
from pathlib import Path
from . import paths
from .paths import LOADED

HERE = os.path.dirname(__file__)
NAME = "k"
"""
PATHS = """
from pathlib import Path

class Compiled:
    def __init__(self, path):
        self.code = [Path(path).read_bytes()]

KERNEL = Path(__file__).parent / "k.cu"
LOADED = Compiled(Path(__file__).with_name("k.cu"))
"""
FILES = {
    "k.cu": '#include "include/common.cuh"\n',
    "include/common.cuh": '#  include "inner.h"\n',
    "include/inner.h": "",
    "csrc/deep/a.cpp": "",
    "table.json": "{}",
    "calls.txt": "",
    "README.md": "",
}
KERNEL = {"k.cu", "include/common.cuh", "include/inner.h"}
DEEP = {"csrc/deep/a.cpp"}


def package(folder, body, setup=""):
    root = folder / f"package_{next(numbers)}"
    module = f"{HEAD}{setup}\ndef build(plan, config, x):\n    {body}\n"
    for name, text in (FILES | {"__init__.py": "", "paths.py": PATHS, "ops.py": module}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@contextmanager
def imported(root):
    """Its back end, for as long as its package is on the path."""
    sys.path.insert(0, str(root.parent))
    try:
        yield importlib.import_module(f"{root.name}.ops").build
    finally:
        sys.path.pop(0)
        for name in [name for name in sys.modules if name.partition(".")[0] == root.name]:
            del sys.modules[name]


def fingerprint(root, configs=()):
    with imported(root) as build:
        return BackendSource(build, configs).fingerprint


def files_that_count(root, configs=()):
    before, counted = fingerprint(root, configs), set()
    for name, text in FILES.items():
        (root / name).write_text(f"{text} ")
        if fingerprint(root, configs) != before:
            counted.add(name)
        (root / name).write_text(text)
    return counted


@pytest.mark.parametrize(
    ("setup", "body", "read"),
    [
        ("", 'Path(__file__).with_name("k.cu").read_text()', KERNEL),
        ("", 'open(os.path.join(HERE, "k.cu"))', KERNEL),
        ("", 'open(HERE + "/k.cu")', KERNEL),
        ("", 'open(f"{HERE}/{NAME}.cu")', KERNEL),
        ("", 'files(__package__).joinpath("k.cu")', KERNEL),
        ("", 'os.system(f"nvcc -I{HERE}/include -o table.json {HERE}/k.cu")', KERNEL),
        ("", "paths.KERNEL.read_text()", KERNEL),
        ("", "plan.call(LOADED, x)", KERNEL),
        ("", "plan.call(paths.LOADED, x)", KERNEL),
        ('FILE = os.path.abspath(HERE + "/k.cu")', "open(FILE)", KERNEL),
        ("TEXT = '#include \"include/inner.h\"\\nvoid k() {}'", "plan.call(print, TEXT)", {"include/inner.h"}),
        ('SOURCES = [Path(HERE, "csrc", "deep", "a.cpp")]', "plan.call(print, SOURCES)", DEEP),
        ("", 'Path(HERE, "csrc").glob("**/*.cpp")', DEEP),
        ("", 'Path(HERE, "csrc").rglob("*.cpp")', DEEP),
        ('@functools.cache\ndef table():\n    return open(HERE + "/table.json").read()', "table()", {"table.json"}),
        ('LOG = Path(HERE, "calls.txt")', 'print(1, file=LOG.open("a"))', set()),
        ("", '"""k.cu"""; raise ValueError("see README.md")', set()),
        ("", "print(__file__, HERE)", set()),
    ],
)
def test_an_edit_to_a_file_that_it_reads_is_seen_and_a_move_is_not(tmp_path, setup, body, read):
    root = package(tmp_path / "first", body, setup)
    assert files_that_count(root) == read
    before = fingerprint(root)
    moved = shutil.move(root.parent, tmp_path / "some where" / "else")
    assert fingerprint(moved / root.name) == before


def test_a_file_that_a_config_names_counts(tmp_path):
    root = package(tmp_path, 'open(os.path.join(HERE, config["file"]))')
    assert files_that_count(root, [{"file": "csrc/deep/a.cpp"}]) == DEEP


def test_an_edit_to_the_text_of_a_kernel_that_is_compiled_at_import_is_seen(tmp_path):
    setup = 'TEXT = "__global__ void k() {{ {} }}"\nKERNEL = functools.reduce(lambda a, b: [a, b], [TEXT, "k"])'
    one, same, other = (package(tmp_path, "plan.call(KERNEL, x)", setup.format(body)) for body in ("a;", "a;", "b;"))
    assert fingerprint(one) == fingerprint(same) != fingerprint(other)


def test_rows_from_before_files_counted_are_still_current(tmp_path):
    with imported(package(tmp_path, 'open(os.path.join(HERE, "k.cu"))')) as build:
        source = BackendSource(build)
        assert source.fingerprint != Source(build).fingerprint
        assert source.matches(Source(build).fingerprint)


@pytest.mark.parametrize("op", ["quant_linear", "moe"])
def test_a_back_end_that_reads_no_file_has_the_fingerprint_of_its_code(op):
    for name, backend in registry.load(op).backends.items():
        assert backend.source.fingerprint == Source(backend.build).fingerprint, name


SCRIPT = """
from pathlib import Path
import torch, tunedb

@tunedb.op(sizes={"n": "pow2"}, problem=lambda x: {"n": len(x)}, inputs=lambda p, d: [torch.randn(p["n"], device=d)])
def twice(x: torch.Tensor) -> torch.Tensor:
    return 2 * x

@twice.backend("torch", devices=["cpu"], default=True)
def stock(plan, config, x):
    return plan.call(torch.mul, x, 2)

@twice.backend("mine", devices=["cpu"])
def mine(plan, config, x):
    import some_compiler
    return plan.call(torch.mul, x, some_compiler.build(Path(__file__).with_name("k.cu")))
"""


def test_tuning_follows_an_install_and_an_edit_and_pruning_spares_a_moved_package(tmp_path, db):
    def timed(folder):
        words = "tune", "twice", "--import", folder / "twice.py", "--shape", "n=8", "--device", "cpu", "--db", db
        return cli_json(*words, env={"PYTHONPATH": folder})["timed"]

    first = tmp_path / "first"
    first.mkdir()
    (first / "twice.py").write_text(SCRIPT)
    (first / "k.cu").write_text("2")
    assert timed(first) == 2
    [failure] = query(db, "SELECT reason FROM timings WHERE failure NOT NULL")
    assert failure["reason"] == "ModuleNotFoundError: No module named 'some_compiler'"

    (first / "some_compiler.py").write_text("def build(path):\n    return float(path.read_text())")
    assert timed(first) == 1
    finals = "SELECT failure FROM timings WHERE backend = 'mine' AND stage = 'final'"
    assert query(db, finals) == [{"failure": None}] * 2  # one is at the bottom of the bucket

    moved = shutil.move(first, tmp_path / "moved")
    assert timed(moved) == 0
    cli("prune", "--stale", "--import", moved / "twice.py", "--db", db)
    assert len(query(db, finals)) == 2

    (moved / "k.cu").write_text("3")
    assert timed(moved) == 1
    assert len(query(db, "SELECT * FROM timings WHERE failure = 'wrong'")) == 1
