"""The data files of installed packages."""

from importlib.util import find_spec
from pathlib import Path


def files_in(package: str, pattern: str) -> list[Path]:
    """A missing package has none. Nothing is imported, and hidden files, such as macOS's `._x.db`, are left out."""
    top, *inner = package.split(".")
    spec = find_spec(top)
    folders = [Path(folder, *inner) for folder in spec.submodule_search_locations or ()] if spec else []
    return [path for folder in folders for path in sorted(folder.glob(pattern)) if not path.name.startswith(".")]
