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

from surgery.checkpoint.tokenizer import require_same_vocabulary
from surgery.checkpoint.work_files import load_work, save_work
from surgery.common.progress import say
from surgery.common.runtime import Runtime
from surgery.data.corpus import RUN_SEQUENCES, Corpus, name_of
from surgery.data.encoding import CHARACTERS_A_TOKEN, Encoder, digest
from surgery.data.packing import Packer, Share, alone
from surgery.data.pairs import PairPacker
from surgery.data.rows import Conversation, Item, Omissions, Pair
from surgery.data.sequences import Sequences
from surgery.errors import SurgeryError
from surgery.provenance.unfinished import TRAINING_STATE
from surgery.text.default import default_text
from surgery.text.generated import generate_sequences
from surgery.text.sources import open_corpora
from surgery.training.distributed import Distributed
from surgery.training.plan import TrainingJob
from surgery.training.stream import Chunk, Mixture, SequenceStream, read_chunks

# Sequences are shuffled within a chunk. Between these limits, one holds several times what the run needs.
SMALLEST_CHUNK, LARGEST_CHUNK = 2**21, 2**24
CHUNK_CHARACTERS_A_TOKEN = 32
WRITTEN = "text.safetensors"
ROWS_SEARCHED_FOR_REPLIES = 10_000
RUN_CHARACTERS = 2**14  # of consecutive text, where a large corpus is sampled


def open_text(job: TrainingJob, distributed: Distributed, deadline: float) -> Mixture:
    require_same_vocabulary(job.source, job.teacher, "--teacher")
    encoder, corpora = open_corpora(job.source, job.settings)
    if corpora:
        return open_mixture(job, encoder, corpora, distributed.share)
    tokens = distributed.from_main(partial(_generated_text, job, encoder, distributed.runtime, deadline))
    chunk = Chunk(digest(tokens)[:16], partial(Sequences.of_text, tokens), last=True)
    stream = SequenceStream(
        "text that the teacher wrote", lambda: iter([chunk]), job.held_out_count, job.settings.seed
    )
    return Mixture([stream], [1], Omissions())


def _generated_text(job: TrainingJob, encoder: Encoder, runtime: Runtime, deadline: float) -> Tensor:
    """Kept with the run's saves, since another device or another deadline would write other text."""
    assert job.teacher is not None
    folder = job.output.unfinished
    if (folder / TRAINING_STATE).is_file() and (folder / WRITTEN).is_file():
        with suppress(SafetensorError):
            return encoder.with_bos(load_work(folder / WRITTEN)["windows"])
    spec, halfway = job.written_text, (time.perf_counter() + deadline) / 2
    if spec.has_documents:
        fitted, held_out = default_text(job.teacher, encoder, spec, runtime, halfway)
        sequences = encoder.with_bos(torch.stack([each.tokens for each in fitted + held_out]))
    else:
        sequences = generate_sequences(job.teacher, encoder, spec, runtime, halfway)
    save_work({"windows": sequences}, folder / WRITTEN)
    return sequences


def open_mixture(job: TrainingJob, encoder: Encoder, corpora: list[Corpus], share: Share = alone) -> Mixture:
    weights, omitted = [corpus.weight for corpus in corpora], Omissions()
    rows = (
        item for corpus in corpora for item in islice(corpus.items(Omissions()), ROWS_SEARCHED_FOR_REPLIES)
    )
    if job.settings.assistant_only and not any(map(_has_reply, rows)):
        raise SurgeryError(
            f"--assistant-only needs rows of `messages` in which an assistant speaks, and {name_of(corpora)} "
            "starts with none. Leave the flag out, or give conversations."
        )
    packs = all(each.architecture.family.separates_packed for each in (job.source, job.teacher) if each)
    packer: Packer | PairPacker = Packer(encoder, job.seq_len, job.settings.assistant_only, share, packs)
    if job.source.architecture.family.encoder_decoder:
        packer = PairPacker(encoder, job.seq_len, job.source.architecture, share)
    streams = [_open_stream(job, packer, corpus, corpus.weight / sum(weights), omitted) for corpus in corpora]
    for warning in omitted.warnings():
        say(f"Warning: {warning}")
    return Mixture(streams, weights, omitted)


def _open_stream(
    job: TrainingJob, packer: Packer | PairPacker, corpus: Corpus, share: float, omitted: Omissions
) -> SequenceStream:
    tokens, seed = int(share * job.tokens), job.settings.seed
    characters = min(LARGEST_CHUNK, max(SMALLEST_CHUNK, CHUNK_CHARACTERS_A_TOKEN * tokens))
    run = max(RUN_CHARACTERS, RUN_SEQUENCES * CHARACTERS_A_TOKEN * job.seq_len)
    tallies = iter([omitted])  # later epochs would count the same rows again

    def chunks() -> Iterator[Chunk]:
        tally = next(tallies, Omissions())
        items = corpus.spread(tally, seed, max(characters, CHARACTERS_A_TOKEN * tokens), run)
        return read_chunks(filter(None, items), partial(packer.pack, omitted=tally), characters)

    stream = SequenceStream(corpus.data, chunks, math.ceil(share * job.held_out_count), seed)
    if stream.position.corpus_windows == 0 or not len(stream.held_out):
        found = len(packer.encoder.joined(corpus.items(Omissions()), Omissions(), characters))
        raise SurgeryError(
            f"{corpus.data} has {found:,} tokens, which do not fill two sequences of {job.seq_len:,}: one "
            "to train on and one to hold out. Give more text, or lower --seq-len."
        )
    return stream


def _has_reply(item: Item) -> bool:
    if isinstance(item, Conversation):
        return any(message["role"] == "assistant" for message in item.messages)
    return isinstance(item, Pair) or item.learnt is not None
