"""Intel's GPUs."""

from tunedb import Config

# Even with no mask, flash attention's speed turns on whether its grid runs through tiles or through heads first.
FLASH_BANDS = (1, 1024)


def has_matrix_unit(arch: str) -> bool:
    """Ponte Vecchio, and all from Xe2 on."""
    _, generation, release = arch.split("_")
    return (generation, release) == ("12", "60") or int(generation) >= 20


def variants(configs: list[Config]) -> list[Config]:
    """`grf_mode` doubles a thread's registers, and halves the threads that run at once.

    A warp that multiplies matrices has 16 lanes here, so the large tiles are also tried with more warps.
    """
    wide = [{**config, "num_warps": warps} for config in configs if config["num_warps"] == 8 for warps in (16, 32)]
    return [{**config, "grf_mode": "256"} for config in (*configs, *wide)]
