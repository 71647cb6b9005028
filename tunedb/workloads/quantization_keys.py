"""Every key that a `quantization_config` may have, by the source of the libraries that write it.

A key here is either read in `quantization.py`, or says nothing about what the stored tensors stand for.
"""


def _keys(words: str) -> frozenset[str]:
    return frozenset(words.split())


# How the weights were calibrated, and which kernel a library should run them with.
_AUTO_GPTQ = _keys("damp_percent static_groups true_sequential model_name_or_path model_file_base_name")
_TRANSFORMERS = _keys(
    "act_group_aware backend batch_size block_name_to_quantize cache_block_outputs dataset disable_exllama do_fuse "
    "exllama_config fuse_max_seq_len max_input_length model_seqlen module_name_preceding_first_block modules_to_fuse "
    "pad_token_id tokenizer use_cuda_fp16 use_exllama"
)
_CALIBRATION = _keys(  # GPTQModel's `v2` is a way to calibrate, and not the format gptq_v2
    "damp_auto_increment fail_safe failsafe fallback foem gptaq gptaq_alpha gptaq_memory_device hessian "
    "hessian_chunk_bytes hessian_chunk_size hessian_use_bfloat16_staging hyb_act mock_quantization mse v2 v2_alpha "
    "v2_memory_device"
)
_GPTQ_MODEL = _CALIBRATION | _keys(
    "auto_forward_data_parallel calibration_data_device dense_vram_strategy dense_vram_strategy_devices device gc_mode "
    "lm_head_low_gpu_mem_usage meta method moe moe_vram_strategy moe_vram_strategy_devices offload_to_disk "
    "offload_to_disk_path pack_dtype pack_impl parallel_packing scale_search_chunked_activations vram_strategy "
    "wait_for_submodule_finalizers"
)
_AUTO_ROUND = _keys(
    "act_bits act_data_type act_dynamic act_group_size act_sym amp autoround_version data_type enable_minmax_tuning "
    "enable_norm_bias_tuning enable_quanted_input gradient_accumulate_steps iters low_gpu_mem_usage lr minmax_lr "
    "nsamples provider quant_block_list scale_dtype seqlen static_attention_granularity static_kv_granularity "
    "supported_types to_quant_block_names train_bs"
)

# What GPTQModel's `dynamic` may change for some layers.
RULE = _CALIBRATION | _keys("bits group_size sym desc_act pack_dtype act_group_aware damp_percent static_groups")

_PACKED = _keys(
    "quant_method bits group_size sym desc_act format checkpoint_format dynamic lm_head modules_in_block_to_quantize "
    "modules_to_not_convert"
).union(_AUTO_GPTQ, _TRANSFORMERS, _GPTQ_MODEL, _AUTO_ROUND)
GPTQ = _PACKED | _keys("is_marlin_format awq_gemm_checkpoint")
AWQ = _PACKED | _keys("version zero_point w_bit q_group_size")

FP8 = _keys(
    "quant_method fmt weight_block_size activation_scheme modules_to_not_convert ignored_layers modules_to_convert "
    "scale_fmt expert_dtype store_dtype dequantize kv_cache_scheme weight_per_tensor act_per_tensor "
    "packed_modules_mapping is_checkpoint_fp8_serialized"
)
GPTQ_MODEL_FP8 = _GPTQ_MODEL | _keys(
    "quant_method bits group_size desc_act sym format checkpoint_format dynamic lm_head weight_block_size "
    "weight_scale_method weight_scale_semantics"
)
GPTQ_MODEL_FP8_RULE = _keys("bits format weight_block_size weight_scale_method weight_scale_semantics")
FBGEMM = _keys("quant_method activation_scale_ub modules_to_not_convert")
MODELOPT = _keys(
    "quant_method quant_algo producer config_groups group_size ignore exclude_modules kv_cache_scheme "
    "kv_cache_quant_algo"
)

# Ours, in a saved model that others would misread. compressed-tensors refuses a key that it does not know.
ONLY_FOR_TUNEDB = "only_for_tunedb"

COMPRESSED = _keys(
    "quant_method config_groups format ignore quantization_status version global_compression_ratio kv_cache_scheme "
    "sparsity_config transform_config run_compressed dequantize use_optimized_inference"
)
GROUP = _keys(f"targets weights input_activations output_activations format {ONLY_FOR_TUNEDB}")
NUMBERS = _keys(
    "num_bits type symmetric strategy group_size block_structure dynamic actorder scale_dtype zp_dtype observer "
    f"observer_kwargs {ONLY_FOR_TUNEDB}"
)
SPARSITY = _keys("format targets ignore global_sparsity sparsity_structure registry_requires_subclass")
TRANSFORMS = _keys("")
