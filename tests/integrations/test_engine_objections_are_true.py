"""tunedb objects to a file exactly where vLLM's own code, told of that GPU, picks another kernel than Triton's."""

import os
import sys
from importlib import import_module
from itertools import product
from types import SimpleNamespace

import pytest
import real_vllm
import torch

from tunedb.core.records import Target
from tunedb.core.shapes import problem_of
from tunedb.workloads.engine_models import Loading

pytestmark = [pytest.mark.vllm, pytest.mark.release, pytest.mark.skipif(torch.cuda.is_available(), reason="has a GPU")]
LAYERS = "vllm.model_executor.layers"
SIZES = {"M": 1, "E": 128, "N": 768, "K": 2048, "top_k": 8}
# The scales of a mixture, how its checkpoint was made, and vLLM's names for its weights and its activations.
MIXTURES = [
    (None, Loading(None, True), None, None),
    ("128x128", Loading("fp8", True), "kFp8Static128BlockSym", "kFp8Dynamic128Sym"),
    ("tensor", Loading("fp8", True), "kFp8StaticTensorSym", "kFp8DynamicTensorSym"),
    ("tensor", Loading("fp8"), "kFp8StaticTensorSym", "kFp8StaticTensorSym"),
    ("tensor", Loading("compressed-tensors"), "kFp8StaticTensorSym", "kFp8StaticTensorSym"),
    ("channel", Loading("compressed-tensors"), "kFp8StaticChannelSym", "kFp8DynamicTokenSym"),
]


def pretend(capability, has_flashinfer):
    """Answers what vLLM asks of the GPU, of its compiled extension and of other packages."""
    from vllm.platforms import current_platform
    from vllm.platforms.interface import DeviceCapability, PlatformEnum

    is_recent = capability == 90 or capability // 10 in (10, 12)
    platform = type(current_platform)
    platform._enum = PlatformEnum.CUDA
    platform.get_device_capability = classmethod(lambda *_, **__: DeviceCapability(*divmod(capability, 10)))
    platform.get_cuda_runtime_major = lambda _: 13
    platform.supports_fp8 = lambda _: capability >= 89
    torch.ops._C.cutlass_group_gemm_supported = lambda _: True
    for module in [module for name, module in sys.modules.items() if name.startswith("vllm.")]:
        for name in [*vars(module)]:
            if name.startswith("has_flashinfer"):
                setattr(module, name, lambda: has_flashinfer)
            elif name == "is_deep_gemm_supported":
                setattr(module, name, lambda: is_recent)
            elif name == "CUTLASS_BLOCK_FP8_SUPPORTED":
                setattr(module, name, is_recent)


def experts_backend(loading, weights, activations, flag):
    config, keys = (
        import_module(f"{LAYERS}.fused_moe.config"),
        import_module(f"{LAYERS}.quantization.utils.quant_utils"),
    )
    layer = config.FusedMoEConfig(
        num_experts=128,
        num_local_experts=128,
        num_logical_experts=128,
        experts_per_token=8,
        hidden_dim=2048,
        intermediate_size=768,
        activation=config.MoEActivation.SILU,
        device="cpu",
        routing_method=config.RoutingMethodType.Renormalize,
        moe_parallel_config=config.FusedMoEParallelConfig.make_no_parallel(),
        in_dtype=torch.bfloat16,
        moe_backend=flag,
    )
    if weights is None:
        return import_module(f"{LAYERS}.fused_moe.oracle.unquantized").select_unquantized_moe_backend(layer)[0].name
    select = import_module(f"{LAYERS}.fused_moe.oracle.fp8").select_fp8_moe_backend
    return select(layer, getattr(keys, weights), getattr(keys, activations), loading.method != "fp8")[0].name


def dense_kernel(config, flag):
    from vllm.model_executor.kernels.linear import init_fp8_linear_kernel
    from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8Dynamic128Sym, kFp8Static128BlockSym

    config.kernel_config.linear_backend = flag
    keys = kFp8Dynamic128Sym, kFp8Static128BlockSym
    return type(init_fp8_linear_kernel(*keys, torch.bfloat16, torch.bfloat16, (4096, 4096))).__name__


def disagreements(folder):
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import _resolve_gdn_prefill_backend

    from tunedb.core import registry
    from tunedb.integrations.engines import vllm_backends

    del os.environ["VLLM_USE_DEEP_GEMM"]
    registry.import_ops("tunedb.integrations.engines.vllm")
    config, found = EngineArgs(str(folder), skip_tokenizer_init=True, enforce_eager=True).create_engine_config(), []
    for capability, has_flashinfer in product((80, 89, 90, 100, 120), (False, True)):
        target = Target("this GPU", f"sm_{capability}", runtime="CUDA 13.0")
        vllm_backends.find_spec = lambda _, has_flashinfer=has_flashinfer: has_flashinfer
        pretend(capability, has_flashinfer)
        cases = []  # each with what vLLM picks, what it picks with the flag, and tunedb's objection
        with set_current_vllm_config(config):
            for scales, loading, *keys in MIXTURES:
                if scales is None or capability >= 89:
                    problem = problem_of(registry.spec("vllm_moe_kernel"), SIZES | {"scales": scales})
                    picks = [experts_backend(loading, *keys, flag) for flag in ("auto", "triton")]
                    cases.append((keys, *picks, vllm_backends.objection(problem, loading, target)))
            problem = problem_of(registry.spec("vllm_block_fp8_kernel"), "M=1,N=4096,K=4096")
            picks = [dense_kernel(config, flag) for flag in ("auto", "triton")]
            cases.append(("dense", *picks, vllm_backends.objection(problem, Loading("fp8"), target)))
        for size in (64, 128):
            heads = SimpleNamespace(linear_key_head_dim=size, linear_value_head_dim=size)
            model = SimpleNamespace(hf_text_config=heads, dtype=torch.bfloat16)
            asked = [
                SimpleNamespace(model_config=model, additional_config={"gdn_prefill_backend": flag})
                for flag in ("auto", "triton")
            ]
            picks = [_resolve_gdn_prefill_backend(way)[1] for way in asked]
            cases.append(("delta", *picks, vllm_backends.delta_objection((size, size), target)))
        for case, default, flagged, objection in cases:
            if default.lower().startswith("triton") == bool(objection) or not flagged.lower().startswith("triton"):
                found.append((capability, has_flashinfer, case, default, flagged, objection))
    return found


def test_every_objection_is_true_none_is_missing_and_each_flag_works(tmp_path):
    real_vllm.save_model(tmp_path)
    assert real_vllm.call(disagreements, tmp_path) == []
