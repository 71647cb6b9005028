"""One file for each format that is read or written. Imports no torch.

A reader has `recognises(source)` and `read(source, hints)`. To add one, list it in `READERS`.
"""

from . import dejavu, jsonl, kernel_tuner, table, triton_cache, tunableop, vllm

READERS = (jsonl, vllm, triton_cache, dejavu, kernel_tuner, tunableop, table)  # the first that recognises a file
