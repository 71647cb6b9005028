"""Which of several imports serves, and the tables that could be read in two ways."""

import json

import pytest
from helpers import query

from tunedb import UsageError
from tunedb.formats.foreign import Hints
from tunedb.lookup.catalog import Catalog
from tunedb.report.results import listing
from tunedb.sharing.exporting import digest_of, export
from tunedb.sharing.importing import import_files, merge
from tunedb.sharing.pruning import prune

pytestmark = pytest.mark.sqlite

HEADER = "M,BLOCK_M,us\n"
ENGINE_FILE = "E=8,N=64,device_name=NVIDIA_H200.json"


@pytest.fixture
def load(tmp_path, db):
    """Imports these files by one command, and gives each M's winning tile and time."""

    def load(files, **hints):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        import_files([tmp_path / name for name in files], db, Hints(op="g", sizes=["M"], gpu="H100", **hints))
        return winners(db)

    return load


def winners(db):
    with Catalog(db) as catalog:
        return {row.shape["M"]: (*row.config.values(), row.time_us) for row in listing(catalog)}


def test_the_files_of_one_command_compete_on_their_times_in_any_order(load, db):
    files = {
        "a.csv": HEADER + "1,16,5\n2,16,1\n2,64,4\n3,16,1\n4,16,7\n",
        "b.csv": HEADER + "1,32,50\n2,16,9\n3,16,OOM\n3,32,8\n",
    }
    right = {1: (16, 5), 2: (64, 4), 3: (32, 8), 4: (16, 7)}
    assert load(files) == right
    before = digest_of(db)
    assert load(dict(reversed(files.items()))) == right
    assert digest_of(db) == before
    assert load({"b.csv": files["b.csv"]})[1] == (32, 50)
    assert load(files) == right


@pytest.mark.parametrize("is_pruned", [False, True])
def test_the_latest_import_serves_also_after_a_merge_in_any_order(load, db, tmp_path, is_pruned):
    right, wrong = {"a.csv": HEADER + "1,16,5\n2,16,6\n"}, {"b.csv": HEADER + "1,32,9\n"}
    load(right)
    assert load(wrong)[1] == (32, 9)
    merge(earlier := tmp_path / "earlier.db", [db])
    if is_pruned:
        prune(db, (), stale=False, losing=False, dry_run=False)
    assert load(right) == {1: (16, 5), 2: (16, 6)}
    before = query(db, "SELECT * FROM timings")
    load(right)
    assert query(db, "SELECT * FROM timings") == before
    merge(one := tmp_path / "one.db", [db, earlier])
    merge(other := tmp_path / "other.db", [earlier, db, earlier])
    assert digest_of(one) == digest_of(other)
    assert winners(one)[1] == (16, 5)


def test_a_wrong_unit_is_undone(load):
    units = ["us", "ms", "us", "ms", "us"]
    assert [load({"a.csv": HEADER + "1,16,5\n"}, time=f"us:{unit}")[1][1] for unit in units] == [5, 5000, 5, 5000, 5]


def test_an_engines_file_is_restored_whole_and_two_of_one_name_are_refused(load, db, tmp_path):
    bodies = {"new": {"1": {"B": 32}, "16": {"B": 32}}, "old": {"8": {"B": 16}}}
    new, old = ({f"{age}/{ENGINE_FILE}": json.dumps(body)} for age, body in bodies.items())
    with pytest.raises(UsageError, match=r"new/E=8.* and .*old/E=8.* have one name"):
        load(new | old)
    assert not db.exists()
    for files in (new, old, new | {f"copy/{ENGINE_FILE}": json.dumps(bodies["new"], indent=1)}):
        load(files)
    [file] = export(tmp_path / "out", db=db, kind="vllm").files
    assert json.loads(file.read_text()) == bodies["new"]


def test_sglangs_folders_may_repeat_a_name_and_add_nothing_the_second_time(load, db, tmp_path):
    files = {f"triton_3_{minor}_0/{ENGINE_FILE}": json.dumps({"1": {"B": minor}}) for minor in (3, 4)}
    load(files)
    before = digest_of(db)
    load(files)
    assert digest_of(db) == before
    assert len(export(tmp_path / "out", db=db, kind="sglang").files) == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("M,us,gpu\n1,125,H100\n1,10,A100\n", "say what the column gpu is"),
        ("M,K,us\n1,128,12\n1,4096,100\n", "the column K is.* --sizes"),
        ("M;BLOCK_M;us\n1;16;1.234\n1;32;987\n", "1.234 is ambiguous"),
        ("M;BLOCK_M;us\n1;16;1.234\n1;32;2.500\n", "2.500 is ambiguous"),
        ("M;BLOCK_M;us\n1;16;1,234\n1;32;987\n", "1,234 is ambiguous"),
        ("M\tBLOCK_M\tus\n1\t16\t1.234\n1\t32\t987\n", "1.234 is ambiguous"),
        ("M;BLOCK_M;us\n1;1.024;5\n", "the knob 1.024 is ambiguous"),
        (HEADER + "1,16,0.00\n1,32,0.01\n", "line 2: the time 0.00 was rounded"),
        (HEADER + "# dtype=float16\n1,16,1\n# dtype=float32\n1,16,3\n", "line 5: .* dtype=float32"),
        (f"# gpu: H100\n{HEADER}1,16,1\n# gpu: A100\n{HEADER}1,32,3\n", "gpu=A100"),
        (HEADER + "# fp16,,\n1,16,1\n# BF16,,\n1,16,3\n", "dtype=bfloat16"),
    ],
)
def test_a_table_that_could_mean_two_things_is_refused(load, db, text, message):
    with pytest.raises(UsageError, match=message):
        load({"t.csv": text})
    assert not db.exists()


@pytest.mark.parametrize(
    ("text", "time", "warning"),
    [
        ("M;BLOCK_M;us\n1;16;1.2340\n1;32;987\n", 1.234, ""),
        ("M;BLOCK_M;us\n1;16;1.234\n1;32;12.5\n", 1.234, ""),
        ("M;BLOCK_M;us\n1;16;1,234\n1;32;2,500\n", 1.234, ""),
        (HEADER + "1,16,1.234\n1,32,987\n", 1.234, ""),
        (f"# gpu=H100\n# date: 1\n{HEADER}1,16,1\n# gpu=H100\n# date: 2\n{HEADER}1,16,3\n", 2, ""),
        (HEADER + "# BLOCK_M=16\n1,16,1\n#1,8,0.5\n# BLOCK_M=32\n1,32,3\n", 1, ""),
        (HEADER + "1,16,1\n# again\n1,16,3\n", 2, "the comment 'again'"),
        (HEADER + "1,16,1\n1,32,0\n", 1, "times of 0 count as failures"),
    ],
)
def test_a_table_that_means_one_thing_is_read(load, caplog, text, time, warning):
    assert load({"t.csv": text}) == {1: (16, time)}
    assert warning in caplog.text if warning else not caplog.text
