"""GPU names, and this machine as seen without torch."""

import os
import platform
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from .errors import UsageError
from .records import Target

# One model is reported under several names, by driver versions, clouds and other tools' file names.
_ALIASES = {
    r"H100 (80GB HBM3|SXM5?( 80GB)?|80GB SXM5?)": "H100 SXM",
    r"H100 (80GB )?PCIE( 80GB)?": "H100 PCIe",
    r"H200( SXM5?)?( 141GB)?( HBM3E)?": "H200",
    r"A100 (SXM4? (\d+GB))": r"A100 SXM \2",
    r"A100 (?:PCIE (\d+GB)|(\d+GB) PCIE)": r"A100 PCIe \1\2",
    r"MI300X( OAM| VF)?": "MI300X",
}

# From a model's one name back to what its driver reports. The first that matches counts.
_DRIVER_NAMES = {
    r"H100 SXM": "NVIDIA H100 80GB HBM3",
    r"A100 PCIe 80GB": "NVIDIA A100 80GB PCIe",
    r"A100 PCIe (\w+)": r"NVIDIA A100-PCIE-\1",
    r"(A[18]00) SXM4? (\w+)": r"NVIDIA \1-SXM4-\2",
    r"([PV]100S?) (SXM\d|PCIE) (\w+)": r"Tesla \1-\2-\3",
    r"(T4|P40?)": r"Tesla \1",
    r"H20 3e": "NVIDIA H20-3e",
    r"([RG]TX \d\d[5-9]0(?! Ada).*)": r"NVIDIA GeForce \1",
    r"(.* Max) (Q .*)": r"NVIDIA \1-\2",
    r"(MI\d.*)": r"AMD Instinct \1",
}

# GPUs that can be named before any database holds them. The most common of a family comes first.
KNOWN = (
    Target("H100 SXM", "sm_90", 132, 232448),
    Target("H100 PCIe", "sm_90", 114, 232448),
    Target("H100 NVL", "sm_90", 132, 232448),
    Target("H200", "sm_90", 132, 232448),
    Target("A100 SXM 80GB", "sm_80", 108, 166912),
    Target("T4", "sm_75", 40, 65536),
    Target("A10", "sm_86", 72, 101376),
    Target("L4", "sm_89", 58, 101376),
    Target("L40S", "sm_89", 142, 101376),
    Target("RTX 4090", "sm_89", 128, 101376),
    Target("B200", "sm_100", 148, 232448),
    Target("RTX 5090", "sm_120", 170, 101376),
    Target("MI300X", "gfx942", 304, 65536),
    Target("MI210", "gfx90a", 104, 65536),
)

# The peak speed of each model's memory, as its maker gives it.
MEMORY_GB_PER_S = {
    "H100 SXM": 3350,
    "H100 PCIe": 2000,
    "H100 NVL": 3900,
    "H200": 4800,
    "A100 SXM 80GB": 2039,
    "A100 SXM 40GB": 1555,
    "A100 PCIe 80GB": 1935,
    "A100 PCIe 40GB": 1555,
    "T4": 320,
    "A10": 600,
    "L4": 300,
    "L40S": 864,
    "RTX 3090": 936,
    "RTX 4090": 1008,
    "RTX 5090": 1792,
    "B200": 8000,
    "MI300X": 5300,
    "MI210": 1638,
}


def _words(name: str) -> list[str]:
    return re.sub(r"\((R|TM)\)|[-_]", " ", name).split()


def canonical(name: str) -> str:
    """The model's one name: `NVIDIA H100 80GB HBM3` and `NVIDIA_H100-SXM5-80GB` are both `H100 SXM`."""
    if name.startswith("CPU "):
        return name
    plain = " ".join(w for w in _words(name) if w.upper() not in ("NVIDIA", "TESLA", "GEFORCE", "AMD", "INSTINCT"))
    for pattern, model in _ALIASES.items():
        if found := re.fullmatch(pattern, plain.upper()):
            return found.expand(model)
    return plain


def driver_name(model: str, typed: str | None = None) -> str:
    """What the driver calls this model, which other tools put in their files' names. `typed` may be that already."""
    for pattern, name in _DRIVER_NAMES.items():
        if found := re.fullmatch(pattern, model):
            return found.expand(name)
    if typed and re.match(r"NVIDIA|AMD|Tesla|Intel|Radeon", typed) and " ".join(_words(typed)).endswith(model):
        return typed
    if model.startswith("Intel"):
        return model.replace("Intel", "Intel(R)")
    return f"{'AMD' if model.startswith('Radeon') else 'NVIDIA'} {model}"


