"""Write the manual's two reference pages from the source: `python -m tools.reference`."""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer

import tunedb
import tunedb_kernels
from tunedb.cli import app

DOCS = Path(__file__).parents[1] / "docs"
NOTE = "<!-- Written by `python -m tools.reference`. Edit the source, and run that again. -->"
ALIASES = {"Config": "A mapping from each knob's name to its value."}  # which can have no docstring
WIDTH = 100  # of a signature that stays on one line


def _prose(text: str) -> str:
    """A docstring's `name: meaning` lines become a list."""
    return re.sub(r"^(\w+(?:, \w+)*): ", lambda m: f"- `{m[1].replace(', ', '`, `')}`: ", text, flags=re.MULTILINE)


def _signature(name: str, function: Any) -> str:
    """As the source has it, so that it does not depend on the version of Python or of torch."""
    [node] = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    assert isinstance(node, ast.FunctionDef)
    parts = [""]
    for piece in ast.unparse(node.args).split(", "):
        is_open = parts[-1].count("[") + parts[-1].count("(") > parts[-1].count("]") + parts[-1].count(")")
        parts[-1:] = [f"{parts[-1]}, {piece}"] if is_open else [parts[-1], piece]
    parts = [part.replace("=", " = ", 1) for part in parts if part not in ("", "self", "cls")]
    arguments = ", ".join(parts)
    result = f" -> {ast.unparse(node.returns)}" if node.returns else ""
    if len(name + arguments + result) > WIDTH:
        arguments = "\n" + "".join(f"    {part},\n" for part in parts)
    return f"```python\n{name}({arguments}){result}\n```"


def _described(name: str, thing: Any) -> Iterator[str]:
    if name in ALIASES:
        yield ALIASES[name]
    elif not inspect.isclass(thing):
        yield from (_signature(name, thing), _prose(inspect.getdoc(thing) or ""))
    else:
        yield _prose(inspect.getdoc(thing) or "")
        if fields := [field for field in getattr(thing, "__dataclass_fields__", ()) if not field.startswith("_")]:
            yield f"Its fields are {', '.join(f'`{field}`' for field in fields)}."
        for member, value in vars(thing).items():
            method = getattr(value, "__func__", value)
            if inspect.isfunction(method) and method.__doc__ and not member.startswith("_"):
                yield from _described(f"{name}.{member}", method)


def python_page() -> Iterator[str]:
    yield from ("# Python reference", "These names are the public interface, and later releases keep them working.")
    for module in (tunedb, tunedb_kernels):
        yield f"## {module.__name__}"
        for name in sorted(module.__all__, key=lambda name: (name[0].isupper(), name)):
            yield from (f"### {name}", *_described(name, getattr(module, name)))


def _row(parameter: Any) -> str:
    if parameter.param_type_name == "argument":
        words = parameter.metavar or parameter.name.upper()
    else:
        words = ", ".join([*parameter.opts, *parameter.secondary_opts])
        words += "" if parameter.is_flag else f" {parameter.metavar or parameter.name.upper()}"
    default = f"{parameter.default:g} by default." if type(parameter.default) is float else None
    meaning = " ".join(filter(None, [parameter.help, default]))
    return "| `{}` | {} |".format(*(cell.replace("|", r"\|") for cell in (words, meaning)))


def command_page() -> Iterator[str]:
    yield "# Command reference"
    yield (
        "Every command prints its results to stdout and its progress to stderr. It exits with 0 for success, 1 for a "
        "failed or interrupted job, and 2 for a wrong call. `tunedb --version` prints the version."
    )
    group: Any = typer.main.get_command(app)
    for name, command in group.commands.items():
        yield from (f"## tunedb {name}", inspect.cleandoc(command.help))
        yield "\n".join(["| takes | meaning |", "|---|---|", *map(_row, command.params)])


def pages() -> dict[Path, str]:
    parts = {"python.md": python_page(), "commands.md": command_page()}
    return {DOCS / name: "\n\n".join([NOTE, *filter(None, page)]) + "\n" for name, page in parts.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
