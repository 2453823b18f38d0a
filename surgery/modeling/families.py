"""The supported families, one row each."""

from dataclasses import replace
from typing import Any

from .family import Experts, Family, HeadNorms, Packing, Wrapper

_QWEN = {
    "num_key_value_heads": 32,
    "max_position_embeddings": 32_768,
    "sliding_window": 4096,
    "use_sliding_window": False,
    "max_window_layers": 28,
    "layer_types": None,
}
_MISTRAL = {
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "sliding_window": 4096,
    "head_dim": None,
}
_GEMMA = {"head_dim": 256, "max_position_embeddings": 8192, "tie_word_embeddings": True}
_SLIDING, _FULL, LINEAR_LAYER = "sliding_attention", "full_attention", "linear_attention"
_EXPERTS = Experts("mlp", "mlp", {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)})
_MOE: dict[str, Any] = {"mlp_output": None, "experts": _EXPERTS}
_BIASED: dict[str, Any] = {"biases": "qkvo", "bias_switch": "attention_bias"}
_QWEN_HYBRID: dict[str, Any] = _BIASED | {
    "head_norms": HeadNorms("shared"),
    "norm_gain_offset": 1.0,
    "gated": True,
    "linear_module": "linear_attn",
    "draft": r"mtp\.",
}
_OLMO_2: dict[str, Any] = _BIASED | {
    "attention_norm": None,
    "other_norms": ("post_attention_layernorm", "post_feedforward_layernorm"),
    "mlp_output": None,
    "head_norms": HeadNorms("full_width"),
    "normed_output": True,
}
_OLMO_2_SIZES = {"max_position_embeddings": 2048, "head_dim": None, "rms_norm_eps": 1e-5}
_GEMMA_1: dict[str, Any] = _BIASED | {
    "norm_gain_offset": 1.0,
    "fixed": {"use_bidirectional_attention": False},
}
_GEMMA_2: dict[str, Any] = _GEMMA_1 | {
    "other_norms": ("post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm"),
    "mlp_output": None,
    "normed_output": True,
}
_GEMMA_2_SIZES = _GEMMA | {"num_key_value_heads": 4, "sliding_window": 4096, "layer_types": (_SLIDING, _FULL)}
_HYBRID_SIZES = {
    "num_key_value_heads": 2,
    "max_position_embeddings": 32_768,
    "head_dim": 256,
    "rms_norm_eps": 1e-6,
    "layer_types": (LINEAR_LAYER, _FULL),
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}

