"""`from_pretrained`. `transformers` loads all that is plain; the quantised layers are read here, one at a time."""

import os
from typing import Any

from tunedb import UsageError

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
    **kwargs: Any,
) -> Any:
    """An accelerated `transformers` model, from a plain or a quantised checkpoint.

    A quantised one may be GPTQ, AWQ, compressed-tensors or FP8. It needs no other library, and its weights are packed
    as they are, without ever being widened. Its class is the one that the checkpoint names.

    `quantize`, `warmup` and `graphs` are those of `accelerate`. All else goes to `from_pretrained` of `transformers`.
    """
    try:
        import transformers
    except ModuleNotFoundError as error:
        raise UsageError('from_pretrained needs transformers: pip install "tunedb[models]"') from error
    from .quantizer import Loading, model_class, without_quantization

    if kwargs.pop("quantization_config", None) is not None:
        raise UsageError("from_pretrained takes no quantization_config. To round a plain checkpoint, give quantize=")
    wants_info = kwargs.pop("output_loading_info", False)
    if not isinstance(config := kwargs.pop("config", None), transformers.PreTrainedConfig):
        hub = {name: kwargs[name] for name in _HUB if name in kwargs}
        config, kwargs = transformers.AutoConfig.from_pretrained(
            config or path_or_id, return_unused_kwargs=True, **kwargs
        )
        kwargs = {name: value for name, value in kwargs.items() if name != "name_or_path"} | hub
    config, quantization = without_quantization(config)
    kind = model_class(config)
    if not kind.__name__.startswith("Auto"):
        kwargs.pop("trust_remote_code", None)
    model, info = kind.from_pretrained(
        path_or_id, config=config, quantization_config=Loading(quantization), output_loading_info=True, **kwargs
    )
    model.hf_quantizer.finish(model)
    if missing := sorted(info["missing_keys"]):
        more = f" and {len(missing) - 1} more" * (len(missing) > 1)
        raise UsageError(f"{path_or_id} lacks {missing[0]}{more}, which would be random")
    accelerate(model, quantize, warmup=warmup, graphs=graphs)
    return (model, info) if wants_info else model
