"""The parts of a report that the terminal, Markdown and the page each show in their own way."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from textwrap import wrap
from typing import NamedTuple

from .markdown import literal, table_lines
from .tables import plain, print_table, say

WIDTH = 120  # of a paragraph in the terminal


class Heading(NamedTuple):
    text: str


class Note(str):
    """A paragraph that explains, and that the page greys."""


class Code(NamedTuple):
    lines: Sequence[str]


class Table(NamedTuple):
    """Its first `text_columns` and its last hold text. The page marks the rows at the places `good` and `bad`.

    The page folds a table that has a `title`, and draws `bars`, which are shares, beside each row's first number.
    """

    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_columns: int
    title: str = ""
    good: Collection[int] = ()
    bad: Collection[int] = ()
    bars: Sequence[float] = ()


Block = str | Heading | Code | Table


def print_blocks(blocks: Iterable[Block]) -> None:
    for block in blocks:
        if isinstance(block, Heading):
            say()
            say(block.text)
        elif isinstance(block, Code):
            for line in block.lines:
                say(f"    {line}")
        elif isinstance(block, Table):
            if block.title:
                print_blocks([Heading(block.title)])
            print_table(block.columns, block.rows, block.text_columns, tail=True)
        else:
            print(*wrap(plain(block), WIDTH, break_long_words=False, break_on_hyphens=False), sep="\n")


def markdown_lines(blocks: Iterable[Block]) -> Iterator[str]:
    for block in blocks:
        if isinstance(block, Heading):
            yield f"### {literal(block.text)}"
        elif isinstance(block, Code):
            lines = [*map(plain, block.lines)]
            fence = "```" + max(re.findall("`*", " ".join(lines)), key=len)
            yield from (f"{fence}python", *lines, fence)
        elif isinstance(block, Table):
            if block.title:
                yield from (f"#### {literal(block.title)}", "")
            yield from table_lines(block.columns, block.rows, block.text_columns)
        else:
            yield literal(block)
        yield ""
