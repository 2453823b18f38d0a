"""A model's attention as its config.json describes it, and the config after a conversion. No torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from surgery.architecture.layout import GroupedShape, Layout
from surgery.architecture.supported import family_of
from surgery.errors import SurgeryError
from surgery.modeling.family import Family, HeadNorms, Packing
from surgery.modeling.latent_shape import LatentShape
from surgery.modeling.linear_shape import LinearShape

DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
MOST_LAYERS_OR_HEADS, LARGEST_SIZE = 4096, 2**30


def break_even(growth: int, state: int, baseline_growth: int, baseline_state: int) -> int | None:
    """The context past which a larger fixed state is repaid by less growth a token, if both are so."""
    if state <= baseline_state or growth >= baseline_growth:
        return None
    return (state - baseline_state) // (baseline_growth - growth)


@dataclass(frozen=True)
class Architecture:
    name: str
    config: dict[str, Any]
    family: Family
    layers: int  # of attention with a cache. Each block of an encoder-decoder's decoder has two
    hidden: int
    query_heads: int
    kv_heads: int
    head_dim: int
    positions: int
    linear: Mapping[int, LinearShape]  # by layer. The head counts above are the other layers'
    latent: LatentShape | None  # of every layer, which then has one K/V head in effect

    @classmethod
    def read(cls, name: str, config: dict[str, Any]) -> "Architecture":
        family = family_of(name, config)

        def size(key: str, if_null: int | None = None, most: int = LARGEST_SIZE) -> int:
            value = family.setting(config, key)
            value = if_null if value is None else value
            if type(value) is not int or not 1 <= value <= most:
                raise SurgeryError(
                    f"{name}: {family.aliases.get(key, key)} in config.json is {value!r:.40}; "
                    f"it must be a positive integer, up to {most:,}."
                )
            return value

        hidden, query_heads = size("hidden_size"), size("num_attention_heads", most=MOST_LAYERS_OR_HEADS)
        kv_heads, head_dim = query_heads, hidden // query_heads
        layers, positions = (
            size("num_hidden_layers", most=MOST_LAYERS_OR_HEADS),
            size("max_position_embeddings"),
        )
        if family.encoder_decoder:
            layers = 2 * size("num_decoder_layers", layers, MOST_LAYERS_OR_HEADS)
        if family.native_groups:
            kv_heads = size("num_key_value_heads", kv_heads)
        if "head_dim" in family.defaults:
            head_dim = size("head_dim", head_dim)
        if (
            family.feature(config, "sliding_window")
            and family.feature(config, "use_sliding_window") is not False
        ):
            size("sliding_window")
        kinds = config.get("layer_types") if "layer_types" in family.defaults else None
        if kinds is not None and (not isinstance(kinds, list) or len(kinds) != layers):
            raise SurgeryError(f"{name}: layer_types in config.json must list all {layers} layers.")
        layout = (
            Layout.read(name, config, layers) if config["model_type"] == family.bundled_type else Layout()
        )
        latent = layout.softmax if isinstance(layout.softmax, LatentShape) else None
        if layout.softmax:
            kv_heads, head_dim = getattr(layout.softmax, "kv_heads", 1), layout.softmax.head_dim
        if query_heads % kv_heads:
            raise SurgeryError(
                f"{name}: config.json gives {query_heads} query heads and {kv_heads} K/V heads, "
                "which do not divide. Correct num_key_value_heads."
            )
        kind = EncoderDecoder if family.encoder_decoder else Architecture
        return kind(
            name,
            config,
            family,
            layers,
            hidden,
            query_heads,
            kv_heads,
            head_dim,
            positions,
            layout.linear,
            latent,
        )

    @property
    def bundled(self) -> bool:
        return bool(self.config["model_type"] == self.family.bundled_type)

    @property
    def kind(self) -> str:
        if self.latent:
            return "MLA"
        return "MHA" if self.kv_heads == self.query_heads else "MQA" if self.kv_heads == 1 else "GQA"

    @property
    def cached(self) -> int:
        """Numbers a token, in each softmax layer."""
        return self.latent.cached if self.latent else 2 * self.kv_heads * self.head_dim

    @property
    def class_name(self) -> str:
        return ("Surgery" if self.bundled else "") + self.family.architecture

    @property
    def auto_class(self) -> str:
        return "AutoModelForSeq2SeqLM" if self.family.encoder_decoder else "AutoModelForCausalLM"

    @property
    def packing(self) -> Packing:
        """Of the softmax layers."""
        return (
            Packing()
            if self.latent or (self.bundled and not self.family.native_groups)
            else self.family.packing
        )

    def output_module(self, layer: int) -> str:
        return "o_proj" if layer in self.linear else self.packing.output

    @property
    def head_norms(self) -> HeadNorms | None:
        norms = self.family.head_norms
        return norms if norms and (norms.switch is None or self.setting(norms.switch)) else None

    @property
    def attention_kernel(self) -> str:
        """Never the config's own choice, which can name code on the Hub. SDPA cannot cap logits."""
        return "eager" if "attn_logit_softcapping" in self.family.defaults else "sdpa"

    @property
    def biases(self) -> str:
        """Which of q, k, v and o have a bias."""
        switch = self.family.bias_switch
        return self.family.biases if switch is None or self.setting(switch) else ""

    @property
    def dtype(self) -> str:
        """The dtype that the config declares."""
        declared = self.config.get("dtype") or self.config.get("torch_dtype")
        return str(declared) if str(declared) in DTYPE_BYTES else "float32"

    @property
    def sliding_windows(self) -> list[int | None]:
        """Each softmax layer's window, or None where it attends to everything."""
        layers = [layer for layer in range(self.layers) if layer not in self.linear]
        window = None if self.feature("use_sliding_window") is False else self.feature("sliding_window")
        if kinds := self.feature("layer_types") or self.family.defaults.get("layer_types"):
            return [window if kinds[layer % len(kinds)] == "sliding_attention" else None for layer in layers]
        first = self.feature("max_window_layers") or 0
        return [window if layer >= first else None for layer in layers]

    @property
    def mlp_width(self) -> int:
        return self.setting("intermediate_size") or 4 * self.hidden

    @property
    def valid_groups(self) -> list[int]:
        return [g for g in range(1, self.kv_heads) if self.kv_heads % g == 0 and not self.linear]

    def setting(self, key: str) -> Any:
        return self.family.setting(self.config, key)

    def feature(self, key: str) -> Any:
        return self.family.feature(self.config, key)

    @property
    def depth(self) -> int:
        """The decoder's blocks."""
        return self.layers

    @property
    def stacks(self) -> dict[str, int]:
        """The prefix and the length of each list of blocks."""
        return {f"{self.family.base}.{self.family.blocks}.": self.depth}

    def block_prefix(self, layer: int) -> str:
        return f"{self.family.base}.{self.family.blocks}.{layer}."

    def attention_prefix(self, layer: int) -> str:
        return f"{self.block_prefix(layer)}{self.family.attention}."

    @property
    def embedding_weight(self) -> str:
        return f"{self.family.base}.{self.family.embedding}.weight"

    def cache_bytes(self, tokens: int, dtype: str) -> int:
        """The keys and values that one sequence needs in order to attend over `tokens` tokens."""
        held = sum(min(tokens, window or tokens) for window in self.sliding_windows)
        return held * self.cached * DTYPE_BYTES[dtype]

    def state_bytes(self, dtype: str) -> int:
        """What one sequence's linear layers hold, at any length."""
        return sum(shape.state_bytes(DTYPE_BYTES[dtype]) for shape in self.linear.values())

    @property
    def kv_parameters(self) -> int:
        own_gains = self.head_norms is not None and self.head_norms.layout != "shared"
        for_each_dimension = 2 * (self.hidden + ("k" in self.biases)) + own_gains
        return self.layers * self.kv_heads * self.head_dim * for_each_dimension

    def fit_length(self, requested: int | None, default: int, flag: str = "--seq-len") -> int:
        """A default length shrinks to fit the model's positions; an explicit excess is refused."""
        if requested is not None and requested > self.positions:
            raise SurgeryError(
                f"{self.name} has {self.positions:,} positions, fewer than {flag} {requested}. "
                f"Use {flag} {self.positions} or less."
            )
        return requested or min(default, self.positions)

    def check_groups(self, groups: int) -> None:
        if groups in self.valid_groups:
            return
        if self.kv_heads == 1:
            raise SurgeryError(f"{self.name} already has 1 K/V head (MQA), so there are none left to share.")
        if groups == self.kv_heads:
            cause = f"already has {groups} K/V heads"
        else:
            cause = f"has {self.kv_heads} K/V heads, which cannot form {groups} equal groups"
        raise SurgeryError(
            f"{self.name} {cause}. Choose --groups from {', '.join(map(str, self.valid_groups))}."
        )

    def grouped(self, groups: int) -> "Architecture":
        """The same model with `groups` K/V heads, in its stock architecture if that can hold them."""
        if self.family.native_groups:
            # Code that came with the source is not copied, so nothing may point to it.
            config = {key: value for key, value in self.config.items() if key != "auto_map" or self.bundled}
            return self.read(self.name, config | {"num_key_value_heads": groups})
        return self._bundled(groups, {})

    def with_linear(self, linear: Mapping[int, LinearShape]) -> "Architecture":
        """The same model with these linear layers, and softmax in the rest."""
        return self._bundled(self.kv_heads, linear)

    def with_latent(self, latent: LatentShape) -> "Architecture":
        return self._laid_out(Layout(latent))

    def _bundled(self, groups: int, linear: Mapping[int, LinearShape]) -> "Architecture":
        grouped = GroupedShape(self.query_heads, groups, self.head_dim, bool(self.biases))
        return self._laid_out(Layout(None if self.family.native_groups else grouped, linear))

    def _laid_out(self, layout: Layout) -> "Architecture":
        model_class = "Surgery" + self.family.architecture
        changes = {
            "model_type": self.family.bundled_type,
            "architectures": [model_class],
            "auto_map": {
                "AutoConfig": f"modeling_surgery.Surgery{self.family.config_class}",
                self.auto_class: f"modeling_surgery.{model_class}",
            },
            "surgery": layout.described(self.layers),
        }
        return self.read(self.name, self.config | changes)


class EncoderDecoder(Architecture):
    """T5. Its layers are the decoder's self-attention and cross-attention, in turn."""

    @property
    def packing(self) -> Packing:
        return self.family.packing

    @property
    def depth(self) -> int:
        return self.layers // 2

    @property
    def stacks(self) -> dict[str, int]:
        return super().stacks | {"encoder.block.": self.setting("num_hidden_layers")}

    @property
    def embedding_weight(self) -> str:
        return "shared.weight"

    def block_prefix(self, layer: int) -> str:
        return f"decoder.block.{layer // 2}.layer.{layer % 2}."

    def attention_prefix(self, layer: int) -> str:
        return self.block_prefix(layer) + ("EncDecAttention." if layer % 2 else "SelfAttention.")

    def cache_bytes(self, tokens: int, dtype: str) -> int:
        """For the target's tokens. Each of the source's takes as much."""
        return super().cache_bytes(tokens, dtype) // 2
