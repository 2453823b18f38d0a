"""Choose the text to train on: the user's, or what the teacher writes."""

import math
import time
from contextlib import suppress
from functools import partial
from itertools import islice

from safetensors import SafetensorError
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from surgery.checkpoint.loading import load_tokenizer, same_vocabulary
from surgery.checkpoint.shards import load_tensors
from surgery.checkpoint.writer import save_tensors
from surgery.common.runtime import Runtime
from surgery.data.corpus import Corpus, digest, with_bos
from surgery.data.packing import Packer
from surgery.data.pairs import PairPacker
from surgery.data.sequences import Sequences
from surgery.errors import SurgeryError
from surgery.inference.generated_text import generate_sequences
from surgery.settings.convert import ConvertSettings
from surgery.training.distributed import Distributed
from surgery.training.plan import TrainingPlan
from surgery.training.state import STATE
from surgery.training.stream import Chunk, SequenceStream, read_chunks

# Sequences are shuffled within a chunk. Between these limits, one holds several times what the run needs.
SMALLEST_CHUNK, LARGEST_CHUNK = 2**21, 2**24
CHUNK_CHARACTERS_A_TOKEN = 32
MOST_WRITTEN_TOKENS = 2**23
WRITTEN = "text.safetensors"
# Measuring often must cost little beside training.
HELD_OUT_SHARE_OF_BUDGET, MOST_HELD_OUT_TOKENS = 1 / 64, 2**15
ROWS_SEARCHED_FOR_CONVERSATIONS = 10_000


def shared_tokenizer(plan: TrainingPlan) -> PreTrainedTokenizerBase:
    if plan.teacher and not same_vocabulary(plan.model, plan.teacher):
        raise SurgeryError(
            f"{plan.model.name} and the teacher {plan.teacher.name} have different vocabularies, so their "
            "predictions cannot be compared. Use the model that it was converted from as --teacher."
        )
    return load_tokenizer(plan.model)


def held_out_sequences(plan: TrainingPlan) -> int:
    return max(2, math.ceil(min(MOST_HELD_OUT_TOKENS, HELD_OUT_SHARE_OF_BUDGET * plan.tokens) / plan.seq_len))


def open_text(plan: TrainingPlan, distributed: Distributed, deadline: float) -> SequenceStream:
    tokenizer = shared_tokenizer(plan)
    if plan.settings.data is not None:
        return open_corpus(plan, tokenizer)
    tokens = with_bos(
        distributed.from_main(partial(_written_text, plan, tokenizer, distributed.runtime, deadline)),
        tokenizer,
    )
    chunk = Chunk(digest(tokens)[:16], partial(Sequences.of_text, tokens), last=True)
    return SequenceStream(
        "text that the teacher wrote", lambda: iter([chunk]), held_out_sequences(plan), plan.settings.seed
    )


def _written_text(
    plan: TrainingPlan, tokenizer: PreTrainedTokenizerBase, runtime: Runtime, deadline: float
) -> Tensor:
    """Kept with the run's saves, since another device or another deadline would write other text."""
    assert plan.teacher is not None
    folder = plan.output.unfinished
    if plan.resume and (folder / STATE).is_file() and (folder / WRITTEN).is_file():
        with suppress(SafetensorError):
            return load_tensors(folder / WRITTEN)["windows"]
    halfway = (time.perf_counter() + deadline) / 2
    sequences = generate_sequences(plan.teacher, tokenizer, generation_settings(plan), runtime, halfway)
    folder.mkdir(exist_ok=True)
    save_tensors({"windows": sequences}, folder / WRITTEN)
    return sequences


def generation_settings(plan: TrainingPlan) -> ConvertSettings:
    """With a seed of its own: a fit has already learnt what the same seed writes."""
    tokens = min(plan.tokens, MOST_WRITTEN_TOKENS) + held_out_sequences(plan) * plan.seq_len
    return ConvertSettings.build(
        {"tokens": tokens, "seq_len": plan.seq_len, "seed": plan.settings.seed ^ 2**31}
    )


def open_corpus(plan: TrainingPlan, tokenizer: PreTrainedTokenizerBase) -> SequenceStream:
    settings = plan.settings
    corpus = Corpus.of(settings, plan.model.architecture)
    rows = islice(corpus.pieces(tokenizer), ROWS_SEARCHED_FOR_CONVERSATIONS)
    if settings.assistant_only and not any(
        message["role"] == "assistant" for piece in rows for message in piece.messages or []
    ):
        raise SurgeryError(
            f"--assistant-only needs rows of `messages` in which an assistant speaks, and {corpus.name} "
            "starts with none. Leave the flag out, or give conversations."
        )
    characters = min(LARGEST_CHUNK, max(SMALLEST_CHUNK, CHUNK_CHARACTERS_A_TOKEN * plan.tokens))
    packer: Packer | PairPacker = Packer(tokenizer, plan.seq_len, settings.assistant_only)
    if corpus.target_field:
        packer = PairPacker(tokenizer, plan.seq_len, plan.model.architecture)
    chunks = partial(read_chunks, corpus, packer, characters)
    stream = SequenceStream(corpus.name, chunks, held_out_sequences(plan), settings.seed)
    if stream.position.corpus_windows == 0 or not len(stream.held_out):
        raise SurgeryError(
            f"{corpus.name} has {len(corpus.tokens(tokenizer, characters)):,} tokens, which do not fill two "
            f"sequences of {plan.seq_len:,}: one to train on and one to hold out. "
            "Give more text, or lower --seq-len."
        )
    return stream
