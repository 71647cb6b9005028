"""All that the plug-in would call for a model, from its `config.json` alone, for `tunedb tune --engine vllm`."""

import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch

from tunedb import UsageError

from . import races
from . import rivals as rivals  # so that they are timed

MAX_CONTEXT, MAX_TOKENS = 16384, 8192  # by default; a longer context, or a larger step, wins with the same candidates


def workload_of(config: Mapping[str, Any], **serving: Any) -> list[dict[str, Any]]:
    """`serving` has `tensor_parallel`, `quantize`, `dtype`, `max_batch` and `max_context`; None is the default."""
    parts = parts_for(config, **serving)
    return import_module(".survey", __package__).lines_of(parts)  # type: ignore[no-any-return]


def token_times(config: Mapping[str, Any], db: Path, **serving: Any) -> list[tuple[int, float, float]]:
    """For some batches, the microseconds of a step's kernels in vLLM and with the plug-in, by the rows in `db`."""
    races.read_afresh(db)
    try:
        parts = parts_for(config, **serving)
        return [*import_module(".forecast", __package__).token_times(parts)]
    finally:
        races.read_afresh()


def parts_for(config: Mapping[str, Any], **serving: Any) -> list[Any]:
    """vLLM builds one GPU's share of the model, with no weights, and the plug-in goes through it as if to serve."""
    try:
        from pydantic import ValidationError
        from vllm.config import set_current_vllm_config
        from vllm.model_executor.model_loader.utils import initialize_model
        from vllm.utils.torch_utils import set_default_torch_dtype

        from . import survey
        from .server import reason_to_stay_out
    except ImportError as error:
        raise UsageError(
            f"the plug-in's calls are found by vLLM's own code, which cannot be imported: {error}"
        ) from error
    try:
        engine = _engine_config(config, serving)
        with _as_first_rank(engine.parallel_config.tensor_parallel_size), set_current_vllm_config(engine):
            if reason := reason_to_stay_out(engine):
                raise UsageError(f"the plug-in would leave this model to vLLM: {reason}")
            with set_default_torch_dtype(engine.model_config.dtype), torch.device("meta"):
                model = initialize_model(engine)
            return survey.parts_of(model, engine)
    except UsageError:
        raise
    except ValidationError as error:
        raise UsageError(f"vLLM cannot build the model: {_first_sentence(error.errors()[0]['msg'])}") from error
    except (ValueError, AssertionError, NotImplementedError) as error:
        raise UsageError(f"vLLM cannot build the model: {error}") from error


def _first_sentence(message: str) -> str:
    return message.removeprefix("Value error, ").partition(". ")[0].removesuffix(".")


def _engine_config(config: Mapping[str, Any], serving: Mapping[str, Any]) -> Any:
    from vllm import EngineArgs

    if serving["quantize"]:
        raise UsageError(
            "vLLM takes a model's quantisation from its config: give the quantised model, and no --quantize"
        )
    longest = (config.get("text_config") or config).get("max_position_embeddings") or MAX_CONTEXT
    with TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config), encoding="utf-8")
        return EngineArgs(
            folder,
            load_format="dummy",
            skip_tokenizer_init=True,
            language_model_only=True,
            dtype=serving["dtype"] or "auto",
            tensor_parallel_size=int(serving["tensor_parallel"] or 1),
            distributed_executor_backend="uni",  # which does not count the GPUs
            max_num_seqs=int(serving["max_batch"] or 256),
            max_num_batched_tokens=MAX_TOKENS,
            max_model_len=int(serving["max_context"] or min(longest, MAX_CONTEXT)),
        ).create_engine_config()


@contextmanager
def _as_first_rank(ranks: int) -> Iterator[None]:
    """Layers ask their groups only for sizes and ranks as they are built, so no process or socket is needed."""
    from vllm.distributed import parallel_state

    def group(size: int) -> SimpleNamespace:
        devices = SimpleNamespace(size=lambda: size, rank=lambda: 0)
        ends = {"is_first_rank": True, "is_last_rank": size == 1}
        return SimpleNamespace(world_size=size, rank=0, rank_in_group=0, device_group=devices, **ends)

    sizes = {"_TP": ranks, "_EP": ranks, "_PP": 1, "_DP": 1, "_DCP": 1, "_PCP": 1}
    with ExitStack() as stack:
        for name, size in sizes.items():
            stack.enter_context(patch.object(parallel_state, name, group(size)))
        yield
