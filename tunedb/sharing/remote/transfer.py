"""What a push or a pull reports."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class Transfer:
    store: str  # its URL, with no credentials
    db: Path
    measurements: int = 0  # that were new
    decisions: int = 0  # pins, bans and reverts, and their undoing
    objects: int = 0  # that were written, or from which rows were fetched
    bytes: int = 0
    skipped: dict[str, str] = field(default_factory=dict)  # each object that could not be used, and why
    digest: str | None = None  # of the database, if a pull was held to one
