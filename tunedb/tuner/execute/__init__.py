"""Where the work runs: processes, GPUs and clusters."""
