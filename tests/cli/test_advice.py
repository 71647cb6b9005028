"""What the product tells people to type works when it is typed."""

import ast
import re
import shlex
import shutil
import sys
import zipfile

import pytest
from counting import COUNTING
from helpers import TESTS, VENDOR, cli, cli_json, run, shape, store

from tunedb import UsageError
from tunedb.cli import app
from tunedb.core.records import Problem
from tunedb.formats.foreign import Hints
from tunedb.runtime.serving import how_to_tune
from tunedb.sharing.exporting import export
from tunedb.sharing.importing import import_files

ROOT = TESTS.parent
ODD = "a b;'$(c)"
COMMAND = f"(tunedb ({'|'.join(command.name for command in app.registered_commands)})|pip install)"


def sources():
    return [file for folder in ("tunedb", "kernels") for file in sorted((ROOT / folder).rglob("*.py"))]


def test_a_folder_is_quoted(tmp_path):
    program = f"{COUNTING}call('op', n=1)"
    said = cli("record", "--replay", ODD, "--", sys.executable, "-c", program, cwd=tmp_path).stderr
    assert shlex.split(said.partition("Run: ")[2]) == ["tunedb", "tune", "--replay", ODD]


def test_a_shape_is_quoted(tmp_path, db):
    rows = "".join(f"{4**n},{ODD},16,{1 + n % 2}\n{4**n},{ODD},32,{2 - n % 2}\n" for n in range(5))
    (tmp_path / "t.csv").write_text("M,mode,BLOCK_M,us\n" + rows)
    import_files([tmp_path / "t.csv"], db, Hints("H100", "mine", ["M"], ["mode"]))
    hints = [shlex.split(line) for line in cli("evaluate", "--db", db).stdout.splitlines() if "--shape" in line]
    assert {(flag, text.partition(",")[2]) for flag, text in hints} == {("--shape", f"mode={ODD}")}
    assert shlex.split(how_to_tune(Problem("mine", (("M", 1),), (("mode", ODD),))))[-1] == f"M=1,mode={ODD}"


def test_a_database_and_a_column_are_quoted(tmp_path, db, caplog):
    store(db, shape(16), {VENDOR: 1})
    (tmp_path / f"{ODD}.db-journal").write_text("hot")
    with pytest.raises(UsageError) as raised:
        export(tmp_path / f"{ODD}.db", db=db)
    assert shlex.split(str(raised.value).split("`")[1])[-1] == str(tmp_path / f"{ODD}.db")
    (tmp_path / "t.csv").write_text(f"M,BLOCK_M,a;b,{ODD}\n1,1,1,1\n")
    with pytest.raises(UsageError, match="--knobs 'a;b' "):
        import_files([tmp_path / "t.csv"], db, Hints("H100", "mine", ["M"], time=ODD))
    assert shlex.split(caplog.messages[0].partition("--time")[2]) == [f"{ODD}:ms"]


def test_a_locale_that_lacks_a_character_does_not_stop_a_command(db):
    store(db, shape(16), {VENDOR: 1})
    assert "time \\xb5s" in cli("list", "--db", db, env={"PYTHONIOENCODING": "ascii"}, cold=True).stdout


def test_every_value_in_a_printed_command_is_quoted():
    bare = []
    for file in sources():
        code = file.read_text()
        if not re.search(COMMAND, code):
            continue
        safe = {"kind", "flag", *re.findall(r"(\w+) = (?:shlex\.)?quote\(", code)}  # the first two are our own words
        for text in (node for node in ast.walk(ast.parse(code)) if isinstance(node, ast.JoinedStr)):
            before = ""
            for part in text.values:
                if isinstance(part, ast.Constant):
                    before += part.value
                elif re.search(rf"(^|`|: ){COMMAND} [^`.;:]*$", before):
                    value = ast.unparse(part.value)
                    if value not in safe and not re.match(r"(shlex\.)?(quote|join)\(", value):
                        bare.append(f"{file.name}: {ast.unparse(text)}")
    assert bare == []


def test_retune_is_advised_only_with_the_command_that_takes_it():
    advice = [line for file in sources() for line in file.read_text().splitlines() if " --retune" in line]
    assert advice
    assert [line for line in advice if "tunedb tune " not in line] == []


def test_no_install_hint_names_tunedb_on_an_index():
    """That name is not ours there."""
    others = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.py"), *ROOT.glob("tools/**/*.py")]
    hint = re.compile(r"""tunedb\[\w|(pip install|uv add) (-\S+ )*["']?tunedb\b(?! ?@)""")
    assert [file.name for file in (*sources(), *others) if hint.search(file.read_text())] == []


def test_the_manuals_recipe_ships_a_database_and_an_empty_entry_point_is_reported(tmp_path):
    pytest.importorskip("setuptools")
    [recipe] = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/shipping.md").read_text(), re.DOTALL)
    (tuned := tmp_path / "project/mine/tuned").mkdir(parents=True)
    (tmp_path / "project/pyproject.toml").write_text(f'[project]\nname = "mine"\nversion = "1"\n\n{recipe}')
    shutil.copy(ROOT / "examples/doubling.py", tuned.parent)
    store(tuned / "rows.db", shape(16), {VENDOR: 1})
    (tuned / "calls.jsonl").write_text('{"op": "doubled", "shape": {}}\n')
    run("-c", "from setuptools import build_meta; build_meta.build_wheel('..')", cwd=tmp_path / "project", cold=True)
    [wheel] = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site := tmp_path / "site")
    (site / "mine/tuned/._rows.db").write_bytes(b"\0\5\x16\7")

    def findings(**options):
        return [
            f
            for f in cli_json("doctor", env={"PYTHONPATH": site}, **options)
            if str(site) in f["detail"] or f["status"] == "error"
        ]

    [found] = findings()
    assert (found["status"], found["detail"].partition(",")[0]) == ("ok", str(site / "mine/tuned/rows.db"))
    (site / "mine/tuned/rows.db").unlink()
    [found] = findings(expect=1)
    assert "the entry point mine of tunedb.databases names mine.tuned" in found["detail"]
