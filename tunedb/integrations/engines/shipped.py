"""What an engine's own config files suggest for a problem that they may lack."""

import json
from collections.abc import Mapping
from functools import cache
from heapq import nsmallest
from math import log
from pathlib import Path
from typing import Any

from tunedb import Config, Problem, Target

from ...core import hardware
from ...formats import vllm

FILES = 4
OTHER_GPU, OTHER_ARCH = 0.5, 2.0  # what each adds to the distance, in which e times a size is 1
_UNSAID = {"num_warps": 4, "num_stages": 3}
_IDLE = {"SPLIT_K": 1, "num_ctas": 1, "SWAP_AB": False}


def device_name(target: Target) -> str:
    return hardware.driver_name(target.gpu).replace(" ", "_")


def nearest(configs: Mapping[Any, Config], m: float) -> Config:
    """As both engines pick from a file."""
    return configs[min((key for key in configs if str(key).isdigit()), key=lambda key: abs(int(key) - m))]


def plain(config: Config) -> dict[str, Any]:
    """One spelling for each config, so that it is not timed twice."""
    return _UNSAID | {knob: value for knob, value in config.items() if (knob, value) not in _IDLE.items()}


def without_tma(config: Config) -> dict[str, Any]:
    return {knob: value for knob, value in config.items() if knob != "USE_TMA"}


def suggestions(folder: Path, problem: Problem, target: Target) -> list[dict[str, Any]]:
    """From the files most like it. In a mixture, the batch is the one that gives an expert as many tokens."""
    wanted = vllm.file_traits(problem)

    def distance(name: vllm.Name) -> float:
        gpu = hardware.described(name.gpu)
        apart = OTHER_GPU * (gpu.gpu != target.gpu) + OTHER_ARCH * (gpu.arch != target.arch)
        return apart + sum(abs(log(size / problem[axis])) for axis, size in name.sizes.items())

    alike = [
        (name, path)
        for name, path in _files(folder)
        if name.device.startswith("NVIDIA")
        and not name.traits["down"]
        and all(name.traits.get(trait) == wanted.get(trait) for trait in ("dtype", "block_shape"))
    ]
    found = []
    for name, path in nsmallest(FILES, alike, key=lambda file: distance(file[0])):
        m = problem["M"] * name.sizes.get("E", 1) / problem.shape.get("E", 1)
        if config := nearest(json.loads(path.read_bytes()), m):
            found.append(plain(without_tma(config)))
    return found


@cache
def _files(folder: Path) -> list[tuple[vllm.Name, Path]]:
    return [(name, path) for path in sorted(folder.rglob("*.json")) if (name := vllm.parse_name(path.name))]
