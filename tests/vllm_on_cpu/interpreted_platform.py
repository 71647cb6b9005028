"""A platform plug-in with which vLLM's CUDA wheel runs on a CPU.

Layers take their PyTorch forms, and attention is vLLM's Triton back end under Triton's interpreter.
"""

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import PlatformEnum
from vllm.v1.attention.backends.registry import AttentionBackendEnum


class InterpretedPlatform(CpuPlatform):
    _enum = PlatformEnum.OOT  # as a CPU, vLLM would call kernels that only its CPU build has

    @classmethod
    def qualified_name(cls):
        return f"{__name__}.{cls.__name__}"

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        return (selected_backend or AttentionBackendEnum.TRITON_ATTN).get_path()

    @classmethod
    def check_and_update_config(cls, vllm_config):
        vllm_config.parallel_config.worker_cls = "interpreted_worker.InterpretedWorker"
        vllm_config.scheduler_config.async_scheduling = False
        vllm_config.compilation_config.cudagraph_capture_sizes = []
        passes = vllm_config.compilation_config.pass_config
        passes.fuse_norm_quant = passes.fuse_act_quant = False  # which exist only for GPUs
        vllm_config.compilation_config.compile_sizes = vllm_config.compilation_config.compile_sizes or []
