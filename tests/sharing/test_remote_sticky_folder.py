"""A store in a folder such as /tmp, where nobody may replace or delete another user's file."""

import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
from store_helpers import fill, objects

import tunedb
from tunedb.sharing.exporting import digest_of
from tunedb.sharing.remote import manifest

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as a second user")

NOBODY = 65534


@contextmanager
def as_another_user():
    os.setresuid(NOBODY, NOBODY, 0)
    try:
        yield
    finally:
        os.setresuid(0, 0, 0)


@pytest.fixture
def team(monkeypatch):
    """With one object of root's. No other user may enter pytest's own folders."""
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        monkeypatch.setattr(tempfile, "tempdir", name)
        team = Path(name, "team")
        team.mkdir()
        team.chmod(0o1777)
        team.parent.chmod(0o777)
        fill(team.parent / "a.db", [1])
        tunedb.push(team, team.parent / "a.db")
        tunedb.compact(team)
        yield team


def listed(team):
    return {team / name for name in manifest.decoded((team / manifest.NAME).read_bytes())}


def test_a_second_user_renews_the_manifest_and_compacts_only_their_own(team):
    [first], db = objects(team), team.parent / "a.db"
    for size in (2, 3):
        fill(db, [size])
        with as_another_user():
            tunedb.push(team, db)
        assert listed(team) == {*objects(team)}
    with as_another_user():
        done = tunedb.compact(team)
        assert (done.replaced, done.written, [*done.skipped]) == (2, 1, [str(first.relative_to(team))])
        assert tunedb.compact(team).written == 0
    assert listed(team) == {*objects(team)} and len(objects(team)) == 2
    tunedb.pull(team, team.parent / "b.db", strict=True)
    assert digest_of(team.parent / "b.db") == digest_of(db)


def test_a_push_that_cannot_renew_the_manifest_fails(team):
    (team / manifest.NAME).chmod(0o644)
    fill(team.parent / "a.db", [2])
    with as_another_user(), pytest.raises(tunedb.TunedbError, match=r"cannot write .*tunedb.manifest.*over HTTP"):
        tunedb.push(team, team.parent / "a.db")
