"""The part of a script that defines a name. Importing the script would run it, training and all."""

import ast
import symtable
from collections.abc import Collection


def excerpt(text: str, names: Collection[str]) -> str:
    """Only the statements that the names need, each on its own line, since Triton's cache key has a kernel's."""
    lines = text.split("\n")
    kept = [""] * len(lines)
    for statement in _needed(ast.parse(text), names):
        first, last = statement.lineno - 1, statement.end_lineno or statement.lineno
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            first = min([first, *(decorator.lineno - 1 for decorator in statement.decorator_list)])
            while not lines[first].startswith(("@", "def", "class")):  # a decorator in brackets starts further up
                first -= 1
            # A comment at the end of a body is a part of the source that Triton hashes.
            while last < len(lines) and not lines[last][:1].strip():
                last += 1
            kept[first:last] = lines[first:last]
        else:  # it may share its line with others
            segment = (ast.get_source_segment(text, statement) or "").split("\n")
            if kept[first]:
                segment[0] = f"{kept[first]}; {segment[0]}"
            kept[first:last] = segment
    return "\n".join(kept).rstrip() + "\n"


def _needed(tree: ast.Module, names: Collection[str]) -> list[ast.stmt]:
    statements = {
        statement: _globals_of(statement)
        for statement in tree.body
        if not isinstance(statement, ast.For | ast.While | ast.With)
    }
    wanted = {*names, "*"}
    while more := set[str]().union(*(used for bound, used in statements.values() if bound & wanted)) - wanted:
        wanted |= more
    return [statement for statement, (bound, _) in statements.items() if bound & wanted]


def _globals_of(statement: ast.stmt) -> tuple[set[str], set[str]]:
    """Those that it binds, and those that it uses. An import that is always needed binds `*`."""
    if isinstance(statement, ast.ImportFrom) and (statement.module == "__future__" or statement.names[0].name == "*"):
        return {"*"}, set()
    if isinstance(statement, ast.If) and "__name__" in ast.unparse(statement.test):
        return set(), set()
    tables = [top := symtable.symtable(ast.unparse(statement), "<script>", "exec")]
    for table in tables:
        tables += table.get_children()
    used = {s.get_name() for table in tables for s in table.get_symbols() if s.is_referenced() and s.is_global()}
    return {s.get_name() for s in top.get_symbols() if s.is_assigned() or s.is_imported()}, used
