"""A bad object is named and changes nothing, and neither a race nor a failure half way loses a row."""

import gzip
import hashlib
import itertools
import os
import random
import shutil
import zlib
from dataclasses import replace

import pytest
from helpers import GEMM, cli, new_run, query, shape, store, tiled
from store_helpers import H200, batches, contents, fill, objects

import tunedb
from tunedb.formats import jsonl
from tunedb.sharing.exporting import digest_of
from tunedb.sharing.remote import objects as form
from tunedb.sharing.remote.folder import Folder


@pytest.fixture
def team(db, tmp_path):
    """A store of two pushes."""
    for size in (1, 2):
        fill(db, [size])
        tunedb.push(tmp_path / "team", db)
    return tmp_path / "team"


@pytest.fixture
def mine(tmp_path):
    return tmp_path / "mine.db"


def forged(*texts, folder="H100-SXM", spec=GEMM):
    """Its index and hashes are right. Some good rows come before these texts."""
    run = new_run()
    good = "".join(map(jsonl.lines, batches([77], run, spec)))
    parts = [form.part_of("batches", spec.name, run.uid, text, ["k" * 16]) for text in (good, *texts)]
    return form.assembled(
        folder, [], [form.part_of("declaration", spec.name, "", jsonl.lines(spec), ["d" * 16]), *parts]
    )


def bomb(claimed):
    packer = zlib.compressobj(1, wbits=31)
    packed = b"".join(packer.compress(bytes(1 << 20)) for _ in range(20)) + packer.flush()
    block = form.Block("batches", "gemm", "uid", len(packed), claimed, hashlib.sha256(packed).hexdigest(), "k" * 16)
    return form.assembled("H100-SXM", [], [(block, packed)])


BAD = {
    "cut short": (lambda: forged()[:-9], "should have"),
    "cut in its index": (lambda: forged()[:150], "index is cut short"),
    "empty": (bytes, "empty"),
    "noise": (lambda: random.Random(0).randbytes(999), "not written by `tunedb push`"),
    "a plain gzip bomb": (lambda: gzip.compress(bytes(20 << 20), 1), "not written by `tunedb push`"),
    "an honest bomb": (lambda: bomb(1 << 40), "over the limit"),
    "a lying bomb": (lambda: bomb(100), "does not unpack to the size"),
    "newer": (lambda: forged().replace(b"object 1", b"object 2"), "Upgrade tunedb"),
    "misplaced": (lambda: forged(folder="H200"), "written for the folder H200"),
    "malformed rows": (lambda: forged('{"stage":"final","time_us":"fast"}\n'), "cannot be read"),
    "blank lines": (lambda: forged("\n" * 9999), "blank"),
    "a long line": (lambda: forged("[" * (2 << 20) + "\n"), "over 1 MiB"),
    "an early end": (lambda: forged(jsonl.LAST_LINE), "more follows"),
}


@pytest.mark.parametrize("kind", BAD)
def test_a_bad_object_is_named_and_changes_nothing(db, team, mine, caplog, kind):
    make, reason = BAD[kind]
    content = make()
    bad = team / "H100-SXM" / f"{hashlib.sha256(content).hexdigest()}.jsonl.gz"
    bad.write_bytes(content)
    with pytest.raises(tunedb.TunedbError, match=f"{bad.name}.*{reason}"):
        tunedb.pull(team, mine, strict=True)
    assert not mine.exists()
    for _ in range(2):
        assert reason in tunedb.pull(team, mine).skipped[f"H100-SXM/{bad.name}"]
    assert bad.name in caplog.text and digest_of(mine) == digest_of(db)
    assert tunedb.compact(team).replaced == 2 and bad.read_bytes() == content


def test_no_changed_byte_goes_unnoticed_and_a_push_mends_it(db, tmp_path, mine):
    team = tmp_path / "one"
    fill(db, [1, 2, 3])
    tunedb.push(team, db)
    [path] = objects(team)
    content = path.read_bytes()
    for place in range(0, len(content), 7):
        path.write_bytes(content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :])
        with pytest.raises(tunedb.TunedbError, match="no object"):
            tunedb.pull(team, mine)
    assert not mine.exists()
    tunedb.push(team, db)
    assert path.read_bytes() == content


def test_a_damaged_block_is_noticed_when_it_alone_is_fetched(db, tmp_path, mine):
    team = tmp_path / "one"
    fill(db, range(1, 200), configs=20)
    shutil.copy(db, mine)
    fill(db, [999])
    tunedb.push(team, db)
    [path] = objects(team)
    content = path.read_bytes()
    path.write_bytes(content[:-60] + b"??" + content[-58:])
    with pytest.raises(tunedb.TunedbError, match="do not match their hash"):
        tunedb.pull(team, mine, strict=True)


