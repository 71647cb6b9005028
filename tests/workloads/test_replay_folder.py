"""Making and opening a replay folder. tests/tuner/test_replay.py has the kernels."""

import json
import resource
import shutil
import sys

import pytest
from counting import COUNTING
from helpers import TESTS, cli, cli_json

from tunedb.workloads import replay_folder

CALLS = f"{COUNTING}call('{{}}', M=2, N=8, dtype='float32')"


def record(folder, *more, op="softmax", then="", **options):
    return cli("record", "--replay", folder, *more, "--", sys.executable, "-c", CALLS.format(op) + then, **options)


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def fill(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine")
    return dict.fromkeys(names, b"mine")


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


@pytest.mark.parametrize("is_recording", [False, True])
def test_even_by_force_only_what_tunedb_wrote_is_deleted(tmp_path, is_recording):
    folder = tmp_path / "project"
    if is_recording:
        shutil.copytree(TESTS / "replay-1", folder)
    names = ["data/train/a.csv", f"data/{'0' * 32}", "code/model.py", "calls/log.json", ".tunedb-x.lock", ".tunedb-x/a"]
    mine = fill(folder, names)
    record(folder, "--force")
    record(folder)
    found = contents(folder)
    assert found.keys() - mine.keys() == {"replay.json", "workload.jsonl"}
    assert found.items() >= mine.items()
    assert [line.op for line in replay_folder.read(folder)[0]] == ["softmax"]


def test_a_file_of_the_users_under_one_of_our_names_is_kept(tmp_path):
    fill(folder := tmp_path / "project", ["replay.json", "workload.jsonl"])
    assert "is kept in workload.jsonl.~1~" in record(folder, "--force").stderr
    assert [contents(folder)[name] for name in ("replay.json.~1~", "workload.jsonl.~1~")] == [b"mine"] * 2


def test_a_folder_cannot_name_files_elsewhere_to_delete_and_links_are_not_followed(tmp_path):
    mine = fill(tmp_path / "other", ["a"])
    record(folder := tmp_path / "replay")
    names = ["../other/a", "data/../../other/a", str(tmp_path / "other/a")]
    (folder / "replay.json").write_text(json.dumps({"replay": 1, "files": names}))
    record(folder)
    (folder / "data").rmdir()
    (folder / "data").symlink_to(tmp_path / "other")
    assert "not a plain folder" in record(folder, "--force", expect=2).stderr
    assert contents(tmp_path / "other") == mine


@pytest.mark.parametrize("ending", ["raise SystemExit(3)", "os.kill(os.getpid(), 9)"])
def test_a_program_that_fails_replaces_nothing_even_by_force(tmp_path, ending):
    folder = shutil.copytree(TESTS / "replay-1", tmp_path / "out/replay")
    (typed := tmp_path / "out/w.jsonl").write_text('# by hand\n{"op": "softmax", "shape": "M=1..8,N=8"}\n')
    before, then = contents(folder.parent), f"\nimport os\n{ending}"
    assert "nothing was written" in record(folder, "-o", typed, "--force", then=then, expect=1).stderr
    assert contents(folder.parent) == before
    assert "may be incomplete" in record(tmp_path / "new", then=then, expect=1).stderr
    assert len(replay_folder.read(tmp_path / "new")[0]) == 1


def test_a_recording_of_nothing_leaves_no_folder(tmp_path):
    cli("record", "--replay", tmp_path / "replay", "--", "true", expect=1)
    assert not (tmp_path / "replay").exists()


def test_with_no_room_the_program_runs_on_and_the_cause_is_named(tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    record(folder := tmp_path / "replay", preexec_fn=limit)
    before = contents(folder)
    many = "\nfor n in range(1, 500): call('softmax', M=n)\nprint('finished')"
    done = record(folder, then=many, preexec_fn=limit, expect=1)
    assert done.stdout == "finished\n"
    assert "status 0, and some of its calls could not be saved (File too large)" in done.stderr
    assert contents(folder) == before


def test_the_files_that_macos_adds_are_skipped(tmp_path):
    folder = shutil.copytree(TESTS / "replay-1", tmp_path / "replay")
    for file in [*folder.rglob("*")]:
        file.with_name(f"._{file.name}").write_bytes(b"\0\5\x16\7\0\2\0\0Mac OS X\xff")
    assert [call.entry["op"] for call in replay_folder.read(folder)[1]] == ["halve.72c088b4"]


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
        ("calls/x.json", '{"op": "k.0", "shape": {}, "storages": [{"bytes": 1, "file": "../a"}]}', "is not a recorded"),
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
