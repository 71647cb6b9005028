"""Short names for a kernel's problems. A widened kernel's shape has every constant, and fills several lines."""

from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

from ..core.kernel_names import GRID, is_widened
from ..core.records import to_text

Shapes = Sequence[Mapping[str, Any]]

SIZES_SHOWN = 3  # besides the grid, even if all the problems share them


def labels_of(shapes: Shapes) -> list[str]:
    """A widened kernel's has its first sizes, its grid and what tells it from the others. Any other is whole."""
    hidden = in_common(shapes)
    return [to_text({name: v for name, v in shape.items() if name not in hidden}) for shape in shapes]


def in_common(shapes: Shapes) -> dict[str, Any]:
    """What the labels leave out."""
    if not shapes or not is_widened(shapes[0]):
        return {}
    same = {name: v for name, v in shapes[0].items() if all(shape.get(name, ...) == v for shape in shapes)}
    sizes = [*takewhile(lambda name: name not in GRID, shapes[0])][:SIZES_SHOWN]
    shown = {*sizes, GRID[0], *(axis for axis in GRID if same.get(axis) != 1)}
    return {name: value for name, value in same.items() if name not in shown}