def test_foreign_and_oversized_files_are_named_and_left_alone(db, team, mine):
    names = "notes.txt", "H100-SXM/rows.jsonl.gz", f"H100-SXM/{'a' * 64}.jsonl.gz", f"H100-SXM/{'b' * 64}.jsonl.gz"
    for name in (*names[:3], ".DS_Store", "README.md"):
        (team / name).write_text("not ours")
    os.truncate(team / names[2], 1 << 40)
    os.mkfifo(team / names[3])
    done = cli("pull", team, "--db", mine)
    assert all(name in done.stderr for name in names) and done.stderr.count("skipped") == 4
    assert "over the limit" in done.stderr and digest_of(mine) == digest_of(db)
    tunedb.compact(team)
    assert all((team / name).exists() for name in names)


def test_another_op_of_the_same_name_is_refused_and_skipped(db, team, mine, tmp_path):
    other = replace(GEMM, trait_defaults={"bias": True})
    fill(mine, [5], spec=other, target=H200)
    before = contents(team)
    with pytest.raises(tunedb.TunedbError, match="another op called gemm, whose bias is False"):
        tunedb.push(team, mine)
    with pytest.raises(tunedb.TunedbError, match="no object"):
        tunedb.pull(team, mine)
    assert contents(team) == before
    tunedb.push(tmp_path / "theirs", mine)
    shutil.copytree(tmp_path / "theirs/H200", team / "H200")
    expected = digest_of(db)
    [reason] = tunedb.pull(team, db).skipped.values()
    assert "another op called gemm" in reason and digest_of(db) == expected


def test_rows_that_no_reader_would_take_are_not_pushed(db, tmp_path):
    store(db, shape(16), {tiled(1): 5, tiled(2): {"failure": "error", "reason": "no " * 9000}})
    with pytest.raises(tunedb.TunedbError, match=r"not sent.*characters long"):
        tunedb.push(tmp_path / "team", db)
    assert not (tmp_path / "team").exists()


def test_a_wrong_place_is_an_error_and_an_empty_one_is_not(db, tmp_path, mine):
    fill(db, [1])
    assert "no store at" in cli("pull", tmp_path / "typo", "--db", mine, expect=1).stderr
    with pytest.raises(tunedb.TunedbError, match="not a store"):
        tunedb.pull(tmp_path, mine)
    with pytest.raises(tunedb.UsageError, match="tunedb merge"):
        tunedb.pull(db, mine)
    assert not mine.exists()
    (tmp_path / "empty").mkdir()
    assert tunedb.pull(tmp_path / "empty", mine).measurements == 0 and mine.exists()


def interrupt(monkeypatch, number, action):
    """Run `action` before that step on the folder. The list that is returned is empty until it has run."""
    steps, ran = itertools.count(), []

    def wrapped(method):
        def step(*arguments):
            if next(steps) == number:
                ran.append(True)
                action()
            return method(*arguments)

        return step

    for name in ("files", "read", "write"):
        monkeypatch.setattr(Folder, name, wrapped(getattr(Folder, name)))
    delete_one = wrapped(Folder.delete)
    monkeypatch.setattr(Folder, "delete", lambda place, names: [delete_one(place, [name]) for name in names])
    return ran


class Killed(BaseException):
    pass


@pytest.mark.parametrize("meanwhile", ["compaction", "kill"])
@pytest.mark.parametrize("command", ["pull", "push", "compact"])
def test_a_compaction_or_a_kill_before_any_step_loses_nothing(db, team, tmp_path, command, meanwhile):
    def kill():
        raise Killed

    if command == "push":
        fill(db, [2, 3], replace(fill(db, [2]), throttling="heat"))
    expected = digest_of(db)
    for number in itertools.count():
        copy, mine = shutil.copytree(team, tmp_path / str(number)), tmp_path / f"{number}.db"
        arguments = {"pull": [copy, mine], "push": [copy, db], "compact": [copy]}[command]
        with pytest.MonkeyPatch.context() as monkeypatch:
            ran = interrupt(monkeypatch, number, kill if meanwhile == "kill" else lambda c=copy: tunedb.compact(c))
            try:
                assert not getattr(tunedb, command)(*arguments).skipped
            except Killed:
                assert not mine.exists()
                if command == "push":
                    tunedb.push(copy, db)
        if not mine.exists():
            tunedb.pull(copy, mine, strict=True)
        assert digest_of(mine) == expected
        if not ran:
            break
    assert number > 3


def test_a_listing_that_a_compaction_cuts_through_is_taken_again(db, team, mine, monkeypatch):
    files, looks = Folder.files, itertools.count()

    def torn(place):
        if next(looks) != 1:
            return files(place)
        tunedb.compact(team)
        return {}  # it had passed the new object's name, and came too late for the old ones

    monkeypatch.setattr(Folder, "files", torn)
    tunedb.pull(team, mine)
    assert digest_of(mine) == digest_of(db)


def test_rows_that_are_deleted_during_a_pull_come_with_the_next(db, team):
    def delete_meanwhile(done, step):
        if step == "reading the store" and done >= 0.3:
            query(db, "DELETE FROM measurements WHERE time_us = (SELECT max(time_us) FROM measurements)")

    expected = digest_of(db)
    assert tunedb.pull(team, db, progress=delete_meanwhile).measurements == 0
    assert tunedb.pull(team, db).measurements == 1 and digest_of(db) == expected
