"""What a replay folder holds of its program, and what it must not."""

import json
import os
import random
import sys
from typing import NamedTuple

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from helpers import cli, cli_json, needs_interpreter

from tunedb.dropin.replay.contents import saved_bytes
from tunedb.dropin.replay.reads import tensors_read
from tunedb.dropin.tensors import regions
from tunedb.workloads import scripts

INTERPRETED = {"TRITON_INTERPRET": 1, "CUDA_VISIBLE_DEVICES": ""}
KERNELS = """
import triton, triton.language as tl, tunedb

@tunedb.autotune([{"BLOCK": 64}, {"BLOCK": 128}], ["n"], reset_to_zero=["total"])
@triton.jit
def summed(x, total, n, BLOCK: tl.constexpr):
    tl.atomic_add(total, tl.sum(tl.load(x + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < n, 0)))
"""
PROGRAM = """
import resource, sys, torch, triton, triton.language as tl, tunedb
from own.kernels import summed
from own_factor import FACTOR
TOKEN = "SECRET-token"  # a SECRET comment

@tunedb.autotune([{"BLOCK": 32}, {"BLOCK": 64}], ["n"])
@triton.jit
def scaled(x, y, n, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + places, tl.load(x + 4 * places, places < n) * FACTOR, places < n)

def holding(text):
    return torch.frombuffer(bytearray(text), dtype=torch.float32)

x = holding(b"SECRET-head." + b"readSECRET-gaps." * 64 + b"SECRET-tail.")[3:259:4]
y = holding(b"SECRET-freed" * 22)[:64]
if sys.argv[1:]:
    sys.dont_write_bytecode = True
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
scaled[lambda meta: (triton.cdiv(64, meta["BLOCK"]),)](x, y, 64)
assert torch.equal(y, 0.5 * x)
summed[(1,)](torch.ones(64), holding(b"SECRET-total"), 64)
print("finished")
"""


@pytest.fixture
def program(tmp_path):
    (project := tmp_path / "alice/project").joinpath("own").mkdir(parents=True)
    (project / "own/kernels.py").write_text(KERNELS)
    (project / "own_factor.py").write_text("import triton.language as tl\nFACTOR = tl.constexpr(0.5)\n")
    (project / "train.py").write_text(PROGRAM)
    return project / "train.py"


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@needs_interpreter
def test_a_recording_holds_only_what_its_kernels_read_for_its_owner_alone_and_still_tunes(program, tmp_path, db):
    words = "record", "--replay", (folder := tmp_path / "replay"), "--", sys.executable, program
    cli(*words, env=INTERPRETED)
    before = contents(folder)
    everything = b"".join(before.values())
    assert everything.count(b"read") == 64
    assert [word for word in (b"SECR", b"gaps", b"alice", os.fsencode(tmp_path)) if word in everything] == []
    assert {path.stat().st_mode & 0o077 for path in (folder, *folder.rglob("*"))} == {0}

    elsewhere = INTERPRETED | {"XDG_DATA_HOME": tmp_path / "another user"}
    for env, cwd in ((INTERPRETED, tmp_path), (elsewhere, program.parent)):
        report = cli_json("tune", "--replay", folder, "--db", db, "--retune", env=env, cwd=cwd)
        assert [(result["check"], result["failed"]) for result in report["results"]] == [("agreement", 0)] * 2
    assert contents(folder) == before

    done = cli(*words, "with a full disk", env=INTERPRETED, expect=1)
    assert done.stdout == "finished\n"
    assert "could not be saved (File too large)" in done.stderr
    assert contents(folder) == before


@needs_interpreter
def test_a_module_is_not_copied_over_a_file_of_the_users(tmp_path):
    (tmp_path / "code").mkdir()
    (mine := tmp_path / "code/single.py").write_text("mine")
    (tmp_path / "single.py").write_text(KERNELS)
    call = "import torch, single; single.summed[(1,)](torch.ones(8), torch.ones(1), 8)"
    words = "record", "--replay", ".", "--force", "--", sys.executable, "-c", call
    assert "is in the way" in cli(*words, env=INTERPRETED, cwd=tmp_path, expect=1).stderr
    assert mine.read_text() == "mine"
    mine.write_text(KERNELS)
    cli(*words, env=INTERPRETED, cwd=tmp_path)
    assert "code/single.py" not in json.loads((tmp_path / "replay.json").read_text())["files"]


def test_an_excerpt_keeps_the_lines_and_the_text_that_triton_hashes():
    kernel = "@first\n@second(\n    WIDTH)\ndef kernel():\n    return 1  # one\n    # the end\n"
    text = f"import first, second  # why\nKEY = 'a'; WIDTH = 2; other = 3\n# about it\n{kernel}print(KEY)\n"
    assert scripts.excerpt(text, ["kernel"]) == f"import first, second\nWIDTH = 2\n\n{kernel}"


