"""The plug-in for vLLM. docs/vllm.md says what it takes over, and docs/architecture.md how."""
