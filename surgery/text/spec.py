"""How much text a run learns from, and in what sequences. No torch."""

from dataclasses import dataclass, replace
from typing import Self

from surgery.architecture.model import Architecture
from surgery.data.rows import PAIRS_NEEDED
from surgery.errors import SurgeryError
from surgery.settings.convert import WINDOW_FACTORS, ConvertSettings, usual_window
from surgery.settings.measuring import EvalSettings
from surgery.settings.uptrain import UptrainSettings

DEFAULT_TOKENS, DEFAULT_SEQ_LEN = 65_536, 2048
DEFAULT_PAIR_LEN = 512  # of each side
# A default sequence shrinks, but not below SHORTEST_SEQUENCE, until the text makes this many.
FEWEST_SEQUENCES, SHORTEST_SEQUENCE = 16, 16
LONGEST_LENGTH = 16_384  # of a document to fit or search on
SHORTEST_SEARCH, SEARCHED_WINDOWS, SEARCHED_CONTEXTS = 2048, 4, 5
MOST_PASSAGES = 128
SHORT_STEPS, FEWEST_LONG_STEPS, MOST_LONG_STEPS = 4, 2, 64
# The default text's sequences. With fewer or shorter ones, there is room only for the model's own samples.
DEFAULT_LENGTH, FEWEST_WITH_DOCUMENTS, SHORTEST_WITH_DOCUMENTS = 1024, 12, 256
GENERATED_SHARE = 9 / 16  # of the default text. The articles among them fill documents
HELD_OUT_SHARE = 1 / 16


@dataclass(frozen=True)
class TextSpec:
    tokens: int
    length: int  # of all but the long sequences
    context: int
    seed: int
    skips: bool = False  # whether positions may skip ahead
    generates: bool = True  # whether the model writes some of it

    @classmethod
    def for_fit(cls, model: Architecture, settings: ConvertSettings) -> Self:
        tokens = settings.tokens or max(DEFAULT_TOKENS, 2 * (settings.seq_len or 0))
        length = model.fit_length(settings.seq_len, default_sequence(tokens))
        if tokens < 2 * length:
            raise SurgeryError(
                f"--tokens {tokens} is less than two sequences of {length:,}: one to fit on and one to hold "
                "out. Raise --tokens or lower --seq-len."
            )
        return cls(tokens // length * length, length, model.context(settings.context), settings.seed)

    @property
    def count(self) -> int:
        return self.tokens // self.length

    @property
    def has_documents(self) -> bool:
        return self.length >= SHORTEST_WITH_DOCUMENTS and self.count >= FEWEST_WITH_DOCUMENTS

    @property
    def long_length(self) -> int:
        return max(1, min(self.context, LONGEST_LENGTH, self.tokens // 4) // self.length) * self.length

    @property
    def held_out_length(self) -> int:
        """Of the long document that is held out. Where it can skip ahead, it leaves its tokens to the fit."""
        share = max(2, int(HELD_OUT_SHARE * self.tokens) // self.length) * self.length
        return min(share, self.long_length) if self.skips else self.long_length

    @property
    def samples(self) -> Self:
        """The part that the model writes."""
        if not self.has_documents:
            return self
        count = round(GENERATED_SHARE * self.tokens / self.length) if self.generates else 0
        return replace(self, tokens=count * self.length)


def default_sequence(tokens: int) -> int:
    return min(DEFAULT_SEQ_LEN, max(SHORTEST_SEQUENCE, tokens // FEWEST_SEQUENCES))


@dataclass(frozen=True)
class SearchSpec:
    """A search's first steps are rough, and read short documents. The last document is held out."""

    lengths: list[int]
    seed: int

    @classmethod
    def of(cls, model: Architecture, settings: ConvertSettings) -> Self:
        """The long ones fill the context, unless the tokens are few. They must reach well past the window."""
        context = model.context(settings.context)
        window = (
            int(max(WINDOW_FACTORS) * usual_window(context)) if settings.has_budget else settings.window or 0
        )
        least, length = max(SHORTEST_SEARCH, SEARCHED_WINDOWS * window), min(context, LONGEST_LENGTH)
        if settings.tokens:
            length = min(length, max(least, settings.tokens // SEARCHED_CONTEXTS))
        short, middle = (min(length, max(least, length // part)) for part in (4, 2))
        lengths = [short] * SHORT_STEPS + [middle] * SHORT_STEPS
        longs = min(
            MOST_LONG_STEPS, max(FEWEST_LONG_STEPS, ((settings.tokens or 0) - sum(lengths)) // length)
        )
        return cls([*lengths, *[length] * longs, short], settings.seed)

    @property
    def passages(self) -> int:
        """How many the source asks about: enough to fill a document, with some to spare."""
        return min(MOST_PASSAGES, max(self.lengths) // 128)


def check_text(paired: dict[str, bool], settings: EvalSettings | UptrainSettings) -> None:
    """`paired` says of the model, and of any teacher or baseline, whether it is an encoder-decoder."""
    name = next(iter(paired))
    if len(set(paired.values())) > 1:
        raise SurgeryError(f"Only one of {' and '.join(paired)} is an encoder-decoder. Use its source.")
    if paired[name] and (settings.data is None or getattr(settings, "assistant_only", False)):
        raise SurgeryError(f"{name} reads no running text or conversations. {PAIRS_NEEDED}")
    if settings.target_field and not paired[name]:
        raise SurgeryError(f"--target-field is for encoder-decoders, and {name} is not one.")
