"""Checkpoints in the formats that vLLM reads, and an engine that answers from one with the plug-in on."""

import json
import logging

import real_vllm
import torch
from safetensors.torch import save_file

ON = {"TUNEDB_VLLM": "1"}
ON_GPU = torch.cuda.is_available()
# On a GPU these are sizes that vLLM's kernels take, and weights large enough for a mistake to show.
SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "head_dim": 64} if ON_GPU else {}
COMPILED = {
    "enforce_eager": False,
    "compilation_config": (
        {"cudagraph_capture_sizes": [1, 2, 4, 8, 16]}
        if ON_GPU
        else {"backend": "eager", "custom_ops": ["none"], "ir_enable_torch_wrap": True}
    ),
}
PROMPTS = [[1, 5, 7, 9], [*range(3, 43)], [*range(3, 25), 8]]  # one is too long for a graph, and two share a page


def save(folder, family="Llama", seed=0, **sizes):
    """Its norms' weights are not all 1."""
    model = real_vllm.save_model(folder, family, **{"num_hidden_layers": 2, "initializer_range": 0.08} | SIZES | sizes)
    torch.manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.add_(torch.randn_like(parameter) * (0.2 if "norm" in name else 0.02))
    model.save_pretrained(folder)
    return model.eval()


def _words(nibbles, order=range(8)):
    """Eight values of the last dimension in each."""
    parts = nibbles.long().unflatten(-1, (-1, 8))[..., [*order]] << torch.arange(0, 32, 4)
    return parts.sum(-1).to(torch.int32).contiguous()


def _gptq(w):
    scales = (w.unflatten(1, (-1, 128)).abs().amax(2) / 7).bfloat16()
    factors = scales.float().repeat_interleave(128, 1)
    codes = (w / factors).round().clamp(-8, 7)
    tensors = {
        "qweight": _words(codes + 8).t(),
        "scales": scales.t(),
        "qzeros": _words(torch.full(scales.t().shape, 7)),
    }
    return codes * factors, tensors


def _awq(w):
    scales = (w.unflatten(1, (-1, 64)).abs().amax(2) / 6).bfloat16()
    zeros = torch.randint(6, 10, scales.shape)
    factors, centres = (x.float().repeat_interleave(64, 1) for x in (scales, zeros))
    codes, order = ((w / factors).round() + centres).clamp(0, 15), (0, 2, 4, 6, 1, 3, 5, 7)
    tensors = {"qweight": _words(codes.t(), order), "qzeros": _words(zeros.t(), order), "scales": scales.t()}
    return (codes - centres) * factors, tensors


def _fp8_blocks(w):
    scales = w.unflatten(1, (-1, 128)).unflatten(0, (-1, 128)).abs().amax((1, 3)) / 448
    factors = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
    codes = (w / factors).to(torch.float8_e4m3fn)
    return codes.float() * factors, {"weight": codes, "weight_scale_inv": scales}


def _fp8_rows(w):
    scales = w.abs().amax(1, keepdim=True) / 448
    codes = (w / scales).to(torch.float8_e4m3fn)
    return codes.float() * scales, {"weight": codes, "weight_scale": scales}


_FP8 = {"num_bits": 8, "type": "float", "symmetric": True}
_ROWS = {
    "targets": ["Linear"],
    "weights": _FP8 | {"strategy": "channel", "dynamic": False},
    "input_activations": _FP8 | {"strategy": "token", "dynamic": True},
}
FORMATS = {
    "gptq": (_gptq, {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}),
    "awq": (_awq, {"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True, "version": "gemm"}),
    "fp8_blocks": (
        _fp8_blocks,
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    ),
    "fp8_rows": (
        _fp8_rows,
        {
            "quant_method": "compressed-tensors",
            "format": "float-quantized",
            "ignore": ["lm_head"],
            "config_groups": {"group_0": _ROWS},
        },
    ),
}


@torch.no_grad()
def quantise(folder, model, form):
    """Saves it in that format, and leaves it with the weights that the file stands for."""
    encode, settings = FORMATS[form]
    state = {}
    for name, tensor in model.state_dict().items():
        if name.endswith("_proj.weight"):
            exact, tensors = encode(tensor)
            tensor.copy_(exact)
            state |= {name.removesuffix("weight") + key: value.contiguous() for key, value in tensors.items()}
        else:
            state[name] = tensor.bfloat16()
    save_file(state, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))


def win_every_race():
    """So that each part is ours, whatever the databases say of these small sizes. Steps of over 16 tokens are not."""
    from tunedb_kernels.vllm import races, server

    races.race = lambda *_: races.Race(theirs=2, ours=1)
    server.ROWS = 16


def start(folder, **options):
    """The engine, and the plug-in's lines in its log."""
    import vllm  # noqa: F401 (it sets its logger up)

    lines = []
    for name in ("vllm.tunedb", "tunedb"):  # an engine that sets up its logging again drops handlers, and not filters
        logging.getLogger(name).addFilter(lambda record: lines.append(record.getMessage()) or True)
    small = {"dtype": "bfloat16" if ON_GPU else "float32", "max_num_batched_tokens": 32, "max_num_seqs": 4}
    return real_vllm.engine(folder, **small | options), lines


def answers(llm, **options):
    """For each prompt, the tokens that follow it with their log-probabilities."""
    from vllm import SamplingParams

    sampling = SamplingParams(
        temperature=0, max_tokens=8 if ON_GPU else 3, ignore_eos=True, detokenize=False, logprobs=0
    )
    found = llm.generate([{"prompt_token_ids": prompt} for prompt in PROMPTS], sampling, use_tqdm=False, **options)
    outputs = (answer.outputs[0] for answer in found)
    return [
        [(token, step[token].logprob) for token, step in zip(o.token_ids, o.logprobs, strict=True)] for o in outputs
    ]


def calls():
    import tunedb

    matches = ("pinned", "exact", "bucket", "nearest", "default")
    return {op: sum(counts[match] for match in matches) for op, counts in tunedb.stats(calls=True).items()}


@torch.no_grad()
def error(model, found):
    """The most by which a token's log-probability is off, or it is less likely than the likeliest."""
    worst = 0.0
    for prompt, steps in zip(PROMPTS, found, strict=True):
        tokens = [token for token, _ in steps]
        logs = model(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :].log_softmax(-1)
        for row, (token, given) in zip(logs, steps, strict=True):
            worst = max(worst, abs(float(row[token]) - given), float(row.max() - row[token]))
    return worst
