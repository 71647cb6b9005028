"""How serving reaches the tuner, which is a layer above it. `import tunedb` sets this."""

from collections.abc import Callable

tune_now: Callable[..., int]  # takes a problem and a device, or a kernel's call; gives the number of candidates tried
