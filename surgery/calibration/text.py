"""Choose the sequences to calibrate on: from the user's text, or from what the source generates."""

import math
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from surgery.calibration.batches import CalibrationText, held_out_count
from surgery.checkpoint.source import Source
from surgery.checkpoint.unfinished import TEXT_FORMAT
from surgery.common.progress import say
from surgery.common.runtime import Runtime
from surgery.data.corpus import Corpus, name_of
from surgery.data.encoding import Encoder
from surgery.data.format1 import open_corpora
from surgery.data.lengths import text_shape
from surgery.data.rows import Omissions
from surgery.data.sampling import apportion
from surgery.data.sequences import interleaved_order
from surgery.errors import SurgeryError
from surgery.inference.generated_text import generate_sequences
from surgery.settings.convert import ConvertSettings

# Sequences are drawn from this many times the text that is needed, so that they span more documents.
POOL_FACTOR = 8
# With no --tokens, a short text is used whole, down to this many tokens for each hidden dimension.
FEWEST_TOKENS_PER_DIMENSION = 8


def choose_text(
    source: Source, settings: ConvertSettings, runtime: Runtime, text_format: int = TEXT_FORMAT
) -> CalibrationText:
    encoder, corpora = open_corpora(source, settings, text_format)
    omitted = Omissions()
    if corpora:
        name, sequences = name_of(corpora), draw_sequences(source, settings, encoder, corpora, omitted)
    else:
        name = "text that the source wrote"
        sequences = generate_sequences(source, encoder, settings, runtime, text_format=text_format)
    for warning in omitted.warnings():
        say(f"Warning: {warning}")
    text = CalibrationText.arrange(name, encoder.with_bos(sequences), encoder, settings.seed)
    return replace(text, warnings=omitted.warnings(), text_format=text_format)


def draw_sequences(
    source: Source, settings: ConvertSettings, encoder: Encoder, corpora: list[Corpus], omitted: Omissions
) -> Tensor:
    """Each corpus gives its share. Those to hold out come last."""
    model, weights = source.architecture, [corpus.weight for corpus in corpora]
    count, length = text_shape(model, settings)
    needed = settings.tokens or min(
        count * length, max(FEWEST_TOKENS_PER_DIMENSION * model.hidden, 2 * (settings.seq_len or 0))
    )
    pools, available = [], count * length
    for corpus in corpora:
        share = corpus.weight / sum(weights)
        pools.append(
            corpus.sample(encoder, omitted, settings.seed, math.ceil(POOL_FACTOR * share * count), length)
        )
        if len(pools[-1]) < share * needed:
            raise SurgeryError(
                f"{corpus.data} has {len(pools[-1]):,} tokens, and {math.ceil(share * needed):,} are "
                "needed. Give more text, lower "
                "--tokens, or leave out --data so that the model generates its own."
            )
        available = min(available, int(len(pools[-1]) / share))
    if available < count * length:
        count, length = text_shape(model, settings.override(tokens=available))

    generator, held = torch.Generator().manual_seed(settings.seed), held_out_count(count)
    fitted: list[Tensor] = []
    held_out: list[Tensor] = []
    for corpus, pool, to_fit, to_hold in zip(
        corpora, pools, apportion(count - held, weights), apportion(held, weights), strict=True
    ):
        if not to_fit + to_hold:
            omitted.add(
                "Sources whose share is less than one sequence were left out", partial(str, corpus.data)
            )
        # Held-out sequences come from the end, so that they share few documents with the rest.
        sequences = encoder.cut(pool, length)
        boundary = len(sequences) * to_fit // max(1, to_fit + to_hold)
        for drawn, part, wanted in (
            (fitted, sequences[:boundary], to_fit),
            (held_out, sequences[boundary:], to_hold),
        ):
            drawn.append(part[torch.randperm(len(part), generator=generator)[:wanted]])
    # Interleaved, since statistics and tuning read only the first few.
    return torch.cat([torch.cat(fitted)[interleaved_order(map(len, fitted))], *held_out])
