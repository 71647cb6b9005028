"""The scrubber, for a report's page."""

from ..core.anonymity import scrubber

__all__ = ["scrubber"]
