"""Refuse, from its config alone, a model that would not convert correctly. No torch."""

import re
from typing import Any

from surgery.errors import SurgeryError
from surgery.modeling.families import FAMILIES
from surgery.modeling.family import BUNDLED_PREFIX, Family

QUANTISED = "is quantised. Convert the unquantised model first, and quantise the result."
NOT_GENERATIVE = re.compile(r"\w+(For(?!CausalLM|ConditionalGeneration)[A-Z]\w+|EncoderModel)")
EXPORTED_TYPES = "qwen3_5_text", "deepseek_v3", "gpt_bigcode"


def family_of(name: str, config: dict[str, Any]) -> Family:
    model_type = config.get("model_type")
    if model_type == "mistral" and "layer_types" in config:  # as transformers reads it
        model_type = "ministral"
    family = FAMILIES.get(str(model_type).removeprefix(BUNDLED_PREFIX))
    if config.get("quantization_config") or config.get("quantization"):
        raise SurgeryError(f"{name} {QUANTISED}")
    if family is None and isinstance(config.get("text_config"), dict):
        raise SurgeryError(
            f"{name} is a multimodal wrapper ({model_type}) around a text model, which is not supported. "
            "Save its language model on its own, and convert that."
        )
    if model_type in EXPORTED_TYPES:
        raise SurgeryError(
            f"{name} has model_type {model_type!r}, which surgery writes and evaluates but does not change. "
            "If it is an export, use the model that it was exported from."
        )
    if family is None:
        raise SurgeryError(
            f"{name} has model_type {model_type!r}, which is not supported. "
            f"Use one of: {', '.join(FAMILIES)}."
        )
    if fault := _fault(config, family):
        raise SurgeryError(f"{name} {fault}")
    return family


def has_own_code(config: dict[str, Any], family: Family) -> bool:
    return bool(config.get("auto_map")) and config["model_type"] != family.bundled_type


def _fault(config: dict[str, Any], family: Family) -> str | None:
    if config.get("add_cross_attention"):
        return "has cross-attention, which is not supported. Use a decoder-only model."
    if has_own_code(config, family) and not (
        family.upstreamed_code and f".{family.architecture}" in str(config["auto_map"])
    ):
        return (
            "carries modelling code of its own (auto_map in config.json), which may differ from stock "
            f"{family.model_type}. If it does not, remove auto_map from a local copy and use that."
        )
    classes = str(config.get("architectures"))
    if other := NOT_GENERATIVE.search(classes):
        return f"is a {other[0]}, which generates nothing and so has no cache. Use a language model."
    if config.get("transformers_weights"):
        return "names its own weights file (transformers_weights in config.json). Use the usual names."
    for key, supported in family.fixed.items():
        if bool(config.get(key, supported)) != supported:
            return f"has {key} set to {config[key]}, a variant of {family.title} that is not supported."
    if family.feature(config, "embedding_size") not in (None, family.setting(config, "hidden_size")):
        return f"projects its embeddings to another width, a variant of {family.title} that is not supported."
    return None
