"""The config files of vLLM and SGLang: fused MoE, and block fp8. A name holds all the sizes but M."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from typing import Any, NamedTuple

from ..core import hardware
from ..core.errors import UsageError
from ..core.kernel_names import BACKEND
from ..core.records import Batch, Candidate, Item, OpSpec, Problem, Tuning, Value
from ..core.shapes import dtype_of, parse_value, size_of
from ..lookup.buckets import top
from ..lookup.ranking import standings
from ..lookup.staleness import version_number
from ..store import codec
from ..workloads.workload import parse_json
from .foreign import Hints, run_for, spec_for, untimed
from .input_file import InputFile

log = logging.getLogger("tunedb")

NAME = "vLLM or SGLang"
MOE, BLOCK_FP8 = "vllm_fused_moe", "vllm_block_fp8"
ENGINES, ORIGINS = ("vllm", "sglang"), ("vLLM", "SGLang")
BATCHES = [1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 1536, 2048, 3072, 4096, 8192]  # in a tuned file
KNOBS = (
    "BLOCK_SIZE_M",
    "BLOCK_SIZE_N",
    "BLOCK_SIZE_K",
    "GROUP_SIZE_M",
    "SPLIT_K",
    "USE_TMA",
)  # as the engines spell them
FALLBACK = Candidate("fallback")  # SGLang writes null where another kernel is to serve

_TRAITS: dict[str, Value] = {"dtype": None, "block_shape": None, "per_channel_quant": False, "down": False}
_WHOLE = re.compile(r"(BLOCK|GROUP)_SIZE_\w|SPLIT_K|num_(warps|stages|ctas)|waves_per_eu|matrix_instr_nonkdim|kpack")
_VERSIONED = re.compile(r"triton_(\d+)_(\d+)_(\d+)")
_FLAGS = "USE_TMA", "SWAP_AB"
_FILE = re.compile(r"(E=\d+,N=\d+|N=\d+,K=\d+),device_name=([^,]*?)((?:,\w+=(?:\[[\d, ]*\]|[^,]+?))*?)(_down)?\.json")


class Name(NamedTuple):
    op: str
    sizes: dict[str, int]
    device: str
    traits: dict[str, Value]

    @property
    def gpu(self) -> str:
        return self.device if hardware.canonical(self.device) else "unnamed"  # some ROCm builds report no name


def parse_name(name: str) -> Name | None:
    if not (found := _FILE.fullmatch(name)):
        return None
    sizes = {size: int(value) for size, value in re.findall(r"(\w)=(\d+)", found[1])}
    traits: dict[str, Value] = {"down": bool(found[4])}
    for trait, value in re.findall(r",(\w+)=(\[[^]]*\]|[^,]+)", found[3]):
        traits[trait] = "x".join(re.findall(r"\d+", value)) if value.startswith("[") else parse_value(value)
    return Name(MOE if "E" in sizes else BLOCK_FP8, sizes, found[2], traits)


def _spec(name: Name) -> OpSpec:
    traits = dict.fromkeys(name.traits) | _TRAITS
    return spec_for(name.op, ["M", *name.sizes], traits, [BACKEND, FALLBACK.backend], traits)


def kernel_ops(engine: str) -> tuple[str, str]:
    """The ops that tune the engine's own two kernels, as `MOE` and `BLOCK_FP8` hold its files."""
    return f"{engine}_moe_kernel", f"{engine}_block_fp8_kernel"


def file_traits(problem: Problem) -> dict[str, Value]:
    """Those in the name of the file that serves a problem of `kernel_ops`."""
    scales = problem["scales"] or ""
    traits = {"dtype": scales and "fp8_w8a8", "block_shape": "x" in scales and scales}
    traits["per_channel_quant"] = scales == "channel" and problem.op.startswith("sglang")
    return {name: value for name, value in traits.items() if value}


def _is_tuned(tuning: Tuning) -> bool:
    return tuning.problem.op not in (MOE, BLOCK_FP8)


