"""The part of a script or a module that defines a name. The rest may hold secrets, and would run, training and all."""

import ast
import re
import symtable
from collections.abc import Collection


def excerpt(text: str, names: Collection[str], is_module: bool = False) -> str:
    """Only the statements that the names need, each on its own line, since Triton's cache key has a kernel's."""
    lines = text.split("\n")
    kept = [""] * len(lines)
    for statement in _needed(ast.parse(text), names, is_module):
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


def taken_from(module: str, text: str) -> set[str]:
    """The names that this code may take from a module."""
    names = set()
    nodes = [*ast.walk(ast.parse(text))]
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module == module:
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.Import) and module in (alias.name for alias in node.names):
            names |= {other.attr for other in nodes if isinstance(other, ast.Attribute)}
    if "*" in names:
        names |= {node.id for node in nodes if isinstance(node, ast.Name)}
    return names


def _needed(tree: ast.Module, names: Collection[str], is_module: bool) -> list[ast.stmt]:
    statements = {
        statement: _globals_of(statement)
        for statement in tree.body
        if is_module or not isinstance(statement, ast.For | ast.While | ast.With)
    }
    if is_module:  # whose loops train nothing, and may fill its lists
        imported = {(n.asname or n.name).partition(".")[0] for n in ast.walk(tree) if isinstance(n, ast.alias)}
        for statement, (bound, used) in statements.items():
            bound |= (_changed_by(statement) & used) - imported
    wanted = {*names, "*"}
    while more := set[str]().union(*(used for bound, used in statements.values() if bound & wanted)) - wanted:
        wanted |= more
    return [statement for statement, (bound, _) in statements.items() if bound & wanted]


def _changed_by(node: ast.AST) -> set[str]:
    """The names whose parts it sets, or whose methods it calls for their effect."""
    match node:
        case ast.FunctionDef() | ast.ClassDef():
            return set()
        case ast.Attribute(owner, _, ast.Store()) | ast.Subscript(owner, _, ast.Store()):
            return {re.split(r"\W", ast.unparse(owner))[0]}
        case ast.Expr(ast.Call(ast.Attribute(owner))):
            return {re.split(r"\W", ast.unparse(owner))[0]}
    return set[str]().union(*map(_changed_by, ast.iter_child_nodes(node)))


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
