"""vLLM's CPU worker, less its calls of compiled extensions."""

from contextlib import nullcontext
from unittest.mock import patch

import interpreted_experts
import interpreter_mends
import torch
from vllm.v1.worker.cpu import buffer_utils
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.workspace import init_workspace_manager

buffer_utils.is_uva_available = lambda: True  # the host's memory is the device's
torch.cuda.get_device_capability = lambda device=None: (9, 0)  # vLLM asks, to size its Triton launches
interpreted_experts.install()
interpreter_mends.install()


class InterpretedWorker(CPUWorker):
    def __init__(self, *args, **kwargs):
        with patch.object(torch.ops._C, "init_cpu_memory_env", create=True):
            super().__init__(*args, **kwargs)

    def init_device(self):
        init_workspace_manager(torch.device("cpu"))
        super().init_device()

    def _maybe_get_memory_pool_context(self, tag):
        return nullcontext()
