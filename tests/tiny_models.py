"""Small models with random weights: `build` for the families that most tests use, and `any_model` for all the rest."""

import inspect
from contextlib import contextmanager

import pytest
import torch

transformers = pytest.importorskip("transformers")

SMALL = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 200, "pad_token_id": 0}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2, "eos_token_id": None}
EXTRAS = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 6},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 32},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "mlp_only_layers": [0]},
}
OTHERS = {  # whose modules are recognised one by one
    "gemma3_text": {"head_dim": 16, "sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]},
    "phi3": {},
    "gpt2": {},
    "gpt_neox": {},
    "olmo2": {},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16, "sliding_window": 6},
}
CLOSE = {"rtol": 1e-3, "atol": 1e-3}


def build(family, device="cpu", dtype=torch.float32, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SMALL | (EXTRAS | OTHERS)[family] | changes)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).to(device).eval()


def prompts(device="cpu", side="left"):
    ids = torch.randint(1, 200, (3, 9), generator=torch.Generator().manual_seed(0))
    ids[1, :4], ids[2, :1] = 0, 0
    ids = ids if side == "left" else ids.flip(1)
    return [{"input_ids": x.to(device), "attention_mask": (x != 0).long().to(device)} for x in (ids[:1], ids)]


def generated(model, prompt, **options):
    options |= {"max_new_tokens": 5, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    return torch.stack(model.generate(**prompt, **options).logits)


BATCH_LIMITS = {"num_blocks": 16, "max_batch_tokens": 20}


def batch_tokens(model, texts, **options):
    """What `generate_batch` gives for each list of tokens. It raises where a request has failed."""
    config = transformers.GenerationConfig(max_new_tokens=5, do_sample=False, eos_token_id=-1, pad_token_id=0)
    limits = transformers.ContinuousBatchingConfig(**BATCH_LIMITS)
    results = model.generate_batch(texts, config, continuous_batching_config=limits, progress_bar=False, **options)
    tokens = {tuple(result.prompt_ids): result.generated_tokens for result in results.values() if not result.error}
    return [tokens[tuple(text)] for text in texts]


@contextmanager
def unfused(model):
    """A hook on each attention has its layer call its parts one by one."""
    hooks = [layer.self_attn.register_forward_hook(lambda *_: None) for layer in model.model.layers]
    yield
    for hook in hooks:
        hook.remove()


SIZES = {  # each small value, and what the architectures call it
    64: "hidden_size d_model n_embd embed_dim dim emb_dim embedding_size embedding_dim word_embed_proj_dim "
    "projection_dim projection_size out_hidden_size mm_hidden_size text_hidden_size vision_hidden_size lru_width "
    "pooler_hidden_size moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size output_dim "
    "expert_ffn_hidden_size moe_shared_expert_intermediate_size attention_hidden_size cross_attention_hidden_size "
    "vision_output_dim projector_input_dim projector_output_dim d_embed",
    128: "intermediate_size ffn_dim n_inner d_ff d_inner dff hidden_dim encoder_ffn_dim decoder_ffn_dim mlp_dim "
    "ffn_hidden_size intermediate_size_mlp dense_intermediate_size mamba_d_ssm",
    4: "num_hidden_layers num_layers n_layer n_layers num_attention_heads num_heads n_head n_heads attention_heads "
    "encoder_attention_heads decoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts "
    "linear_num_value_heads linear_num_key_heads linear_num_heads index_n_heads patch_size index_topk",
    2: "num_key_value_heads num_kv_heads encoder_layers decoder_layers num_encoder_layers num_decoder_layers depth "
    "num_experts_per_tok moe_topk moe_k max_window_layers sliding_window_pattern num_global_key_value_heads",
    1: "n_group topk_group first_k_dense_replace num_dense_layers n_groups mamba_n_groups bos_token_id",
    0: "pad_token_id num_kv_shared_layers num_nextn_predict_layers decoder_start_token_id",
    6: "sliding_window sliding_window_size attention_chunk_size attention_window_size",
    8: "rotary_dim mamba_n_heads mamba_num_heads state_size mamba_d_state ssm_state_size chunk_size mamba_chunk_size",
    16: "head_dim d_kv d_head kv_channels global_head_dim qk_rope_head_dim qk_nope_head_dim v_head_dim image_size "
    "hidden_size_per_layer_input linear_key_head_dim linear_value_head_dim linear_head_dim mamba_d_head mamba_head_dim",
    32: "kv_lora_rank q_lora_rank o_lora_rank index_head_dim",
    256: "vocab_size vocab_size_per_layer_input decoder_vocab_size src_vocab_size tgt_vocab_size",
}
TINY = {name: size for size, names in SIZES.items() for name in names.split()}
TINY |= {"initializer_range": 0.15, "use_sliding_window": True, "eos_token_id": 2}
TINY |= {"image_token_id": 255, "image_token_index": 255, "video_token_id": 254, "video_token_index": 254}
TINY |= {"n_shared_experts": 1, "index_num_heads": 2, "attn_layer_period": 2, "attn_layer_offset": 1}
SPECIAL = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0, "kv_n_heads": 2}, "ffn_config": {"hidden_size": 64}},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "window_size": 6},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "kimi_linear": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 16},
    "mamba2": {"num_heads": 8},
    "xmod": {"default_language": "en_XX"},
    "yolos": {"image_size": [16, 16]},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
}
IN_THREE_AXES = "qwen2_vl qwen2_5_vl qwen2_5_omni glm4v glm_ocr glm_image paddleocr_vl ernie4_5_vl_moe cosmos3_edge"
SPECIAL |= {  # whose heads' angles are divided among time, height and width
    f"{kind}_text": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}}
    for kind in IN_THREE_AXES.split()
}
MOST_PARAMETERS = 20_000_000
AUTO = {  # in the order in which `any_model` tries them
    "causal": transformers.AutoModelForCausalLM,
    "vision": transformers.AutoModelForImageTextToText,
    "seq2seq": transformers.AutoModelForSeq2SeqLM,
    "masked": transformers.AutoModelForMaskedLM,
    "base": transformers.AutoModel,
}


