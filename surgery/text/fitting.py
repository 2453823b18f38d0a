"""Choose the sequences to calibrate on: from the user's text, or from what the source generates."""

import math
import random
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from surgery.checkpoint.loading import count_parameters
from surgery.checkpoint.source import Source
from surgery.checkpoint.unfinished import TEXT_FORMAT
from surgery.common.progress import say
from surgery.common.runtime import Runtime
from surgery.data.corpus import Corpus, name_of
from surgery.data.encoding import Encoder
from surgery.data.format1 import open_corpora
from surgery.data.marked import DATA, KINDS, Marked, Positions
from surgery.data.rows import Omissions
from surgery.data.sampling import apportion
from surgery.data.sequences import interleaved_order
from surgery.data.shipped import SHIPPED, TEXT_KINDS
from surgery.errors import SurgeryError
from surgery.settings.convert import DEFAULT_TEXT_SHARE, ConvertSettings
from surgery.text.batches import Batch, CalibrationText, held_out_count
from surgery.text.default import (
    DEFAULT_LENGTH,
    FEWEST_SEQUENCES,
    TextPlan,
    default_text,
    sampled_text,
)
from surgery.text.documents import Documents
from surgery.text.forced_tokens import ForcedTokens
from surgery.text.generated import generate_sequences
from surgery.text.spec import context_of, search_length, text_shape

# Sequences are drawn from this many times the text that is needed, so that they span more documents.
POOL_FACTOR = 8
# With no --tokens, a short text is used whole, down to this many tokens for each hidden dimension.
FEWEST_TOKENS_PER_DIMENSION = 8
UNSEEN_SHARE, UNSEEN_SEED = 1 / 2, 2**30  # of the tokens, and what sets its seed apart
GENERATED_TEXT = "text that the source wrote"
SEARCHED_FACTS, OPENING_TOKENS, HELD_OUT_RESERVE = 20, 64, 4096
SUMMARY_BATCHES = 4


def choose_text(
    source: Source, settings: ConvertSettings, runtime: Runtime, text_format: int = TEXT_FORMAT
) -> CalibrationText:
    encoder, corpora = open_corpora(source, settings, text_format)
    omitted, plan = Omissions(), text_plan(source, settings, runtime) if text_format > 1 else None
    if not corpora and plan:
        name = GENERATED_TEXT if plan.generates else SHIPPED
        text = CalibrationText.of(name, *default_text(source, encoder, plan, runtime), encoder, settings.seed)
    elif not corpora:
        sequences = generate_sequences(source, encoder, settings, runtime, text_format=text_format)
        text = CalibrationText.arrange(GENERATED_TEXT, encoder.with_bos(sequences), encoder, settings.seed)
    else:
        sequences = encoder.with_bos(draw_sequences(source, settings, encoder, corpora, omitted))
        text = CalibrationText.arrange(name_of(corpora), sequences, encoder, settings.seed)
        if plan:
            wanted = math.prod(text_shape(source.architecture, settings))
            text = _mixed(text, default_text(source, encoder, plan, runtime), plan, wanted, encoder)
    for warning in omitted.warnings():
        say(f"Warning: {warning}")
    return replace(text, warnings=omitted.warnings(), text_format=text_format)


def without_refits(text: CalibrationText) -> CalibrationText:
    """Where the source's weights stay, a few sequences are enough to fit the windows' summaries."""
    kept = text.indices("fit")[:SUMMARY_BATCHES] + text.indices("held_out")
    return replace(text, batches=[text.batches[index] for index in kept])


def unseen_text(source: Source, settings: ConvertSettings, runtime: Runtime) -> CalibrationText | None:
    """To distil on. Refits take up the error on their own text, which leaves little to learn from."""
    if (plan := unseen_plan(source, settings, runtime)) is None:
        return None
    sequences = sampled_text(source, Encoder.of(source), plan, runtime)
    return CalibrationText(GENERATED_TEXT, [Batch.of(each, "fit") for each in sequences])


def unseen_plan(source: Source, settings: ConvertSettings, runtime: Runtime) -> TextPlan | None:
    plan = text_plan(source, settings, runtime)
    if plan is None or settings.data or not (settings.tune and plan.generates):
        return None
    return replace(plan, tokens=int(UNSEEN_SHARE * plan.tokens), seed=plan.seed ^ UNSEEN_SEED)


