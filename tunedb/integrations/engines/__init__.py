"""The Triton kernels of inference engines. Importing `vllm` or `sglang` declares that engine's two ops."""
