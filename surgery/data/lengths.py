"""How much text a run needs, and in sequences of what length. No torch."""

from surgery.architecture.model import Architecture
from surgery.checkpoint.source import Source
from surgery.errors import SurgeryError
from surgery.settings.convert import ConvertSettings
from surgery.settings.measuring import EvalSettings
from surgery.settings.uptrain import UptrainSettings

DEFAULT_TOKENS = 65_536

DEFAULT_SEQ_LEN = 2048

# A default sequence shrinks, but not below SHORTEST_SEQUENCE, until the text makes this many.
FEWEST_SEQUENCES = 16

SHORTEST_SEQUENCE = 16

DEFAULT_PAIR_LEN = 512  # of each side


def check_text(model: Source, other: Source | None, settings: EvalSettings | UptrainSettings) -> None:
    """Pairs are for an encoder-decoder, and text is for the rest. `other` is a teacher or a baseline."""
    paired = model.architecture.family.encoder_decoder
    if other and other.architecture.family.encoder_decoder != paired:
        raise SurgeryError(
            f"Only one of {model.name} and {other.name} is an encoder-decoder. Use its source."
        )
    if paired and (settings.data is None or getattr(settings, "assistant_only", False)):
        raise SurgeryError(f"{model.name} reads no running text or conversations. {PAIRS_NEEDED}")
    if settings.target_field and not paired:
        raise SurgeryError(f"--target-field is for encoder-decoders, and {model.name} is not one.")


def default_sequence(tokens: int) -> int:
    return min(DEFAULT_SEQ_LEN, max(SHORTEST_SEQUENCE, tokens // FEWEST_SEQUENCES))


def text_shape(architecture: Architecture, settings: ConvertSettings) -> tuple[int, int]:
    """How many sequences to calibrate on, and their length."""
    tokens = settings.tokens or max(DEFAULT_TOKENS, 2 * (settings.seq_len or 0))
    length = architecture.fit_length(settings.seq_len, default_sequence(tokens))
    if tokens < 2 * length:
        raise SurgeryError(
            f"--tokens {tokens} is less than two sequences of {length:,}: one to fit on and one to hold out. "
            "Raise --tokens or lower --seq-len."
        )
    return tokens // length, length


PAIRS_NEEDED = (
    "An encoder-decoder needs --data with rows that have a `source` and a `target`, "
    "or the fields that --text-field and --target-field name."
)
