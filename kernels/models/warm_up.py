"""Compiling all that an accelerated model may launch, so that no request waits for the compiler."""

import logging
from contextlib import suppress
from itertools import chain

from torch import nn

import tunedb

from .generation import MOST_BATCH
from .lines import Limits, Line, lines_by_device, sampling_lines

log = logging.getLogger("tunedb")

_OTHER_WAYS = (
    "`tunedb tune --model` tunes all of a model's calls. If fewer sizes were tuned on purpose, "
    "give accelerate that max_batch and max_context, or warmup=False"
)


def warm_up(model: nn.Module, limits: Limits, graphs: bool) -> None:
    """A strict database's miss is raised. After any other failure, a binary is compiled by its first call."""
    if not any(tensor.is_cuda for tensor in chain(model.parameters(), model.buffers())):
        return
    try:
        try:
            _load(lines_by_device(model, limits, all_logits=True))
        except tunedb.MissError:  # `tune --model` leaves out the logits of all but the last token
            _load(lines_by_device(model, limits))
        if graphs and not tunedb.is_batch_invariant():
            _load(sampling_lines(model, limits.batch))
            with suppress(tunedb.MissError):  # a strict database need only cover the limits
                _load(sampling_lines(model, MOST_BATCH))
    except tunedb.MissError as miss:
        raise tunedb.MissError(f"{miss}\n{_OTHER_WAYS}") from None
    except tunedb.TunedbError as error:
        log.warning("the model's warm-up stopped early: %s", error)


def _load(calls: dict[str, list[Line]]) -> None:
    for device, lines in calls.items():
        if device.startswith("cuda"):
            tunedb.warmup(lines, device)
