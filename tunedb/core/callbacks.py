"""How serving reaches the tuner, which is a layer above it. `import tunedb` sets these."""

from collections.abc import Callable
from typing import Any

tune_now: Callable[..., int]  # of what to tune, and a device; gives the number of candidates tried
check_now: Callable[..., Any]  # of what to check, a device and a `Question`; gives a `Verdict`
