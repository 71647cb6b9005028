"""Whether to pad a product's sizes to what the matrix unit likes. The default mode benchmarks that too."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ...core.records import BackendSpec, Candidate, Target
from ...runtime.codegen import Bound
from . import adapter, choices
from .case import InductorCase, random_like
from .fusions import of_matrices

PLAIN, PADDED = Candidate.of(choices.STOCK, {"padded": False}), Candidate.of(choices.STOCK, {"padded": True})


class PaddingCase(InductorCase):
    def __init__(self, a: Tensor, b: Tensor) -> None:
        sizes, traits = of_matrices(a, b)
        self._matrices, exact = (a, b), {name: (size, "exact") for name, (size, _) in sizes.items()}
        super().__init__(*choices.problem_of("padding", exact, traits, dict[str, BackendSpec]()), a.device)  # type: ignore[arg-type]

    def candidates(self, target: Target) -> list[Candidate]:
        return [PLAIN, PADDED]

    def start(self, candidate: Candidate) -> Callable[[], Bound]:
        return lambda: adapter.padded_product if candidate == PADDED else torch.matmul

    def arguments(self) -> Mapping[str, Any]:
        generator, scale = torch.Generator(self.device).manual_seed(0), self.problem["K"] ** -0.25
        return {name: random_like(matrix, generator, scale) for name, matrix in zip("ab", self._matrices, strict=True)}


def should_pad(a: Tensor, b: Tensor) -> bool | None:
    (case := PaddingCase(a, b)).tune_if_asked()
    candidate = choices.choose(case.op, case.problem, case.target, (PLAIN, PADDED).__contains__).candidate
    if candidate != choices.DEFAULT:
        return candidate == PADDED
    return False if PADDED in choices.evidence_of(case.op, case.problem, case.target).suspects else None
