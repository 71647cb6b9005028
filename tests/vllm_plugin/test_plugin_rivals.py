"""vLLM's own kernels pass the tuner's check as back ends of our ops, and get a time."""

import pytest
import real_vllm

pytestmark = [pytest.mark.vllm, pytest.mark.gpu]

PRODUCT = {"M": 8, "N": 512, "K": 1024, "dtype": "bfloat16"}
HEADS = {"Hq": 8, "Hkv": 2, "D": 128, "dtype": "bfloat16"}
PROBLEMS = [
    ("gated_linear", PRODUCT | {"activation": "silu"}, {"vllm"}),
    ("quant_gated_linear", PRODUCT | {"weights": "int4_g128"}, {"vllm"}),
    ("quant_linear", PRODUCT | {"weights": "int4_g128"}, {"vllm_machete", "vllm_marlin"}),
    ("quant_linear", PRODUCT | {"weights": "fp8", "round_x": True}, {"vllm_cutlass"}),
    ("quant_linear", PRODUCT | {"weights": "fp8_block", "round_x": True}, {"vllm_cutlass", "vllm_deep_gemm"}),
    ("moe", PRODUCT | {"E": 8, "top_k": 2}, {"vllm"}),
    ("varlen_attention", HEADS | {"B": 4, "L": 1, "S": 512, "page": 16, "mask": "causal"}, {"vllm"}),
    ("varlen_attention", HEADS | {"B": 4, "L": 4, "S": 512, "page": 16, "mask": "window", "softcap": True}, {"vllm"}),
    ("add_rms_norm", {"M": 8, "N": 1024, "dtype": "bfloat16"}, {"vllm"}),
    ("rotary_paged", HEADS | {"M": 16, "norm": True}, {"vllm"}),
    ("top_k_top_p", {"M": 4, "N": 32000, "dtype": "float32", "filters": "p"}, {"vllm"}),
    ("top_k_top_p", {"M": 8, "N": 32000, "dtype": "bfloat16"}, {"vllm"}),
]


def check_each():
    import torch

    import tunedb_kernels.vllm.rivals  # noqa: F401
    from tunedb.core import registry
    from tunedb.runtime import devices
    from tunedb.tuner.measure.op_case import OpCase
    from tunedb.tuner.measure.worker import Worker

    device, found = torch.device("cuda", 0), []
    torch.cuda.set_stream(torch.cuda.Stream())  # as a worker does
    for name, shape, _ in PROBLEMS:
        op = registry.load(name)
        problem = op.spec.problem(op.trait_defaults | shape)
        worker = Worker(device)
        worker.open(OpCase(problem))
        rivals = op.timed_only(problem, devices.target_of(device))
        outcomes = {c.backend: worker.contained(Worker.screen, c, None) for c in rivals}
        found.append({backend: outcome.reason or outcome.time_us > 0 for backend, outcome in outcomes.items()})
        worker.close()
    return found


def test_each_is_right():
    found = real_vllm.call(check_each, env={"VLLM_USE_DEEP_GEMM": "1"})
    assert found == [dict.fromkeys(backends, True) for *_, backends in PROBLEMS]
