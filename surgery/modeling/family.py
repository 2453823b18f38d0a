"""The ways in which model families differ. No torch here, so reading a config is instant."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

BUNDLED_PREFIX = "surgery_"


@dataclass(frozen=True)
class Packing:
    """How an attention module stores Q, K, V and O."""

    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")  # three modules, or one that fuses them
    output: str = "o_proj"
    fused_order: Literal["blocks", "by_head"] = "blocks"
    transposed: bool = False  # weights are [in, out]


@dataclass(frozen=True)
class HeadNorms:
    """Norms on the queries and the keys, before RoPE."""

    # One gain for all heads; one norm across all heads; a row of one tensor for each; a module for each.
    layout: Literal["shared", "full_width", "rows", "modules"]
    modules: tuple[str, str] = ("q_norm", "k_norm")
    centred: bool = False
    bias: bool = False
    switch: str | None = None  # the config key that turns them on, if they are optional
    epsilon: str = "rms_norm_eps"


@dataclass(frozen=True)
class Experts:
    """A mixture of experts, which is stored one by one and which transformers stacks as it loads."""

    stored: str
    loaded: str
    stacks: Mapping[str, tuple[str, ...]]  # each loaded tensor, and the projections whose rows it joins


@dataclass(frozen=True)
class Wrapper:
    """A multimodal model around a text model, whose settings are its config's `text_config`."""

    model_type: str
    architecture: str
    title: str
    text_type: str  # unless `text_config` names another
    base: str = "model.language_model"
    whole_images: bool = False  # an image's tokens all see each other, as `token_type_ids` marks them


@dataclass(frozen=True)
class Family:
    model_type: str
    architecture: str
    title: str
    config_name: str | None = None  # its config's class, if that does not follow from `architecture`
    # Module names, outermost first: {base}.{blocks}.{layer}.{attention}
    base: str = "model"
    blocks: str = "layers"
    attention: str = "self_attn"
    attention_norm: str | None = "input_layernorm"  # before attention
    other_norms: tuple[str, ...] = ("post_attention_layernorm",)
    mlp_output: str | None = "mlp.down_proj"  # None unless one linear layer adds to the hidden state
    embedding: str = "embed_tokens"
    final_norm: str = "norm"
    head: str = "lm_head"  # as checkpoints store it
    packing: Packing = Packing()
    head_norms: HeadNorms | None = None
    experts: Experts | None = None
    # Which of q, k, v, o have a bias, and the config key that switches them, if any.
    biases: str = ""
    bias_switch: str | None = None
    output_bias_switch: str | None = None  # where O has one of its own
    sinks: bool = False  # each head has a logit that joins the softmax's denominator
    gated: bool = False  # each head's rows of Q are followed by those of a gate on its output
    linear_module: str | None = None  # in place of `attention`, in layers that are linear already
    # Matches the tensors of layers for speculative decoding, beside those past the last.
    draft: str | None = None
    wrapper: Wrapper | None = None
    # Whether the stock architecture has a K/V head count. If not, outputs carry this package's code.
    native_groups: bool = True
    encoder_decoder: bool = False
    normed_output: bool = False  # a norm follows O
    norm_gain_offset: float | None = 0.0  # a gain is this plus its stored weight; None if norms store none
    rotary: bool = True
    interleaved_rotary: bool = False  # RoPE pairs neighbours, and not the two halves of a head
    # Its tables of cos and sin hold each frequency in both halves, in neighbouring columns, or once.
    rotary_table: Literal["halves", "pairs", "once"] = "halves"
    latent_obstacle: str | None = None  # what it does that a latent layer does not
    head_bias: bool = False
    positions_from_mask: bool = False
    blocks_pass_arguments: bool = True  # on to attention, if they do not know them
    # Whether its publishers ship, beside the weights, the code that transformers has since taken in.
    upstreamed_code: bool = False
    # Config keys: this family's spelling of a common one, and transformers' value for a missing one.
    aliases: Mapping[str, str] = field(default_factory=dict)
    defaults: Mapping[str, Any] = field(default_factory=dict)
    # Switches that change the model beyond what a row can say, and the only setting that is supported.
    fixed: Mapping[str, bool] = field(default_factory=dict)
    # transformers infers this from model_type, which bundling changes.
    tokenizer_class: str | None = None

    @property
    def may_ignore_packing(self) -> bool:
        """In some versions of transformers, OPT's and gpt-oss's packed sequences see each other."""
        return self.positions_from_mask or bool(self.sinks)

    @property
    def separates_packed(self) -> bool:
        """transformers' own linear layers, and Qwen2.5-VL, let a packed sequence see those before it."""
        return not self.linear_module and self.model_type != "qwen2_5_vl"

    @property
    def bundled_type(self) -> str:
        return BUNDLED_PREFIX + self.model_type

    @property
    def is_plain_decoder(self) -> bool:
        return not (self.encoder_decoder or self.wrapper)

    @property
    def config_class(self) -> str:
        return (
            self.config_name or self.architecture.removesuffix("LMHeadModel").partition("For")[0] + "Config"
        )

    def setting(self, config: Mapping[str, Any], key: str) -> Any:
        """A value of config.json by its common name, as transformers would read it."""
        config = self.text_config(config)
        return config.get(key, config.get(self.aliases.get(key, key), self.defaults.get(key)))

    def text_config(self, config: Mapping[str, Any]) -> Mapping[str, Any]:
        """An older Qwen2.5-VL has its text model's settings at the top."""
        nested = config.get("text_config") if self.wrapper else None
        return nested if isinstance(nested, dict) else config

    def biased_parts(self, config: Mapping[str, Any]) -> str:
        """Which of q, k, v and o have a bias."""
        parts = self.biases if self.bias_switch is None or self.setting(config, self.bias_switch) else ""
        has_own_switch = self.output_bias_switch and self.setting(config, self.output_bias_switch)
        return parts + "o" if has_own_switch else parts

    def feature(self, config: Mapping[str, Any], key: str) -> Any:
        """Likewise, but None unless the row lists the key: a family's code ignores keys that it lacks."""
        return self.setting(config, key) if key in self.defaults else None
