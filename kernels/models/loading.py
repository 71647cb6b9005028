"""`from_pretrained`. `transformers` loads all that is plain; the quantised layers are read here, one at a time."""

import os
from functools import partial
from pathlib import Path
from typing import Any

from tunedb import UsageError

from ..checkpoints import beside
from ..checkpoints.folders import restore
from .accelerate import accelerate

_HUB = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
    "trust_remote_code",
)


def from_pretrained(
    path_or_id: str | os.PathLike[str],
    *,
    quantize: str | None = None,
    warmup: bool = True,
    graphs: bool = False,
    max_batch: int | None = None,
    max_context: int | None = None,
    **kwargs: Any,
) -> Any:
    """An accelerated `transformers` model, from a plain or a quantised checkpoint.

    A quantised one may be GPTQ, AWQ, compressed-tensors or FP8. It needs no other library, and its weights are packed
    as they are, without ever being widened. Its class is the one that the checkpoint names. A checkpoint is read whole.
    An unknown key of its quantisation config, an unknown tensor and a missing tensor are each a `UsageError`.

    `quantize`, `warmup`, `graphs`, `max_batch` and `max_context` are those of `accelerate`. All else goes to
    `from_pretrained` of `transformers`.
    """
    try:
        import transformers
    except ModuleNotFoundError as error:
        raise UsageError("from_pretrained needs transformers: pip install transformers") from error
    from .inventory import OPTIONS
    from .quantizer import Loading, model_class, without_quantization

    if kwargs.pop("quantization_config", None) is not None:
        raise UsageError("from_pretrained takes no quantization_config. To round a plain checkpoint, give quantize=")
    if kwargs.get("state_dict") is not None:
        raise UsageError("from_pretrained takes no state_dict. Load that with transformers, and call accelerate")
    restore(Path(path_or_id, kwargs.get("subfolder") or ""))
    options = {name: kwargs[name] for name in OPTIONS if name in kwargs}
    wants_info = kwargs.pop("output_loading_info", False)
    hub = {name: kwargs[name] for name in _HUB if name in kwargs}
    if not isinstance(config := kwargs.pop("config", None), transformers.PreTrainedConfig):
        config, kwargs = transformers.AutoConfig.from_pretrained(
            config or path_or_id, return_unused_kwargs=True, **kwargs
        )
        kwargs = {name: value for name, value in kwargs.items() if name != "name_or_path"} | hub
    find, given = partial(_find, path_or_id, hub), getattr(config, "quantization_config", None) or {}
    config, quantization = without_quantization(config)
    described = beside.read(find, given if isinstance(given, dict) else given.to_dict())
    if file := described and beside.weights_file(find, described):
        config.transformers_weights = file
    kind = model_class(config)
    if not kind.__name__.startswith("Auto"):
        kwargs.pop("trust_remote_code", None)
    loading = Loading(quantization, described, **options)
    model, info = kind.from_pretrained(
        path_or_id, config=config, quantization_config=loading, output_loading_info=True, **kwargs
    )
    if missing := sorted(info["missing_keys"]):
        more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise UsageError(f"{path_or_id} lacks {missing[0]}{more}, which would be random")
    model.hf_quantizer.finish(model)
    if file:  # which a save would not write
        vars(model.config).pop("transformers_weights", None)
    accelerate(model, quantize, warmup=warmup, graphs=graphs, max_batch=max_batch, max_context=max_context)
    return (model, info) if wants_info else model


def _find(path_or_id: str | os.PathLike[str], hub: dict[str, Any], name: str) -> str | None:
    from transformers.utils import cached_file

    if Path(path_or_id).is_file():
        return None
    optional = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
    return cached_file(path_or_id, name, **hub, **optional)  # type: ignore[no-any-return]
