"""How serving reaches the tuner, which is a layer above it. `import tunedb` sets this."""

from collections.abc import Callable

tune_now: Callable[..., int]  # of what to tune, and a device; gives the number of candidates tried