class Unbuildable(Exception):
    """`transformers` itself cannot make this architecture at a tiny size, or lacks a library for it."""


def architectures(task="causal"):
    """The `model_type` of everything that the installed `transformers` offers for a task of `AUTO`."""
    return sorted(AUTO[task]._model_mapping._model_mapping)


def any_config(kind, **changes):
    """A change to a sub-config is a dict: `any_config("llava", text_config={"num_hidden_layers": 1})`."""
    default = transformers.CONFIG_MAPPING[kind]()
    return type(default)(**_tiny_settings(default, changes))


def _tiny_settings(default, changes):
    own = {name: value for name, value in vars(default).items() if name in TINY}
    settings = {name: TINY[name] for name, value in own.items() if not isinstance(value, list | tuple | dict)}
    if "kv_lora_rank" in settings:  # latent attention has a key for each head, and derives its head size
        settings["num_key_value_heads"] = settings.get("num_attention_heads", 4)
        settings.pop("head_dim", None)
    changes = SPECIAL.get(default.model_type, {}) | changes
    for name in default.sub_configs:
        inner = getattr(default, name, None)
        if isinstance(inner, transformers.PreTrainedConfig):
            settings[name] = _tiny_settings(inner, changes.get(name, {}))
            if inner.model_type:
                settings[name]["model_type"] = inner.model_type
    changes = {name: value for name, value in changes.items() if name not in default.sub_configs}
    return settings | changes


def any_model(kind, task=None, device="cpu", dtype=torch.float32, **changes):
    """A tiny model of any `model_type`, for `task` or else the first of `AUTO` that has it. Raises `Unbuildable`."""
    task = task or next((name for name in AUTO if kind in architectures(name)), "base")
    try:
        with torch.device("meta"):
            size = AUTO[task].from_config(any_config(kind, **changes)).num_parameters()
        if size > MOST_PARAMETERS:
            raise MemoryError(f"it still has {size} parameters")
        torch.manual_seed(0)
        model = AUTO[task].from_config(any_config(kind, **changes), dtype=dtype)
    except Exception as error:
        raise Unbuildable(f"{kind}: {type(error).__name__}: {error}") from error
    return model.to(device).eval()


def any_inputs(model):
    """Arguments for a call of a model of text, images or sound. One of vision and language gets only text."""
    takes, generator = inspect.signature(model.forward).parameters, torch.Generator().manual_seed(0)
    inputs = {}
    if "input_ids" in takes:
        inputs["input_ids"] = torch.randint(3, 200, (2, 9), generator=generator)
    if "decoder_input_ids" in takes:
        inputs["decoder_input_ids"] = torch.randint(3, 200, (2, 5), generator=generator)
    if "input_values" in takes and not inputs:
        inputs["input_values"] = torch.randn(2, 2000, generator=generator).to(model.dtype)
    if "pixel_values" in takes and not (inputs and model.can_generate()):
        vision = getattr(model.config, "vision_config", model.config)
        size = getattr(vision, "image_size", 32)
        sides = size if isinstance(size, list | tuple) else (size, size)
        pixels = torch.randn(2, getattr(vision, "num_channels", 3), *sides, generator=generator)
        inputs["pixel_values"] = pixels.to(model.dtype)
    return {name: value.to(model.device) for name, value in inputs.items()}
