"""The configs beyond the program's own launch: other launch options, and new combinations of a list's values."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice, product
from typing import Any

import triton

from ...core.kernel_names import BACKEND, LAUNCH_OPTIONS
from ...core.records import Candidate, Target
from ...lookup.widened import changes
from ..identity import candidates_of
from .usage import Usage

_WARPS, _STAGES = (1, 2, 4, 8, 16, 32), (1, 2, 3, 4, 5, 6)
# Each maker's options and their values. None leaves one to the compiler.
VALUES: Mapping[str, Mapping[str, Sequence[Any]]] = {
    "nvidia": {"num_warps": _WARPS, "num_stages": _STAGES, "maxnreg": (None, 64, 128, 168, 255)},
    "amd": {
        "num_warps": _WARPS[:-1],
        "num_stages": _STAGES[:3],
        "waves_per_eu": (None, 1, 2, 3, 4),
        "matrix_instr_nonkdim": (None, 16, 32),
        "kpack": (None, 2),
    },
    "intel": {"num_warps": _WARPS, "num_stages": _STAGES[:4], "grf_mode": (None, "128", "256")},
}
DEFAULT_WARPS, DEFAULT_STAGES = 4, {"nvidia": 3, "amd": 2, "intel": 2}  # Triton's
REGISTERS = 2048  # that the threads of a block share, for each thread of a warp
FARTHEST_WARPS = 4  # one step multiplies or divides them by at most this
MOST_PER_WARP = 2048  # elements of the largest block. With more, compiling takes minutes and the kernel spills
MAX_PRODUCT = 4096  # combinations of a list's values that are looked at
MAX_COMBINATIONS, STEP_COMBINATIONS = 128, 16  # that may be tried, and that are in one step

_OF_A_CONFIG = "num_warps", "num_stages", "num_ctas", "maxnreg"


def maker_of(target: Target) -> str:
    """The interpreter ignores options, and stands in for an NVIDIA GPU."""
    return target.maker or "nvidia"


def config_of(knobs: Mapping[str, Any], pre_hook: Any = None) -> Any:
    """A `triton.Config` that sets these, and no option of its own accord."""
    others = {name: value for name, value in knobs.items() if name not in _OF_A_CONFIG and value is not None}
    others |= {name: None for name, value in knobs.items() if value is None and name not in LAUNCH_OPTIONS}
    return triton.Config(others, **{name: knobs.get(name) for name in _OF_A_CONFIG}, pre_hook=pre_hook)


def combinations(listed: Sequence[Any]) -> dict[Candidate, Any]:
    """Those of the list's values that it lacks. Its configs must have the same knobs.

    A list with a hook has none: the hook of the program's own config has run by the time that another is chosen.
    """
    knobs = [config.all_kwargs() for config in listed]
    has_hook, names = any(config.pre_hook for config in listed), {frozenset(config.kwargs) for config in listed}
    if has_hook or len(names) != 1 or any("ir_override" in config for config in knobs):
        return {}
    values: dict[str, list[Any]] = {name: [] for config in knobs for name in config}
    for name, seen in values.items():
        for config in knobs:
            if config.get(name) not in seen:
                seen.append(config.get(name))
    every = islice(product(*values.values()), MAX_PRODUCT)
    configs = candidates_of(config_of(dict(zip(values, row, strict=True))) for row in every)
    known = candidates_of(listed)
    return {candidate: config for candidate, config in configs.items() if candidate not in known}


def nearest(centre: Candidate, among: Collection[Candidate]) -> list[Candidate]:
    """Those that differ in the fewest knobs first."""
    return sorted(among, key=lambda candidate: len(changes(candidate, centre)))


def with_options(own: Candidate, options: Mapping[str, Any]) -> Candidate:
    kept = {name: value for name, value in own.config.items() if name not in options}
    return Candidate.of(BACKEND, kept | {name: value for name, value in options.items() if value is not None})


def every_option(maker: str) -> list[dict[str, Any]]:
    values = VALUES[maker]
    return [dict(zip(values, row, strict=True)) for row in product(*values.values())]


class Space(Mapping[Candidate, Any]):
    """Each legal candidate's config. It lists only the program's own, and those that have been asked for.

    `fixed` are options that may not change. `admit` has the last word on each config, so a stored one is only data.
    It gives the config with all that the heuristics add, or None. `written` has each as its author would write it.
    """

    def __init__(
        self,
        own: Candidate,
        config: Any,
        launched: Any,
        combined: Callable[[], Mapping[Candidate, Any]],
        admit: Callable[[Candidate, Any], Any],
        fixed: Collection[str],
    ) -> None:
        self.own, self._combine, self._admit, self._fixed = own, combined, admit, fixed
        self.written: dict[Candidate, Any] = {own: config}
        self._configs: dict[Candidate, Any] = {own: launched}
        self._refused: set[Candidate] = set()

    @cached_property
    def _combined(self) -> Mapping[Candidate, Any]:
        return self._combine()

    def __iter__(self) -> Iterator[Candidate]:
        return iter([*self._configs])

    def __len__(self) -> int:
        return len(self._configs)

    def __getitem__(self, candidate: Candidate) -> Any:
        if candidate not in self._configs and candidate not in self._refused:
            config = self._with_other_options(candidate) or self._combined.get(candidate)
            if config and (launched := self._admit(candidate, config)):
                self.written[candidate], self._configs[candidate] = config, launched
            else:
                self._refused.add(candidate)
        return self._configs[candidate]

    def whole(self, maker: str) -> list[Candidate]:
        """All that a descent may reach."""
        own, default = self.own.config, {"num_stages": DEFAULT_STAGES[maker]}
        values = {name: [*dict.fromkeys([own.get(name), *values])] for name, values in VALUES[maker].items()}
        varied = [with_options(self.own, dict(zip(values, row, strict=True))) for row in product(*values.values())]
        distinct = {with_options(c, default | c.config): c for c in reversed(varied)}
        return [candidate for candidate in (*distinct.values(), *self._reachable) if candidate in self]

    def neighbours(self, candidate: Candidate, maker: str, usage: Usage) -> list[Candidate]:
        """Its options a step away, and the nearest combinations."""
        combined = (c for c in nearest(candidate, self._reachable) if c != candidate and c in self)
        found = [*islice(combined, STEP_COMBINATIONS)]
        if self._with_other_options(candidate):
            steps = (with_options(candidate, step) for step in self._steps(candidate.config, maker, usage))
            found[:0] = [step for step in steps if step in self]
        return [*dict.fromkeys(found)]

    @cached_property
    def _reachable(self) -> list[Candidate]:
        return nearest(self.own, self._combined)[:MAX_COMBINATIONS]

    def _steps(self, config: Mapping[str, Any], maker: str, usage: Usage) -> list[dict[str, Any]]:
        """With no pipeline, a single look confirms that stages change nothing. With one, warps move with them."""
        values, default = VALUES[maker], DEFAULT_STAGES[maker]
        warps, stages = config["num_warps"], config.get("num_stages", default)
        roomy = [n for n in values["num_warps"] if usage.block <= MOST_PER_WARP * n] or values["num_warps"][-1:]
        if FARTHEST_WARPS * warps <= roomy[0]:  # any other step would be as slow to compile, and spill as much
            return [{"num_warps": n} for n in values["num_warps"] if 2 * n >= roomy[0]]
        near = [n for n in values["num_warps"] if n != warps and warps / FARTHEST_WARPS <= n <= warps * FARTHEST_WARPS]
        near = [n for n in near if n > warps or n in roomy]
        if usage.has_pipeline:
            depths = [n for n in values["num_stages"] if n != stages and n <= stages + 2]
        else:
            depths = [n for n in values["num_stages"] if n != stages and n <= 2][:1]
        unset = default if "num_stages" not in self.own.config else None  # which has no candidate of its own
        by_stages = [{"num_stages": None if n == unset else n} for n in depths]
        steps = [*({"num_warps": n} for n in near), *by_stages]
        for name in sorted(values.keys() - {"num_warps", "num_stages"}):
            fitting = [v for v in values[name] if name != "maxnreg" or not v or v * warps <= REGISTERS]
            steps += [{name: value} for value in fitting if value != config.get(name)]
        if usage.has_pipeline:
            deeper = [step for n, step in zip(depths, by_stages, strict=True) if n > stages]
            steps += [{"num_warps": n, **step} for n in near if n in (warps // 2, warps * 2) for step in deeper]
        return steps

    def _with_other_options(self, candidate: Candidate) -> Any:
        changed, config = changes(candidate, self.own), self.written[self.own]
        for name, value in changed.items():
            allowed = [option for values in VALUES.values() for option in values.get(name, ())]
            if name in self._fixed or not any(type(value) is type(option) and value == option for option in allowed):
                return None
        if candidate.backend != BACKEND or with_options(self.own, changed) != candidate:
            return None
        return config_of(config.all_kwargs() | changed, config.pre_hook)
