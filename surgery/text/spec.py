"""How much text a run needs, and in sequences of what length. No torch."""

from surgery.architecture.cache_size import DEFAULT_CONTEXT
from surgery.architecture.model import Architecture
from surgery.errors import SurgeryError
from surgery.settings.convert import ConvertSettings
from surgery.settings.measuring import EvalSettings
from surgery.settings.uptrain import UptrainSettings

DEFAULT_TOKENS = 65_536

DEFAULT_SEQ_LEN = 2048

# A default sequence shrinks, but not below SHORTEST_SEQUENCE, until the text makes this many.
FEWEST_SEQUENCES = 16

SHORTEST_SEQUENCE = 16

LONGEST_LENGTH = 16_384  # of a document to fit or search on

SHORTEST_SEARCH, SEARCHED_WINDOWS = 2048, 4

DEFAULT_PAIR_LEN = 512  # of each side


def check_text(paired: dict[str, bool], settings: EvalSettings | UptrainSettings) -> None:
    """`paired` says of the model, and of any teacher or baseline, whether it is an encoder-decoder."""
    name = next(iter(paired))
    if len(set(paired.values())) > 1:
        raise SurgeryError(f"Only one of {' and '.join(paired)} is an encoder-decoder. Use its source.")
    if paired[name] and (settings.data is None or getattr(settings, "assistant_only", False)):
        raise SurgeryError(f"{name} reads no running text or conversations. {PAIRS_NEEDED}")
    if settings.target_field and not paired[name]:
        raise SurgeryError(f"--target-field is for encoder-decoders, and {name} is not one.")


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


def context_of(model: Architecture, settings: ConvertSettings | UptrainSettings) -> int:
    return model.fit_length(settings.context, DEFAULT_CONTEXT, "--context")


def search_length(model: Architecture, settings: ConvertSettings) -> int:
    """The context, unless the tokens are few. It must still reach well past the window."""
    least = max(SHORTEST_SEARCH, SEARCHED_WINDOWS * (settings.window or 0))
    share = (settings.tokens or DEFAULT_TOKENS) // 4
    return min(context_of(model, settings), LONGEST_LENGTH, max(least, share))
