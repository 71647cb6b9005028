"""Counts and durations in words. Every command imports this as it starts, so it imports nothing."""


def many(count: int, noun: str, plural: str = "") -> str:
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {plural or noun + 's'}"


def duration(seconds: float) -> str:
    return f"{seconds / 60:.0f} min" if seconds > 120 else f"{seconds:.0f} s"
