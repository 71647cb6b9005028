"""A recording's code holds what its kernels reach, and a hand edit of it is never lost."""

import shutil
import sys

import pytest
from helpers import cli, cli_json, needs_interpreter

from tunedb.workloads import constants, scripts

INTERPRETED = {"TRITON_INTERPRET": 1, "CUDA_VISIBLE_DEVICES": ""}
MODULE = """
import os, triton, triton.language as tl, tunedb
KEY = "SECRET-module"
os.environ["SOME_KEY"] = "SECRET-environment"
SETTINGS = {"key": "SECRET-dict", "factor": 3}
FACTOR = tl.constexpr(SETTINGS["factor"])
CONFIGS = []
for block in (16, 32):
    CONFIGS.append({"B": block})

@triton.jit
def doubled(x):
    return 2 * x

@tunedb.autotune(CONFIGS, ["n"])
@triton.jit
def tripled(x, y, n, B: tl.constexpr):
    tl.store(y + tl.arange(0, B), tl.load(x + tl.arange(0, B)) * FACTOR)
"""
SCRIPT = """
import torch, triton, triton.language as tl, tunedb
from single import doubled, tripled
class Cfg:
    token = "SECRET-class"
    block = 16
PW, N = "SECRET-tuple", 32

def configs():
    return [{"B": Cfg.block}, {"B": N}]

@tunedb.autotune(configs(), ["n"])
@triton.jit
def own(x, y, n, B: tl.constexpr):
    tl.store(y + tl.arange(0, B), doubled(tl.load(x + tl.arange(0, B))))

for kernel in (own, tripled):
    kernel[(1,)](torch.zeros(32), torch.zeros(32), 32)
"""


@needs_interpreter
def test_a_recording_has_no_unused_secret_keeps_an_edit_and_tunes_without_its_program(tmp_path, db):
    (project := tmp_path / "project").mkdir()
    (project / "single.py").write_text(MODULE)
    (project / "train.py").write_text(SCRIPT)
    words = "record", "--replay", (folder := tmp_path / "replay"), "--", sys.executable, project / "train.py"
    cli(*words, env=INTERPRETED)
    assert [file.name for file in folder.glob("code/*") if "SECRET" in file.read_text()] == []
    (folder / "code/single.py").write_text("# my edit")
    assert "is kept in single.py.~1~" in cli(*words, env=INTERPRETED).stderr
    assert [file.read_text() for file in folder.glob("code/*~")] == ["# my edit"]
    shutil.rmtree(project)
    report = cli_json("tune", "--replay", folder, "--db", db, env=INTERPRETED)
    assert (report["timed"], [result["failed"] for result in report["results"]]) == (4, [0, 0])


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("D = {'é': 'SECRET', 'a': {'b': 4}}\nX = [D['a'][\n'b'], D.get('c', 2)]", [4, 2]),
        ("D = dict(key='SECRET', mode='fast')\nX = [D['mode']]", ["fast"]),
        ("def read():\n    return 'SECRET', 8\nKEY, X = read()", 8),
        ("KEY, X = (\n'SECRET',\nrange(3)); Y = 1", range(3)),
        ("KEY = 'SECRET'\nX: int = len(KEY)", 6),
        ("A, X = 1, 2\nA, X = X, A", 1),
        ("D = {'a': 1}\ndef f(D):\n    return D['a']\nX = [f({'a': 5})]", [5]),
        ("D = {'a': 'terces'[::-1].upper()}\nX = [len(D['a'])]", [6]),
    ],
)
def test_an_excerpt_has_the_value_and_the_lines_and_not_the_secret_beside_it(text, value):
    exec(text, scope := {})
    filled = constants.with_values(text.encode(), scope).decode()
    assert filled.count("\n") == text.count("\n")
    exec(excerpt := scripts.excerpt(filled, ["X"]), again := {})
    assert again["X"] == value
    assert "SECRET" not in excerpt
