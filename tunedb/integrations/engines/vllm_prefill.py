"""A program for `tunedb record --replay`: vLLM reads one long prompt with a hybrid model whose weights are random.

Its arguments are the model's folder, the dtype, and how many tokens vLLM takes at a time. It leaves its output in that
folder's file `log`, and makes the file `finished` there.
"""

import os
import sys
from importlib import import_module
from pathlib import Path

import tunedb

from ...core import settings
from ...workloads.replay_folder import CALLS

ENVIRONMENT = {
    # Its sockets are for this machine, and it reports to nobody.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    # One process, which builds nothing that it need not.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_USE_DEEP_GEMM": "0",
    "TUNEDB_VLLM": "0",
}


def main(folder: Path, dtype: str, step: int) -> None:
    vllm = import_module("vllm")
    engine = vllm.LLM(
        str(folder),
        dtype=dtype,
        load_format="dummy",
        skip_tokenizer_init=True,
        language_model_only=True,
        enforce_eager=True,
        max_num_seqs=1,
        max_num_batched_tokens=step,
        max_model_len=2 * step + 1,
        kv_cache_memory_bytes=1 << 28,
        gpu_memory_utilization=0.01,  # only what must be free at the start
        gdn_prefill_backend="triton",
        moe_backend="triton",
    )
    # vLLM has warmed the kernels up on one chunk. Such a call stands only for a key that the prompt does not reach.
    replay = settings.policy().replay
    assert replay
    warm_up = {file: file.read_bytes() for file in (replay / CALLS).iterdir()}
    for file in warm_up:
        file.unlink()
    _forget_choices()
    prompt = [3 + place % 1000 for place in range(2 * step)]  # the second step starts from the first one's state
    engine.generate({"prompt_token_ids": prompt}, vllm.SamplingParams(max_tokens=1, temperature=0, detokenize=False))
    for file, content in warm_up.items():
        if not file.exists():
            file.write_bytes(content)
    (folder / "finished").touch()


def _forget_choices() -> None:
    """Only a key's first call is recorded. Newer versions of vLLM keep Mamba's choices themselves."""
    tunedb.configure()
    helpers = sys.modules.get("vllm.model_executor.layers.mamba.ops.triton_helpers")
    getattr(helpers, "_autotuned_configs", {}).clear()


if __name__ == "__main__":
    with Path(sys.argv[1], "log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    os.environ.update(ENVIRONMENT)
    main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
