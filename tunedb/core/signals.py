"""Handling a request to stop, for the length of a block."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

STOPS = signal.SIGINT, signal.SIGTERM


@contextmanager
def handling(numbers: Iterable[int], handler: Callable[[int, object], None]) -> Iterator[None]:
    """Only the main thread can set a handler, so in any other this does nothing."""
    caught = numbers if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, handler) for number in caught}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)
