"""The device time that a program spends in its Triton kernels, before tuning and after."""

from collections.abc import Collection, Sequence
from pathlib import Path

from ..core.kernel_names import is_widened
from ..lookup.catalog import Catalog
from ..workloads import workload as workloads
from .gains import sections
from .results import KernelTime
from .studies import Study, studies


def kernel_times(found: Sequence[Study]) -> list[KernelTime]:
    """Costliest first. With no workload, each tuned problem counts as one launch.

    Where anything was widened, "before" is the unpatched program, whose autotuner would find a list's winner too.
    """
    kernels = [study for study in found if study.section.is_triton_kernel and not study.section.replaced_by]
    has_widened = any(is_widened(study.section.spec.sizes) for study in kernels)
    times = [_time_of(study, has_widened) for study in kernels]
    launched = [time for time in times if time.before_us or time.other_launches]
    return sorted(launched, key=lambda time: (time.gpu, -time.before_us))


def of_a_job(db: Path, tuned: Collection[tuple[str, str]], workload: workloads.Workload) -> list[KernelTime]:
    """`tuned` has the op and the GPU of each kernel that the job reached."""
    ops = sorted({op for op, _ in tuned})
    lines = [{"op": line.op, "shape": line.shape, "count": line.count} for line in workloads.read(workload, ops)]
    with Catalog(db) as catalog:
        found = [s for s in sections(catalog, ops, None, lines) if (s.spec.name, s.gpu) in tuned]
        return kernel_times(studies(catalog, found))


def _time_of(study: Study, has_widened: bool) -> KernelTime:
    section = study.section
    from_its_default = is_widened(section.spec.sizes) or not has_widened
    launches, before_us, after_us = 0.0, 0.0, 0.0
    for race in study.problems:
        if race.time_us:
            count = 1 if race.launches is None else race.launches
            launches += count
            before_us += count * (race.default_us if race.default_us and from_its_default else race.time_us)
            after_us += count * race.time_us
    return KernelTime(
        section.spec.name,
        section.gpu,
        is_widened(section.spec.sizes),
        None if section.uncovered_calls is None else launches,
        section.uncovered_calls or 0,
        before_us,
        after_us,
        study.change,
    )
