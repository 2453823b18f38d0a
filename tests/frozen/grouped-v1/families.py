"""What differs between model families, one row each. No torch here, so reading a config is instant."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

FORMAT_VERSION = 1
BUNDLED_PREFIX = "surgery_"


@dataclass(frozen=True)
class Packing:
    """How an attention module stores Q, K, V and O."""

    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")  # three modules, or one that fuses them
    output: str = "o_proj"
    fused_order: Literal["blocks", "by_head"] = "blocks"
    transposed: bool = False  # weights are [in, out]


@dataclass(frozen=True)
class Family:
    model_type: str
    architecture: str
    # Module names, outermost first: {base}.{blocks}.{layer}.{attention}
    base: str = "model"
    blocks: str = "layers"
    attention: str = "self_attn"
    attention_norm: str = "input_layernorm"
    mlp_norm: str = "post_attention_layernorm"
    mlp_output: str = "mlp.down_proj"
    embedding: str = "embed_tokens"
    final_norm: str = "norm"
    head: str = "lm_head"  # as checkpoints store it
    packing: Packing = Packing()
    # Whether the stock architecture has a K/V head count. If not, outputs carry this package's code.
    native_groups: bool = True
    # Which of q, k, v, o have a bias, and the config key that switches them, if any.
    biases: str = ""
    bias_switch: str | None = None
    # Config keys: this family's spelling of a common one, and transformers' value for a missing one.
    aliases: Mapping[str, str] = field(default_factory=dict)
    defaults: Mapping[str, Any] = field(default_factory=dict)
    # transformers infers this from model_type, which bundling changes.
    tokenizer_class: str | None = None

    @property
    def bundled_type(self) -> str:
        return BUNDLED_PREFIX + self.model_type

    def setting(self, config: Mapping[str, Any], key: str) -> Any:
        """A value of config.json by its common name, as transformers would read it."""
        return config.get(key, config.get(self.aliases.get(key, key), self.defaults.get(key)))


_ROWS = (
    Family(
        "llama",
        "LlamaForCausalLM",
        biases="qkvo",
        bias_switch="attention_bias",
        defaults={"max_position_embeddings": 2048},
    ),
    Family(
        "mistral",
        "MistralForCausalLM",
        defaults={"num_key_value_heads": 8, "max_position_embeddings": 131_072, "sliding_window": 4096},
    ),
    Family(
        "qwen2",
        "Qwen2ForCausalLM",
        biases="qkv",
        defaults={
            "num_key_value_heads": 32,
            "max_position_embeddings": 32_768,
            "sliding_window": 4096,
            "use_sliding_window": False,
            "max_window_layers": 28,
        },
    ),
    Family(
        "gpt2",
        "GPT2LMHeadModel",
        base="transformer",
        blocks="h",
        attention="attn",
        attention_norm="ln_1",
        mlp_norm="ln_2",
        mlp_output="mlp.c_proj",
        embedding="wte",
        final_norm="ln_f",
        packing=Packing(qkv=("c_attn",), output="c_proj", transposed=True),
        native_groups=False,
        biases="qkvo",
        aliases={
            "hidden_size": "n_embd",
            "num_attention_heads": "n_head",
            "num_hidden_layers": "n_layer",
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
        base="gpt_neox",
        attention="attention",
        mlp_output="mlp.dense_4h_to_h",
        embedding="embed_in",
        final_norm="final_layer_norm",
        head="embed_out",
        packing=Packing(qkv=("query_key_value",), output="dense", fused_order="by_head"),
        native_groups=False,
        biases="qkvo",
        bias_switch="attention_bias",
        defaults={"max_position_embeddings": 2048, "attention_bias": True},
        tokenizer_class="GPTNeoXTokenizer",
    ),
)
FAMILIES = {family.model_type: family for family in _ROWS}
