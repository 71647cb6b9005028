"""Write the manual's two reference pages from the source: `python -m tools.reference`."""

import ast
import inspect
import re
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import typer

import tunedb
import tunedb_kernels
from tunedb.cli import app
from tunedb.runtime.op import Op

DOCS = Path(__file__).parents[1] / "docs"
NOTE = "<!-- Written by `python -m tools.reference`. Edit the source, and run that again. -->"
ALIASES = {"Config": "A mapping from each knob's name to its value."}  # which can have no docstring
OP_METHODS = "backend", "where", "into"  # the public ones, of a class that has no public name
WIDTH = 100  # of a signature's lines


def _prose(text: str) -> str:
    """A docstring's `name: meaning` lines become a list."""
    return re.sub(r"^(\w+(?:, \w+)*): ", lambda m: f"- `{m[1].replace(', ', '`, `')}`: ", text, flags=re.MULTILINE)


def _signature(name: str, function: Any) -> str:
    """From the source, so that no version of Python or of torch changes it. The arguments' types are left out."""
    [node] = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    assert isinstance(node, ast.FunctionDef)
    for argument in ast.walk(node.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    arguments = re.sub(r"^(self|cls)\b(, )?", "", ast.unparse(node.args))
    result = f" -> {ast.unparse(node.returns)}" if node.returns else ""
    lines = textwrap.fill(f"{name}({arguments}){result}", WIDTH, subsequent_indent="    ")
    return f"```python\n{lines}\n```"


def _methods(name: str, kind: type, members: Iterable[str]) -> Iterator[str]:
    for member in members:
        value = vars(kind)[member]
        method = getattr(value, "__func__", value)
        if inspect.isfunction(method) and method.__doc__ and not member.startswith("_"):
            yield from _described(f"{name}.{member}", method)


def _described(name: str, thing: Any) -> Iterator[str]:
    if name in ALIASES:
        yield ALIASES[name]
    elif not inspect.isclass(thing):
        yield from (_signature(name, thing), _prose(inspect.getdoc(thing) or ""))
    else:
        yield _prose(inspect.getdoc(thing) or "")
        if fields := [field for field in getattr(thing, "__dataclass_fields__", ()) if not field.startswith("_")]:
            yield f"Its fields are {', '.join(f'`{field}`' for field in fields)}."
        yield from _methods(name, thing, vars(thing))
    if thing is tunedb.op:
        yield "The op that it gives has these methods."
        yield from _methods("op", Op, OP_METHODS)


def python_page() -> Iterator[str]:
    yield from ("# Python reference", "These names are the public interface, and later releases keep them working.")
    for module in (tunedb, tunedb_kernels):
        yield f"## {module.__name__}"
        for name in sorted(module.__all__, key=lambda name: (name[0].isupper(), name)):
            yield from (f"### {name}", *_described(name, getattr(module, name)))


class Parameter(NamedTuple):
    name: str
    usage: str
    meaning: str
    is_option: bool


def _parameter(given: Any) -> Parameter:
    value = given.metavar or given.name.upper()
    default = f"{given.default:g} by default." if type(given.default) is float else None
    meaning = " ".join(filter(None, [given.help, default]))
    if given.param_type_name == "argument":
        return Parameter(value, value, meaning, is_option=False)
    names = ", ".join([*given.opts, *given.secondary_opts])
    return Parameter(given.opts[0], names if given.is_flag else f"{names} {value}", meaning, is_option=True)


def _listed(parameters: Iterable[Parameter]) -> str:
    return "\n".join(f"- `{parameter.usage}`: {parameter.meaning}" for parameter in parameters if parameter.meaning)


def command_page() -> Iterator[str]:
    """An option that several commands take in the same sense is described once, at the end."""
    yield "# Command reference"
    yield (
        "Every command prints its results to stdout and its progress to stderr. It exits with 0 for success, 1 for a "
        "failed or interrupted job, and 2 for a wrong call. `tunedb --version` prints the version."
    )
    group: Any = typer.main.get_command(app)
    taken = {name: tuple(map(_parameter, command.params)) for name, command in group.commands.items()}
    uses = Counter(parameter for parameters in set(taken.values()) for parameter in parameters)
    shared = {parameter for parameter, count in uses.items() if count > 1 and parameter.is_option}
    for name, parameters in taken.items():
        arguments = [parameter.usage for parameter in parameters if not parameter.is_option]
        yield f"## tunedb {name}"
        yield f"`{' '.join(['tunedb', name, *arguments])}`: {inspect.cleandoc(group.commands[name].help)}"
        first = next(other for other in taken if taken[other] == parameters)
        if first != name:
            yield f"It takes what `{first}` does."
            continue
        yield _listed(parameter for parameter in parameters if parameter not in shared)
        names = [f"`{parameter.name}`" for parameter in parameters if parameter in shared]
        yield f"It [also takes](#shared-options) {', '.join(names)}."
    yield from ("## Shared options", _listed(sorted(shared)))


def pages() -> dict[Path, str]:
    parts = {"python.md": python_page(), "commands.md": command_page()}
    return {DOCS / name: "\n\n".join([NOTE, *filter(None, page)]) + "\n" for name, page in parts.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
