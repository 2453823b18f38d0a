"""A model's attention as its config.json describes it, and the config after a conversion. No torch."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from math import prod
from typing import Any, TypeVar

from surgery.architecture.cache_size import DEFAULT_CONTEXT, CacheSize
from surgery.architecture.supported import family_of
from surgery.architecture.vllm_backend import head_counts, runs_in_backend
from surgery.errors import SurgeryError
from surgery.modeling.families import LINEAR_LAYER
from surgery.modeling.family import Family, HeadNorms, Packing
from surgery.modeling.layer_shape import LayerShape, TensorSpec
from surgery.modeling.native_shape import NativeLinearShape
from surgery.modeling.shapes import FORMAT_VERSION, layout_of, read_shape
from surgery.modeling.softmax_shape import STOCK_ENTRY, SoftmaxShape

DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
DTYPE_KEYS = "dtype", "torch_dtype"
DRAFT_KEYS = "num_nextn_predict_layers", "mtp_num_hidden_layers"  # count the layers for speculative decoding
STRETCHING_ROPES = "linear", "dynamic", "yarn", "longrope"
MOST_LAYERS_OR_HEADS, LARGEST_SIZE = 4096, 2**30

Shapes = tuple[LayerShape, ...]
Shape = TypeVar("Shape", bound=LayerShape)


@dataclass(frozen=True)
class Architecture:
    name: str
    config: dict[str, Any]
    family: Family
    hidden: int
    positions: int  # the usable context, with any RoPE scaling
    stock_shape: SoftmaxShape  # as the family's own keys describe a layer, without its window
    shapes: Shapes  # one for each layer. A block of an encoder-decoder's decoder has two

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
        layers = size("num_hidden_layers", most=MOST_LAYERS_OR_HEADS)
        positions = size("max_position_embeddings")
        if family.encoder_decoder:
            layers = 2 * size("num_decoder_layers", layers, MOST_LAYERS_OR_HEADS)
        if family.native_groups:
            kv_heads = size("num_key_value_heads", kv_heads)
        head_dim = size("head_dim", head_dim) if "head_dim" in family.defaults else max(1, head_dim)
        feature = partial(family.feature, config)
        if feature("sliding_window") and feature("use_sliding_window") is not False:
            size("sliding_window")
        kinds = family.text_config(config).get("layer_types") if "layer_types" in family.defaults else None
        if kinds is not None and (not isinstance(kinds, list) or len(kinds) != layers):
            raise SurgeryError(f"{name}: layer_types in config.json must list all {layers} layers.")
        if query_heads % kv_heads:
            raise SurgeryError(
                f"{name}: config.json gives {query_heads} query heads and {kv_heads} K/V heads, "
                "which do not divide. Correct num_key_value_heads."
            )
        positions = scaled_positions(family.text_config(config), positions) if family.rotary else positions
        stock = SoftmaxShape(query_heads, kv_heads, head_dim)
        shapes: Shapes = tuple(map(stock.with_window, _windows(family, config, layers)))
        if family.linear_module:
            keys, values = (
                size(f"linear_num_{p}_heads") * size(f"linear_{p}_head_dim") for p in ("key", "value")
            )
            own = NativeLinearShape(
                values * size("linear_key_head_dim"), (2 * keys + values) * size("linear_conv_kernel_dim")
            )
            pairs = zip(_layer_types(family, config, layers), shapes, strict=True)
            shapes = tuple(own if stated == LINEAR_LAYER else shape for stated, shape in pairs)
        if config["model_type"] == family.bundled_type:
            shapes = _read_layout(name, config, shapes)
        subclass = EncoderDecoder if family.encoder_decoder else Architecture
        return subclass(name, config, family, hidden, positions, stock, shapes)

    @property
    def layers(self) -> int:
        return len(self.shapes)

    @property
    def query_heads(self) -> int:
        return self.stock_shape.query_heads

    @property
    def head_dim(self) -> int:
        return self.stock_shape.head_dim

    @property
    def largest_shape(self) -> LayerShape:
        """The layer with most K/V heads, which stands for the model where a result has room for one."""
        cached = [shape for shape in self.shapes if shape.cached_heads]
        return max(cached, key=lambda shape: shape.cached_heads, default=self.stock_shape)

    @property
    def bundled(self) -> bool:
        return bool(self.config["model_type"] == self.family.bundled_type)

    @property
    def class_name(self) -> str:
        return ("Surgery" if self.bundled else "") + self.family.architecture

    @property
    def auto_class(self) -> str:
        if self.family.wrapper:
            return "AutoModelForImageTextToText"
        return "AutoModelForSeq2SeqLM" if self.family.encoder_decoder else "AutoModelForCausalLM"

    @property
    def packing(self) -> Packing:
        """Of the softmax layers."""
        return Packing() if self.bundled and not self.family.native_groups else self.family.packing

    @property
    def convertible_layers(self) -> list[int]:
        return [layer for layer, shape in enumerate(self.shapes) if shape.convertible]

    def layers_of(self, kind: type[Shape]) -> dict[int, Shape]:
        return {layer: shape for layer, shape in enumerate(self.shapes) if isinstance(shape, kind)}

    @property
    def all_softmax(self) -> bool:
        """Whether every layer that converts has ordinary attention."""
        return all(type(shape) is SoftmaxShape for shape in self.shapes if shape.convertible)

    def rotates(self, layer: int) -> bool:
        """Whether RoPE acts in that layer."""
        if stated := self.feature("no_rope_layers"):  # despite its name, 1 means RoPE
            return bool(stated[layer])
        interval = self.feature("no_rope_layer_interval")
        return self.family.rotary and not (interval and (layer + 1) % interval == 0)

    @property
    def rotated_dim(self) -> int:
        """Of a head, in a family that lists `partial_rotary_factor`."""
        if (default := self.feature("partial_rotary_factor")) is None:
            return self.head_dim
        rope = rope_settings(self.family.text_config(self.config))
        return int(self.head_dim * rope.get("partial_rotary_factor", default))

    def placed(self, shape: LayerShape, layer: int) -> LayerShape:
        """With that layer's own window and RoPE."""
        shape = shape.with_window(self.shapes[layer].sliding_window)
        return shape if self.rotates(layer) else shape.without_rotary(self.hidden)

    def attention_module(self, layer: int) -> str:
        return self.family.attention if self.shapes[layer].convertible else str(self.family.linear_module)

    def output_module(self, layer: int) -> str:
        return self.shapes[layer].output_module(self)

    def attention_tensors(self, layer: int) -> dict[str, TensorSpec]:
        """Every attention tensor that the config calls for, by its full name."""
        prefix = self.attention_prefix(layer)
        return {prefix + name: spec for name, spec in self.shapes[layer].tensors(self).items()}

    @cached_property
    def all_attention_tensors(self) -> dict[str, TensorSpec]:
        return {n: spec for layer in range(self.layers) for n, spec in self.attention_tensors(layer).items()}

    @property
    def attention_parameters(self) -> int:
        return sum(prod(spec.size) for spec in self.all_attention_tensors.values() if spec.part)

    @property
    def head_norms(self) -> HeadNorms | None:
        norms = self.family.head_norms
        return norms if norms and (norms.switch is None or self.setting(norms.switch)) else None

    @property
    def attention_kernel(self) -> str:
        """The config's own choice is ignored, since it can name code on the Hub.

        SDPA has no caps or sinks.
        """
        return "eager" if "attn_logit_softcapping" in self.family.defaults or self.family.sinks else "sdpa"

    @property
    def biases(self) -> str:
        return self.family.biased_parts(self.config)

    @property
    def dtype(self) -> str:
        """The dtype that the config declares."""
        declared = next(
            filter(None, (*map(self.config.get, DTYPE_KEYS), *map(self.setting, DTYPE_KEYS))), None
        )
        return str(declared) if str(declared) in DTYPE_BYTES else "float32"

    @property
    def sliding_windows(self) -> list[int | None]:
        return [shape.sliding_window for shape in self.shapes]

    @property
    def mlp_width(self) -> int:
        return self.setting("intermediate_size") or 4 * self.hidden

    def setting(self, key: str) -> Any:
        return self.family.setting(self.config, key)

    def feature(self, key: str) -> Any:
        return self.family.feature(self.config, key)

    @property
    def has_draft_layers(self) -> bool:
        return any(map(self.setting, DRAFT_KEYS))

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
        return sum(shape.cache_bytes(tokens, DTYPE_BYTES[dtype]) for shape in self.shapes)

    def decoding_products(self, context: int) -> int:
        """The multiplications of one token in attention: by its weights, and by its cache or state."""
        return self.attention_parameters + sum(shape.products(context) for shape in self.shapes)

    def cache_size(self, dtype: str) -> CacheSize:
        """Of an encoder-decoder, for as many source tokens as target tokens."""
        parts = (part for shape in self.shapes for part in shape.cached_parts)
        return CacheSize(
            [(size * DTYPE_BYTES[dtype], window) for size, window in parts], self.state_bytes(dtype)
        )

    def state_bytes(self, dtype: str) -> int:
        """What one sequence holds at any length."""
        return sum(shape.state_bytes(DTYPE_BYTES[dtype]) for shape in self.shapes)

    def fit_length(self, requested: int | None, default: int, flag: str = "--seq-len") -> int:
        return fit_length(self.name, self.positions, requested, default, flag)

    def context(self, requested: int | None) -> int:
        return self.fit_length(requested, DEFAULT_CONTEXT, "--context")

    def with_shapes(self, changes: Mapping[int, LayerShape]) -> "Architecture":
        """The same model with these layers changed, in its stock architecture if that can hold them."""
        shapes = [
            changes.get(layer, shape) if shape.convertible else shape
            for layer, shape in enumerate(self.shapes)
        ]
        # Code that came with the source is not copied, so nothing may point to it.
        config = {key: value for key, value in self.config.items() if key != "auto_map" or self.bundled}
        counts = {heads for shape in shapes if (heads := shape.stated_heads(self))}
        stated = replace(self.stock_shape, kv_heads=max(counts, default=self.stock_shape.kv_heads))
        text = config
        if self.family.text_config(config) is not config:
            text = config["text_config"] = dict(config["text_config"])
        # Layers for speculative decoding are left out. A Qwen2.5-VL may state its heads in both places.
        text |= {key: 0 for key in DRAFT_KEYS if self.setting(key)}
        if stated != self.stock_shape:
            for each in (text, config) if "num_key_value_heads" in config else (text,):
                each["num_key_value_heads"] = stated.kv_heads
        layout = layout_of(shapes, replace(self, stock_shape=stated))
        if self.bundled or any(entry != STOCK_ENTRY for entry in layout["layers"]):
            model_class = "Surgery" + self.family.architecture
            config |= {
                "model_type": self.family.bundled_type,
                "architectures": [model_class],
                "auto_map": {
                    "AutoConfig": f"modeling_surgery.Surgery{self.family.config_class}",
                    self.auto_class: f"modeling_surgery.{model_class}",
                },
                "surgery": layout,
            }
            config.pop("per_layer_config", None)
            if runs_in_backend(self.family, shapes):
                config["auto_map"]["AutoModel"] = f"modeling_surgery.{model_class}Base"
                config |= head_counts(shapes)
                if divisor := self.feature("logits_scaling"):  # vLLM reads only this name for it
                    config["logit_scale"] = 1 / divisor
        return self.read(self.name, config)


