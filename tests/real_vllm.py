"""The real vLLM, in processes of its own: importing it patches torch, and an engine patches more.

`make test` installs it in `.venv/vllm`, where nothing else finds it. A vLLM on PYTHONPATH comes first.
With no GPU it runs on the platform in `vllm_on_cpu`, under Triton's interpreter.
"""

import multiprocessing.forkserver
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import distributions
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

# Its sockets stay on the loopback address, and it reports to nobody.
PRIVATE = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
}
SMALL = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_USE_FLASHINFER_SAMPLER": "0", "VLLM_USE_DEEP_GEMM": "0"}
INTERPRETED = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
# Each call is a fork of a process that has imported these. They would start CUDA, which no fork can use.
PRELOADED = ["vllm.entrypoints.llm", "vllm.v1.worker.cpu_worker", "vllm.model_executor.models.llama"]


def folders():
    installed = [str(Path(sys.prefix, "vllm"))]
    return installed if torch.cuda.is_available() else [*installed, str(Path(__file__).with_name("vllm_on_cpu"))]


def environment(**changes):
    """For any process that imports vLLM. Skips the test if there is none."""
    if not any(distributions(name="vllm", path=[*sys.path, *folders()])):
        pytest.skip("needs vLLM, which `make test` installs")
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), *folders()]))
    device = {} if torch.cuda.is_available() else INTERPRETED
    caches = {"VLLM_CACHE_ROOT": os.environ["XDG_DATA_HOME"] + "/vllm"}
    return {**os.environ, **SMALL, **device, **caches, "PYTHONPATH": path, **changes, **PRIVATE}


def call(function, *args, env=None):
    """Returns `function(*args)` from a new process that can import vLLM, or raises what it raised.

    The function stands at the top level of its module, and imports vLLM in its body. `env` adds variables.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([] if torch.cuda.is_available() else PRELOADED)
    with patch.dict(os.environ, environment()):
        multiprocessing.forkserver.ensure_running()
    with ProcessPoolExecutor(1, context, _enter, (environment(**env or {}), folders())) as pool:
        return pool.submit(function, *args).result()


def _enter(variables, paths):
    os.environ.clear()
    os.environ.update(variables)
    sys.path += paths
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda look: look()  # or it imports itself anew, only to look at a model's class


def save_model(folder, family="Llama", **sizes):
    """Saves a tiny model of transformers' with random weights, and returns it."""
    import transformers

    tiny = {
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 32,
        "vocab_size": 128,
        "max_position_embeddings": 128,
    }
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**tiny | sizes)
    model = getattr(transformers, f"{family}ForCausalLM")(config)
    model.save_pretrained(folder)
    return model


def engine(model, **options):
    """A small `LLM`, for a function that `call` runs."""
    from vllm import LLM

    small = {
        "skip_tokenizer_init": True,
        "enforce_eager": True,
        "kv_cache_memory_bytes": 2**24,
        "gpu_memory_utilization": 0.04,
        "max_model_len": 64,
        "max_num_seqs": 4,
        "max_num_batched_tokens": 64,
    }
    return LLM(str(model), **small | options)


def greedy(llm, prompts, tokens=4):
    """The tokens that follow each list of tokens."""
    from vllm import SamplingParams

    sampling = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False)
    answers = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False)
    return [list(answer.outputs[0].token_ids) for answer in answers]
