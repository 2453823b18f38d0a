"""Stock models with some attention modules replaced, as the config's `surgery` key describes.

Each family has a class here named Surgery + its stock model class, and likewise for its config.
Surgery + that class + Base has no head, and is what vLLM's Transformers backend builds.
"""

import copy
from functools import partial
from typing import Any

import transformers
from torch import nn
from transformers import PreTrainedConfig
from transformers.conversion_mapping import (
    get_checkpoint_conversion_mapping,
    register_checkpoint_conversion_mapping,
)

from .families import every_family, wrapped
from .family import Family
from .grouped_attention import group_t5_attention
from .layer_shape import LayerShape
from .masks import carry_masks_through, keep_padding_mask, mask_packed_sequences, supply_images, supply_masks
from .shapes import FORMAT_VERSION, read_shape


class ConfigMixin:
    def to_dict(self) -> dict[str, Any]:
        """A loaded model keeps `per_layer_config` under another name, and must save it under its own."""
        stated = super().to_dict()  # type: ignore[misc]
        return {"per_layer_config" if key == "layers_for_vllm" else key: each for key, each in stated.items()}


class SurgeryMixin:
    """Builds the stock model, then installs the attention modules that the config lists."""

    family: Family
    headless = False
    get_submodule: Any
    post_init: Any

    def __init__(self, config: PreTrainedConfig) -> None:
        version, layers = config.surgery["format_version"], config.surgery["layers"]
        if version > FORMAT_VERSION:
            raise ValueError(f"This checkpoint has format {version}; this code reads up to {FORMAT_VERSION}.")
        shapes, given = list(map(read_shape, layers)), config
        own_masks = [bool(shape and shape.own_masks) for shape in shapes]
        windows_in_vllm = self.headless and any(own_masks) and config._attn_implementation == "vllm"
        if getattr(config, "is_heterogeneous", False):  # that is for vLLM; stock modules cannot read it
            config = copy.deepcopy(config)
            config.per_layer_config, config.layers_for_vllm = None, given.to_dict()["per_layer_config"]
        super().__init__(config)  # type: ignore[call-arg]
        family, config = self.family, config.get_text_config() if self.family.wrapper else config
        family = (family.wrapper and wrapped(family.wrapper, config.model_type)) or family
        base = self.get_submodule(family.base.partition(".")[2] if self.headless else family.base)
        blocks = getattr(base, family.blocks)
        if family.encoder_decoder:
            modules = (m for b in blocks for m in (b.layer[0].SelfAttention, b.layer[1].EncDecAttention))
            for attention, layer in zip(modules, layers, strict=True):
                group_t5_attention(attention, layer["kv_heads"])
        else:
            for index, (block, shape) in enumerate(zip(blocks, shapes, strict=True)):
                _install(block, index, shape, config, family)
        if windows_in_vllm:
            from .vllm_window import serve_in_vllm

            serve_in_vllm([getattr(block, family.attention) for block in blocks], shapes, family)
        elif any(own_masks):
            reads_mask = bool(family.positions_from_mask or family.wrapper or not all(own_masks))
            if family.wrapper:  # it may expand the mask before its text model sees it
                base = self.get_submodule(family.base.rpartition(".")[0])
            base.register_forward_pre_hook(partial(supply_masks, reads_mask), with_kwargs=True)
            if family.wrapper and family.wrapper.whole_images:
                base.register_forward_pre_hook(supply_images, with_kwargs=True)
            self.create_masks_for_generate = keep_padding_mask
            self._is_stateful = True  # so `generate` refuses what would have to take tokens back
        self.post_init()


def _install(
    block: nn.Module, index: int, shape: LayerShape | None, config: PreTrainedConfig, family: Family
) -> None:
    if not hasattr(block, family.attention):  # it is linear already
        return
    attention = getattr(block, family.attention)
    if shape is not None:
        attention = shape.build(attention, index, config, family)
    own_masks = shape is not None and shape.own_masks
    if own_masks and not family.blocks_pass_arguments:
        carry_masks_through(block, attention)
    if family.may_ignore_packing and not own_masks:
        mask_packed_sequences(attention)
    setattr(block, family.attention, attention)


def _define(family: Family) -> None:
    def subclass(stock: str, *mixins: type, **attributes: Any) -> type:
        name, bases = f"Surgery{stock}", (*mixins, getattr(transformers, stock))
        globals()[name] = type(name, bases, {"__module__": __name__, **attributes})
        return globals()[name]

    config = subclass(family.config_class, ConfigMixin, model_type=family.bundled_type)
    model = subclass(family.architecture, SurgeryMixin, config_class=config, family=family)
    base = transformers.MODEL_MAPPING[getattr(transformers, family.config_class)].__name__
    headless = subclass(base, SurgeryMixin, config_class=config, family=family, headless=True)
    headless.__name__ = headless.__qualname__ = f"{model.__name__}Base"
    globals()[headless.__name__] = headless
    # transformers skips its key conversions for custom code, and would leave those weights random.
    for stock_name in (family.architecture, family.model_type):
        if conversions := get_checkpoint_conversion_mapping(stock_name):
            register_checkpoint_conversion_mapping(model.__name__, conversions, overwrite=True)
            break


def __getattr__(name: str) -> type:
    """Classes are made when asked for, so that a checkpoint depends on its own family's code alone."""
    for family in every_family():
        if name.removesuffix("Base") in (f"Surgery{family.architecture}", f"Surgery{family.config_class}"):
            _define(family)
            return globals()[name]
    raise AttributeError(name)