class EncoderDecoder(Architecture):
    """T5. Its layers alternate between the decoder's self-attention and cross-attention."""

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
        """For the target's tokens. A source token takes the same again."""
        return super().cache_bytes(tokens, dtype) // 2


def fit_length(name: str, positions: int, requested: int | None, default: int, flag: str) -> int:
    """A default length shrinks to fit a model's positions; an explicit excess is refused."""
    if requested is not None and requested > positions:
        raise SurgeryError(
            f"{name} has {positions:,} positions, fewer than {flag} {requested}. Use {flag} "
            f"{positions} or less."
        )
    return requested or min(default, positions)


def _read_layout(name: str, config: dict[str, Any], stock: Shapes) -> Shapes:
    """Of a bundled checkpoint. `stock` has each layer as the family's own keys describe it."""
    try:
        if (version := config["surgery"]["format_version"]) > FORMAT_VERSION:
            raise SurgeryError(
                f"{name} has checkpoint format {version}, and this version reads up to {FORMAT_VERSION}. "
                "Upgrade surgery."
            )
        stated = zip(map(read_shape, config["surgery"]["layers"]), stock, strict=True)
        return tuple((shape or own).with_window(own.sliding_window) for shape, own in stated)
    except (KeyError, TypeError, ValueError) as error:
        raise SurgeryError(f"{name} has a damaged `surgery` key in config.json. Convert it again.") from error


