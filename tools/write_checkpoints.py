"""Write the small checkpoints in tests/checkpoints: `python -m tools.write_checkpoints [NAME...]`.

Each is a corner of SmolLM2-135M (Hugging Face, Apache 2.0), written by its format's own library. Beside it is what
that library computes from it. This needs gptqmodel, auto-gptq, autoawq, compressed-tensors and accelerate.
"""

import json
import shutil
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from runpy import run_path
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from .benchmarks.quality import MODEL

FOLDER = Path(__file__).parents[1] / "tests" / "checkpoints"
SIZES = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "vocab_size": 32, "head_dim": 32}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 1, "tie_word_embeddings": True}
IDS = torch.arange(0, 32, 5)[None]


def corner(family: str = "llama", **changes: Any) -> Any:
    real = transformers.AutoModelForCausalLM.from_pretrained(MODEL).state_dict()
    config = transformers.AutoConfig.for_model(family, **SIZES | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16).eval()
    for place, (name, tensor) in enumerate(model.named_parameters()):
        if tensor.ndim > 1:
            source = real.get(name, real[f"model.layers.{place}.mlp.up_proj.weight"])
            tensor.data = (
                source[: tensor[..., 0].numel(), : tensor.shape[-1]].half().reshape(tensor.shape).contiguous() / 2
            )
    return model


def _linears(model: Any) -> Iterator[tuple[str, nn.Linear]]:
    return ((name, m) for name, m in [*model.named_modules()] if isinstance(m, nn.Linear) and name != "lm_head")


def _describe(folder: Path, **quantization: Any) -> None:
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": quantization}
    (folder / "config.json").write_text(json.dumps(config))


