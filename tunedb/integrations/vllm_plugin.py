"""What vLLM calls as each of its processes starts. Without `TUNEDB_VLLM`, it imports nothing more."""

import logging
import os

from ..core import registry, settings

log = logging.getLogger("tunedb")

WARNED = "_TUNEDB_VLLM_WARNED"  # so that the processes which this one starts say nothing


def register() -> None:
    if not settings.is_on_in_vllm():
        return
    try:
        differences = registry.entry_points("plugins")["vllm"].load()()
    except (ImportError, AttributeError) as error:
        differences = [str(error)]
    if differences and WARNED not in os.environ:
        os.environ[WARNED] = "1"
        log.warning(
            "TUNEDB_VLLM is set, but this vLLM is not one that tunedb knows, and runs unchanged: %s. "
            "A newer tunedb may know it",
            "; ".join(differences),
        )
