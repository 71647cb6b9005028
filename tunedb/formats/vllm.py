"""The config files of vLLM and SGLang: fused MoE, and block fp8. A name holds all the sizes but M."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from typing import Any, NamedTuple

from .. import hardware
from ..kernel_names import BACKEND
from ..lookup.ladder import separation
from ..lookup.ranking import standings
from ..lookup.staleness import version_number
from ..records import Batch, Candidate, Config, Item, OpSpec, Problem, Tuning, Value
from ..shapes import parse_value, size_of
from ..store import codec
from ..workload import parse_json
from .foreign import Hints, run_for, spec_for, untimed
from .source import Source

NAME = "vLLM or SGLang"
MOE, BLOCK_FP8 = "vllm_fused_moe", "vllm_block_fp8"
SUGGESTIONS = 8
FALLBACK = Candidate("fallback")  # SGLang writes null where another kernel is to serve

_TRAITS: dict[str, Value] = {"dtype": None, "block_shape": None, "per_channel_quant": False, "down": False}
_FILE = re.compile(r"(E=\d+,N=\d+|N=\d+,K=\d+),device_name=([^,]*?)((?:,\w+=(?:\[[\d, ]*\]|[^,]+?))*?)(_down)?\.json")
# What drivers report, where that is not just the maker and the model.
_DEVICES = {
    "H100 SXM": "NVIDIA H100 80GB HBM3",
    "A100 SXM 80GB": "NVIDIA A100-SXM4-80GB",
    "A100 SXM 40GB": "NVIDIA A100-SXM4-40GB",
    "A100 PCIe 80GB": "NVIDIA A100 80GB PCIe",
    "RTX 4090": "NVIDIA GeForce RTX 4090",
}


class _Name(NamedTuple):
    op: str
    sizes: dict[str, int]
    device: str
    traits: dict[str, Value]

    @property
    def gpu(self) -> str:
        return self.device if hardware.canonical(self.device) else "unnamed"  # some ROCm builds report no name


def _parse_name(name: str) -> _Name | None:
    if not (found := _FILE.fullmatch(name)):
        return None
    sizes = {size: int(value) for size, value in re.findall(r"(\w)=(\d+)", found[1])}
    traits: dict[str, Value] = {"down": bool(found[4])}
    for trait, value in re.findall(r",(\w+)=(\[[^]]*\]|[^,]+)", found[3]):
        traits[trait] = "x".join(re.findall(r"\d+", value)) if value.startswith("[") else parse_value(value)
    return _Name(MOE if "E" in sizes else BLOCK_FP8, sizes, found[2], traits)


def _spec(name: _Name) -> OpSpec:
    traits = dict.fromkeys(name.traits) | _TRAITS
    return spec_for(name.op, ["M", *name.sizes], traits, [BACKEND, FALLBACK.backend], traits)


def recognises(source: Source) -> bool:
    named = bool(re.match(r"(E=\d+,N|N=\d+,K)=\d+,device_name=", source.name))
    return named or bool(re.match(r'\{\s*("triton_version"|"\d+"\s*:\s*\{\s*"BLOCK_SIZE)', source.head))


def read(source: Source, hints: Hints) -> Iterator[Item]:
    if (name := _parse_name(source.name)) is None:
        raise ValueError(
            "a vLLM or SGLang file has its sizes and its GPU in its name. "
            "Give it its name back, as in E=8,N=7168,device_name=NVIDIA_H200.json"
        )
    body = parse_json(source.text())
    if type(body) is not dict:
        raise ValueError("it must hold an object with a config for each M")
    folder = re.fullmatch(r"triton_(\d+)_(\d+)_(\d+)", source.path.absolute().parent.name)
    version = body.pop("triton_version", None)
    # The origin tells whether the version was in the file, so that it is written back where it was.
    origin = "SGLang" if version is None and (folder or ", " in source.name) else "vLLM"
    triton = ".".join(folder.groups()) if folder and version is None else version and codec.text(version)
    target = hardware.described(codec.text(name.gpu), triton=triton)
    spec, run = _spec(name), run_for(source, origin, target)
    yield spec
    for m, config in body.items():
        source.place = f"key {m!r:.40}"
        problem = codec.problem_of(spec, name.traits, {"M": size_of("M", m), **name.sizes})
        candidate = FALLBACK if config is None else codec.candidate_of(BACKEND, config)
        yield Batch(problem, target, run, [untimed(candidate, run)])


def suggestions(problem: Problem, tunings: Iterable[Tuning]) -> list[Config]:
    """For a problem of `moe`, whose knobs have the same names: the winners of the imported files most like it."""
    if problem.op != "moe" or not problem.shape.keys() >= {*"MEN"}:
        return []

    def unlike(tuning: Tuning) -> tuple[float, str]:
        return separation(tuning.sizes, tuple(problem[size] for size in tuning.origin.spec.sizes)), str(tuning.problem)

    plain = [t for t in tunings if not t.origin.traits and t.origin.spec.sizes.keys() == {*"MEN"}]  # not quantised
    nearest = sorted(plain, key=unlike)[:SUGGESTIONS]
    return [m.candidate.config for tuning in nearest for m in standings(tuning, finalists_only=True).ranked[:1]]


def files(tunings: Iterable[Tuning], sglang: bool) -> dict[PurePath, dict[str, Any]]:
    """Each file's path and content, as vLLM or SGLang loads it. A file that was imported is written back whole."""
    groups: dict[PurePath, list[Tuning]] = defaultdict(list)
    for tuning in tunings:
        path = PurePath(_file_name(tuning, sglang))
        if sglang and tuning.problem.op == MOE:
            version = re.findall(r"\d+", tuning.target.triton or hardware.installed("triton") or "")
            path = "configs" / PurePath("_".join(["triton", *version[:3]])) / path
        groups[path].append(tuning)

    def standing(tuning: Tuning) -> tuple[object, ...]:
        other = tuning.run.origin == ("vLLM" if sglang else "SGLang")
        return not other, other and version_number(tuning.target.triton or ""), tuning.run.age

    bodies = {}
    for path, group in groups.items():
        group.sort(key=standing)
        last = group[-1]
        winners = {
            tuning.problem["M"]: None if m.candidate == FALLBACK else m.candidate.config
            for tuning in group
            if tuning.run == last.run or last.run.origin not in ("vLLM", "SGLang")
            for m in standings(tuning, finalists_only=True).ranked[:1]
        }
        # SGLang, and vLLM's block fp8 loader, take every key for a number.
        versioned = not sglang and last.run.origin == "vLLM" and last.target.triton and last.problem.op == MOE
        body: dict[str, Any] = {"triton_version": last.target.triton} if versioned else {}
        if winners:
            bodies[path] = body | {str(m): winners[m] for m in sorted(winners)}
    return bodies


