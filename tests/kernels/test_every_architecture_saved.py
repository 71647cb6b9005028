"""A tiny model of each architecture of `transformers` is loaded, called, saved and loaded again."""

import random
import re
import shutil

import pytest
import torch
from checkpoint_helpers import by_transformers, compressed, distance, group, groups, packed, quantised
from tiny_models import AUTO, Unbuildable, any_inputs, any_model, architectures
from torch import nn
from torch.utils._pytree import tree_leaves

from tunedb import UsageError
from tunedb_kernels import from_pretrained

EVERY = sorted({kind for task in AUTO for kind in architectures(task)})
# The initialisation of these reads their layers' weights.
AWKWARD = ["gemma3", "t5", "modernbert", "siglip", "gpt_bigcode", "mamba", "gpt2"]
SAMPLE = random.Random(0).sample(architectures("causal"), 4)


def for_each_kind(in_ci):
    kinds = [pytest.param(kind, marks=[] if kind in in_ci else pytest.mark.release) for kind in EVERY]
    return pytest.mark.parametrize("kind", kinds)


@pytest.fixture(autouse=True)
def without_gradients_or_leftovers(tmp_path):
    with torch.no_grad():
        yield
    shutil.rmtree(tmp_path)  # a whole sweep would leave gigabytes


def result(model):
    """Its first tensor. Some models draw random numbers even so."""
    torch.manual_seed(0)
    leaves = tree_leaves(model(**any_inputs(model)))
    return next(leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.is_floating_point() and leaf.ndim)


def stock_model(kind, folder):
    """Saved there, and what it gives; or None for that, if it needs other inputs than text and images."""
    try:
        built = any_model(kind)
        built.save_pretrained(folder)
        model = by_transformers(folder, type(built))
        torch.testing.assert_close(dict(model.named_parameters()), dict(built.named_parameters()), equal_nan=True)
    except Unbuildable as reason:
        pytest.skip(str(reason))
    except Exception as reason:
        pytest.skip(f"transformers cannot save and load it: {reason!r}")
    try:
        wanted = result(model)
    except Exception:
        return model, None
    return model, wanted if wanted.isfinite().all() and wanted.any() else None


def assert_not_misread(folder, stock, wanted):
    """`transformers` may fail on it, as it does without compressed-tensors."""
    try:
        theirs = result(by_transformers(folder, type(stock)))
    except Exception:
        return
    assert distance(theirs, wanted) < 5e-3


@for_each_kind(AWKWARD + SAMPLE)
def test_a_model_is_loaded_quantised_saved_and_loaded_again(kind, tmp_path):
    stock, wanted = stock_model(kind, tmp_path / "plain")
    try:
        model = from_pretrained(tmp_path / "plain", quantize=random.Random(kind).choice(["int8", "fp8", "int4_g32"]))
    except UsageError as refusal:
        assert "no linear layer that can be quantised" in str(refusal)
        model = from_pretrained(tmp_path / "plain")
    model.save_pretrained(tmp_path / "saved")
    again = from_pretrained(tmp_path / "saved")
    assert type(again).__name__ == type(stock).__name__
    assert packed(again).keys() == packed(model).keys()
    assert all(weight.dequantize().equal(packed(model)[name].dequantize()) for name, weight in packed(again).items())
    plain = [{key: t for key, t in each.state_dict().items() if ".weight." not in key} for each in (again, model)]
    torch.testing.assert_close(*plain, rtol=0, atol=0, equal_nan=True)
    if wanted is None:
        return
    for name, weight in packed(model).items():
        is_conv1d = type(stock.get_submodule(name.removesuffix(".weight"))).__name__ == "Conv1D"
        stock.get_parameter(name).copy_(weight.dequantize().t() if is_conv1d else weight.dequantize())
    wanted = result(stock)
    assert distance(result(model), wanted) < 5e-3
    assert distance(result(again), wanted) < 5e-3
    assert_not_misread(tmp_path / "saved", stock, wanted)


@for_each_kind(SAMPLE)
def test_a_checkpoint_with_every_matrix_quantised_is_right_or_refused(kind, tmp_path):
    """Routers, embeddings, experts, and layers that their parents read. Conv1D alone is stored the other way round."""
    stock, wanted = stock_model(kind, tmp_path / "plain")
    if wanted is None or any(type(module).__name__ == "Conv1D" for module in stock.modules()):
        pytest.skip("it needs other inputs, or has Conv1D")
    if not any(isinstance(module, nn.Linear) for module in stock.modules()):
        pytest.skip("it has no linear layer")
    config = groups(group(["Linear", "Embedding"], 8, None))
    wanted = result(quantised(stock, tmp_path / "packed", config, lambda _: compressed(8, None)))
    try:
        model = from_pretrained(tmp_path / "packed")
    except UsageError as refusal:
        assert re.search("rearranges as it is loaded|the quantised experts of", str(refusal))
        return
    assert distance(result(model), wanted) < 5e-3
    model.save_pretrained(tmp_path / "saved")
    assert distance(result(from_pretrained(tmp_path / "saved")), wanted) < 5e-3
    assert_not_misread(tmp_path / "saved", stock, wanted)
