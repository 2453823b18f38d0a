"""What each look of an evaluation reads. After the second, only the checks that are still open get more."""

import itertools
from dataclasses import replace

from surgery.data.rows import Omissions
from surgery.data.shipped import TEXT_KINDS
from surgery.evaluation.chat import ChatProbe
from surgery.evaluation.evaluator import Evaluator
from surgery.evaluation.reading import SHORTEST_READING, ReadingProbe
from surgery.evaluation.recall import DENSE, FAR_BACK, SHORTEST, SPARSE, long_text, probe_sequences
from surgery.evaluation.spans import Scored
from surgery.evaluation.texts import filler, opening, reading_text
from surgery.evaluation.verdict import READING, is_ruined, open_checks, recall_check
from surgery.results.evaluation import LONG_CONTEXT, Evaluation

FIRST_OF_DATA, MOST_READ_CONTEXTS = 4, 16
FREE_WORK = 10**10  # parameters times context. Below it, stopping at a ruined model would save no time


def first_count(evaluator: Evaluator) -> int:
    """Of short sequences, in each of the first two looks."""
    return max(FIRST_OF_DATA, len(evaluator.corpora)) if evaluator.corpora else len(TEXT_KINDS)


def recall_lengths(evaluator: Evaluator) -> set[int]:
    settings, context = evaluator.settings, evaluator.context
    default = [
        each for each in ([context] if settings.quick else [context // 4, context]) if each >= SHORTEST
    ]
    return set(settings.recall_lengths or default) if settings.recall else set()


def with_probes(
    evaluator: Evaluator, lengths: set[int], seeds: range, is_dense: bool, ends_context: bool = True
) -> Evaluator:
    """Facts at those lengths. Without any at the context, its end is still scored, if `ends_context`."""
    encoder, context = evaluator.encoder, evaluator.context
    text, full = filler(evaluator, max([context, *lengths])), []
    for seed in seeds:
        if context in lengths:
            front = FAR_BACK if is_dense and not evaluator.settings.quick else 1
            full += probe_sequences(encoder, text, context, DENSE if is_dense else SPARSE, True, seed, front)
        elif ends_context and context > evaluator.seq_len and evaluator.baseline:
            full.append(long_text(encoder, text, context, seed))
    shorter = itertools.product(sorted(lengths - {context}), seeds)
    others = [
        each
        for length, seed in shorter
        for each in probe_sequences(encoder, text, length, DENSE, False, seed)
    ]
    return replace(evaluator, full_contexts=full, other_probes=others)


def with_reading(evaluator: Evaluator, seeds: range) -> Evaluator:
    settings, context = evaluator.settings, evaluator.context
    if not (settings.recall and evaluator.baseline and context >= SHORTEST_READING):
        return evaluator
    text = reading_text(evaluator, MOST_READ_CONTEXTS * context)
    return replace(evaluator, reading=ReadingProbe(text, context, seeds, not settings.quick))


def long_replies(evaluator: Evaluator, windows: list[int]) -> list[ChatProbe]:
    settings, encoder = evaluator.settings, evaluator.encoder
    is_wanted = settings.chat and encoder.tokenizer.chat_template and not settings.quick
    return list(filter(None, [ChatProbe.long(encoder, evaluator.context, windows)])) if is_wanted else []


def next_look(
    first: Evaluator, result: Evaluation, windows: list[int], is_thorough: bool
) -> Evaluator | None:
    """None once the verdict is decided, or nothing more could decide it."""
    number, is_small = result.looks, result.model.parameters * first.context < FREE_WORK
    if is_ruined(result) and not (number == 1 and (is_thorough or is_small)):
        return None
    checks = open_checks(result)
    settings = first.settings.model_copy(
        update={"speed": False, "prompt": None, "rivals": first.settings.rivals and number == 1}
    )
    look = replace(first, settings=settings, tasks=None, chats=[], omitted=Omissions(), later=None)
    seeds = range(2 ** (number - 1), 2**number)  # each look doubles what has been read
    read = {
        tuple(row.tolist())
        for rows in opening(look, seeds.start * first_count(first)).values()
        for row in rows
    }
    texts = [
        Scored.text(name, row)
        for name, rows in opening(look, seeds.stop * first_count(first)).items()
        for row in rows
        if name in result.kl_by_kind and (number == 1 or name in checks) and tuple(row.tolist()) not in read
    ]
    lengths = {each for each in recall_lengths(first) if number == 1 or recall_check(each) in checks}
    look = replace(
        with_probes(look, lengths, seeds, True, number == 1 or LONG_CONTEXT in checks), texts=texts
    )
    if number == 1:
        return replace(with_reading(look, range(2)), chats=long_replies(first, windows))
    look = with_reading(look, seeds) if READING in checks else look
    return look if look.texts or look.full_contexts or look.other_probes or look.reading else None
