"""The file in which AutoGPTQ, GPTQModel and AutoAWQ describe a checkpoint. config.json may say less, or nothing."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tunedb import UsageError

Find = Callable[[str], str | None]  # gives the path of one of the checkpoint's files, if it has that

_METHODS = {"quantize_config.json": "gptq", "quant_config.json": "awq"}  # of a file that names none
_MUST_AGREE = "quant_method", "format", "checkpoint_format", "version"  # the tensors would fit either value


def read(find: Find, given: dict[str, Any]) -> dict[str, Any]:
    """Its fields, and `given`, which are those of config.json. Empty if there is no such file."""
    if given.get("quant_method") == "compressed-tensors":
        return {}
    for name, method in _METHODS.items():
        if path := find(name):
            try:
                fields = {**json.loads(Path(path).read_bytes())}
            except (ValueError, TypeError) as error:
                raise UsageError(f"{path} is not a JSON object: {error}") from error
            for key in _MUST_AGREE:
                if len({str(each[key]).lower() for each in (fields, given) if each.get(key)}) > 1:
                    raise UsageError(f"{path} has {key}={fields[key]!r}, and config.json {given[key]!r}. Correct one")
            return {"quant_method": method} | fields | {key: value for key, value in given.items() if value is not None}
    return {}


def weights_file(find: Find, fields: dict[str, Any]) -> str | None:
    """AutoGPTQ's name for it. None if it has the usual one."""
    for stem in (
        "model",
        fields.get("model_file_base_name"),
        f"gptq_model-{fields.get('bits')}bit-{fields.get('group_size')}g",
    ):
        for name in f"{stem}.safetensors", f"{stem}.safetensors.index.json":
            if stem and find(name):
                return None if stem == "model" else name
    return None
