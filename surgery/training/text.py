"""Choose the text to train on: the user's, or what the teacher writes."""

import math
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice

import torch
from safetensors import SafetensorError
from torch import Tensor

from surgery.checkpoint.loading import same_vocabulary
from surgery.checkpoint.shards import load_tensors
from surgery.checkpoint.writer import save_tensors
from surgery.common.progress import say
from surgery.common.runtime import Runtime
from surgery.data.corpus import RUN_SEQUENCES, Corpus, name_of
from surgery.data.encoding import CHARACTERS_A_TOKEN, Encoder, digest
from surgery.data.format1 import open_corpora
from surgery.data.packing import Packer, Share, alone
from surgery.data.pairs import PairPacker
from surgery.data.rows import Conversation, Item, Omissions, Pair
from surgery.data.sequences import Sequences
from surgery.errors import SurgeryError
from surgery.settings.convert import ConvertSettings
from surgery.text.default import TextPlan, default_text
from surgery.text.generated import generate_sequences
from surgery.training.distributed import Distributed
from surgery.training.plan import STATE, TrainingPlan
from surgery.training.stream import Chunk, Mixture, SequenceStream, read_chunks

# Sequences are shuffled within a chunk. Between these limits, one holds several times what the run needs.
SMALLEST_CHUNK, LARGEST_CHUNK = 2**21, 2**24
CHUNK_CHARACTERS_A_TOKEN = 32
MOST_WRITTEN_TOKENS = 2**23
WRITTEN = "text.safetensors"
# Measuring often must cost little beside training.
HELD_OUT_SHARE_OF_BUDGET, MOST_HELD_OUT_TOKENS = 1 / 64, 2**15
ROWS_SEARCHED_FOR_REPLIES = 10_000
RUN_CHARACTERS = 2**14  # of consecutive text, where a large corpus is sampled


def require_shared_vocabulary(plan: TrainingPlan) -> None:
    if plan.teacher and not same_vocabulary(plan.model, plan.teacher):
        raise SurgeryError(
            f"{plan.model.name} and the teacher {plan.teacher.name} have different vocabularies, so their "
            "predictions cannot be compared. Use the model that it was converted from as --teacher."
        )


def held_out_sequences(plan: TrainingPlan) -> int:
    return max(2, math.ceil(min(MOST_HELD_OUT_TOKENS, HELD_OUT_SHARE_OF_BUDGET * plan.tokens) / plan.seq_len))


def open_text(plan: TrainingPlan, distributed: Distributed, deadline: float) -> Mixture:
    require_shared_vocabulary(plan)
    encoder, corpora = open_corpora(plan.model, plan.settings, plan.text_format)
    if corpora:
        return open_mixture(plan, encoder, corpora, distributed.share)
    tokens = encoder.with_bos(
        distributed.from_main(partial(_generated_text, plan, encoder, distributed.runtime, deadline))
    )
    chunk = Chunk(digest(tokens)[:16], partial(Sequences.of_text, tokens), last=True)
    stream = SequenceStream(
        "text that the teacher wrote", lambda: iter([chunk]), held_out_sequences(plan), plan.settings.seed
    )
    return Mixture([stream], [1], Omissions())


def _generated_text(plan: TrainingPlan, encoder: Encoder, runtime: Runtime, deadline: float) -> Tensor:
    """Kept with the run's saves, since another device or another deadline would write other text."""
    assert plan.teacher is not None
    folder = plan.output.unfinished
    if plan.resume and (folder / STATE).is_file() and (folder / WRITTEN).is_file():
        with suppress(SafetensorError):
            return load_tensors(folder / WRITTEN)["windows"]
    halfway = (time.perf_counter() + deadline) / 2
    if default := default_plan(plan):
        sequences = torch.stack(
            [
                each.tokens
                for part in default_text(plan.teacher, encoder, default, runtime, halfway)
                for each in part
            ]
        )
    else:
        sequences = generate_sequences(
            plan.teacher, encoder, generation_settings(plan), runtime, halfway, plan.text_format
        )
    folder.mkdir(exist_ok=True)
    save_tensors({"windows": sequences}, folder / WRITTEN)
    return sequences


def default_plan(plan: TrainingPlan) -> TextPlan | None:
    """All of one length, since the loop itself skips positions."""
    asked = generation_settings(plan)
    default = TextPlan(
        asked.tokens or 0, plan.seq_len, plan.seq_len, skips=False, generates=True, seed=asked.seed
    )
    return default if default.has_room and plan.text_format > 1 else None


def generation_settings(plan: TrainingPlan) -> ConvertSettings:
    """With a seed of its own: a fit has already learnt what the same seed writes."""
    tokens = min(plan.tokens, MOST_WRITTEN_TOKENS) + held_out_sequences(plan) * plan.seq_len
    return ConvertSettings.build(
        {"tokens": tokens, "seq_len": plan.seq_len, "seed": plan.settings.seed ^ 2**31}
    )


def open_mixture(
    plan: TrainingPlan, encoder: Encoder, corpora: list[Corpus], share: Share = alone
) -> Mixture:
    weights, omitted = [corpus.weight for corpus in corpora], Omissions()
    rows = (
        item for corpus in corpora for item in islice(corpus.items(Omissions()), ROWS_SEARCHED_FOR_REPLIES)
    )
    if plan.settings.assistant_only and not any(map(_has_reply, rows)):
        raise SurgeryError(
            f"--assistant-only needs rows of `messages` in which an assistant speaks, and {name_of(corpora)} "
            "starts with none. Leave the flag out, or give conversations."
        )
    packer: Packer | PairPacker = Packer(encoder, plan.seq_len, plan.settings.assistant_only, share)
    if plan.model.architecture.family.encoder_decoder:
        packer = PairPacker(encoder, plan.seq_len, plan.model.architecture, share)
    streams = [
        _open_stream(plan, packer, corpus, corpus.weight / sum(weights), omitted) for corpus in corpora
    ]
    for warning in omitted.warnings():
        say(f"Warning: {warning}")
    return Mixture(streams, weights, omitted)


def _open_stream(
    plan: TrainingPlan, packer: Packer | PairPacker, corpus: Corpus, share: float, omitted: Omissions
) -> SequenceStream:
    tokens, seed = int(share * plan.tokens), plan.settings.seed
    characters = min(LARGEST_CHUNK, max(SMALLEST_CHUNK, CHUNK_CHARACTERS_A_TOKEN * tokens))
    run = max(RUN_CHARACTERS, RUN_SEQUENCES * CHARACTERS_A_TOKEN * plan.seq_len)
    tallies = iter([omitted])  # later epochs would count the same rows again

    def chunks() -> Iterator[Chunk]:
        tally = next(tallies, Omissions())
        items = corpus.spread(tally, seed, max(characters, CHARACTERS_A_TOKEN * tokens), run)
        return read_chunks(filter(None, items), partial(packer.pack, omitted=tally), characters)

    stream = SequenceStream(corpus.data, chunks, math.ceil(share * held_out_sequences(plan)), seed)
    if stream.position.corpus_windows == 0 or not len(stream.held_out):
        found = len(packer.encoder.joined(corpus.items(Omissions()), Omissions(), characters))
        raise SurgeryError(
            f"{corpus.data} has {found:,} tokens, which do not fill two sequences of {plan.seq_len:,}: one "
            "to train on and one to hold out. Give more text, or lower --seq-len."
        )
    return stream


def _has_reply(item: Item) -> bool:
    if isinstance(item, Conversation):
        return any(message["role"] == "assistant" for message in item.messages)
    return isinstance(item, Pair) or item.learnt is not None
