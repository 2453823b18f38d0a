"""Stock models with some attention modules replaced, as the config's `surgery` key describes."""

from typing import Any

from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    GPTNeoXConfig,
    GPTNeoXForCausalLM,
    LlamaConfig,
    LlamaForCausalLM,
    MistralConfig,
    MistralForCausalLM,
    PreTrainedConfig,
    Qwen2Config,
    Qwen2ForCausalLM,
)
from transformers.conversion_mapping import (
    get_checkpoint_conversion_mapping,
    register_checkpoint_conversion_mapping,
)

from .families import BUNDLED_PREFIX, FAMILIES, FORMAT_VERSION
from .grouped_attention import GroupedAttention
from .linear_attention import LinearAttention
from .linear_masks import keep_padding_mask, supply_masks
from .linear_shape import LinearShape


class SurgeryMixin:
    """Builds the stock model, then installs the attention modules that the config lists."""

    config_class: Any
    base_model: Any
    post_init: Any

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # transformers skips its key conversions for custom code, and would leave those weights random.
        family = FAMILIES[cls.config_class.model_type.removeprefix(BUNDLED_PREFIX)]
        for stock_name in (family.architecture, family.model_type):
            if conversions := get_checkpoint_conversion_mapping(stock_name):
                register_checkpoint_conversion_mapping(cls.__name__, conversions, overwrite=True)
                break

    def __init__(self, config: PreTrainedConfig) -> None:
        version = config.surgery["format_version"]
        if version > FORMAT_VERSION:
            raise ValueError(f"This checkpoint has format {version}; this code reads up to {FORMAT_VERSION}.")
        super().__init__(config)  # type: ignore[call-arg]
        family = FAMILIES[config.model_type.removeprefix(BUNDLED_PREFIX)]
        settings = config.to_dict()
        blocks = getattr(self.base_model, family.blocks)
        for index, (block, layer) in enumerate(zip(blocks, config.surgery["layers"], strict=True)):
            attention, shape = (
                getattr(block, family.attention),
                {k: v for k, v in layer.items() if k != "kind"},
            )
            if layer["kind"] == "linear":
                attention = LinearAttention(config.hidden_size, index, LinearShape(**shape))
            elif layer["kind"] == "grouped":
                attention = GroupedAttention(
                    config,
                    index,
                    scaling=attention.scaling,
                    attention_dropout=family.setting(settings, "attention_dropout") or 0.0,
                    output_dropout=family.setting(settings, "output_dropout") or 0.0,
                    **shape,
                )
            setattr(block, family.attention, attention)
        if any(layer["kind"] == "linear" for layer in config.surgery["layers"]):
            self.base_model.register_forward_pre_hook(supply_masks, with_kwargs=True)
            self.create_masks_for_generate = keep_padding_mask
            self._is_stateful = True  # so `generate` refuses what would have to take tokens back
        self.post_init()


class SurgeryGPT2Config(GPT2Config):
    model_type = "surgery_gpt2"


class SurgeryGPT2LMHeadModel(SurgeryMixin, GPT2LMHeadModel):
    config_class = SurgeryGPT2Config


class SurgeryGPTNeoXConfig(GPTNeoXConfig):
    model_type = "surgery_gpt_neox"


class SurgeryGPTNeoXForCausalLM(SurgeryMixin, GPTNeoXForCausalLM):
    config_class = SurgeryGPTNeoXConfig


class SurgeryLlamaConfig(LlamaConfig):
    model_type = "surgery_llama"


class SurgeryLlamaForCausalLM(SurgeryMixin, LlamaForCausalLM):
    config_class = SurgeryLlamaConfig


class SurgeryMistralConfig(MistralConfig):
    model_type = "surgery_mistral"


class SurgeryMistralForCausalLM(SurgeryMixin, MistralForCausalLM):
    config_class = SurgeryMistralConfig


class SurgeryQwen2Config(Qwen2Config):
    model_type = "surgery_qwen2"


class SurgeryQwen2ForCausalLM(SurgeryMixin, Qwen2ForCausalLM):
    config_class = SurgeryQwen2Config