@pytest.mark.parametrize("seed", range(40))
def test_exactly_the_elements_of_a_view_are_saved(seed, device):
    pick = random.Random(seed)
    dtype = pick.choice([torch.float32, torch.bfloat16, torch.int16, torch.int64])
    shape, strides = ([pick.randint(low, high) for _ in range(3)] for low, high in ((1, 5), (0, 20)))
    layout = shape, strides, pick.randrange(200)
    storage = torch.tensor([pick.randrange(20, 120) for _ in range(512)], device=device).to(dtype)
    [region] = regions([view := storage.as_strided(*layout)])
    size, places = len(region.content), torch.arange(512).as_strided(*layout).flatten().unique()
    for count in (size, 256):
        saved = np.resize(np.frombuffer(saved_bytes(region, {id(view)}, count), np.uint8), size)
        values = torch.from_numpy(saved).view(dtype)
        start = 0 if count == size else layout[2] * dtype.itemsize // 16 * 16 // dtype.itemsize
        window = torch.arange(start, min(512, start + count // dtype.itemsize))
        inside = torch.isin(window, places)
        assert torch.equal(values[window[inside]], storage.cpu()[window[inside]])
        assert (values[window[~inside]] < 2).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
def test_an_output_stays_filled_or_stays_uneven(dtype):
    def saved(output):
        [region] = regions([output])
        return torch.frombuffer(bytearray(saved_bytes(region, (), len(region.content))), dtype=dtype)

    assert saved(torch.full((64,), -7, dtype=dtype)).eq(-7).all()
    made_up = saved(torch.arange(1000, 1064, dtype=dtype))
    assert 0 < made_up.min() < made_up.max() < 1000


class Pair(NamedTuple):
    source: torch.Tensor
    result: torch.Tensor


@triton.jit
def moved(source, result):
    tl.store(result, tl.load(source).to(result.dtype.element_ty))


@triton.jit
def shifted(pointer):
    return pointer + 1


@triton.jit
def one_name_for_both(x, y, FLAG: tl.constexpr):
    place = x + tl.arange(0, 8)
    value = tl.load(place)
    place = y + tl.arange(0, 8)[:, None]
    tl.store(pointer=place, value=value)


@triton.jit
def through_helpers(x, y, FLAG: tl.constexpr):
    moved(shifted(x), result=shifted(y))


@triton.jit
def through_a_block(x, y, FLAG: tl.constexpr):
    block = tl.make_block_ptr(y, (8,), (1,), (0,), (8,), (0,))
    for _ in range(2):
        tl.store(block, x.load())
        block = tl.advance(block, (8,))


@triton.jit
def through_a_descriptor(x, y, FLAG: tl.constexpr):
    tl.make_tensor_descriptor(y, [8], [1], [8]).store([0], tl.make_tensor_descriptor(x, [8], [1], [8]).load([0]))


@triton.jit
def split(x, y, FLAG: tl.constexpr):
    if FLAG == 1:
        moved(x, y)
    else:
        tl.atomic_add(y, tl.load(x))


@triton.jit
def by_program(x, y, FLAG: tl.constexpr):
    place = x
    if tl.program_id(0) == 0:
        place = y
    tl.store(y, tl.load(place))


@triton.jit
def in_a_later_turn(x, y, FLAG: tl.constexpr):
    a, b, c = x, x, y
    for _ in range(3):
        tl.store(y, tl.load(a))
        a, b = b, c


@triton.jit
def after_the_flag_changes(x, y, FLAG: tl.constexpr):
    is_first = True
    for _ in range(2):
        tl.store(y, tl.load(x))
        if not is_first:
            tl.store(y, tl.load(y))
        is_first = False


@triton.jit
def in_assembly(x, y, FLAG: tl.constexpr):
    tl.store(x, tl.inline_asm_elementwise("ld.f32 $0, [$1];", "=r,l", [y], tl.float32, False, 1) + tl.load(x))


@triton.jit
def in_a_comprehension(x, y, FLAG: tl.constexpr):
    tl.store(y, [tl.load(place) for place in (x, y)][1])


@triton.jit
def in_a_tuple(pair):
    moved(pair.source, pair[1])


@pytest.mark.parametrize(
    ("kernel", "flag", "reads_y"),
    [
        (one_name_for_both, 1, False),
        (through_helpers, 1, False),
        (through_a_block, 1, False),
        (through_a_descriptor, 1, False),
        (split, 1, False),
        (split, 2, True),
        (by_program, 1, True),
        (in_a_later_turn, 1, True),
        (after_the_flag_changes, 1, True),
        (in_assembly, 1, True),
        (in_a_comprehension, 1, True),
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_a_tensor_counts_as_read_unless_it_is_only_stored_to(kernel, flag, reads_y):
    x, y = torch.ones(8), torch.ones(8)
    assert tensors_read(kernel.fn, {"x": x, "y": y, "FLAG": flag}) == ({id(x), id(y)} if reads_y else {id(x)})


def test_the_tensors_of_a_tuple_are_told_apart():
    pair = Pair(torch.ones(8), torch.ones(8))
    assert tensors_read(in_a_tuple.fn, {"pair": pair}) == {id(pair.source)}