def _layer_types(family: Family, config: dict[str, Any], layers: int) -> list[str]:
    """Empty if the family has none. A row's default is a pattern, whose first type an interval repeats."""
    if isinstance(stated := family.feature(config, "layer_types"), list):
        return stated
    if not (pattern := family.defaults.get("layer_types")):
        return []
    if type(interval := family.feature(config, "full_attention_interval")) is int:
        pattern = pattern[:1] * (min(interval, MOST_LAYERS_OR_HEADS + 1) - 1) + pattern[1:]
    last = family.feature(config, "max_window_layers") or layers
    return [pattern[layer % len(pattern) if layer < last else -1] for layer in range(layers)]


def _windows(family: Family, config: dict[str, Any], layers: int) -> list[int | None]:
    """Each layer's sliding window, or None where it attends to everything."""
    feature = partial(family.feature, config)
    window = None if feature("use_sliding_window") is False else feature("sliding_window")
    if stated := _layer_types(family, config, layers):
        return [window if each == "sliding_attention" else None for each in stated]
    first = feature("max_window_layers") or 0
    return [window if layer >= first else None for layer in range(layers)]


def scaled_positions(config: Mapping[str, Any], positions: int) -> int:
    """Some configs state the length before scaling. As in vLLM, linear and dynamic scaling multiply it."""
    rope = rope_settings(config)
    key = "original_max_position_embeddings"
    factor, original = rope.get("factor"), rope.get(key, config.get(key))
    if rope["rope_type"] not in STRETCHING_ROPES or not isinstance(factor, int | float):
        return positions
    return max(positions, int(min(LARGEST_SIZE, factor * (original if type(original) is int else positions))))


def rope_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Under the old key or the new one, and always with a `rope_type`."""
    rope = config.get("rope_scaling") or config.get("rope_parameters")
    rope = rope if isinstance(rope, dict) else {}
    return rope | {"rope_type": str(rope.get("rope_type", rope.get("type", "default")))}
