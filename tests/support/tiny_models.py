"""Any model of transformers, shrunk from its default configuration."""

import inspect

import torch
import transformers
from transformers.models.auto import modeling_auto

CLASSES, WIDTH, MOST_PARAMETERS = 211, 32, 8_000_000
FAMILIES = {
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "vision-language": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    "masked": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "encoder-decoder": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
}
# A size, and the ends of the names of the settings that get it.
_SIZES = {
    CLASSES: "vocab_size vocab_size_per_layer_input",
    WIDTH: "hidden_size d_model n_embd emb_dim embed_dim embedding_size embedding_dim hidden_dim "
    "d_embed lru_width proj_dim projection_dim intermediate_size ffn_dim d_ff dff n_inner "
    "d_inner feed_forward_size intermediate_size_mlp mlp_dim mamba_d_ssm bottleneck_size "
    "projector_input_dim vision_output_dim",
    16: "head_dim d_kv d_head kv_channels lora_rank head_size mamba_d_head d_state state_size "
    "hidden_size_per_layer_input chunk_size",
    8: "rope_head_dim nope_head_dim rotary_dim",
    4: "num_experts local_experts routed_experts mamba_n_heads mamba_num_heads",
    2: "num_layers hidden_layers n_layer n_layers encoder_layers decoder_layers depth "
    "attention_heads key_value_heads num_heads n_head n_heads kv_heads key_heads "
    "value_heads experts_per_tok top_k experts_per_token moe_topk moe_k",
    1: "n_group n_groups topk_group first_k_dense_replace",
    0: "num_kv_shared_layers",
    64: "max_position_embeddings n_positions",
}
_ENDINGS = sorted(
    ((ending, size) for size, endings in _SIZES.items() for ending in endings.split()),
    key=lambda item: -len(item[0]),
)


# For what a default configuration leaves open.
_MISSING = {
    "head_dim": 16,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "vocab_size": CLASSES,
    "pad_token_id": 0,
    "decoder_start_token_id": 1,
}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
# By model_type, at any depth.
_OWN = {
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "distilbert": {"dim": WIDTH},
    "glm4v_moe_text": {"rope_parameters": _MROPE | {"partial_rotary_factor": 1.0}},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_attention_heads": 4},
    "xmod": {"default_language": "en_XX"},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 3},
    **{
        f"{name}_text": {"rope_parameters": _MROPE}
        for name in ("qwen2_vl", "qwen2_5_vl", "glm4v", "glm_ocr", "paddleocr_vl")
    },
}


def names_in(family):
    listed = (x if isinstance(x, tuple) else (x,) for x in FAMILIES[family].values())
    return sorted({name for names in listed for name in names if hasattr(transformers, name)})


def _shrunk(name, value, layers):
    if name == "per_layer_config":
        return {}
    if isinstance(value, dict):
        return shrink(value)
    if isinstance(value, list | tuple) and len(value) == layers and layers > 2:
        return [value[0], next((x for x in value if x != value[0]), value[0])]
    if isinstance(value, float) and ("drop" in name or "jitter" in name):
        return 0.0
    if value is None:
        return _MISSING.get(name)
    if type(value) is not int:
        return value
    if name.endswith(("token_id", "token_index", "_index")) and value >= CLASSES:
        return 0 if "pad" in name else 1 + value % 7
    return min([value, *[size for ending, size in _ENDINGS if name.endswith(ending)][:1]])


def shrink(settings):
    layers = settings.get("num_hidden_layers") or settings.get("num_layers") or 0
    small = {name: _shrunk(str(name), value, layers) for name, value in settings.items()}
    for name in ("initializer_range", "init_std"):
        if isinstance(small.get(name), float):
            small[name] = 0.2
    if "qk_nope_head_dim" in small:
        small = {name: small[name] for name in small if name not in ("head_dim", "qk_head_dim")}
    return small | _OWN.get(small.get("model_type"), {})


def build(name):
    kind = getattr(transformers, name)
    settings = shrink(kind.config_class().to_dict())
    if settings.get("is_encoder_decoder"):
        settings.setdefault("decoder_start_token_id", 1)
    config = kind.config_class.from_dict(settings, attn_implementation="eager")
    with torch.device("meta"):
        count = sum(x.numel() for x in kind(config).parameters())
    if count > MOST_PARAMETERS:
        raise ValueError(f"{count} parameters are left")
    return kind(config).train()


def batch_for(model):
    tokens = torch.randint(8, 30, (2, 13))
    labels = torch.randint(8, 30, (2, 13))
    labels[0, 9:] = -100
    batch = {"input_ids": tokens, "labels": labels, "attention_mask": torch.ones_like(tokens)}
    for name, value in (("token_type_ids", torch.zeros_like(tokens)), ("use_cache", False)):
        if name in inspect.signature(model.forward).parameters:
            batch[name] = value
    pixels = inspect.signature(model.forward).parameters.get("pixel_values")
    if pixels and pixels.default is pixels.empty:
        side = model.config.vision_config.image_size
        batch["pixel_values"] = torch.randn(2, 3, side, side)
    return batch
