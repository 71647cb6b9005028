"""What tuning bought: in the terminal, Markdown, JSON and a browser."""

import json
import os
import re
import shutil
import subprocess
from dataclasses import replace

import pytest
from helpers import GEMM, H100, VENDOR, cli, cli_json, new_run, shape, store, tiled

from tunedb.core.records import BackendSpec, Candidate, Measurement
from tunedb.core.shapes import problem_of
from tunedb.store.writer import Writer

pytestmark = pytest.mark.sqlite

HOSTILE = "</script><img src=x onerror=\"document.title='ran'\"><a href='//a'>|[b]*\x1b[2J"


@pytest.fixture
def tuned(db):
    store(db, shape(16), {VENDOR: 40, tiled(16): 10, tiled(32): 15, tiled(64): {"failure": "wrong"}})
    store(db, shape(64), {VENDOR: 50, tiled(16): 90, tiled(32): 60})
    store(db, shape(256), {VENDOR: {"time_us": 100, "launch_us": 200}, tiled(16): {"time_us": 100.5, "launch_us": 5}})
    with Writer(db) as writer:
        job = new_run()
        writer.add(problem_of(GEMM, shape(999)), H100, job, [Measurement(VENDOR, "s", job, "screen", failure="crash")])
    return db


def test_gains_losses_failures_and_the_workloads_estimate(tuned, tmp_path):
    lines = [(shape(m), count) for m, count in ((16, 2), ("9..11", 1), (64, 1), (5000, 7))]
    (tmp_path / "w").write_text("\n".join(json.dumps({"op": "gemm", "shape": s, "count": n}) for s, n in lines))
    report = cli_json("report", "--db", tuned, "--workload", tmp_path / "w")
    [section] = report["sections"]
    first, _, third, broken = section["problems"]
    assert (first["calls"], first["backends"], first["gain"]) == (5, {"tiled": 10, "vendor": 40}, 4)
    assert (third["backend"], broken["backend"], broken["failures"]) == ("tiled", None, {"crash": 1})
    gains = {"geomean": (4 / 1.005) ** (1 / 3), "mean": (5 + 1 / 1.005) / 3, "max": 4, "min": 1 / 1.005}
    assert section["over_default"] == section["over_vendor"] == pytest.approx(gains)
    assert (section["losses"], section["without_winner"], section["failures"]) == (1, 1, {"wrong": 1, "crash": 1})
    assert report["workload"] == {"H100 SXM": {"calls": 6, "time_us": 100, "default_us": 250, "gain": 2.5}}
    assert section["uncovered_calls"] == 7
    text = cli("report", "--db", tuned, "--workload", tmp_path / "w").stdout
    assert all(words in text for words in ("max 4.00x", "loss", "1 crash", "defaults: 2.50x"))


@pytest.fixture
def hostile(tuned):
    spec = replace(GEMM, name=HOSTILE, backends={HOSTILE: BackendSpec()}, traits={"dtype": []}, trait_defaults={})
    times = {VENDOR: 9, Candidate.of(HOSTILE, {HOSTILE: 1}): 2, Candidate.of(HOSTILE, {HOSTILE: HOSTILE}): 3}
    options = {"spec": spec, "target": replace(H100, gpu=HOSTILE), "run": replace(new_run(), label=HOSTILE)}
    store(tuned, shape(1, dtype=HOSTILE), times, **options)
    return tuned


def test_names_stay_text_in_the_terminal_and_in_markdown(hostile):
    assert "\x1b" not in cli("report", "--db", hostile).stdout
    markdown = cli("report", "--db", hostile, "--markdown").stdout
    assert not re.search(r"[<\x1b]|(?<!\\)[\[*]", markdown)
    for table in re.findall(r"(?:^\|.*\n)+", markdown, re.MULTILINE):
        assert len({len(re.findall(r"(?<!\\)\|", row)) for row in table.splitlines()}) == 1


def test_the_page_never_replaces_the_database(tuned):
    assert "one of this command's own inputs" in cli("report", "--db", tuned, "--html", tuned, expect=2).stderr


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_page_draws_its_charts_in_a_browser_and_runs_no_name(hostile, tmp_path):
    cli("report", "--db", hostile, "--html", page := tmp_path / "report.html")
    offline = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
    flags = ["--headless", "--disable-gpu", "--no-first-run", *offline, *["--no-sandbox"] * (os.geteuid() == 0)]
    command = ["chromium", *flags, f"--user-data-dir={tmp_path}/profile", "--virtual-time-budget=5000", "--dump-dom"]
    dom = subprocess.run([*command, page.as_uri()], capture_output=True, text=True, check=True, timeout=120).stdout
    shown = re.sub(r"<script.*?</script>", "", dom, flags=re.DOTALL)
    assert shown.count('class="plot-container plotly"') == 8
    assert shown.count('class="trace scatter') == 4
    assert "tiled: BLOCK</text>" in shown
    assert "<title>tunedb report</title>" in shown
    assert not re.search(r"<(img|a|link|iframe)\b", re.sub(r'"[^"]*"', "", shown))


def test_a_page_does_not_say_who_tuned(db, tmp_path):
    store(db, shape(16), {VENDOR: 40}, run=replace(new_run(), label="from /home/alice/sweeps"))
    cli("report", "--db", db, "--html", page := tmp_path / "report.html")
    assert "<td>from ~/sweeps</td>" in page.read_text()
