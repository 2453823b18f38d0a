"""Tiny random checkpoints of every family, built offline."""

import copy
import json
import random
import re
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers.pre_tokenizers import ByteLevel
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
    GPT2Tokenizer,
)

from surgery.architecture.cache_types import CACHE_TYPES, FP8
from surgery.checkpoint.configs import model_class, model_config
from surgery.checkpoint.loading import load_model
from surgery.checkpoint.side_files import write_side_files
from surgery.checkpoint.source import Source
from surgery.common.runtime import Runtime
from surgery.data.encoding import Encoder
from surgery.inference.rounded_cache import rounded_cache
from surgery.modeling.families import every_family
from surgery.modeling.linear_shape import LinearShape

HEADS, HEAD_DIM, LAYERS, POSITIONS = 4, 8, 2, 64
END = "<|endoftext|>"
VOCABULARY = {token: index for index, token in enumerate([END, *sorted(ByteLevel.alphabet())])}
CHAT_TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)

COMMON = {
    "hidden_size": HEADS * HEAD_DIM,
    "num_attention_heads": HEADS,
    "num_hidden_layers": LAYERS,
    "max_position_embeddings": POSITIONS,
    "vocab_size": len(VOCABULARY),
    "bos_token_id": 0,
    "eos_token_id": 0,
}
LLAMA_LIKE = {"intermediate_size": 48, "num_key_value_heads": HEADS}
SLIDING = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
HYBRID = LLAMA_LIKE | {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 4,
    "linear_value_head_dim": 6,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
M_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
HALF_M_ROPE = {"rope_parameters": M_ROPE["rope_parameters"] | {"partial_rotary_factor": 0.5}}
# One entry a family. Each turns on what is peculiar to it.
CONFIGS = {
    "llama": LLAMA_LIKE | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "mistral": LLAMA_LIKE | {"head_dim": 12, "sliding_window": 8},
    "ministral": LLAMA_LIKE
    | {"head_dim": 8, "sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]},
    "qwen2": LLAMA_LIKE | {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1},
    "mixtral": LLAMA_LIKE | {"num_local_experts": 3},
    "qwen3": LLAMA_LIKE | {"head_dim": 12},
    "phi": LLAMA_LIKE | {"qk_layernorm": True},
    "phi3": LLAMA_LIKE | {"partial_rotary_factor": 0.5, "sliding_window": 8, "pad_token_id": 0},
    "olmo": LLAMA_LIKE | {"clip_qkv": 1.0},
    "olmo2": LLAMA_LIKE,
    "gemma": LLAMA_LIKE | {"head_dim": 12},
    "gemma2": LLAMA_LIKE
    | {
        "head_dim": 12,
        "sliding_window": 8,
        "query_pre_attn_scalar": 6,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
    },
    "stablelm": LLAMA_LIKE | {"qk_layernorm": True, "use_qkv_bias": True, "use_parallel_residual": True},
    "cohere": LLAMA_LIKE | {"use_qk_norm": True, "logit_scale": 0.8},
    "qwen2_moe": LLAMA_LIKE
    | EXPERTS
    | {"shared_expert_intermediate_size": 16, "use_sliding_window": True, "sliding_window": 8},
    "qwen3_moe": LLAMA_LIKE | EXPERTS | {"head_dim": 12, "mlp_only_layers": [0]},
    "qwen3_next": HYBRID | EXPERTS | {"shared_expert_intermediate_size": 16},
    "qwen3_5_text": HYBRID | HALF_M_ROPE,
    "qwen3_5_moe_text": HYBRID | HALF_M_ROPE | EXPERTS | {"shared_expert_intermediate_size": 16},
    "ministral3": LLAMA_LIKE
    | {
        "head_dim": 12,
        "pad_token_id": 0,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e4,
            "factor": 8.0,
            "original_max_position_embeddings": POSITIONS // 8,
            "llama_4_scaling_beta": 0.1,
        },
    },
    "olmo3": LLAMA_LIKE | SLIDING,
    "olmoe": LLAMA_LIKE | {"num_experts": 3, "num_experts_per_tok": 2},
    "gemma3_text": LLAMA_LIKE | SLIDING | {"head_dim": 12, "query_pre_attn_scalar": 6},
    "smollm3": LLAMA_LIKE | {"no_rope_layer_interval": 2, "pad_token_id": 0},
    "granite": LLAMA_LIKE
    | {
        "embedding_multiplier": 3.0,
        "logits_scaling": 0.5,
        "residual_multiplier": 0.4,
        "attention_multiplier": 0.25,
    },
    "glm4": LLAMA_LIKE | {"head_dim": 16, "pad_token_id": 0},
    "glm4_moe": LLAMA_LIKE
    | {
        "n_routed_experts": 3,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "use_qk_norm": True,
        "attention_bias": True,
    },
    "seed_oss": LLAMA_LIKE | {"head_dim": 12},
    "starcoder2": LLAMA_LIKE | {"sliding_window": 8},
    "gpt_oss": LLAMA_LIKE
    | SLIDING
    | {
        "head_dim": 12,
        "num_local_experts": 3,
        "num_experts_per_tok": 2,
        "rope_parameters": {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 32},
    },
    "t5": {"d_kv": 6, "d_ff": 48, "num_layers": 3, "num_decoder_layers": LAYERS, "decoder_start_token_id": 0},
    "opt": {"ffn_dim": 48},
    "gpt2": {"n_inner": 48, "scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {"intermediate_size": 48, "rotary_pct": 0.5},
}
IMAGE, VIDEO, IMAGE_START, IMAGE_END = range(len(VOCABULARY), len(VOCABULARY) + 4)
TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 8,
    "patch_size": 4,
}
QWEN_TOWER = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "patch_size": 4,
    "out_hidden_size": HEADS * HEAD_DIM,
}
QWEN_IMAGES = {
    "video_token_id": VIDEO,
    "vision_start_token_id": IMAGE_START,
    "vision_end_token_id": IMAGE_END,
}
QWEN3_IMAGES = QWEN_IMAGES | {"vision_config": QWEN_TOWER | {"num_position_embeddings": 16}}
# Each wrapper's text model, and its own settings.
WRAPPED = {
    "mistral3": (
        CONFIGS["mistral"],
        {"vision_config": TOWER | {"model_type": "pixtral", "head_dim": 8, "image_size": 16}},
    ),
    "gemma3": (CONFIGS["gemma3_text"], {"vision_config": TOWER, "mm_tokens_per_image": 1}),
    "llava": (
        LLAMA_LIKE,
        {"vision_config": TOWER | {"model_type": "clip_vision_model"}, "vision_feature_layer": -1},
    ),
    "idefics3": (LLAMA_LIKE, {"vision_config": TOWER, "pad_token_id": 0}),
    "smolvlm": (LLAMA_LIKE, {"vision_config": TOWER, "pad_token_id": 0}),
    "qwen2_5_vl": (
        LLAMA_LIKE | M_ROPE,
        QWEN_IMAGES | {"vision_config": QWEN_TOWER | {"window_size": 8, "fullatt_block_indexes": [0]}},
    ),
    "qwen3_vl": (
        LLAMA_LIKE | M_ROPE | {"head_dim": 8},
        QWEN3_IMAGES | {"vision_config": QWEN3_IMAGES["vision_config"] | {"deepstack_visual_indexes": [0]}},
    ),
    "qwen3_5": (CONFIGS["qwen3_5_text"], QWEN3_IMAGES),
    "qwen3_5_moe": (CONFIGS["qwen3_5_moe_text"], QWEN3_IMAGES),
}
ROWS = {family.model_type: family for family in every_family()}
# The battery runs on these. Other tests, which reach into a plain decoder, run on DECODERS.
ALL_DECODERS = [name for name, family in ROWS.items() if not family.encoder_decoder]
DECODERS = [name for name in ALL_DECODERS if not (ROWS[name].wrapper or ROWS[name].linear_module)]
UNLIKE = "llama", "gpt2", "opt", "phi3", "gemma2"  # between them, they take most branches
VARIED = *UNLIKE, "mixtral", "qwen3", "cohere", "gpt_neox", "gemma3_text", "glm4", "gpt_oss"
# What each family needs in order to take latent attention. None if its Q/K norms cannot be turned off.
FOR_LATENT = {
    "qwen3": None,
    **dict.fromkeys(["olmo2", "olmo3", "olmoe", "qwen3_moe", "gemma3_text", "ministral3", "gpt_oss"]),
    **dict.fromkeys(
        ["gemma3", "qwen2_5_vl", "qwen3_vl", *(name for name in ROWS if ROWS[name].linear_module)]
    ),
    "glm4_moe": {"use_qk_norm": False},
    "phi": {"qk_layernorm": False},
    "stablelm": {"qk_layernorm": False},
    "cohere": {"use_qk_norm": False},
    "olmo": {"clip_qkv": None},
    "gemma2": {"attn_logit_softcapping": None},
    "llama": {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 100.0}},
}
LINEAR = {
    "mixer": "gated-delta",
    "query_heads": 2,
    "key_heads": 2,
    "value_heads": 4,
    "key_dim": 8,
    "value_dim": 6,
    "output_bias": False,
}
# Query, key and value heads: ratios of 1:1, 2:1, 4:1 and 1:2, then three counts that all differ.
HEAD_COUNTS = [(2, 2, 2), (2, 2, 4), (2, 2, 8), (4, 4, 2), (8, 2, 4), (1, 4, 2)]


