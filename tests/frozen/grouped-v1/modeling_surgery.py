"""Stock models with some attention modules replaced, as the config's `surgery` key describes."""

from typing import Any

from transformers import GPT2Config, GPT2LMHeadModel, GPTNeoXConfig, GPTNeoXForCausalLM, PreTrainedConfig
from transformers.conversion_mapping import (
    get_checkpoint_conversion_mapping,
    register_checkpoint_conversion_mapping,
)

from .families import BUNDLED_PREFIX, FAMILIES, FORMAT_VERSION
from .grouped_attention import GroupedAttention

ATTENTION_KINDS = {"grouped": GroupedAttention}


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
            if layer["kind"] == "stock":
                continue
            attention = ATTENTION_KINDS[layer["kind"]](
                config,
                index,
                scaling=getattr(block, family.attention).scaling,
                attention_dropout=family.setting(settings, "attention_dropout") or 0.0,
                output_dropout=family.setting(settings, "output_dropout") or 0.0,
                **{key: value for key, value in layer.items() if key != "kind"},
            )
            setattr(block, family.attention, attention)
        self.post_init()


class SurgeryGPT2Config(GPT2Config):
    model_type = "surgery_gpt2"


class SurgeryGPT2LMHeadModel(SurgeryMixin, GPT2LMHeadModel):
    config_class = SurgeryGPT2Config


class SurgeryGPTNeoXConfig(GPTNeoXConfig):
    model_type = "surgery_gpt_neox"


class SurgeryGPTNeoXForCausalLM(SurgeryMixin, GPTNeoXForCausalLM):
    config_class = SurgeryGPTNeoXConfig
