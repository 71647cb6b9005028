"""Warnings that would otherwise come again for each kernel or call of a program."""

import logging
from functools import cache


@cache
def warn_once(message: str) -> None:
    logging.getLogger("tunedb").warning("%s", message)
