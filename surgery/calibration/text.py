"""Choose the sequences to calibrate on: from the user's text, or from what the source writes."""

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from surgery.calibration.batches import CalibrationText, held_out_count
from surgery.checkpoint.loading import load_tokenizer
from surgery.checkpoint.source import Source
from surgery.common.runtime import Runtime
from surgery.data.corpus import Corpus, cut_sequences, with_bos
from surgery.data.lengths import text_shape
from surgery.errors import SurgeryError
from surgery.inference.generated_text import generate_sequences
from surgery.settings.convert import ConvertSettings

# Sequences are drawn from this many times the text that is needed, so that they span more documents.
POOL_FACTOR = 8
# With no --tokens, a short text is used whole, down to this many tokens for each hidden dimension.
FEWEST_TOKENS_PER_DIMENSION = 8


def choose_text(source: Source, settings: ConvertSettings, runtime: Runtime) -> CalibrationText:
    tokenizer = load_tokenizer(source)
    if settings.data is None:
        name = "text that the source wrote"
        sequences = generate_sequences(source, tokenizer, settings, runtime)
    else:
        name, sequences = settings.data, read_sequences(source, tokenizer, settings)
    return CalibrationText.arrange(name, with_bos(sequences, tokenizer), len(tokenizer), settings.seed)


def read_sequences(source: Source, tokenizer: PreTrainedTokenizerBase, settings: ConvertSettings) -> Tensor:
    architecture = source.architecture
    count, length = text_shape(architecture, settings)
    needed = settings.tokens or min(
        count * length, max(FEWEST_TOKENS_PER_DIMENSION * architecture.hidden, 2 * (settings.seq_len or 0))
    )
    pool = Corpus(settings.data, settings.text_field).tokens(tokenizer, POOL_FACTOR * count * length)
    if len(pool) < needed:
        raise SurgeryError(
            f"{settings.data} has {len(pool):,} tokens, and {needed:,} are needed. Give more text, lower "
            "--tokens, or leave out --data so that the model writes its own."
        )
    if len(pool) < count * length:
        count, length = text_shape(architecture, settings.override(tokens=len(pool)))
    sequences = cut_sequences(pool, length)
    # Held-out sequences come from the end, so that they share few documents with the rest.
    generator, held = torch.Generator().manual_seed(settings.seed), held_out_count(count)
    boundary = len(sequences) * (count - held) // count
    parts = (sequences[:boundary], count - held), (sequences[boundary:], held)
    return torch.cat([part[torch.randperm(len(part), generator=generator)[:drawn]] for part, drawn in parts])
