"""Processes that take turns."""

from concurrent.futures import ThreadPoolExecutor

from helpers import run

from tunedb.core.locks import exclusively

COUNTING = """
import sys, time
from pathlib import Path
from tunedb.core.locks import exclusively

file = Path(sys.argv[1])
for _ in range(10):
    with exclusively(file):
        count = int(file.read_text())
        time.sleep(0.005)
        file.write_text(str(count + 1))
"""


def test_no_process_loses_its_update_and_no_lock_file_is_left(tmp_path):
    file = tmp_path / "counted" / "count"
    with exclusively(file):
        file.write_text("0")
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda _: run("-c", COUNTING, file, cold=True), range(4)))
    assert file.read_text() == "40"
    assert [*file.parent.iterdir()] == [file]


def test_its_holder_may_take_it_again_as_when_a_kernels_reference_is_tuned_too(tmp_path):
    with exclusively(tmp_path / "tuned.db"):
        with exclusively(tmp_path / "tuned.db"):
            pass
        assert (tmp_path / "tuned.db-lock").exists()