def described(name: str, **stack: str | None) -> Target:
    """The target that another tool's file means by a GPU's name, with what is known of that model."""
    model = canonical(name)
    # A family's name alone, such as H100, means its most common member.
    known = (t for t in KNOWN if model.lower() in (t.gpu.lower(), t.gpu.lower().partition(" sxm")[0]))
    return replace(next(known, Target(model)), **stack)  # type: ignore[arg-type]


def find(name: str, stored: Iterable[Target]) -> Target:
    """The GPU that a person means by `name`, with no stack: it may be another machine's."""
    wanted = _words(canonical(name).lower())
    models = {t.gpu: t.model for t in stored}
    for target in (*models.values(), *KNOWN):
        if _words(target.gpu.lower()) == wanted:
            return target

    def matching(targets: Iterable[Target]) -> list[Target]:
        return [t for t in targets if wanted and set(wanted) <= set(_words(t.gpu.lower()))]

    found = matching(models.values()) or matching([*KNOWN, cpu_target()])[:1]
    if len(found) > 1:
        raise UsageError(f"GPU {name!r} is ambiguous; name one of: {', '.join(sorted(t.gpu for t in found))}")
    if not found:
        raise UsageError(f"no GPU is called {name!r}; the databases hold: {', '.join(sorted(models)) or 'none'}")
    return found[0]


def release(version: str) -> str:
    """A version without its build tag, which a package and its metadata do not always agree on."""
    return version.partition("+")[0]


def installed(package: str) -> str | None:
    from importlib import metadata

    with suppress(metadata.PackageNotFoundError):
        return release(metadata.version(package))
    return None


@cache
def cpu_target() -> Target:
    model = re.search(r"^model name\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    words = [word for word in _words(model[1] if model else platform.machine()) if word != "CPU"]
    return Target(" ".join(["CPU", *words]), platform.machine(), torch=installed("torch"))


@cache
def driver_version() -> str | None:
    import pynvml

    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        return str(pynvml.nvmlSystemGetDriverVersion())
    return None


def local_target() -> Target:
    return local_gpu() or cpu_target()


def local_gpu() -> Target | None:
    """The NVIDIA GPU that CUDA calls device 0."""
    import pynvml

    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    first = ("0" if visible is None else visible).split(",")[0].strip()
    if not first or not driver_version():
        return None
    models: list[tuple[str, int, int]] = []
    with suppress(pynvml.NVMLError):
        gpus = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        models = [(pynvml.nvmlDeviceGetName(gpu), *pynvml.nvmlDeviceGetCudaComputeCapability(gpu)) for gpu in gpus]
    # CUDA numbers GPUs in another order than NVML, and also takes parts of UUIDs. Where that matters, it is asked.
    evident = len(set(models)) == 1 and first.isdigit() and int(first) < len(models)
    if (model := models[0] if evident else _ask_cuda(visible, os.environ.get("CUDA_DEVICE_ORDER"))) is None:
        return None
    name, major, minor = model
    stack = {"driver": driver_version(), "triton": installed("triton"), "torch": installed("torch")}
    return Target(canonical(name), f"sm_{major}{minor}", **stack)  # type: ignore[arg-type]


_FIRST_CUDA_DEVICE = """
from ctypes import CDLL, byref, c_int, create_string_buffer
cuda, device, major, minor, name = CDLL("libcuda.so.1"), c_int(), c_int(), c_int(), create_string_buffer(256)
assert not (cuda.cuInit(0) or cuda.cuDeviceGet(byref(device), 0) or cuda.cuDeviceGetName(name, 256, device))
assert not cuda.cuDeviceComputeCapability(byref(major), byref(minor), device)
print(major.value, minor.value, name.value.decode())
"""


@cache
def _ask_cuda(*settings: str | None) -> tuple[str, int, int] | None:
    """Device 0's name and capability. A child asks, since a process that has started CUDA cannot fork and use it."""
    import subprocess

    done = subprocess.run([sys.executable, "-I", "-S", "-c", _FIRST_CUDA_DEVICE], capture_output=True, text=True)
    if done.returncode:
        return None
    major, minor, name = done.stdout.strip().split(maxsplit=2)
    return name, int(major), int(minor)
