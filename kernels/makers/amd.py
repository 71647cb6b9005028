"""AMD's GPUs."""

from tunedb import Config


def has_matrix_unit(arch: str) -> bool:
    """Older Radeons have none."""
    return arch.startswith(("gfx908", "gfx90a", "gfx94", "gfx95", "gfx11", "gfx12"))


def variants(configs: list[Config]) -> list[Config]:
    """`waves_per_eu` has the compiler use few enough registers for two waves to share an execution unit.

    Two stages are its own default, and leave room for larger tiles in 64 KiB of shared memory.
    """
    shallow = [{**config, "num_stages": 2} for config in configs if config["num_stages"] == 3]
    return [*shallow, *({**config, "waves_per_eu": 2} for config in (*configs, *shallow))]
