"""The knobs that only one maker's GPUs have, in a file each."""

from collections.abc import Iterable
from typing import Any

from tunedb import Config

from . import amd, intel


def tuned_over(configs: Iterable[Config]) -> dict[str, Any]:
    """`op.backend`'s keywords for these configs, and for each maker's variants of those with a pipelined loop."""
    listed = [*configs]
    pipelined = [config for config in listed if "num_stages" in config]
    return {"configs": listed, "more_configs": {"amd": amd.variants(pipelined), "intel": intel.variants(pipelined)}}
