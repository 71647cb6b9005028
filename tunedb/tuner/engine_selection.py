"""What `tune --engine` is for: the engine's config files, its `@triton.autotune` kernels, and a plug-in's calls."""

import json
import logging
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from importlib import import_module
from pathlib import Path
from typing import Any

from ..core import registry
from ..core.errors import TunedbError, UsageError
from ..core.files import scratch
from ..core.kernel_names import plain_name
from ..core.records import Target
from ..core.shapes import dtype_of, parse_pairs, size_of
from ..formats import vllm
from ..report.results import JobReport, TokenTime
from ..workloads import call_counts, engine_models, hybrid_models, models, replay_folder
from ..workloads import workload as workloads
from .selection import Scope, Selection

log = logging.getLogger("tunedb")

ENGINES = "tunedb.integrations.engines"
PROMPT_STEP = 2048  # the tokens on which a hybrid model's kernels are tuned


@contextmanager
def selection_of(engine: str, scope: Scope, device: str | None) -> Iterator[Selection]:
    """Before it is given, the user is told what the engine would not use. Its recorded calls last until the end."""
    if engine not in vllm.ENGINES:
        raise UsageError(f"--engine takes {' or '.join(vllm.ENGINES)}, and not {engine!r}")
    if scope.model is None and not scope.shapes:
        raise UsageError(f"--engine {engine} needs --model or --shape")
    if scope.model is None and not {*scope.ops} <= {*vllm.kernel_ops(engine)}:
        raise UsageError(
            f"with --engine {engine} and --shape, the only ops are {' and '.join(vllm.kernel_ops(engine))}"
        )
    job = _Job(engine, scope, device)
    with scratch() as folder:
        lines = [*job.file_lines(), *job.plugin_lines()]
        calls = job.hybrid_calls(folder)
        if missing := {*scope.ops} - {line.op for line in lines} - {name for call in calls for name in _names(call)}:
            raise UsageError(". ".join([f"there is no problem of {min(missing)} to tune", *job.left_out]))
        if not (lines or calls):
            news_first = sorted(job.left_out, key=job.expected.__contains__)
            raise UsageError(f"{'; '.join(news_first)}. There is nothing to tune")
        for reason in job.left_out:
            if reason not in job.expected:
                log.warning("%s", reason)
        yield Selection(lines=lines, calls=calls)


def with_token_times(report: JobReport, engine: str, scope: Scope) -> JobReport:
    """They are from the function `token_times`, beside the one that gives the plug-in's calls."""
    entry = registry.entry_points("engines").get(engine)
    if entry is None or scope.model is None or scope.ops or report.interrupted:
        return report
    try:
        times = import_module(entry.module).token_times(models.read_config(scope.model), report.db, **_how(scope))
    except UsageError:  # the user has been told
        return report
    return replace(report, tokens=[TokenTime(*each) for each in times])


def _how(scope: Scope) -> dict[str, Any]:
    return asdict(replace(scope.serving, dtype=dtype_of(scope.serving.dtype) or scope.serving.dtype))


