"""The manual's examples run, and its links lead somewhere."""

import json
import re
import shlex
import sys
from itertools import takewhile

import pytest
import torch
from helpers import TESTS, cli, query, run

from tunedb.core import registry
from tunedb.workloads import workload

ROOT = TESTS.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def commands(page):
    return [
        shlex.split(line, comments=True)[1:]
        for block in blocks(page, "sh")
        for line in block.splitlines()
        if line.startswith("tunedb ")
    ]


def test_the_serving_examples_run():
    program = blocks("docs/serving.md", "python") + blocks("docs/warmup.md", "python")
    assert "triton_split_k" in run("-c", "\n".join(program)).stdout
    for words in commands("docs/serving.md") + commands("docs/prediction.md") + commands("docs/pins.md"):
        assert cli(*words).stdout


def test_the_example_workload_is_read():
    text, chain = blocks("docs/workloads.md", "json")
    lines = workload.read(map(json.loads, text.splitlines()))
    assert len(workload.to_tune(workload.entry_of(line, registry.spec) for line in lines)) == 41
    [calls] = workload.chains_of(workload.of_ops([json.loads(chain)]), registry.spec)
    assert [call.op for call in calls] == ["rms_norm", "linear"]


def names_after(page, **given):
    try:
        exec("\n".join(blocks(page, "python")), given)
    finally:
        torch.set_default_device(None)  # which an example may have set
    return given


@pytest.mark.parametrize(("page", "shape"), [("ops", (16, 256)), ("attention", (2, 8, 64)), ("rows", (16, 4096))])
def test_the_built_in_ops_examples_run(page, shape):
    assert names_after(f"docs/{page}.md")["y"].shape == shape


def test_the_readmes_calls_run():
    x, w = torch.ones(2, 128), torch.ones(16, 128)
    y = names_after("README.md", x=x, w=w, bias=torch.zeros(16))["y"]
    torch.testing.assert_close(y, x @ w.T, rtol=1.01 / 15, atol=0)  # half of one of int4's steps


def test_the_models_examples_run(smol, capsys):
    assert names_after("docs/models.md")["model"].name_or_path == smol
    assert "30 x model.layers.*.mlp: gated_linear" in capsys.readouterr().out
    [words] = commands("docs/models.md")
    assert "to time" in cli(*words, "--max-batch", 1, "--dry-run").stdout


def test_the_quantised_examples_run(smol, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = names_after("docs/quantised.md")
    assert names["model"].model.layers[29].mlp.up_proj.weight.scheme == "int8"
    assert names["y"].shape == (5, 64)


def test_the_example_op_is_tuned_and_served():
    [words] = commands("docs/declaring.md")
    cli(*words, cwd=ROOT)
    program = """if True:
        import torch, doubling
        x = torch.randn(1000, 100, device="cuda" if torch.cuda.is_available() else "cpu").t()
        assert torch.equal(torch.ops.mine.doubled(x), 2 * x)
    """
    run("-c", program, cwd=ROOT / "examples", env={"TUNEDB_ON_MISS": "error"})


def test_the_sharing_and_importing_examples_run(tmp_path):
    (tmp_path / "sweep.csv").write_text("M,N,K,BLOCK_M,us\n16,4096,4096,16,9\n")
    (tmp_path / "configs").mkdir()
    (tmp_path / "configs/E=8,N=64,device_name=NVIDIA_H200.json").write_text('{"1": {"BLOCK_SIZE_M": 16}}')
    for words in commands("docs/sharing.md") + commands("docs/reviewing.md") + commands("docs/importing.md"):
        done = cli(*words, cwd=tmp_path)
        assert done.stdout or "Wrote" in done.stderr


def test_the_example_queries_find_rows_in_the_seed():
    assert all(query(ROOT / "seeds/h100-sxm.db", sql) for sql in blocks("docs/database.md", "sql"))


def test_the_tutorial_runs_and_prints_what_it_shows(tmp_path):
    (tmp_path / "serve.py").write_text(*blocks("docs/tutorial.md", "python"))
    shown = [block.splitlines() for block in blocks("docs/tutorial.md", "console")]
    for command, *output in shown:
        words = shlex.split(command.removeprefix("$ "))
        env = dict(word.split("=") for word in takewhile(lambda word: "=" in word, words))
        program, *rest = (sys.executable if word == "python" else word for word in words[len(env) :])
        done = (cli if program == "tunedb" else run)(*rest, cwd=tmp_path, env=env | {"CUDA_VISIBLE_DEVICES": ""})
        for line in output:  # times and winners vary, but not how a line begins
            assert (line if line.startswith("{") else line.split()[0]) in done.stdout + done.stderr
    assert blocks("docs/tutorial.md", "json")[0] in (tmp_path / "workload.jsonl").read_text()


def test_the_reference_pages_are_those_of_the_source():
    program = "from tools.reference import pages; print(*(p for p, text in pages().items() if p.read_text() != text))"
    assert run("-c", program, cwd=ROOT).stdout.split() == [], "run `python -m tools.reference`"


def test_the_index_links_to_every_page():
    linked = re.findall(r"\]\((\w+\.md)", (ROOT / "docs/index.md").read_text())
    assert {*linked, "index.md"} == {page.name for page in (ROOT / "docs").glob("*.md")}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for file, heading in re.findall(r"\]\(([^)#*]*)#?([^)*]*)\)", page.read_text()):
        text = (page.parent / file if file else page).read_text(errors="replace")
        assert not heading or heading in [
            re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in re.findall(r"^#+ (.*)", text, re.MULTILINE)
        ]
