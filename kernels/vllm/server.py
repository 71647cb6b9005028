"""What an engine's configuration says of the calls that it will make, and the parts of its model that make them."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from vllm import envs
from vllm.config import CompilationMode, CUDAGraphMode
from vllm.platforms import current_platform

import tunedb

from ..tensors import DTYPES

ROWS = 512  # of a step that is ours, in an engine that has no CUDA graphs


class Server(NamedTuple):
    """Steps of up to `rows` tokens are replayed from graphs. A larger one has a new size nearly every time, and
    planning for that would cost the host more than our kernels gain.
    """

    rows: int
    tokens: int  # of the largest step
    sequences: int
    context: int
    queries: int  # of a sequence that decodes, which are several under speculation
    page: int
    dtype: str
    is_compiled: bool
    has_graphs_for_decoding: bool  # which no prompt ever replays
    has_lora: bool

    @classmethod
    def of(cls, config: Any) -> Self:
        compilation, scheduler, speculation = (
            config.compilation_config,
            config.scheduler_config,
            config.speculative_config,
        )
        graphs, tokens = compilation.cudagraph_mode, scheduler.max_num_batched_tokens
        return cls(
            rows=min(compilation.max_cudagraph_capture_size or ROWS, tokens),
            tokens=tokens,
            sequences=scheduler.max_num_seqs,
            context=config.model_config.max_model_len,
            queries=1 + (speculation.num_speculative_tokens if speculation else 0),
            page=config.cache_config.block_size,
            dtype=DTYPES.get(config.model_config.dtype, ""),
            is_compiled=compilation.mode == CompilationMode.VLLM_COMPILE,
            has_graphs_for_decoding=graphs in (CUDAGraphMode.FULL_AND_PIECEWISE, CUDAGraphMode.FULL_DECODE_ONLY),
            has_lora=config.lora_config is not None,
        )


def reason_to_stay_out(config: Any) -> str | None:
    """Why nothing of this engine may be ours."""
    passes, offload = config.compilation_config.pass_config, config.offload_config
    if envs.VLLM_BATCH_INVARIANT or tunedb.is_batch_invariant():
        return "batch-invariant mode is on"
    if not (
        current_platform.is_cuda() or (current_platform.is_out_of_tree() and current_platform.device_type == "cpu")
    ):
        return "its kernels for this platform have not been timed"
    if config.model_config.dtype not in DTYPES:
        return f"the model is in {config.model_config.dtype}"
    if offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size:
        return "weights are offloaded"
    if getattr(passes, "enable_sp", False) or getattr(passes, "fuse_gemm_comms", False):  # 0.36 has neither
        return "sequence parallelism rewrites the products"
    return None


def differs(error: AttributeError) -> str:
    """A reason to leave a part. The hooks' check sees functions, and not what their objects hold."""
    return f"this vLLM is not one that tunedb knows: {error}"


class Part(NamedTuple):
    """One job of one module. With a `reason`, it is left to vLLM.

    The plug-in would call `op` on `shape`, whose sizes may be ranges, where vLLM's own way is the back end `rival`. A
    part with no op is not understood. One that is taken gives its `module` the attribute `tunedb_rows`.
    """

    kind: str
    reason: str | None = None
    op: str | None = None
    shape: dict[str, Any] | None = None
    rival: str | None = None
    module: Any = None
    rows: int = 0
    more: Sequence[dict[str, Any]] = ()  # further shapes


def rows_of(module: Any) -> int:
    """The most rows for which it is ours."""
    return getattr(module, "tunedb_rows", 0)


def up_to(most: int) -> str:
    return f"1..{most}"


def doublings(most: int) -> list[int]:
    return [1 << power for power in range((most - 1).bit_length())] + [most]
