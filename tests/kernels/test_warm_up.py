"""What `accelerate` compiles beforehand, held against what `tune --model` tunes."""

import pytest
import torch
from tiny_models import build

from tunedb.core import registry
from tunedb.lookup.buckets import bucket_of
from tunedb.workloads import models, workload
from tunedb_kernels import accelerate
from tunedb_kernels.models.lines import Limits, lines_by_device


def buckets(lines):
    problems = workload.to_tune(workload.entry_of(line, registry.spec) for line in workload.read(lines))
    return {(problem.op, problem.traits, bucket_of(registry.spec(problem.op), problem)) for problem in problems}


@pytest.mark.parametrize(
    ("family", "quantize"),
    [("llama", None), ("qwen2", "int4"), ("qwen3", "fp8"), ("qwen3_moe", None), ("gemma3_text", None), ("gpt2", None)],
)
def test_a_strict_start_asks_for_nothing_that_tuning_the_model_leaves_out(family, quantize, tmp_path):
    model = build(family, dtype=torch.bfloat16, hidden_size=128)
    model.config.save_pretrained(tmp_path)
    accelerate(model, quantize)
    [lines] = lines_by_device(model, Limits(3, 40)).values()
    how = models.Serving(quantize=quantize, max_batch=3, max_context=40)
    assert buckets(lines)
    assert buckets(lines) <= buckets(models.workload_of(models.read_config(tmp_path), how))
