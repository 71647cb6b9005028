"""The how-to page for a team runs as it is written, on the CPU."""

import re
import shlex
from itertools import takewhile

from helpers import TESTS, cli, run

PAGE = (TESTS.parent / "docs/team.md").read_text()
NAME = r"\b[0-9a-f]{32,64}\b"  # a uid or a digest, which the reader copies from the output of an earlier step


def test_the_team_page_runs_and_prints_what_it_shows(tmp_path):
    (tmp_path / "serve.py").write_text(*re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL))
    steps = "".join(re.findall(r"```console\n(.*?)```", PAGE, re.DOTALL)).split("$ ")[1:]
    real = {}
    for step in steps:
        command, *shown = step.splitlines()
        words = shlex.split(re.sub(NAME, lambda found: real[found[0]], command))
        env = dict(word.split("=") for word in takewhile(lambda word: "=" in word, words))
        program, *rest = words[len(env) :]
        if program == "mkdir":
            (tmp_path / rest[0]).mkdir()
            continue
        done = {"tunedb": cli, "python": run}[program](*rest, cwd=tmp_path, env=env | {"CUDA_VISIBLE_DEVICES": ""})
        printed = done.stdout.replace(f"{tmp_path}/", "")
        names = re.findall(NAME, "\n".join(shown))
        if names:
            real.update(zip(names, re.findall(NAME, printed), strict=True))
        for line in shown:
            if line.startswith(("{", "Problems", "Compacted", "##", "| change")):
                assert line in printed
            elif not line.startswith(("uid", "| added")) and not re.match(NAME, line):  # counts and sizes vary
                assert re.search(r"[\w.,]+".join(map(re.escape, re.split(rf"{NAME}|\b\d[\d.,]*", line))), printed)
    assert len(real) == 2
