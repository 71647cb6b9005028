"""Shapes that no seed holds. Sizes are log-uniform, so small and large ones count alike."""

import random
from typing import Any


def size(rng: random.Random, low: int, high: int, step: int = 1) -> int:
    return int(max(1, round(low * (high / low) ** rng.random() / step)) * step)


def linear(count: int, seed: int) -> list[dict[str, Any]]:
    """Any M up to 4096. N and K are multiples of 64, or one time in ten only of 8."""
    rng = random.Random(seed)

    def width(high: int) -> int:
        return size(rng, 256, high, 8 if rng.random() < 0.1 else 64)

    return [{"M": size(rng, 1, 4096), "N": width(20000), "K": width(15000), "dtype": "bfloat16"} for _ in range(count)]
