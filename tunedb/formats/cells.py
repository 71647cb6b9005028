"""The cells of a table, as people and spreadsheets write them."""

import logging
import re
import unicodedata
from collections.abc import Callable
from math import nan
from typing import Any

from ..core import shapes
from ..core.records import OpSpec, Value
from ..store import codec

log = logging.getLogger("tunedb")

_THOUSANDS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")  # or three decimals
_NO_VALUE = ("", "nan", "n/a", "na", "#n/a", "-")
_NO_TIME = (*_NO_VALUE, "none", "null", "oom", "error", "fail", "failed", "timeout")


def plain(line: str) -> str:
    """With ordinary spaces and composed accents, so that cells which look the same are the same."""
    return line if line.isascii() else unicodedata.normalize("NFC", re.sub("[\xa0\u2007\u202f]", " ", line))


def shape_reader(spec: OpSpec, name: str) -> Callable[[str], Value]:
    def size(cell: str) -> int:
        if re.fullmatch(r"\d{1,3}\.000", cell.strip()):
            raise ValueError(f"{name}={cell} is ambiguous; write it with no separator")
        return shapes.size_of(name, cell)

    def trait(cell: str) -> Value:
        text = codec.text(cell.strip())
        value = shapes.trait_of(spec, name, shapes.parse_value(text) if text else spec.trait_defaults.get(name))
        return value if spec.traits[name] else shapes.dtype_of(value) or value

    return size if name in spec.sizes else trait


def knob_of(cell: str, delimiter: str) -> Any:
    """`...` if it is absent. A column with gaps comes out of pandas as floats, so 64.0 is 64."""
    if cell.casefold() in _NO_VALUE:
        return ...
    if delimiter == ";" and "." in cell and _THOUSANDS.fullmatch(cell):
        raise ValueError(f"the knob {cell} is ambiguous; write {cell.replace('.', '')} or {cell}0")
    value = shapes.parse_value(
        cell.replace(",", ".") if delimiter == ";" and re.fullmatch(r"\d+,\d+", cell) else cell.lower()
    )
    return cell if type(value) is str else int(value) if type(value) is float and value.is_integer() else value


class Spellings:
    """Refuses a word that one column spells in two ways, which would part a config's repeats in silence."""

    def __init__(self) -> None:
        self._seen: dict[tuple[str, str], str] = {}

    def check(self, column: str, value: Any) -> Any:
        if type(value) is str:
            meaning = unicodedata.normalize("NFKC", value).casefold().rstrip(".")
            if (first := self._seen.setdefault((column, meaning), value)) != value:
                raise ValueError(f"the column {column} has both {first!r} and {value!r}; write them the same way")
        return value


class Numbers:
    """Reads times, and refuses to guess where a comma or a point could mark thousands."""

    def __init__(self, delimiter: str) -> None:
        self.delimiter, self._point, self._comma = delimiter, "", ""
        self._doubtful, self._is_settled, self._has_whole, self._zeros = "", delimiter == ",", False, 0

    def time(self, cell: str) -> float:
        value = self._number(cell)
        if value == 0:
            if re.fullmatch(r"0?[.,]00+", cell.strip()):
                raise ValueError(f"the time {cell} was rounded to nothing; give more digits, or none if the row failed")
            self._zeros += 1
        elif not self._is_settled:
            if _THOUSANDS.fullmatch(cell := cell.strip()):
                self._doubtful = cell
            else:
                self._has_whole |= cell.isdigit()
                self._is_settled = "." in cell or "," in cell
        return value

    def finish(self, file: object) -> None:
        """Any one time may show what the separator means, so this is known only after the last."""
        cell = self._doubtful
        if cell and not self._is_settled and (self._has_whole or (self.delimiter == ";" and "." in cell)):
            raise ValueError(
                f"the time {cell} is ambiguous; write the times with no separator of thousands, or, if these are "
                f"decimals, write this one as {cell}0"
            )
        if self._zeros:
            log.warning(
                "%s: %d times of 0 count as failures. If they were rounded, give more digits", file, self._zeros
            )

    def _number(self, cell: str) -> float:
        if "," not in cell:
            try:
                value = float(cell)
            except ValueError:
                if cell.strip().casefold() in _NO_TIME:
                    return nan
                raise ValueError(f"the time {cell!r:.60} is not a number") from None
            if "." in cell:
                self._point = cell
        elif re.fullmatch(r"-?\d{1,3}(,\d{3})+\.\d+", cell := cell.strip()):
            value, self._point = float(cell.replace(",", "")), cell
        elif re.fullmatch(r"-?(\d+|\d{1,3}(\.\d{3})+),\d+([eE][-+]?\d+)?", cell):
            if self.delimiter != ";" and re.fullmatch(r"[1-9]\d{0,2},\d{3}", cell):
                raise ValueError(f"the time {cell} is ambiguous; write it with a decimal point and no other separator")
            value, self._comma = float(cell.replace(".", "").replace(",", ".")), cell
        else:
            raise ValueError(f"the time {cell!r:.60} is not a number")
        if self._point and self._comma:
            raise ValueError(f"the times {self._point} and {self._comma} mix a decimal point and a decimal comma")
        return value
