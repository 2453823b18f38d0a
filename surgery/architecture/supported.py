"""Refuse, from its config alone, a model that would not convert correctly. No torch."""

import re
from typing import Any

from surgery.errors import SurgeryError
from surgery.modeling.families import FAMILIES, WRAPPERS, wrapped
from surgery.modeling.family import BUNDLED_PREFIX, Family

QUANTISED = "is quantised. Convert the unquantised model first, and quantise the result."
EXPORTED_TYPES = "deepseek_v3", "gpt_bigcode", "granite_swa", "mellum"
QUANTISATION_KEYS = "quantization_config", "quantization"
NOT_GENERATIVE = re.compile(r"\w+(For(?!CausalLM|ConditionalGeneration)[A-Z]\w+|EncoderModel)")


def row_of(config: dict[str, Any]) -> Family | None:
    def type_of(part: Any) -> str | None:
        stated = part.get("model_type") if isinstance(part, dict) else None
        # transformers reads a Mistral with layer types as a Ministral.
        return "ministral" if stated == "mistral" and "layer_types" in part else stated and str(stated)

    model_type = str(type_of(config)).removeprefix(BUNDLED_PREFIX)
    if wrapper := WRAPPERS.get(model_type):
        return wrapped(wrapper, type_of(config.get("text_config")))
    return FAMILIES.get(model_type)


def family_of(name: str, config: dict[str, Any]) -> Family:
    if (family := row_of(config)) is None:
        model_type, inner = config.get("model_type"), config.get("text_config")
        around = f", around {inner.get('model_type')!r}" if isinstance(inner, dict) else ""
        advice = " If it is an export, use the model that it was exported from."
        raise SurgeryError(
            f"{name} has model_type {model_type!r}{around}, which is not supported for conversion. "
            "`surgery inspect` says what its cache takes, and docs/families.md lists those that convert."
            + (advice if model_type in EXPORTED_TYPES else "")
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
        if bool(stated := family.text_config(config).get(key, supported)) != supported:
            return f"has {key} set to {stated}, a variant of {family.title} that is not supported."
    if family.feature(config, "embedding_size") not in (None, family.setting(config, "hidden_size")):
        return f"projects its embeddings to another width, a variant of {family.title} that is not supported."
    # Last, so that its advice leads to no other refusal.
    if any(part.get(key) for part in (config, family.text_config(config)) for key in QUANTISATION_KEYS):
        return QUANTISED
    return None


def obstacle_to_converting(name: str, config: dict[str, Any]) -> str | None:
    """A damaged checkpoint of our own is refused instead, since nothing else can read it."""
    try:
        family_of(name, config)
    except SurgeryError as refusal:
        if str(config.get("model_type")).startswith(BUNDLED_PREFIX) and not str(refusal).endswith(QUANTISED):
            raise
        return str(refusal)
    return None


def unquantised(config: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in config.items() if key not in QUANTISATION_KEYS}
    return {key: unquantised(value) if isinstance(value, dict) else value for key, value in kept.items()}
