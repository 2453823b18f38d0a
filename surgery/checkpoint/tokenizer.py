"""Load any checkpoint's config and tokenizer. Its own code runs only if the user trusts it."""

import json

import transformers
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase

from surgery.checkpoint.configs import model_config, quiet_transformers, without_kernels
from surgery.checkpoint.files import TOKENIZER_CONFIG, VOCABULARIES, Checkpoint
from surgery.checkpoint.source import Source
from surgery.checkpoint.trust import TRUSTED
from surgery.common.json_yaml import read_json
from surgery.errors import SurgeryError, first_line

PROCESSOR_TEMPLATE = "chat_template.json"


def any_config(source: Checkpoint) -> PreTrainedConfig:
    """Of a model of any family. Its own code runs only if transformers has none for it, and it is trusted."""
    if isinstance(source, Source):
        return model_config(source.architecture)
    # transformers writes an infinity as {"__float__": "Infinity"}.
    stated = json.loads(
        json.dumps(source.config),
        object_hook=lambda part: float(part["__float__"]) if "__float__" in part else part,
    )
    stated = without_kernels(stated)
    model_type = str(stated.pop("model_type", None))
    if (own_code := model_type not in transformers.CONFIG_MAPPING) and "auto_map" not in stated:
        raise SurgeryError(
            f"{source.name} has model_type {model_type!r}, which transformers {transformers.__version__} "
            "does not know. Upgrade transformers."
        )
    if own_code and not TRUSTED.get():
        raise SurgeryError(
            f"{source.name} has modelling code of its own. Read it, and add --trust-remote-code to "
            "let it run."
        )
    try:
        if own_code:
            source.fetch_code()
            return AutoConfig.from_pretrained(source.folder, trust_remote_code=True)
        return transformers.CONFIG_MAPPING[model_type].from_dict(stated)
    except Exception as error:  # each of its validators has an error of its own
        raise SurgeryError(
            f"transformers refuses the config.json of {source.name}: {first_line(error)}"
        ) from error


def load_tokenizer(source: Checkpoint) -> PreTrainedTokenizerBase:
    # Given no vocabulary, transformers builds an empty tokenizer rather than fail.
    if not any(path.match(name) for path in source.side_files() for name in VOCABULARIES):
        raise SurgeryError(
            f"{source.name} has no tokenizer. Copy the original model's tokenizer files into it."
        )
    code, trusted = source.tokenizer_code(), TRUSTED.get()
    named = code and read_json(source.folder / TOKENIZER_CONFIG).get("tokenizer_class")
    # For a class that it does not know, transformers would put another in its place.
    if code and not trusted and not hasattr(transformers, str(named)):
        raise SurgeryError(
            f"The tokenizer of {source.name} has code of its own ({', '.join(code)}). "
            "Read it, and add --trust-remote-code to let it run."
        )
    config = any_config(source)
    try:
        with quiet_transformers():
            # Where mistral-common is installed, it would take over, and it has no chat template.
            tokenizer = AutoTokenizer.from_pretrained(
                source.folder, config=config, trust_remote_code=trusted and bool(code), mistral_format=False
            )
    except (OSError, ValueError, ImportError) as error:
        raise SurgeryError(f"The tokenizer of {source.name} does not load: {first_line(error)}") from error
    if not tokenizer.chat_template and (path := source.folder / PROCESSOR_TEMPLATE).is_file():
        tokenizer.chat_template = read_json(path).get("chat_template")
    return tokenizer


def require_same_vocabulary(model: Checkpoint, other: Checkpoint | None, flag: str) -> None:
    """Their embeddings may still be padded to different sizes."""
    if other and load_tokenizer(model).get_vocab() != load_tokenizer(other).get_vocab():
        raise SurgeryError(
            f"{model.name} and {other.name} have different vocabularies, so their predictions cannot be "
            f"compared. Use the model that it was converted from as {flag}."
        )