def text_plan(source: Source, settings: ConvertSettings, runtime: Runtime) -> TextPlan | None:
    """Of the default text, or with --data of its share of the whole. None if there is no room for it."""
    model = source.architecture
    count, length = text_shape(model, settings)
    tokens, length = count * length, settings.seq_len or min(DEFAULT_LENGTH, length)
    generates = settings.changes_weights
    if settings.data:
        share = DEFAULT_TEXT_SHARE if settings.default_text is None else settings.default_text
        tokens = int(tokens * share)
        length = min(length, DEFAULT_LENGTH, tokens // FEWEST_SEQUENCES)
        # With --data, one layer at a time must stay enough.
        generates &= 2 * sum(count_parameters(model)) * runtime.dtype.itemsize < runtime.total_memory()
    skips = model.family.rotary and not any(model.sliding_windows)
    plan = TextPlan(tokens, length, context_of(model, settings), skips, generates, settings.seed)
    # A window counts tokens and not positions, so it would see across a gap. That does less harm than
    # fitting a plan's other layers on distances that stop short of the context.
    needs_gaps = (settings.layers or settings.has_budget) and plan.long_length + length <= plan.context
    if settings.may_add_windows and not needs_gaps:
        plan = replace(plan, skips=False)
    return plan if plan.has_room else None


def _mixed(
    data: CalibrationText,
    default: tuple[list[Marked], list[Marked]],
    plan: TextPlan,
    wanted: int,
    encoder: Encoder,
) -> CalibrationText:
    """The default text takes the place of some of the data. Every third sequence of the rest skips ahead."""
    fitted, held_out = (
        [Marked.of(row, DATA) for row in data.sequences(role)] for role in ("fit", "held_out")
    )
    if data.tokens >= wanted:  # a short text is used whole
        fitted = fitted[: max(1, len(fitted) - plan.tokens // data.seq_len)]
    draw = random.Random(plan.seed)
    for place in range(2, len(fitted) * plan.skips, 3):
        gaps = Positions.skipping(data.seq_len, [draw.randrange(2, data.seq_len)], plan.context, draw).gaps
        fitted[place] = replace(fitted[place], gaps=gaps)
    placed = [(place / len(sort), each) for sort in (fitted, default[0]) for place, each in enumerate(sort)]
    fitted = [each for _, each in sorted(placed, key=lambda pair: pair[0])]
    return CalibrationText.of(data.name, fitted, held_out + default[1], encoder, plan.seed)


def search_text(source: Source, settings: ConvertSettings, text: CalibrationText) -> list[Batch]:
    """Two long documents that end in questions, then a few openings, where an attention sink is forming."""
    encoder, length = Encoder.of(source), search_length(source.architecture, settings)
    documents = Documents(encoder, 8 * length, settings.seed + 1)
    for name in TEXT_KINDS:  # held-out text comes from their starts
        documents.take(name, min(length, HELD_OUT_RESERVE) + DEFAULT_LENGTH * (length >= DEFAULT_LENGTH))
    data = [
        b.tokens[b.kinds == KINDS.index(DATA)] if b.kinds is not None else b.tokens.flatten()
        for b in text.batches
        if b.role == "fit"
    ]
    own = torch.cat(data)[:length] if settings.data and sum(map(len, data)) >= length else None
    stacks = [
        documents.haystack(name, length, documents.facts(length, SEARCHED_FACTS), length // 4, filler)
        for name, filler in (("prose", own), ("code", None))
    ]
    turn = ForcedTokens.read(source, encoder, set()).before_first_question
    size = min(OPENING_TOKENS, length)
    openings = [
        [*lead, *documents.take(name, size).tolist()][:size]
        for lead in (turn, [])
        for name in ("prose", "technical")
    ]
    return [
        *(Batch.of(each, "fit") for each in stacks),
        Batch(encoder.with_bos(torch.tensor(openings)), "prefix"),
    ]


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
                "needed. Give more text, lower --tokens, or leave out --data so that the model generates "
                "its own."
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