def recognises(source: InputFile) -> bool:
    return parse_name(source.name) is not None


def looks_alike(source: InputFile) -> bool:
    """Whether it holds configs by size, as these engines' files for any kernel do."""
    return bool(re.match(r'\{\s*("triton_version"|"\d+"\s*:\s*\{\s*"BLOCK_SIZE)', source.head))


def require_one_of_each(sources: Iterable[InputFile]) -> None:
    """Such files hold no times to choose by. SGLang has one of each name for each version of Triton."""
    seen: dict[tuple[str, str], InputFile] = {}
    for source in sources:
        folder = source.path.absolute().parent.name
        first = seen.setdefault((source.name, folder if _VERSIONED.fullmatch(folder) else ""), source)
        if first is not source and _body(first) != _body(source):
            raise UsageError(
                f"{first.path} and {source.path} have one name and differ. Import only one, or each by a command of "
                "its own, with the one to serve last"
            )


def _body(source: InputFile) -> Any:
    with source.located():
        return parse_json(source.text())


def read(source: InputFile, hints: Hints) -> Iterator[Item]:
    name = parse_name(source.name)
    assert name is not None
    body = parse_json(source.text())
    if type(body) is not dict:
        raise ValueError("it must hold an object with a config for each M")
    folder = _VERSIONED.fullmatch(source.path.absolute().parent.name)
    version = body.pop("triton_version", None)
    # The origin tells whether the version was in the file, so that it is written back where it was.
    origin = "SGLang" if version is None and (folder or ", " in source.name) else "vLLM"
    triton = ".".join(folder.groups()) if folder and version is None else version and codec.text(version)
    target = hardware.described(codec.text(name.gpu), triton=triton)
    spec, run = _spec(name), run_for(source, origin, target)
    yield spec
    seen = set()
    for m, config in body.items():
        source.place = f"key {m!r:.40}"
        problem = codec.problem_of(spec, name.traits, {"M": size_of("M", m), **name.sizes})
        if problem in seen:
            raise ValueError(f"M={problem['M']} is given twice")
        seen.add(problem)
        candidate = FALLBACK if config is None else codec.candidate_of(BACKEND, typed(config))
        yield Batch(problem, target, run, [untimed(candidate, run)])


def typed(config: dict[str, Any]) -> dict[str, Any]:
    """An editor or a spreadsheet may turn 128 into "128" or 128.0, and true into "TRUE". No kernel takes those."""
    result = dict(config)
    for knob, given in config.items():
        value = parse_value(given.strip()) if isinstance(given, str) else given
        if _WHOLE.fullmatch(knob):
            if type(value) is float and value.is_integer():
                value = int(value)
            if type(value) is not int:
                raise ValueError(f"{knob}={given!r:.40} must be a whole number")
            result[knob] = value
        elif knob in _FLAGS:
            if value not in (True, False):
                raise ValueError(f"{knob}={given!r:.40} must be true or false")
            result[knob] = value
    return result


class File(NamedTuple):
    body: dict[str, Any]
    stored: set[tuple[str, str]]  # each M, with the JSON of each config that was ever measured for it