def heads(counts):
    return dict(zip(("query_heads", "key_heads", "value_heads"), counts, strict=True))


def build(family, **changes):
    torch.manual_seed(0)
    row = ROWS[family]
    if row.wrapper:
        text, own = copy.deepcopy(WRAPPED[family])
        text = COMMON | {"model_type": row.wrapper.text_type, "vocab_size": IMAGE_END + 1} | text | changes
        config = AutoConfig.for_model(family, text_config=text, image_token_id=IMAGE, **own)
        return randomised(AutoModelForImageTextToText.from_config(config, attn_implementation="sdpa"))
    common = {row.aliases.get(key, key): value for key, value in COMMON.items()}
    config = AutoConfig.for_model(family, **copy.deepcopy(common | CONFIGS[family] | changes))
    auto = AutoModelForSeq2SeqLM if row.encoder_decoder else AutoModelForCausalLM
    kernel = "eager" if "attn_logit_softcapping" in row.defaults or row.sinks else "sdpa"
    return randomised(auto.from_config(config, attn_implementation=kernel))


def randomised(model):
    with torch.no_grad():
        # Default biases of 0 and gains of 1 would hide faults.
        for name, parameter in model.named_parameters():
            is_gain = (parameter.ndim == 1 or "_norm." in name) and name.endswith(("weight", "gain"))
            owner = type(model.get_submodule(name.rpartition(".")[0])).__name__
            stored_less_one = re.fullmatch("(Gemma.?|Qwen3_5.*|Qwen3Next)RMSNorm", owner)
            parameter.normal_(mean=float(is_gain and not stored_less_one), std=0.15)
    return model.eval()


