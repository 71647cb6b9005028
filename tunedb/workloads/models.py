"""A model's workload, from its `config.json` alone."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from ..core import registry, settings
from ..core.errors import TunedbError, UsageError
from ..core.shapes import dtype_of
from . import workload

MAX_BYTES = 256 << 20  # a list of the layers that are not quantised can take several MiB


@dataclass(frozen=True)
class Serving:
    """How the model will be run. None stands for the default."""

    tensor_parallel: int | None = None
    quantize: str | None = None
    dtype: str | None = None
    max_batch: int | None = None
    max_context: int | None = None

    def require(self, model: settings.PathLike | None) -> None:
        if model is None and self != Serving():
            raise UsageError(
                "--tensor-parallel, --quantize, --dtype, --max-batch and --max-context go only with --model"
            )


def lines_of(model: settings.PathLike, serving: Serving, ops: Collection[str] = ()) -> list[workload.Line]:
    derived = workload.of_ops(workload_of(read_config(model), serving), ops)
    return [replace(line, place=f"the model's {line.op}") for line in derived]


def read_config(model: settings.PathLike) -> dict[str, Any]:
    """`model` is a file, a folder that holds `config.json`, or a Hugging Face id."""
    path = Path(model).expanduser()
    if path.is_dir():
        path /= "config.json"
    elif not path.exists() and path.suffix != ".json" and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", str(model)):
        path = _download(str(model))
    try:
        with path.open("rb") as file:
            if len(data := file.read(MAX_BYTES + 1)) > MAX_BYTES:
                raise ValueError(f"it is over {MAX_BYTES >> 20} MiB")
        if not isinstance(config := json.loads(data), dict):
            raise ValueError("it is not a JSON object")
    except OSError as error:
        raise UsageError(f"cannot read the model's config {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not a model's config.json: {error}") from error
    return config


def _download(name: str) -> Path:
    try:
        from huggingface_hub import hf_hub_download
    except ModuleNotFoundError as error:
        raise UsageError(
            f"{name} is no file here. To look for it on Hugging Face: pip install huggingface_hub"
        ) from error
    try:
        return Path(hf_hub_download(name, "config.json"))
    except Exception as error:  # its errors have no common class
        reason = str(error).strip().partition("\n")[0]
        raise TunedbError(f"{name} is no file here, and Hugging Face did not give its config.json: {reason}") from error


def workload_of(config: Mapping[str, Any], serving: Serving) -> list[dict[str, Any]]:
    """A package announces, under the name of each `model_type` that it knows, a function that gives its workload.

    The one named "default" is asked for any other type.
    """
    known, family = registry.entry_points("models"), config.get("model_type")
    if not isinstance(family, str) or not (entry := known.get(family) or known.get("default")):
        raise UsageError(
            f"the model's type is {family!r}, from which nothing can be derived. "
            "Run `tunedb record -o FILE -- COMMAND`, and tune with --workload FILE"
        )
    dtype = dtype_of(serving.dtype) or serving.dtype
    return list(entry.load()(config, **asdict(replace(serving, dtype=dtype))))