def _file_name(tuning: Tuning, sglang: bool) -> str:
    problem, imported = tuning.problem, _parse_name(tuning.run.label or "")
    traits = dict(problem.traits)
    if imported and hardware.described(imported.gpu).gpu == tuning.target.gpu:
        device = imported.device
    else:
        device = _device(tuning.target.gpu, problem, sglang)
    fields = [f"{size}={problem[size]}" for size in ("EN" if problem.op == MOE else "NK")] + [f"device_name={device}"]
    down = "_down" if traits.pop("down", False) else ""
    if block := traits.get("block_shape"):
        traits["block_shape"] = f"[{(', ' if sglang else ',').join(str(block).split('x'))}]"
    fields += [f"{trait}={traits[trait]}" for trait in dict.fromkeys([*_TRAITS, *traits]) if trait in traits]
    return re.sub(r"[^\w=,\[\]() .+-]", "_", ",".join(fields), flags=re.ASCII) + f"{down}.json"


def _device(gpu: str, problem: Problem, sglang: bool) -> str:
    if not sglang and problem.op == MOE and "H200" in gpu.split():
        return "NVIDIA_H200"
    maker = "AMD Instinct" if re.match(r"MI\d", gpu) else "NVIDIA"
    return _DEVICES.get(gpu, f"{maker} {gpu}").replace(" ", "_")