def gptqmodel(folder: Path, **options: Any) -> Any:
    library = import_module("gptqmodel")
    corner().save_pretrained(plain := folder.with_name("plain"))
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(plain)
    model = library.GPTQModel.load(str(plain), library.QuantizeConfig(**options, offload_to_disk=False), device="cpu")
    model.quantize(
        [{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in torch.randint(3, 32, (16, 1, 64))]
    )
    model.save(str(folder))
    loaded, wide = (
        library.GPTQModel.load(str(folder), device="cpu", backend="torch", dtype=torch.float16).model,
        corner(),
    )
    for name, layer in _linears(wide):
        layer.weight.data = loaded.get_submodule(name).dequantize_weight().t()
    return wide


def _layer_by_layer(folder: Path, pack: Any, **quantization: Any) -> Any:
    """These libraries' quantisers need a GPU. Their packers are given plain rounding, with some zero points of 0."""
    packed, wide = corner(), corner()
    for name, layer in _linears(wide):
        groups = layer.weight.data.unflatten(1, (-1, 32))
        groups[::7] = groups[::7].abs() / 4
        low, high = groups.amin(2, True).clamp_max(0), groups.amax(2, True)
        zeros = (-low / (scales := (high - low) / 15)).round()
        groups.copy_((((groups / scales).round() + zeros).clamp(0, 15) - zeros) * scales)
        packed.set_submodule(name, made := pack(layer, scales[..., 0], zeros[..., 0]))
        layer.weight.data = made(torch.eye(layer.in_features, dtype=torch.float16)[None])[0].t()
    packed.save_pretrained(folder)
    _describe(folder, bits=4, group_size=32, **quantization)
    return wide


def auto_gptq(folder: Path) -> Any:
    """Its package needs an older `transformers`, and this file does not."""
    home = Path(str(getattr(find_spec("auto_gptq"), "origin", ""))).parent
    kind = run_path(str(home / "nn_modules/qlinear/qlinear_cuda_old.py"))["QuantLinear"]

    def pack(layer: nn.Linear, scales: Tensor, zeros: Tensor) -> Any:
        made = kind(4, 32, layer.in_features, layer.out_features, True)
        made.pack(layer, scales, zeros.clamp_min(1), None)  # it cannot store a zero point of 0
        return made

    return _layer_by_layer(folder, pack, quant_method="gptq", desc_act=False, sym=False)


def awq(folder: Path) -> Any:
    kind = import_module("awq.modules.linear.gemm")
    vars(kind)["TRITON_AVAILABLE"] = False

    def pack(layer: nn.Linear, scales: Tensor, zeros: Tensor) -> Any:
        return kind.WQLinear_GEMM.from_linear(layer, 4, 32, False, scales.t().contiguous(), zeros.t().contiguous())

    return _layer_by_layer(folder, pack, quant_method="awq", version="gemm", zero_point=True)


def compressed(folder: Path, preset: str, **changes: Any) -> Any:
    library, tools = import_module("compressed_tensors"), import_module("compressed_tensors.quantization")
    model, scheme = corner(intermediate_size=256), tools.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=changes)
    tools.apply_quantization_config(model, tools.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"]))
    for _, layer in _linears(model):
        (rows, columns), (n, k) = (*layer.get_parameter("weight_scale").shape, 1)[:2], layer.weight.shape
        parts = layer.weight.data.view(rows, n // rows, columns, k // columns)
        found = tools.utils.calculate_qparams(parts.amin((1, 3)), parts.amax((1, 3)), scheme.weights)
        for name, value in zip(
            ("weight_scale", "weight_zero_point", "input_scale"), (*found, torch.ones(1)), strict=True
        ):
            if hasattr(layer, name):
                getattr(layer, name).data.copy_(value.view(getattr(layer, name).shape))
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    model.apply(tools.disable_quantization)  # of the activations
    return model


def block_fp8(folder: Path) -> Any:
    experts = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 128, "num_key_value_heads": 4}
    corner("qwen3_moe", **experts).save_pretrained(folder)
    config = transformers.FineGrainedFP8Config()
    rounding = import_module("transformers.integrations.finegrained_fp8").Fp8Quantize(
        SimpleNamespace(quantization_config=config)
    )
    state = load_file(file := folder / "model.safetensors")
    for name in [name for name in state if name.endswith("_proj.weight")]:
        state |= rounding.convert({name: [state[name]]})
    save_file(state, file, {"format": "pt"})
    _describe(folder, quant_method="fp8", fmt="e4m3", activation_scheme="dynamic", weight_block_size=[128, 128])
    widened = transformers.FineGrainedFP8Config(dequantize=True)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=widened, dtype=torch.float32)


WRITERS = {
    "gptq": partial(gptqmodel, bits=4, group_size=32, sym=False, desc_act=False),
    "gptq-v2-ordered": partial(gptqmodel, bits=4, group_size=32, sym=False, desc_act=True, format="gptq_v2"),
    "gptq-8": partial(gptqmodel, bits=8, group_size=64, sym=True, desc_act=False),
    "auto-gptq": auto_gptq,
    "awq": awq,
    "w4a16": partial(compressed, preset="W4A16"),
    "w4a16-zeros": partial(compressed, preset="W4A16_ASYM", group_size=64),
    "w8a16": partial(compressed, preset="W8A16"),
    "w8a8": partial(compressed, preset="W8A8"),
    "fp8-tensor": partial(compressed, preset="FP8"),
    "fp8-channel": partial(compressed, preset="FP8_DYNAMIC"),
    "fp8-block": partial(compressed, preset="FP8_BLOCK"),
    "fp8-experts": block_fp8,
}


@torch.no_grad()
def main() -> None:
    for name in sys.argv[1:] or WRITERS:
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as scratch:
            logits = WRITERS[name](written := Path(scratch, name)).float()(IDS).logits  # type: ignore[operator]
            (folder := FOLDER / name).mkdir(parents=True, exist_ok=True)
            for file in ("config.json", "model.safetensors"):
                shutil.copy(written / file, folder)
        (folder / "expected.json").write_text(json.dumps({"ids": IDS.tolist(), "logits": logits.tolist()}))


if __name__ == "__main__":
    main()
