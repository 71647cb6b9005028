"""A model's recorded calls as lines of a workload, which stand for every batch and length within its limits."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from tunedb import Problem

from ..attention.attention import op as attention
from ..rows.top_k_top_p import FILTERS
from .generation import MOST_BATCH
from .layers.hollow import TOKENS
from .recorder import BATCH, Call, Recorder
from .swaps import generators_of

MAX_BATCH, MAX_CONTEXT = 8, 4096  # by default
STEPS = 256  # of decoding for each prompt, which is how their counts are weighed
CHAIN_KEYS = 1024  # in the cache of the steps that are tuned as a whole

Line = dict[str, Any]


class Limits(NamedTuple):
    batch: int
    context: int


def limits_of(model: Any, max_batch: int | None, max_context: int | None) -> Limits:
    longest = getattr(getattr(model, "config", None), "max_position_embeddings", None) or MAX_CONTEXT
    return Limits(max_batch or MAX_BATCH, max_context or min(MAX_CONTEXT, longest))


def lines_by_device(model: nn.Module, limits: Limits, all_logits: bool = False) -> dict[str, list[Line]]:
    """Those of decoding, and then of prompts. `generate()` needs the logits of only a prompt's last token."""
    recorder, lines = Recorder(model), defaultdict(list)
    steps = recorder.calls_of_graphs() | recorder.calls(1)
    for call, count in steps.items():
        lines[call.device].append(_line(call.problem, STEPS * count, **_sizes_of_steps(call.problem, limits)))
    decoded = {_for_one_token(call, BATCH) for call in steps}
    for call, count in recorder.calls(TOKENS).items():
        if all_logits or not call.is_for_logits:
            is_decoded = _for_one_token(call, BATCH * TOKENS) in decoded
            for sizes in _sizes_of_prompts(call.problem, limits, is_decoded):
                lines[call.device].append(_line(call.problem, count, **sizes))
    return lines


def chain_lines(model: nn.Module, limits: Limits) -> list[Line]:
    """The calls of a decoding step in their order, for each batch size that has a graph."""
    recorder = Recorder(model)
    if not generators_of(dict(model.named_modules())) or recorder.calls_of_graphs():
        return []
    step = recorder.step()
    if not any(problem.op == "decode_attention" for problem in step):
        return []

    def call(problem: Problem, batch: int) -> Line:
        if "M" in problem.shape:
            sizes = {"M": batch * _rows_of_a_token(problem, BATCH)}
        else:
            sizes = {"B": batch, "S": min(CHAIN_KEYS, limits.context)}
        return {"op": problem.op, "shape": problem.shape | sizes}

    batches = [1 << power for power in range(min(limits.batch, MOST_BATCH).bit_length())]
    return [{"chain": [call(problem, batch) for problem in step]} for batch in batches]


def sampling_lines(model: nn.Module, max_batch: int) -> dict[str, list[Line]]:
    """By device, the calls with which `generate()` samples on graphs."""
    lines: dict[str, list[Line]] = defaultdict(list)
    for generator in generators_of(dict(model.named_modules())).values():
        if vocabulary := getattr(generator.config.get_text_config(decoder=True), "vocab_size", None):
            shape = {"M": f"1..{max_batch}", "N": vocabulary}
            calls = [("top_k_top_p", shape | {"dtype": "float32", "filters": filters}) for filters in FILTERS]
            calls.append(("draw", shape))
            lines[str(generator.device)] += [{"op": op, "shape": sizes, "count": STEPS} for op, sizes in calls]
    return lines


def _line(problem: Problem, count: int, **sizes: Any) -> Line:
    return {"op": problem.op, "shape": {**problem.shape, **sizes}, "count": count}


def _rows_of_a_token(problem: Problem, tokens: int) -> int:
    """A norm of each head has several."""
    return max(1, int(problem.shape.get("M", 1)) // tokens)


def _for_one_token(call: Call, tokens: int) -> object:
    shape = {**call.problem.shape, "M": _rows_of_a_token(call.problem, tokens)}
    return call.device, call.problem.op, *shape.items()


def _sizes_of_steps(problem: Problem, limits: Limits) -> dict[str, Any]:
    if "M" not in problem.shape:
        keys = max(limits.context, problem["S"])  # an encoder may have more
        return {"B": f"1..{limits.batch}", "S": f"1..{keys}"}
    rows = _rows_of_a_token(problem, BATCH)
    return {"M": f"{rows}..{rows * limits.batch}"}


def _sizes_of_prompts(problem: Problem, limits: Limits, is_decoded: bool) -> Iterator[dict[str, Any]]:
    """Less those that decoding has too."""
    if problem.op == "attention":
        for length in _prompt_lengths(limits.context):
            for mask in ("causal", "boolean"):  # a padded batch has a mask tensor
                yield {"B": f"1..{limits.batch}", "L": length, "S": length, "mask": mask}
    elif "M" in problem.shape:
        rows = _rows_of_a_token(problem, BATCH * TOKENS)
        least = rows * limits.batch + 1 if is_decoded else rows
        most = rows * limits.batch * limits.context
        if least <= most:
            yield {"M": f"{least}..{most}"}


def _prompt_lengths(longest: int) -> list[int]:
    """One for each bucket of `attention`. Past its last edge they end at powers of two."""
    edges = [*attention.sizes["L"]]
    edges += [1 << power for power in range(edges[-1].bit_length(), 63)]
    lengths = [edge for edge in edges if edge < longest] + [longest]
    return [length for length in lengths if length > 1]