_ROWS = (
    Family(
        "llama",
        "LlamaForCausalLM",
        "Llama",
        **_BIASED,
        defaults={"max_position_embeddings": 2048, "head_dim": None},
    ),
    Family("mistral", "MistralForCausalLM", "Mistral", defaults=_MISTRAL),
    Family("ministral", "MinistralForCausalLM", "Ministral", defaults=_MISTRAL | {"layer_types": None}),
    Family(
        "mixtral",
        "MixtralForCausalLM",
        "Mixtral",
        mlp_output=None,
        experts=Experts("block_sparse_moe", "mlp", {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)}),
        defaults=_MISTRAL | {"sliding_window": None},
    ),
    Family("qwen2", "Qwen2ForCausalLM", "Qwen2", biases="qkv", defaults=_QWEN | {"head_dim": None}),
    Family(
        "qwen3",
        "Qwen3ForCausalLM",
        "Qwen3",
        head_norms=HeadNorms("shared"),
        **_BIASED,
        defaults=_QWEN | {"head_dim": 128, "rms_norm_eps": 1e-6},
    ),
    Family(
        "phi",
        "PhiForCausalLM",
        "Phi",
        other_norms=(),
        mlp_output="mlp.fc2",
        final_norm="final_layernorm",
        packing=Packing(output="dense"),
        head_norms=HeadNorms(
            "shared",
            ("q_layernorm", "k_layernorm"),
            centred=True,
            bias=True,
            switch="qk_layernorm",
            epsilon="layer_norm_eps",
        ),
        biases="qkvo",
        head_bias=True,
        upstreamed_code=True,
        defaults={"max_position_embeddings": 2048, "head_dim": None, "layer_norm_eps": 1e-5},
    ),
    Family(
        "phi3",
        "Phi3ForCausalLM",
        "Phi-3",
        packing=Packing(qkv=("qkv_proj",)),
        upstreamed_code=True,
        defaults={"max_position_embeddings": 4096, "sliding_window": None, "head_dim": None},
    ),
    Family(
        "olmo",
        "OlmoForCausalLM",
        "OLMo",
        **_BIASED,
        norm_gain_offset=None,
        defaults={"max_position_embeddings": 2048, "head_dim": None, "clip_qkv": None},
    ),
    Family("olmo2", "Olmo2ForCausalLM", "OLMo 2", **_OLMO_2, defaults=_OLMO_2_SIZES),
    Family("gemma", "GemmaForCausalLM", "Gemma", **_GEMMA_1, defaults=_GEMMA | {"num_key_value_heads": 16}),
    Family(
        "gemma2",
        "Gemma2ForCausalLM",
        "Gemma 2",
        **_GEMMA_2,
        defaults=_GEMMA_2_SIZES | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
    ),
    Family(
        "stablelm",
        "StableLmForCausalLM",
        "StableLM",
        head_norms=HeadNorms(
            "modules",
            ("q_layernorm.norms", "k_layernorm.norms"),
            centred=True,
            switch="qk_layernorm",
            epsilon="layer_norm_eps",
        ),
        biases="qkv",
        bias_switch="use_qkv_bias",
        blocks_pass_arguments=False,
        upstreamed_code=True,
        defaults={"num_key_value_heads": 32, "max_position_embeddings": 4096, "layer_norm_eps": 1e-5},
    ),
    Family(
        "cohere",
        "CohereForCausalLM",
        "Cohere",
        other_norms=(),
        head_norms=HeadNorms("rows", centred=True, switch="use_qk_norm", epsilon="layer_norm_eps"),
        **_BIASED,
        interleaved_rotary=True,
        rotary_table="pairs",
        defaults={
            "max_position_embeddings": 8192,
            "head_dim": None,
            "tie_word_embeddings": True,
            "layer_norm_eps": 1e-5,
            "logit_scale": 0.0625,
        },
    ),
    Family(
        "qwen2_moe",
        "Qwen2MoeForCausalLM",
        "Qwen2-MoE",
        **_MOE,
        biases="qkv",
        bias_switch="qkv_bias",
        defaults=_QWEN
        | {"num_key_value_heads": 16, "head_dim": None, "qkv_bias": True, "layer_types": (_SLIDING, _FULL)},
    ),
    Family(
        "qwen3_moe",
        "Qwen3MoeForCausalLM",
        "Qwen3-MoE",
        **_MOE,
        **_BIASED,
        head_norms=HeadNorms("shared"),
        defaults={
            "num_key_value_heads": 4,
            "max_position_embeddings": 32_768,
            "sliding_window": 4096,
            "use_sliding_window": False,
            "head_dim": None,
            "rms_norm_eps": 1e-6,
        },
    ),
    Family(
        "qwen3_next", "Qwen3NextForCausalLM", "Qwen3-Next", **_MOE, **_QWEN_HYBRID, defaults=_HYBRID_SIZES
    ),
    Family(
        "qwen3_5_text",
        "Qwen3_5ForCausalLM",
        "Qwen3.5",
        **_QWEN_HYBRID,
        config_name="Qwen3_5TextConfig",
        defaults=_HYBRID_SIZES | {"num_key_value_heads": 4},
    ),
    Family(
        "qwen3_5_moe_text",
        "Qwen3_5MoeForCausalLM",
        "Qwen3.5-MoE",
        **_MOE,
        **_QWEN_HYBRID,
        config_name="Qwen3_5MoeTextConfig",
        defaults=_HYBRID_SIZES,
    ),
    Family(
        "ministral3",
        "Ministral3ForCausalLM",
        "Ministral 3",
        latent_obstacle="scales its queries by their position",
        defaults=_MISTRAL | {"max_position_embeddings": 262_144, "sliding_window": None, "head_dim": 128},
    ),
    Family(
        "olmo3",
        "Olmo3ForCausalLM",
        "OLMo 3",
        **_OLMO_2,
        defaults=_OLMO_2_SIZES
        | {"sliding_window": 4096, "layer_types": (_SLIDING, _SLIDING, _SLIDING, _FULL)},
    ),
    Family(
        "olmoe",
        "OlmoeForCausalLM",
        "OLMoE",
        **_MOE,
        **_BIASED,
        head_norms=HeadNorms("full_width"),
        defaults={"max_position_embeddings": 4096, "rms_norm_eps": 1e-5},
        fixed={"clip_qkv": False},
    ),
    Family(
        "gemma3_text",
        "Gemma3ForCausalLM",
        "Gemma 3",
        **_GEMMA_2,
        config_name="Gemma3TextConfig",
        head_norms=HeadNorms("shared"),
        aliases={"full_attention_interval": "sliding_window_pattern"},
        defaults=_GEMMA_2_SIZES
        | {
            "max_position_embeddings": 131_072,
            "rms_norm_eps": 1e-6,
            "full_attention_interval": 6,
            "final_logit_softcapping": None,
        },
    ),
    Family(
        "smollm3",
        "SmolLM3ForCausalLM",
        "SmolLM3",
        **_BIASED,
        defaults={
            "num_key_value_heads": 4,
            "max_position_embeddings": 32_768,
            "head_dim": None,
            "tie_word_embeddings": True,
            "no_rope_layers": None,
            "no_rope_layer_interval": 4,
        },
        fixed={"use_sliding_window": False},
    ),
    Family(
        "granite",
        "GraniteForCausalLM",
        "Granite",
        **_BIASED,
        defaults={
            "max_position_embeddings": 2048,
            "head_dim": None,
            "logits_scaling": 1.0,
            "residual_multiplier": 1.0,
        },
    ),
    Family(
        "glm4",
        "Glm4ForCausalLM",
        "GLM-4",
        other_norms=("post_self_attn_layernorm", "post_attention_layernorm", "post_mlp_layernorm"),
        mlp_output=None,
        biases="qkv",
        bias_switch="attention_bias",
        normed_output=True,
        interleaved_rotary=True,
        defaults={
            "num_key_value_heads": 2,
            "max_position_embeddings": 131_072,
            "head_dim": 128,
            "attention_bias": True,
            "partial_rotary_factor": 0.5,
        },
    ),
    Family(
        "glm4_moe",
        "Glm4MoeForCausalLM",
        "GLM-4-MoE",
        **_MOE,
        head_norms=HeadNorms("shared", switch="use_qk_norm"),
        biases="qkv",
        bias_switch="attention_bias",
        defaults={
            "num_key_value_heads": 8,
            "max_position_embeddings": 131_072,
            "head_dim": None,
            "rms_norm_eps": 1e-5,
            "num_nextn_predict_layers": 1,
        },
    ),
    Family(
        "seed_oss",
        "SeedOssForCausalLM",
        "Seed-OSS",
        biases="qkv",
        bias_switch="attention_bias",
        output_bias_switch="attention_out_bias",
        defaults={
            "num_key_value_heads": 8,
            "max_position_embeddings": 524_288,
            "head_dim": 128,
            "attention_bias": True,
        },
    ),
    Family(
        "starcoder2",
        "Starcoder2ForCausalLM",
        "StarCoder2",
        mlp_output="mlp.c_proj",
        biases="qkvo",
        bias_switch="use_bias",
        defaults={
            "num_key_value_heads": 2,
            "max_position_embeddings": 4096,
            "head_dim": None,
            "sliding_window": None,
            "use_bias": True,
            "tie_word_embeddings": True,
        },
    ),
    Family(
        "gpt_oss",
        "GptOssForCausalLM",
        "gpt-oss",
        **_BIASED,
        mlp_output=None,
        sinks=True,
        rotary_table="once",
        latent_obstacle="has a sink logit for each head",
        defaults={
            "num_key_value_heads": 8,
            "max_position_embeddings": 131_072,
            "head_dim": 64,
            "attention_bias": True,
            "sliding_window": 128,
            "layer_types": (_SLIDING, _FULL),
        },
    ),
    Family(
        "gpt2",
        "GPT2LMHeadModel",
        "GPT-2",
        base="transformer",
        blocks="h",
        attention="attn",
        attention_norm="ln_1",
        other_norms=("ln_2",),
        mlp_output="mlp.c_proj",
        embedding="wte",
        final_norm="ln_f",
        packing=Packing(qkv=("c_attn",), output="c_proj", transposed=True),
        rotary=False,
        biases="qkvo",
        native_groups=False,
        aliases={
            "hidden_size": "n_embd",
            "num_attention_heads": "n_head",
            "num_hidden_layers": "n_layer",
            "intermediate_size": "n_inner",
            "max_position_embeddings": "n_positions",
            "attention_dropout": "attn_pdrop",
            "output_dropout": "resid_pdrop",
        },
        defaults={"max_position_embeddings": 1024, "tie_word_embeddings": True},
        tokenizer_class="GPT2Tokenizer",
    ),
    Family(
        "gpt_neox",
        "GPTNeoXForCausalLM",
        "GPT-NeoX",
        base="gpt_neox",
        attention="attention",
        mlp_output="mlp.dense_4h_to_h",
        embedding="embed_in",
        final_norm="final_layer_norm",
        head="embed_out",
        packing=Packing(qkv=("query_key_value",), output="dense", fused_order="by_head"),
        **_BIASED,
        native_groups=False,
        defaults={"max_position_embeddings": 2048, "attention_bias": True},
        tokenizer_class="GPTNeoXTokenizer",
    ),
    Family(
        "opt",
        "OPTForCausalLM",
        "OPT",
        base="model.decoder",
        attention_norm="self_attn_layer_norm",
        other_norms=("final_layer_norm",),
        mlp_output="fc2",
        final_norm="final_layer_norm",
        packing=Packing(output="out_proj"),
        biases="qkvo",
        bias_switch="enable_bias",
        native_groups=False,
        rotary=False,
        positions_from_mask=True,
        aliases={"intermediate_size": "ffn_dim", "embedding_size": "word_embed_proj_dim"},
        defaults={
            "max_position_embeddings": 2048,
            "tie_word_embeddings": True,
            "enable_bias": True,
            "embedding_size": None,
        },
        fixed={
            "do_layer_norm_before": True,
            "layer_norm_elementwise_affine": True,
            "_remove_final_layer_norm": False,
        },
        tokenizer_class="GPT2Tokenizer",
    ),
    Family(
        "t5",
        "T5ForConditionalGeneration",
        "T5",
        base="decoder",
        blocks="block",
        final_norm="final_layer_norm",
        packing=Packing(qkv=("q", "k", "v"), output="o"),
        native_groups=False,
        encoder_decoder=True,
        rotary=False,
        aliases={
            "hidden_size": "d_model",
            "num_attention_heads": "num_heads",
            "num_hidden_layers": "num_layers",
            "intermediate_size": "d_ff",
            "head_dim": "d_kv",
        },
        # Its positions are relative, and so have no limit of their own.
        defaults={"head_dim": 64, "max_position_embeddings": 16_384, "tie_word_embeddings": True},
        tokenizer_class="T5Tokenizer",
    ),
)
FAMILIES = {family.model_type: family for family in _ROWS}

