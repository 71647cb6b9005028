"""The token that a replayed `generate()` takes without sampling."""

import pytest
import torch
from transformers import GenerationConfig, LogitsProcessorList, MaxLengthCriteria, StoppingCriteriaList

from tunedb_kernels.models.generation import loop

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.mark.parametrize("words", [1, 257, 1000, 128256])
def test_it_is_the_first_of_the_largest_and_nan_counts_as_the_largest(words):
    logits = torch.randint(4, (6, words), generator=torch.Generator().manual_seed(words)).float().to(DEVICE)
    logits[1], logits[2, -1], logits[3, words // 2 :], logits[4, words // 3] = -torch.inf, 9, torch.nan, torch.inf
    ids, criteria = logits.new_zeros((6, 1), dtype=torch.int64), StoppingCriteriaList([MaxLengthCriteria(2)])
    found = loop.generate(None, ids, logits, LogitsProcessorList(), criteria, GenerationConfig(), None, 2)
    assert found[:, 1].tolist() == logits.argmax(1).tolist()
