"""Short names for a kernel's problems. A widened kernel's shape has every constant, and fills several lines."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..core.kernel_names import GRID, is_widened
from ..core.records import to_text

Shapes = Sequence[Mapping[str, Any]]


def labels_of(shapes: Shapes) -> list[str]:
    """A widened kernel's has its grid and what tells it from the others. Any other shape is given whole."""
    hidden = in_common(shapes)
    return [to_text({name: v for name, v in shape.items() if name not in hidden}) for shape in shapes]


def in_common(shapes: Shapes) -> dict[str, Any]:
    """What the labels leave out."""
    if not shapes or not is_widened(shapes[0]):
        return {}
    same = {name: v for name, v in shapes[0].items() if all(shape.get(name, ...) == v for shape in shapes)}
    return {name: v for name, v in same.items() if name not in GRID or (name != GRID[0] and v == 1)}
