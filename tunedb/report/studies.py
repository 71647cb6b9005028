"""One op on one GPU, as its author wants it: every problem's configs, the knobs' values, and the change to make."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from ..core.kernel_names import is_widened
from ..core.records import Tuning
from ..lookup.catalog import Catalog
from ..lookup.rejections import UNSAFE, Viewpoint
from . import source_changes
from .gains import Section
from .knobs import KnobValue, knob_values
from .source_changes import Change
from .trials import Race, race_of


@dataclass(frozen=True)
class Study:
    """Its problems come costliest first. Only a Triton kernel has a `change`."""

    section: Section
    problems: list[Race]
    knobs: list[KnobValue]
    change: Change | None

    def as_json(self) -> dict[str, Any]:
        return {
            "op": self.section.spec.name,
            "gpu": self.section.gpu,
            "problems": [*map(asdict, self.problems)],
            "knobs": [*map(asdict, self.knobs)],
            "change": self.change and asdict(self.change),
        }


def studies(catalog: Catalog, found: Sequence[Section], of_any_op: bool = False) -> list[Study]:
    """Of the Triton kernels among these."""
    return [study(catalog, section) for section in found if of_any_op or section.is_triton_kernel]


def study(catalog: Catalog, section: Section) -> Study:
    def race(tuning: Tuning, launches: float | None) -> Race:
        problem = tuning.problem
        ladder = catalog.ladder(problem, tuning.target)
        return race_of(tuning, launches, lambda candidate: ladder.is_banned([candidate], problem))

    races = [race(row.tuning, row.calls) for row in section.rows if row.tuning]
    races.sort(key=lambda race: (-(race.launches or 0) * (race.default_us or 0), -(race.default_us or 0)))
    return Study(section, races, knob_values(races), _change(catalog, section, races))


def _change(catalog: Catalog, section: Section, races: Sequence[Race]) -> Change | None:
    """Imported rows were not checked."""
    if not section.is_triton_kernel or section.replaced_by or any(row.result.origin for row in section.rows):
        return None
    unsafe = {trial.candidate for race in races for trial in race.configs if trial.is_banned}
    for target in {row.tuning.target for row in section.rows if row.tuning}:
        unsafe.update(catalog.rejections.anywhere(section.spec.name, Viewpoint(target, None), UNSAFE))
    if is_widened(section.spec.sizes):
        return source_changes.of_a_widened_kernel(section.spec, races, unsafe)
    return source_changes.of_a_listed_kernel(races, unsafe)