# Text models that exist only inside a wrapper.
_INNER = {
    "qwen2_5_vl_text": replace(
        FAMILIES["qwen2"],
        latent_obstacle="rotates each key by an image's rows and columns too",
        defaults=_QWEN | {"num_key_value_heads": 8, "max_window_layers": 80},
    ),
    "qwen3_vl_text": replace(
        FAMILIES["qwen3"],
        defaults={
            "num_key_value_heads": 32,
            "max_position_embeddings": 128_000,
            "head_dim": 128,
            "rms_norm_eps": 1e-6,
        },
    ),
}
# A published `text_config` often leaves out whatever equals transformers' default.
_SIZE_KEYS = "hidden_size", "num_attention_heads", "num_hidden_layers", "intermediate_size", "vocab_size"
_DEFAULT_SIZES = {
    "llama": (4096, 32, 32, 11_008, 32_000),
    "mistral": (4096, 32, 32, 14_336, 32_000),
    "gemma3_text": (2304, 8, 26, 9216, 262_208),
}
WRAPPERS = {
    each.model_type: each
    for each in (
        Wrapper("mistral3", "Mistral3ForConditionalGeneration", "Mistral 3", "mistral"),
        Wrapper(
            "gemma3",
            "Gemma3ForConditionalGeneration",
            "Gemma 3 with images",
            "gemma3_text",
            whole_images=True,
        ),
        Wrapper("llava", "LlavaForConditionalGeneration", "LLaVA", "llama"),
        Wrapper("idefics3", "Idefics3ForConditionalGeneration", "Idefics3", "llama", "model.text_model"),
        Wrapper("smolvlm", "SmolVLMForConditionalGeneration", "SmolVLM", "llama", "model.text_model"),
        Wrapper("qwen2_5_vl", "Qwen2_5_VLForConditionalGeneration", "Qwen2.5-VL", "qwen2_5_vl_text"),
        Wrapper("qwen3_vl", "Qwen3VLForConditionalGeneration", "Qwen3-VL", "qwen3_vl_text"),
        Wrapper("qwen3_5", "Qwen3_5ForConditionalGeneration", "Qwen3.5 with images", "qwen3_5_text"),
        Wrapper(
            "qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration", "Qwen3.5-MoE with images", "qwen3_5_moe_text"
        ),
    )
}


def wrapped(wrapper: Wrapper, text_type: str | None = None) -> Family | None:
    """The text model's row, under the wrapper's names. None if that text model is not supported there."""
    text_type = wrapper.text_type if text_type in (None, wrapper.model_type) else str(text_type)
    inner = (FAMILIES | _INNER).get(text_type)
    if inner is None or inner.base != "model" or not inner.native_groups:
        return None
    return replace(
        inner,
        model_type=wrapper.model_type,
        architecture=wrapper.architecture,
        title=wrapper.title,
        config_name=None,
        base=wrapper.base,
        wrapper=wrapper,
        defaults={**inner.defaults, **dict(zip(_SIZE_KEYS, _DEFAULT_SIZES.get(text_type, ()), strict=False))},
    )


def every_family() -> list[Family]:
    """With each wrapper around its usual text model."""
    return [*FAMILIES.values(), *filter(None, map(wrapped, WRAPPERS.values()))]
