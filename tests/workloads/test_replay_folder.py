"""Making and opening a replay folder. tests/tuner/test_replay.py has the kernels."""

import shutil
import sys

import pytest
from helpers import TESTS, cli, cli_json

CALLS = "from tunedb.workloads.call_counts import *\n"
CALLS += "counter(Problem('{}', (('M', 2), ('N', 8)), (('dtype', 'float32'),)))()"


def record(folder, *more, op="softmax", **options):
    return cli("record", "--replay", folder, *more, "--", sys.executable, "-c", CALLS.format(op), **options)


def test_a_recording_replaces_an_earlier_one_and_nothing_else(tmp_path):
    folder = shutil.copytree(TESTS / "replay-1", tmp_path / "replay")
    (folder / "tuned.db").write_text("mine")
    cli("record", "--replay", folder, "--", "true", expect=1)
    assert [*folder.glob("calls/*")]
    record(folder, "-o", tmp_path / "w.jsonl")
    assert not [*folder.glob("calls/*"), *folder.glob(".*")]
    assert (folder / "tuned.db").read_text() == "mine"
    assert (folder / "workload.jsonl").read_text() == (tmp_path / "w.jsonl").read_text()


def test_a_folder_with_data_of_its_own_is_refused(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/precious").touch()
    assert "--force" in record(tmp_path, expect=2).stderr
    assert (tmp_path / "data/precious").exists()
    assert "cannot make the folder" in record(tmp_path / "data/precious", expect=2).stderr


def test_the_ops_of_a_recording_are_tuned_too_if_they_can_be_imported(tmp_path, db):
    record(folder := tmp_path / "replay")
    assert cli_json("tune", "--replay", folder, "--db", db, "--dry-run")["problems"] == 1
    record(folder, op="mine")
    assert "--import" in cli("tune", "--replay", folder, expect=2).stderr


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("replay.json", None, "is not a replay folder"),
        ("replay.json", '{"replay": 2}', "upgrade"),
        ("replay.json", '{"replay": "1"}', "no whole number"),
        ("calls/x.json", "{", "cannot read"),
        ("calls/x.json", '{"op": "k.0", "shape": {}, "storages": [1]}', "is not a recorded call"),
    ],
)
def test_a_bad_folder_is_explained(tmp_path, file, text, message):
    folder = shutil.copytree(TESTS / "replay-1", tmp_path / "replay")
    (folder / file).write_text(text) if text else (folder / file).unlink()
    assert message in cli("tune", "--replay", folder, expect=2).stderr


def test_a_kernel_cannot_be_tuned_with_neither_a_gpu_nor_the_interpreter():
    done = cli("tune", "--replay", TESTS / "replay-1", env={"CUDA_VISIBLE_DEVICES": ""}, expect=2)
    assert "needs a GPU" in done.stderr


@pytest.mark.triton
def test_its_kernels_compile_for_a_gpu_that_is_not_here(tmp_path):
    built = cli_json("compile", "--replay", TESTS / "replay-1", "--gpu", "H100", "-o", tmp_path / "cache")
    assert (built["binaries"], built["compiled"]) == (1, 1)
    assert [file.name for file in tmp_path.glob("cache/*/*.cubin")] == ["halve.cubin"]


def test_record_needs_somewhere_to_write():
    assert "say where" in cli("record", "--", "true", expect=2).stderr
