"""The benchmarks' tables are recorded and merged, and their page says what the data says."""

import re
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from helpers import TESTS, run

sys.path.append(str(TESTS.parent))

from tools.benchmarks import sweeps, vllm_plugin
from tools.benchmarks.results import print_table
from tools.figures import data, page, recording

SECTIONS = {"vllm": vllm_plugin.plugin, "vllm-start": vllm_plugin.start_up, "sweeps": sweeps.sweeps}


def table(*rows, columns=("model", "speed"), text_columns=1, machine="H100 SXM", commit="aaa"):
    return data.Table(f"{data.COMMAND} vllm", machine, "torch 2.11.0", commit, [*columns], text_columns, [*rows])


@pytest.fixture
def recorded(tmp_path, monkeypatch):
    monkeypatch.setenv(recording.FILE, str(path := tmp_path / "new/recording.jsonl"))
    monkeypatch.setenv(recording.COMMIT, "abc1234")
    return path


def test_the_page_and_its_charts_are_those_of_the_data():
    files = page.files_of(page.Layout(data.read()))
    stale = [path.name for path, text in files.items() if path.read_text(encoding="utf-8") != text]
    assert not stale, "edit tools/figures/page.md.jinja, and run `python -m tools.figures`"
    assert {*page.PAGE.parent.glob("benchmarks*.svg")} == files.keys() - {page.PAGE}
    assert len(files[page.PAGE].splitlines()) < 250


def test_the_page_shows_every_section_that_has_figures_with_a_commit_and_names_the_others():
    layout = page.Layout(tables := data.read())
    page.files_of(layout)
    assert layout.shown == {(table.section, table.machine) for table in tables}
    assert all(re.fullmatch("[0-9a-f]{7}", table.commit) for table in tables)
    assert layout.asked == {*re.findall(r'^    "([\w-]+)": ', (TESTS.parent / "tools/benchmark.py").read_text(), re.M)}


def test_a_part_of_a_section_is_recorded_at_once_under_that_section(recorded):
    vllm_plugin._print("Llama", {"a token": 1.0}, {"a token": 1.25})
    [found] = recording.tables_in(recorded, SECTIONS)
    assert (found.command, found.commit) == ("python -m tools.benchmark vllm", "abc1234")
    assert (found.machine, found.software) == recording.machine()
    assert found.rows == [["Llama", "a token", "1.250", "1.000", "1.25x"]]


def test_a_table_of_no_section_is_taken_only_under_a_name(recorded, capsys):
    print_table(["variant", "speed"], [["trial", "9.00x"]], 1)
    assert [*recording.tables_in(recorded, SECTIONS)] == []
    assert "no section printed it" in capsys.readouterr().err
    assert [found.section for found in recording.tables_in(recorded, SECTIONS, "sweeps")] == ["sweeps"]


def test_many_writers_and_a_line_that_was_cut_short_lose_no_other_table(recorded, capsys):
    recorded.parent.mkdir()
    recorded.write_text('{"callers": ["tools.bench')
    with ThreadPoolExecutor(4) as threads:
        [*threads.map(lambda n: recording.append(recorded, ["n", "text"], [[n, "x" * 20_000]], 1), range(8))]
    assert sorted(found.rows[0][0] for found in recording.tables_in(recorded, SECTIONS, "vllm")) == [*"01234567"]
    assert "cut short" in capsys.readouterr().err


def test_a_newer_row_replaces_only_the_same_case_on_the_same_machine(tmp_path):
    columns = "model", "winner", "speed"
    old = table(["a", "cublas", "1.00x"], ["b", "cublas", "1.10x"], columns=columns, text_columns=2)
    elsewhere, new = replace(old, machine="H200"), replace(old, commit="bbb", rows=[["a", "triton", "0.90x"]])
    data.merge([old, elsewhere], path := tmp_path / "data.jsonl")
    for _ in range(2):
        data.merge([new], path)
        assert data.read(path) == [replace(old, rows=old.rows[1:]), new, elsewhere]


def cells(layout, *arguments, **named):
    return [line.strip("| ").split(" | ") for line in layout.speeds(*arguments, **named).splitlines()[2:]]


def test_a_summary_has_its_losses_and_the_commit_of_each_part():
    parts = table(["a", "4.00x"], ["b", ""]), table(["c", "0.25x"], commit="bbb"), table(["a", "2.00x"], machine="H200")
    layout = page.Layout(parts)
    assert cells(layout, layout.line("all", "stock", layout.take("vllm", "speed"))) == [
        ["all", "stock", "2", "1.00x", "**0.25x**", "4.00x", "`vllm`, H100 SXM, aaa bbb"],
        ["all", "stock", "1", "2.00x", "", "", "`vllm`, H200, aaa"],
    ]


def test_geomeans_of_times_are_weighed_by_their_cases_and_keep_their_worst():
    columns = "sweep", "problems", "regret", "p95", "worst regret"
    layout = page.Layout([table(["a", "3", "1.0", "1.0", "1.0"], ["b", "1", "16", "20", "25"], columns=columns)])
    figures = layout.take("vllm", "regret", is_geomean=True, cases="problems")
    [line] = cells(layout, layout.line("all", "the best", figures, times=True))
    assert line[2:6] == ["4", "**0.50x**", "**0.04x**", ""]


def test_a_chart_has_a_dot_for_each_case_with_a_loss_as_far_from_1_as_an_equal_gain():
    layout = page.Layout([table(["a", "0.50x"], ["b", "1.00x"], ["c", "2.00x"])])
    layout.speeds(layout.line("<all>", "a & b", layout.take("vllm", "speed")), chart="test")
    chart = ElementTree.fromstring(layout.charts["benchmarks-test.svg"])
    loss, tie, gain = (float(dot.get("cx")) for dot in chart.findall(".//{*}circle"))
    assert tie - loss == pytest.approx(gain - tie, abs=0.2) and gain > tie
    assert "<all> / a & b" in "".join(chart.itertext())


@pytest.mark.release
def test_the_replayed_figures_are_those_that_todays_seeds_give(recorded):
    from tools.benchmark import SECTIONS

    replayed = recording.REPLAYED
    run("-m", "tools.benchmark", *replayed, cwd=TESTS.parent, env={recording.FILE: str(recorded)})
    fresh, stored = (
        sorted(row for table in tables if table.section in replayed for row in table.rows)
        for tables in (recording.tables_in(recorded, SECTIONS), data.read())
    )
    assert fresh == stored, f"run `{data.COMMAND} {' '.join(replayed)}`"
