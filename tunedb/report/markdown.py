"""Markdown in which names from a database stay text."""

import re
from collections.abc import Iterable, Sequence

from .tables import plain


def literal(text: str) -> str:
    escaped = re.sub(r"[\\`*\[\]|~#$@!]|(?<![^\W_])_|_(?![^\W_])|:(?=//)", r"\\\g<0>", plain(text))
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def table_lines(columns: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int) -> list[str]:
    """The first `text_columns` and the last are aligned left, and the numbers between them right."""
    rule = ["---"] * text_columns + ["---:"] * (len(columns) - text_columns - 1) + ["---"]
    cells = [map(literal, columns), rule, *(map(literal, row) for row in rows)]
    return [f"| {' | '.join(row)} |" for row in cells]