class _Job:
    def __init__(self, engine: str, scope: Scope, device: str | None) -> None:
        self._engine, self._scope, self._device = engine, scope, device
        self._config = {} if scope.model is None else models.read_config(scope.model)
        self._backends = import_module(f"{ENGINES}.{engine}_backends")
        self.left_out: list[str] = []  # why a part has nothing to tune
        self.expected: list[str] = []  # those reasons that are no news

    def file_lines(self) -> list[workloads.Line]:
        """Every batch of a config file, for the model's layers and for the shapes. It imports the engine's ops."""
        moe, block_fp8 = vllm.kernel_ops(self._engine)
        if not (self._is_wanted(moe) or self._is_wanted(block_fp8)):
            return []
        shapes = [parse_pairs(shape) if isinstance(shape, str) else shape for shape in self._scope.shapes]
        loading = engine_models.Loading()
        if self._scope.model is not None:
            try:
                derived = engine_models.shapes_of(self._config, self._scope.serving, self._engine)
            except engine_models.NoFiles as reason:
                self.left_out.append(str(reason))
                if not engine_models.has_experts(self._config):
                    self.expected.append(str(reason))
            else:
                loading = engine_models.loading_of(self._config, self._scope.serving)
                shapes = [*(self._backends.as_loaded(shape, loading) for shape in derived), *shapes]
        lines = []
        for shape in shapes:
            given = {str(name).upper() for name in shape}
            op = moe if "E" in given else block_fp8
            batches = {} if "M" in given else {"M": vllm.BATCHES}
            if self._is_wanted(op):
                lines.append(workloads.Line("", op, {**shape, **batches}))
        if lines:
            registry.import_ops(f"{ENGINES}.{self._engine}")
            self._say_which_files_stay_shut(lines, loading)
        return lines

    def plugin_lines(self) -> list[workloads.Line]:
        """A package announces, under an engine's name, a function that gives what its plug-in calls for a model."""
        serving, entry = self._scope.serving, registry.entry_points("engines").get(self._engine)
        if entry is None and (serving.max_batch, serving.max_context) != (None, None):
            raise UsageError(f"{self._engine}'s files cover every batch, so give no --max-batch or --max-context")
        if entry is None or self._scope.model is None or not any(map(self._is_wanted, registry.announced())):
            return []
        try:
            lines = workloads.read([*entry.load()(self._config, **_how(self._scope))], self._scope.ops)
        except UsageError as reason:
            self.left_out.append(f"the plug-in's calls are left out: {reason}")
            return []
        return [replace(line, place=f"the plug-in's {line.op}") for line in lines]

    def hybrid_calls(self, folder: Path) -> list[replay_folder.Recorded]:
        """Those of the engine's own kernels, as it reads a prompt with a few of the model's layers."""
        declared = {*vllm.kernel_ops(self._engine), *registry.names()}
        wants_only_ops = self._scope.ops and {*self._scope.ops} <= declared
        if self._engine != "vllm" or wants_only_ops or not hybrid_models.is_hybrid(self._config):
            return []
        serving = self._scope.serving
        ranks = 1 if serving.tensor_parallel is None else size_of("tensor_parallel", serving.tensor_parallel)
        small = hybrid_models.small_config(self._config, ranks, 4 * PROMPT_STEP)
        sizes = hybrid_models.delta_head_sizes(self._config)
        if sizes and (objection := self._backends.delta_objection(sizes, self._target())):
            log.warning("%s", objection)
        log.warning("starting vLLM with a few of the model's layers, to see which of its own kernels they call")
        try:
            return record_prompt(small, dtype_of(serving.dtype) or "auto", folder, self._scope.ops)
        except TunedbError as reason:
            self.left_out.append(str(reason))
            return []

    def _say_which_files_stay_shut(self, lines: list[workloads.Line], loading: engine_models.Loading) -> None:
        backends, target = self._backends, self._target()
        if target.maker != "nvidia":
            log.warning("to be sure that %s opens these files, start it with %s", backends.NAME, backends.FLAGS)
            return
        objections = [
            backends.objection(problem, loading, target) for problem in Selection(lines=lines).problems(False)
        ]
        for objection in filter(None, dict.fromkeys(objections)):
            log.warning("%s", objection)

    def _target(self) -> Target:
        from ..runtime import devices

        return devices.target_of(devices.pick(self._device))

    def _is_wanted(self, op: str) -> bool:
        return op in self._scope.ops or not self._scope.ops


def record_prompt(
    config: Mapping[str, Any], dtype: str, folder: Path, ops: Sequence[str] = (), step: int = PROMPT_STEP
) -> list[replay_folder.Recorded]:
    """Runs vLLM on a model with this config. The calls' files are in `folder`."""
    (model := folder / "model").mkdir()
    (model / "config.json").write_text(json.dumps(config))
    command = [sys.executable, "-P", "-m", f"{ENGINES}.vllm_prefill", str(model), dtype, str(step)]
    recording = call_counts.record(command, None, folder / "calls", patches=["triton"])
    if not (model / "finished").exists():
        if not recording.status:  # it was stopped through us
            raise KeyboardInterrupt
        raise TunedbError(f"vLLM's own kernels are left out, since it could not run the model: {_cause(model / 'log')}")
    if recording.loss or not recording.calls:
        raise TunedbError(f"vLLM's own kernels are left out: {recording.loss or 'it called none that it tunes'}")
    return replay_folder.read(folder / "calls", ops)[1]


def _cause(output: Path) -> str:
    """The exception that ended a program; a library's farewells may follow it."""
    lines = output.read_text(errors="replace").splitlines() if output.exists() else []
    errors = [line for line in lines if re.match(r"(\[rank\d+\]: )?[\w.]*(Error|Exception)\b|  Value error", line)]
    return (errors or lines or ["it ended with no word"])[-1].removeprefix("[rank0]: ").strip()


def _names(call: replay_folder.Recorded) -> tuple[str, str]:
    return call.entry["op"], plain_name(call.entry["op"])