def files(tunings: Iterable[Tuning], sglang: bool, typed_gpu: str | None = None) -> dict[PurePath, File]:
    """Each file's path and content, as vLLM or SGLang loads it. A file that was imported is written back whole."""
    groups: dict[PurePath, list[Tuning]] = defaultdict(list)
    skipped = 0
    for tuning in tunings:
        if not sglang and tuning.problem.shape.get("per_channel_quant"):
            skipped += 1
            continue
        path = PurePath(_file_name(tuning, sglang, typed_gpu))
        if sglang and "E" in tuning.problem.shape:
            version = re.findall(r"\d+", tuning.target.triton or hardware.installed("triton") or "")
            path = "configs" / PurePath("_".join(["triton", *version[:3]])) / path
        groups[path].append(tuning)
    if skipped:
        log.warning("%d winners with per_channel_quant are left out, since only SGLang opens such files", skipped)

    def standing(tuning: Tuning) -> tuple[object, ...]:
        other = tuning.run.origin == ("vLLM" if sglang else "SGLang")
        return not other, other and version_number(tuning.target.triton or ""), tuning.run.age

    bodies = {}
    for path, group in groups.items():
        group.sort(key=standing)
        last = group[-1]
        serving = _whole(path, group) if _is_tuned(last) else [t for t in group if not _is_tuned(t)]
        winners = {
            tuning.problem["M"]: _written(m.candidate, path)
            for tuning in serving
            if tuning.run == last.run or last.run.origin not in ORIGINS
            for m in standings(tuning, finalists_only=True).ranked[:1]
        }
        # SGLang, and vLLM's block fp8 loader, take every key for a number.
        versioned = not sglang and last.run.origin == "vLLM" and last.target.triton and last.problem.op == MOE
        body: dict[str, Any] = {"triton_version": last.target.triton} if versioned else {}
        if winners:
            stored = {(str(t.problem["M"]), m.candidate.config_json) for t in group for m in t.origin.load(t.row, True)}
            bodies[path] = File(body | {str(m): winners[m] for m in sorted(winners)}, stored)
    return bodies


def _written(candidate: Candidate, path: PurePath) -> dict[str, Any] | None:
    try:
        return None if candidate == FALLBACK else typed(candidate.config)
    except ValueError as error:
        raise UsageError(
            f"cannot write {path.name}: {error}. Mend the file that it came from, and import that"
        ) from None


def _whole(path: PurePath, group: list[Tuning]) -> list[Tuning]:
    """Those of the last model that was tuned, if they cover every batch.

    An engine takes the nearest M however far it is, so a file with a gap could be far slower than none.
    """

    def model(tuning: Tuning) -> object:
        return tuning.problem.op, tuning.problem.traits, tuning.sizes[1:], tuning.target

    kept = [t for t in group if model(t) == model(group[-1]) and standings(t, finalists_only=True).ranked]
    if missing := sorted({*BATCHES} - {top(BATCHES, tuning.problem["M"]) for tuning in kept}):
        batches = ", ".join(map(str, missing))
        log.warning("%s is not written, since M=%s is not tuned. Run the same `tunedb tune` again", path.name, batches)
        return []
    return kept


def _file_name(tuning: Tuning, sglang: bool, typed_gpu: str | None) -> str:
    problem, imported = tuning.problem, parse_name(tuning.run.label or "")
    traits, is_moe = file_traits(problem) if _is_tuned(tuning) else dict(problem.traits), "E" in problem.shape
    if imported and hardware.described(imported.gpu).gpu == tuning.target.gpu:
        device = imported.device
    else:
        device = re.sub(" " if sglang else r"[\s/]+", "_", hardware.driver_name(tuning.target.gpu, typed_gpu))
        if dtype_of(traits.get("dtype")) in ("bfloat16", "float16"):  # which have no part in a name
            del traits["dtype"]
        traits = {name: value for name, value in traits.items() if value not in (None, False)}
    if not sglang and is_moe and "H200" in device.split("_"):
        device = "NVIDIA_H200"
    fields = [f"{size}={problem[size]}" for size in ("EN" if is_moe else "NK")] + [f"device_name={device}"]
    down = "_down" if traits.pop("down", False) else ""
    if block := traits.get("block_shape"):
        traits["block_shape"] = f"[{(', ' if sglang else ',').join(re.findall(r'[0-9]+', str(block)))}]"
    fields += [f"{trait}={traits[trait]}" for trait in dict.fromkeys([*_TRAITS, *traits]) if trait in traits]
    return re.sub(r"[^\w=,\[\]() .+-]", "_", ",".join(fields), flags=re.ASCII) + f"{down}.json"
