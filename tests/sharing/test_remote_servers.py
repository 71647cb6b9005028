"""Stores behind a server on the loopback address: stand-ins for HTTP, the Hub and GCS, and a real MinIO."""

import base64
import shutil
import socket
import sys
import traceback
from importlib.util import find_spec

import pytest
from fsspec.implementations.memory import MemoryFileSystem
from helpers import TESTS, cli, cli_json, run
from stand_in_servers import CloudStorage, Files, Hub, serving
from store_helpers import H200, OTHER, contents, fill, objects

import tunedb
from tunedb.core.urls import shown
from tunedb.sharing.exporting import digest_of
from tunedb.sharing.remote import manifest, store
from tunedb.sharing.remote.folder import Folder

SECRET = "made-up-secret"


@pytest.fixture(autouse=True)
def private(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def team(db, tmp_path):
    fill(db, [1, 2])
    tunedb.push(tmp_path / "team", db)
    return tmp_path / "team"


@pytest.fixture
def mine(tmp_path):
    return tmp_path / "mine.db"


@pytest.mark.parametrize("ranges", [True, False])
def test_a_web_server_that_cannot_list_serves_a_store(db, team, mine, ranges):
    fill(db, range(3, 40), configs=100)
    tunedb.push(team, db)
    with serving(Files, team.parent, ranges=ranges) as server:
        tunedb.pull(f"{server.url}/team/", mine)
        server.requests.clear()
        assert tunedb.pull(f"{server.url}/team", mine).objects == 0
        assert {*server.requests} == {"/team/tunedb.manifest"}
        fill(db, [500], spec=OTHER)
        tunedb.push(team, db)
        tunedb.compact(team)
        server.sent = 0
        assert tunedb.pull(f"{server.url}/team", mine).measurements == 4
        assert not ranges or server.sent < objects(team)[0].stat().st_size / 2
        with pytest.raises(tunedb.UsageError, match="can only be read"):
            tunedb.push(f"{server.url}/team", db)
        with pytest.raises(tunedb.TunedbError, match="no store at"):
            tunedb.pull(f"{server.url}/typo", mine)
    assert digest_of(mine) == digest_of(db)


def test_a_web_server_that_is_busy_at_first_is_asked_again(db, team, mine):
    class Busy(Files):
        def get(self, path):
            return self.answer(503) if len(self.server.requests) == 3 else super().get(path)

    with serving(Busy, team) as server:
        tunedb.pull(server.url, mine, strict=True)
    assert digest_of(mine) == digest_of(db)


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("gives_length", [True, False])
@pytest.mark.parametrize("victim", ["H200", manifest.NAME])
def test_a_connection_that_drops_fails_the_pull_and_blames_no_object(db, team, mine, victim, gives_length, ranges):
    class Dropping(Files):
        def answer(self, status, body=b"", **headers):
            if victim not in self.path:
                return super().answer(status, body, **headers)
            self.send_response(status)
            if gives_length:
                self.send_header("Content-Length", len(body))
            self.end_headers()
            return self.wfile.write(body[: len(body) // 2])

    fill(db, [1], target=H200)
    tunedb.push(team, db)
    with serving(Dropping, team, ranges=ranges) as server, pytest.raises(tunedb.TunedbError) as caught:
        tunedb.pull(server.url, mine)
    assert "Delete" not in str(caught.value) and not mine.exists()


def test_an_object_that_is_itself_cut_short_is_skipped_over_http(db, team, mine):
    fill(db, [1], target=H200)
    tunedb.push(team, db)
    cut = objects(team)[1]
    cut.write_bytes(cut.read_bytes()[:-50])
    with serving(Files, team) as server:
        done = tunedb.pull(server.url, mine)
    assert done.measurements == 8 and "is damaged" in done.skipped[f"H200/{cut.name}"]


def test_a_read_from_a_bucket_that_ends_early_fails_the_pull(db, mine, tmp_path, monkeypatch):
    url, whole = f"memory://{tmp_path.name}", MemoryFileSystem.cat_file
    fill(db, [1])
    tunedb.push(url, db)
    monkeypatch.setattr(MemoryFileSystem, "cat_file", lambda *given, **options: whole(*given, **options)[:-9])
    with pytest.raises(tunedb.TunedbError, match="broke off"):
        tunedb.pull(url, mine)
    assert not mine.exists()


def test_a_bucket_that_allows_no_deletion_does_not_grow_by_a_compaction(db, tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError

    url = f"memory://{tmp_path.name}"
    for size in (1, 2):
        fill(db, [size])
        tunedb.push(url, db)
    monkeypatch.setattr(MemoryFileSystem, "rm_file", refuse)
    with pytest.raises(tunedb.TunedbError, match="cannot delete from"):
        tunedb.compact(url)
    assert len(store.Store(url, writing=False).look()) == 2


def test_a_writer_that_is_overtaken_leaves_a_true_manifest(db, team, mine, monkeypatch):
    write, waiting = Folder.write, [True]

    def slow(place, name, content):
        if name == manifest.NAME and waiting:
            waiting.clear()
            fill(db, [1], target=H200)
            tunedb.push(team, db)
        write(place, name, content)

    monkeypatch.setattr(Folder, "write", slow)
    fill(db, [500])
    tunedb.push(team, db)
    with serving(Files, team) as server:
        tunedb.pull(server.url, mine)
    assert digest_of(mine) == digest_of(db)


def test_a_stale_or_damaged_manifest_is_named_and_any_push_mends_it(db, team, mine, monkeypatch):
    monkeypatch.setattr(store, "MISSES", 2)
    missing = f"H200/{'a' * 64}.jsonl.gz"
    listed = manifest.decoded((team / manifest.NAME).read_bytes())
    with serving(Files, team) as server:
        (team / manifest.NAME).write_bytes(manifest.encoded(listed | {missing: 9, "../secret": 9}))
        assert "is not there" in tunedb.pull(server.url, mine).skipped[missing]
        assert not any("secret" in request for request in server.requests)
        (team / manifest.NAME).write_text("<html>")
        with pytest.raises(tunedb.TunedbError, match=r"manifest.*is damaged"):
            tunedb.pull(server.url, mine)
        tunedb.push(team, db)
        assert not tunedb.pull(server.url, mine).skipped


@pytest.mark.parametrize("form", ["http://me:{}@{}/team", "http://{1}/team?sig={0}"])
def test_credentials_in_a_url_are_used_and_never_told(db, team, mine, tmp_path, caplog, form):
    def admits(request):
        basic = "Basic " + base64.b64encode(f"me:{SECRET}".encode()).decode()
        return request.path.endswith(f"?sig={SECRET}") or request.headers["Authorization"] == basic

    (team / "H100-SXM" / f"{'a' * 64}.jsonl.gz").write_text("damaged")
    tunedb.push(team, db)
    with serving(Files, team.parent, admits=admits) as server, socket.socket() as closed:
        address = server.url.removeprefix("http://")
        done = cli("pull", form.format(SECRET, address), "--db", mine, "--json")
        assert "skipped" in done.stderr and SECRET not in done.stdout + done.stderr
        closed.bind(("127.0.0.1", 0))
        wrong = {(f"{SECRET}2", address): "HTTP 403", (SECRET, f"127.0.0.1:{closed.getsockname()[1]}"): "refused"}
        for parts, reason in wrong.items():
            with pytest.raises(tunedb.TunedbError, match=reason) as caught:
                tunedb.pull(form.format(*parts), mine)
            assert SECRET not in "".join(traceback.format_exception(caught.value)) + caplog.text
    assert digest_of(mine) == digest_of(db)
    assert not any(SECRET.encode() in content for content in contents(tmp_path).values())


@pytest.mark.parametrize(
    ("url", "told"),
    [
        ("https://me:pw@host:8/a?sig=pw#pw", "https://host:8/a"),
        ("https://pw@host/a", "https://host/a"),
        ("s3://key:p/w@pw@bucket/a", "s3://bucket/a"),
        ("https://me:pw?pw@host/a", "https://..."),
        ("https://host/a?user=me@host&sig=pw", "https://host/a"),
        ("hf://datasets/team/rows@main/a", "hf://datasets/team/rows@main/a"),
        ("https:/me:pw@host/a", "https://host/a"),
        ("a/b?c", "a/b?c"),
    ],
)
def test_a_url_is_told_without_its_credentials(url, told):
    assert shown(url) == told


@pytest.mark.parametrize(
    "words", ["import URL", "merge out.db URL", "merge URL in.db", "list --db URL", "tune --db URL", "digest URL"]
)
def test_a_url_where_a_file_belongs_says_what_to_use(words, tmp_path):
    done = cli(
        *words.replace("URL", f"https://me:{SECRET}@127.0.0.1/a.db?sig={SECRET}").split(), expect=2, cwd=tmp_path
    )
    assert "tunedb pull URL --db FILE" in done.stderr and SECRET not in done.stderr
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("words", ["pull a URL", "URL", "pull a --digest=URL", "diff a b --threshold URL"])
def test_a_url_in_the_wrong_place_is_quoted_without_its_credentials(words, tmp_path):
    url = f"http://me:a {SECRET}\\@127.0.0.1:1/x?sig={SECRET}"
    done = cli(*(word.replace("URL", url) for word in words.split()), expect=2, cwd=tmp_path)
    assert SECRET not in done.stdout + done.stderr


def test_a_url_is_no_layer(monkeypatch):
    with pytest.raises(tunedb.UsageError, match="tunedb pull"):
        tunedb.Database("s3://bucket/team")
    monkeypatch.setenv("TUNEDB_DB", f"a.db:https://me:{SECRET}@127.0.0.1/team")
    with pytest.raises(tunedb.UsageError, match=r"^https://127.0.0.1/team is a URL"):
        tunedb.Database()


@pytest.mark.parametrize(("scheme", "package"), [("s3", "s3fs"), ("gs", "gcsfs"), ("hf", "huggingface_hub")])
def test_a_missing_back_end_names_its_package(scheme, package, mine):
    program = f"import sys; sys.modules[{package!r}] = None; from tunedb.cli import main; main()"
    assert f"pip install {package}" in run("-c", program, "pull", f"{scheme}://a/b", "--db", mine, expect=1).stderr


def test_a_url_that_is_not_understood_is_refused(mine, monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    with pytest.raises(tunedb.UsageError, match=r"^give s3://bucket/a with no user"):
        tunedb.pull(f"s3://key:{SECRET}@bucket/a", mine)
    with pytest.raises(tunedb.UsageError, match="no kind of store"):
        tunedb.pull("s4://bucket/a", mine)


def test_any_other_file_system_of_fsspec_holds_a_store(db, mine, tmp_path):
    url = f"memory://{tmp_path.name}"
    for size in (1, 2):
        fill(db, [size])
        tunedb.push(url, db)
    assert tunedb.compact(url).replaced == 2
    tunedb.pull(url, mine, strict=True)
    assert digest_of(mine) == digest_of(db)


def go_round(url, db, mine, env):
    """Two pushes, a pull, a third push and a compaction, and a pull of what is new."""
    program = """if True:
        import sys, tunedb, pathlib, store_helpers
        url, db, mine = sys.argv[1], pathlib.Path(sys.argv[2]), sys.argv[3]
        for sizes in (range(1, 200), [300]):
            store_helpers.fill(db, sizes, configs=20)
            assert tunedb.push(url, db).objects == 1
        whole = tunedb.pull(url, mine).bytes
        store_helpers.fill(db, [400])
        assert tunedb.push(url, db).measurements == 4
        assert tunedb.compact(url).replaced == 3
        done = tunedb.pull(url, mine, strict=True)
        assert done.measurements == 4 and done.bytes < whole / 2
        assert tunedb.push(url, mine).objects == tunedb.pull(url, mine).bytes == 0
    """
    run("-c", program, url, db, mine, env=env)
    assert digest_of(mine) == digest_of(db)


def test_the_hub_holds_a_store(db, mine, tmp_path):
    pytest.importorskip("huggingface_hub")
    (tmp_path / "hub").mkdir()
    (tmp_path / "hub/.gitattributes").touch()

    def admits(request):
        return request.headers["Authorization"] == f"Bearer {SECRET}"

    with serving(Hub, tmp_path / "hub", conflicts=2, admits=admits) as server:
        env = {"HF_ENDPOINT": server.url, "HF_TOKEN": SECRET, "HF_HOME": tmp_path / "hf", "HF_HUB_OFFLINE": 0}
        env |= {"HF_HUB_DISABLE_TELEMETRY": 1, "HF_HUB_DISABLE_XET": 1}
        go_round("hf://datasets/team/rows/store", db, mine, env)
        assert server.commits == 3 * 2 + 3  # each with its manifest; a compaction deletes in one
        done = cli("push", "hf://datasets/team/rows", "--db", db, env=env | {"HF_TOKEN": f"{SECRET}2"}, expect=1)
        assert "HTTP 403" in done.stderr and SECRET not in done.stderr
    assert not any(SECRET.encode() in content for content in contents(tmp_path).values())


@pytest.mark.release
@pytest.mark.skipif(not find_spec("gcsfs"), reason="needs gcsfs, as in `make release-check`")
def test_gcs_holds_a_store(db, mine, tmp_path):
    (tmp_path / "bucket").mkdir()
    with serving(CloudStorage, tmp_path / "bucket") as server:
        # With these it asks no metadata address for credentials or for its telemetry, and opens no gRPC channel.
        env = {"STORAGE_EMULATOR_HOST": server.url, "FSSPEC_GCS_TOKEN": "anon", "NO_GCE_CHECK": "true"}
        env |= {"GCSFS_NO_TELEMETRY": 1, "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false"}
        go_round("gs://team/rows", db, mine, env)


@pytest.fixture
def needs_minio(monkeypatch):
    pytest.importorskip("s3fs")
    if not shutil.which("minio"):
        pytest.skip("needs `minio` on PATH, as in `make release-check`")
    monkeypatch.syspath_prepend(TESTS.parent)


@pytest.mark.release
def test_minio_holds_a_store(needs_minio, db, mine, tmp_path):
    from tools.loopback import PASSWORD, USER, minio

    with minio(tmp_path / "minio") as env:
        go_round("s3://team/rows", db, mine, env)
        assert cli_json("pull", "s3://team/rows/", "--gpu", "H100", "--db", tmp_path / "b.db", env=env)["objects"] == 1
        assert "no store at" in cli("pull", "s3://team/typo", "--db", mine, env=env, expect=1).stderr
        assert "NoSuchBucket" in cli("push", "s3://typo/rows", "--db", db, env=env, expect=1).stderr
        done = cli("push", "s3://team/rows", "--db", db, env=env | {"AWS_SECRET_ACCESS_KEY": SECRET}, expect=1)
        assert "SignatureDoesNotMatch" in done.stderr and USER not in done.stderr and SECRET not in done.stderr
    assert not any(PASSWORD.encode() in content for content in contents(tmp_path / "cache").values())


@pytest.mark.release
def test_many_writers_and_readers_on_minio_survive_kills(needs_minio):
    assert "every digest equal" in run("-m", "tools.store_faults", "--minio", cwd=TESTS.parent, cold=True).stdout


@pytest.mark.release
def test_many_writers_and_readers_on_a_folder_survive_kills():
    assert "every digest equal" in run("-m", "tools.store_faults", cwd=TESTS.parent, cold=True).stdout
