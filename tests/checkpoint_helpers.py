"""Writing quantised checkpoints of any tiny model, by each format's description and with none of tunedb's code."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from tiny_models import transformers

from tunedb_kernels import QuantizedWeight

load_file, save_file = (getattr(pytest.importorskip("safetensors.torch"), name) for name in ("load_file", "save_file"))

FOLDER = Path(__file__).parent / "checkpoints"
IDS = torch.arange(0, 32, 5)[None]


def distance(ours, theirs):
    return float((ours - theirs).norm() / theirs.norm())


def logits(model):
    with torch.no_grad():
        return model(IDS.to(model.device)).logits.float().cpu()


def error(model, folder):
    """Against what the folder's writer computed."""
    return distance(logits(model), torch.tensor(json.loads((folder / "expected.json").read_text())["logits"]))


def packed(model):
    return {name: module for name, module in model.named_modules() if isinstance(module, QuantizedWeight)}


def edit(folder, tensors=None, config=None):
    """Each function changes its dict in place."""
    if tensors:
        state = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
        tensors(state)
        save_file({key: t.contiguous() for key, t in state.items()}, folder / "model.safetensors", {"format": "pt"})
    if config:
        fields = json.loads((folder / "config.json").read_text())
        config(fields)
        (folder / "config.json").write_text(json.dumps(fields))
    return folder


def sample(name, tmp_path, tensors=None, quantization=None):
    """A copy of one of the libraries' own checkpoints."""
    folder = shutil.copytree(FOLDER / name, tmp_path / name)
    return edit(folder, tensors, quantization and (lambda fields: quantization(fields["quantization_config"])))


def quantised(model, folder, quantization, writer_of):
    """Saves the model, with each matrix that `writer_of(name)` has a writer for. Gives the same model, plain."""
    model.save_pretrained(folder)
    twin = shutil.copytree(folder, folder.with_name(f"{folder.name}-wide"))
    state = load_file(twin / "model.safetensors")
    matrices = [key for key, tensor in state.items() if tensor.ndim == 2 and tensor.numel()]
    names = [key.removesuffix(".weight") for key in matrices if key.endswith(".weight")]
    made = {name: writer_of(name)(state[f"{name}.weight"].clone()) for name in names if writer_of(name)}

    def replace(tensors):
        for name, (_, parts) in made.items():
            del tensors[f"{name}.weight"]
            tensors.update({f"{name}.{part}": tensor for part, tensor in parts.items()})

    edit(folder, replace, lambda fields: fields.update(quantization_config=quantization))
    edit(twin, lambda tensors: tensors.update({f"{name}.weight": wide for name, (wide, _) in made.items()}))
    return by_transformers(twin, type(model))


def projections(writer):
    return lambda name: writer if name.endswith(("_proj", "w1", "w2", "w3", "c_fc")) else None


def _words(values, bits):
    return (values.long().unflatten(1, (-1, 32 // bits)) << bits * torch.arange(32 // bits)).sum(-1).int()


def _rounded(w, bits, group):
    """Unsigned codes around the middle of their range, their scales, and the weight that they stand for."""
    groups, middle = w.unflatten(1, (-1, group or w.shape[1])), 1 << bits - 1
    scales = groups.abs().amax(2, True).clamp_min(1e-6) / (middle - 1)
    signed = (groups / scales).round()
    return signed.flatten(1) + middle, scales[..., 0], (signed * scales).flatten(1)


def gptq(bits=4, group=32):
    def write(w):
        codes, scales, wide = _rounded(w, bits, group)
        zeros = _words(torch.full(scales.t().shape, (1 << bits - 1) - 1), bits)
        return wide, {"qweight": _words(codes, bits).t(), "qzeros": zeros, "scales": scales.t()}

    return write


def awq(w):
    codes, scales, wide = _rounded(w, 4, 32)
    interleaved = codes.t().unflatten(1, (-1, 4, 2)).transpose(2, 3).flatten(1)
    zeros = _words(torch.full(scales.t().shape, 8), 4)
    return wide, {"qweight": _words(interleaved, 4), "qzeros": zeros, "scales": scales.t()}


def compressed(bits=4, group=32):
    def write(w):
        codes, scales, wide = _rounded(w, bits, group)
        padded = torch.nn.functional.pad(codes, (0, -w.shape[1] % (32 // bits)))
        return wide, {
            "weight_packed": _words(padded, bits),
            "weight_scale": scales,
            "weight_shape": torch.tensor(w.shape),
        }

    return write


def fp8(part="weight_scale", block=None, stored=lambda scales: scales):
    """By row, or in square blocks."""

    def write(w):
        (n, k), (rows, columns) = w.shape, (block, block) if block else (1, w.shape[1])
        scales = torch.nn.functional.max_pool2d(w.abs()[None], (rows, columns), ceil_mode=True)[0].clamp_min(1e-6) / 448
        each = scales.repeat_interleave(rows, 0)[:n].repeat_interleave(columns, 1)[:, :k]
        codes = (w / each).to(torch.float8_e4m3fn)
        return codes.float() * each, {"weight": codes, part: stored(scales)}

    return write


def group(targets, bits=4, size=32, kind="int"):
    weights = {"type": kind, "num_bits": bits, "strategy": "group" if size else "channel", "group_size": size}
    return {"targets": targets, "weights": weights, "format": "pack-quantized" if kind == "int" else "naive-quantized"}


def groups(*listed, **fields):
    numbered = {f"group_{place}": each for place, each in enumerate(listed)}
    return {"quant_method": "compressed-tensors", "format": "mixed-precision", "config_groups": numbered, **fields}


def by_transformers(folder, kind=None):
    config = transformers.AutoConfig.from_pretrained(folder)  # a class may serve several types of model
    return (kind or transformers.AutoModelForCausalLM).from_pretrained(folder, config=config, dtype=torch.float32)
