"""Which config of today's code an imported row means."""

from collections.abc import Callable, Iterable
from functools import cache

from ..core.kernel_names import stored_knobs
from ..core.records import Candidate

_UNSAID = {"num_warps": 4, "num_stages": 3, "num_ctas": 1}  # what Triton takes where a config is silent


def speller(candidates: Iterable[Candidate]) -> Callable[[Candidate], Candidate]:
    """Gives each as it is among `candidates`. A file may have other capitals, and more or fewer launch options."""

    @cache
    def known() -> dict[Candidate, Candidate]:
        listed = [*candidates]
        return {_meaning(candidate): candidate for candidate in reversed(listed)} | dict(
            zip(listed, listed, strict=True)
        )

    return lambda stored: known().get(stored) or known().get(_meaning(stored), stored)


def _meaning(candidate: Candidate) -> Candidate:
    knobs = {name.casefold(): value for name, value in stored_knobs(candidate.config).items()}
    return Candidate.of(candidate.backend.casefold(), _UNSAID | knobs)
