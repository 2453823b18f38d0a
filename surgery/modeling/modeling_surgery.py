"""Stock models with some attention modules replaced, as the config's `surgery` key describes.

Each family has a class here named Surgery + its stock model class, and likewise for its config.
"""

from typing import Any

import transformers
from torch import nn
from transformers import PreTrainedConfig
from transformers.conversion_mapping import (
    get_checkpoint_conversion_mapping,
    register_checkpoint_conversion_mapping,
)

from .families import FAMILIES, FORMAT_VERSION
from .family import Family
from .grouped_attention import GroupedAttention, group_t5_attention
from .latent_attention import LatentAttention
from .latent_shape import LatentShape
from .linear_attention import LinearAttention
from .linear_shape import LinearShape
from .masks import carry_masks_through, keep_padding_mask, mask_packed_sequences, supply_masks


class SurgeryMixin:
    """Builds the stock model, then installs the attention modules that the config lists."""

    family: Family
    get_submodule: Any
    post_init: Any

    def __init__(self, config: PreTrainedConfig) -> None:
        version, layers = config.surgery["format_version"], config.surgery["layers"]
        if version > FORMAT_VERSION:
            raise ValueError(f"This checkpoint has format {version}; this code reads up to {FORMAT_VERSION}.")
        super().__init__(config)  # type: ignore[call-arg]
        family, base = self.family, self.get_submodule(self.family.base)
        blocks = getattr(base, family.blocks)
        if family.encoder_decoder:
            modules = (m for b in blocks for m in (b.layer[0].SelfAttention, b.layer[1].EncDecAttention))
            for attention, layer in zip(modules, layers, strict=True):
                group_t5_attention(attention, layer["kv_heads"])
        else:
            for index, (block, layer) in enumerate(zip(blocks, layers, strict=True)):
                _install(block, index, layer, config, family)
        if any(layer["kind"] == "linear" for layer in layers):
            base.register_forward_pre_hook(supply_masks, with_kwargs=True)
            self.create_masks_for_generate = keep_padding_mask
            self._is_stateful = True  # so `generate` refuses what would have to take tokens back
        self.post_init()


def _install(
    block: nn.Module, index: int, layer: dict[str, Any], config: PreTrainedConfig, family: Family
) -> None:
    shape = {key: value for key, value in layer.items() if key != "kind"}
    attention: Any = getattr(block, family.attention)
    if layer["kind"] == "linear":
        attention = LinearAttention(config.hidden_size, index, LinearShape(**shape))
        if not family.blocks_pass_arguments:
            carry_masks_through(block, attention)
    elif layer["kind"] == "latent":
        attention = LatentAttention(
            config.hidden_size, index, LatentShape(**shape), attention.scaling, family.interleaved_rotary
        )
    elif layer["kind"] == "grouped":
        settings = config.to_dict()
        attention = GroupedAttention(
            config,
            index,
            scaling=attention.scaling,
            attention_dropout=family.setting(settings, "attention_dropout") or 0.0,
            output_dropout=family.setting(settings, "output_dropout") or 0.0,
            **shape,
        )
    if family.positions_from_mask and layer["kind"] != "linear":
        mask_packed_sequences(attention)
    setattr(block, family.attention, attention)


def _define(family: Family) -> None:
    def subclass(stock: str, *mixins: type, **attributes: Any) -> type:
        name, bases = f"Surgery{stock}", (*mixins, getattr(transformers, stock))
        globals()[name] = type(name, bases, {"__module__": __name__, **attributes})
        return globals()[name]

    config = subclass(family.config_class, model_type=family.bundled_type)
    model = subclass(family.architecture, SurgeryMixin, config_class=config, family=family)
    # transformers skips its key conversions for custom code, and would leave those weights random.
    for stock_name in (family.architecture, family.model_type):
        if conversions := get_checkpoint_conversion_mapping(stock_name):
            register_checkpoint_conversion_mapping(model.__name__, conversions, overwrite=True)
            break


def __getattr__(name: str) -> type:
    """Classes are made when asked for, so that a checkpoint depends on its own family's code alone."""
    for family in FAMILIES.values():
        if name in (f"Surgery{family.architecture}", f"Surgery{family.config_class}"):
            _define(family)
            return globals()[name]
    raise AttributeError(name)