def save(model, folder, chat=False):
    model.save_pretrained(folder)
    tokenizer = GPT2Tokenizer(vocab=VOCABULARY, merges=[])
    tokenizer.chat_template = CHAT_TEMPLATE if chat else None
    tokenizer.save_pretrained(folder)
    return Path(folder)


def hybrid(family, shapes, folder, **changes):
    """A checkpoint with random linear layers. `shapes` gives each one's departures from LINEAR."""
    source = Source.locate(save(build(family, **changes), f"{folder}-source"))
    linear = {layer: LinearShape(**LINEAR | shape) for layer, shape in shapes.items()}
    architecture = source.architecture.with_shapes(linear)
    Path(folder).mkdir()
    model = randomised(model_class(architecture)(model_config(architecture)))
    model.save_pretrained(folder)
    write_side_files(source, architecture, Path(folder))
    return Path(folder)


def kernels(folder):
    """SDPA cannot cap logits."""
    return list(dict.fromkeys([Source.locate(folder).architecture.attention_kernel, "eager"]))


def load(folder):
    return load_model(Source.locate(folder), Runtime.choose("cpu", "float32"))


def tokens(batch=2, length=20):
    return torch.randint(1, len(VOCABULARY), (batch, length), generator=torch.Generator().manual_seed(1))


def inputs(paired):
    return {"input_ids": tokens()} | ({"decoder_input_ids": tokens(2, 7)} if paired else {})


@torch.no_grad()
def logits(model):
    model = load(model) if isinstance(model, Path) else model
    return model(**inputs(model.config.is_encoder_decoder)).logits


def tensors(folder):
    return {name: t for path in sorted(folder.glob("*.safetensors")) for name, t in load_file(path).items()}


def edit_tensors(folder, change):
    path = folder / "model.safetensors"
    edited = change({name: tensor.clone() for name, tensor in load_file(path).items()})
    save_file(edited, path, metadata={"format": "pt"})


def reshard(folder, places, pickled):
    """Move each tensor to the shard with its number in `places`."""
    stored, single = tensors(folder), "pytorch_model.bin" if pickled else "model.safetensors"
    files = {name: f"{place}-{single}" for name, place in zip(stored, places, strict=False)}
    for file in set(files.values()):
        shard = {name: stored[name].clone() for name in stored if files[name] == file}
        (torch.save if pickled else save_file)(shard, folder / file)
    (folder / "model.safetensors").unlink()
    (folder / f"{single}.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def edit_config(folder, remove=(), **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if k not in remove}))


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def prose(lines=400, seed=0):
    draw = random.Random(seed)
    letters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789é"
    words = ["".join(draw.choices(letters, k=draw.randint(2, 7))) for _ in range(200)]
    return "".join(" ".join(draw.choices(words, k=8)) + "\n" for _ in range(lines))


def encoder(tokenizer=None, chat=None, bos=False):
    """`chat` is a template."""
    if tokenizer is None:
        tokenizer = GPT2Tokenizer(vocab=VOCABULARY, merges=[])
        tokenizer.chat_template, tokenizer.add_bos_token = chat, bos
    return Encoder(tokenizer, len(VOCABULARY))


def with_another_tokenizer(folder):
    save(build("llama"), folder)
    GPT2Tokenizer(
        vocab={token: -index % len(VOCABULARY) for token, index in VOCABULARY.items()}, merges=[]
    ).save_pretrained(folder)
    return Path(folder)


def rounding(model, bits):
    return rounded_cache(
        [each for each in model.modules() if "Attention" in type(each).__name__],
        {8: FP8, 4: CACHE_TYPES["q4_0"]}.get(bits),
    )


def zero_the_end(path):
    """As a disk may after a power cut: the length stays."""
    content = path.read_bytes()
    path.write_bytes(content[: len(content) * 3 // 4].ljust(len(content), b"\0"))
