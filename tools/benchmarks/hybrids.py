"""vLLM's kernels for hybrid models: as its own warm-up tunes them, and from `tunedb tune --engine vllm`."""

import json
import re
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

import tunedb

from .races import race
from .results import print_table

LENGTHS = 256, 2048, 8192
KERNELS = re.compile(r"vllm\..*\.ops\.(chunk\w*|cumsum|solve_tril|wy_fast|ssd_\w+)")  # the modules that hold them
DELTA_RULE = [
    "chunk_local_cumsum_scalar_kernel",
    "chunk_scaled_dot_kkt_fwd_kernel",
    "merge_16x16_to_64x64_inverse_kernel",
    "recompute_w_u_fwd_kernel",
    "chunk_gated_delta_rule_fwd_kernel_h_blockdim64",
    "chunk_fwd_kernel_o",
]
MAMBA = [
    "_chunk_cumsum_fwd_kernel",
    "_chunk_state_fwd_kernel",
    "_state_passing_fwd_kernel",
    "_bmm_chunk_fwd_kernel",
    "_chunk_scan_fwd_kernel",
]

Layer = Callable[[int], Callable[[], object]]  # from a prompt's length to a call
random = partial(torch.randn, device="cuda", dtype=torch.bfloat16)
whole = partial(torch.tensor, device="cuda", dtype=torch.int32)


def _delta_rule() -> Layer:
    """Half of a layer of Qwen3-Next, as on one of two GPUs."""
    rule = import_module("vllm.third_party.flash_linear_attention.ops.chunk").chunk_gated_delta_rule

    def call(length: int) -> Callable[[], object]:
        q, k = (torch.nn.functional.normalize(random(1, length, 8, 128), dim=-1) for _ in range(2))
        decay, beta = -random(1, length, 16).float().abs(), random(1, length, 16).float().sigmoid()
        chunks = whole([[0, chunk] for chunk in range(length // 64)])
        places = {
            "cu_seqlens": whole([0, length]),
            "chunk_indices": chunks,
            "chunk_offsets": whole([0, len(chunks)]).long(),
        }
        state = {"initial_state": random(1, 16, 128, 128).float(), "output_final_state": True}
        return partial(rule, q, k, random(1, length, 16, 128), decay, beta, **state, **places)

    return call


def _mamba() -> Layer:
    """Half of a layer of Mamba-2 at 7B."""
    scan = import_module("vllm.model_executor.layers.mamba.ops.ssd_combined").mamba_chunk_scan_combined_varlen

    def call(length: int) -> Callable[[], object]:
        x, chunks = random(length, 64, 64), length // 256
        values = x, random(length, 64), -random(64).float().abs(), random(length, 4, 128), random(length, 4, 128)
        places = whole([0, length]), whole([*range(0, length + 1, 256)]), whole([chunks - 1]), whole([0] * chunks)
        weights = {"D": random(64), "dt_bias": random(64), "dt_softplus": True, "state_dtype": torch.bfloat16}
        return partial(scan, *values, 256, *places, torch.empty_like(x), **weights)

    return call


MODELS = {"Qwen3Next": (_delta_rule, DELTA_RULE, 64), "Mamba2": (_mamba, MAMBA, 256)}  # with vLLM's warm-up's length


def hybrids(folder: Path) -> None:
    """One layer's reading of a prompt, over stock vLLM's Triton kernels. Needs vLLM."""
    import_module("vllm")
    import_module("triton").knobs.autotuning.cache = False  # or stock would read an earlier run's choices
    rows = []
    for family, (load, _, warm_up) in MODELS.items():
        tunedb.configure(db=tuned(folder, family), on_miss="error")
        layers, seconds = {}, {}
        for way in ("stock", "ours"):
            for name in [*filter(KERNELS.fullmatch, sys.modules)]:
                del sys.modules[name]
            with tunedb.patch_triton() if way == "ours" else nullcontext():
                layers[way] = load()
            seconds[way] = _seconds(layers[way](warm_up))
        times = [race({way: (layer(length), [()]) for way, layer in layers.items()}) for length in LENGTHS]
        speeds = [f"{time_us['stock'] / time_us['ours']:.2f}x" for time_us in times]
        rows.append([family, *(f"{value:.1f}" for value in seconds.values()), *speeds])
        print(rows[-1], times, flush=True)
    tunedb.configure(db=None, on_miss=None)
    print_table(["model", "stock's first call, s", "ours, s", *(f"{length} tokens" for length in LENGTHS)], rows, 1)


def tuned(folder: Path, family: str) -> Path:
    """A database of its kernels, unless the folder was kept with one."""
    if not (db := folder / f"{family}.db").exists():
        config: Any = getattr(import_module("transformers"), f"{family}Config")(dtype="bfloat16")
        fields = json.loads(config.to_json_string(use_diff=False)) | {"architectures": [f"{family}ForCausalLM"]}
        (model := folder / f"{family}.json").write_text(json.dumps(fields))
        tunedb.tune(MODELS[family][1], engine="vllm", model=model, tensor_parallel=2, db=db)
    return db


def _seconds(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - started
