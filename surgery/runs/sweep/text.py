"""Choose text to score a sweep on that no point has learnt from."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

import torch
from torch import Tensor

from surgery.common.progress import say
from surgery.common.runtime import Runtime
from surgery.data.corpus import name_of
from surgery.data.sampling import apportion
from surgery.errors import SurgeryError
from surgery.evaluation.evaluator import Evaluator
from surgery.evaluation.preparation import prepare_evaluator
from surgery.evaluation.subject import Subject
from surgery.evaluation.texts import kind_names, opening
from surgery.runs.sweep.plan import SweepJob
from surgery.settings.fields import weighted_sources
from surgery.text.batches import CalibrationText
from surgery.text.fitting import POOL_FACTOR, FitText

PASSAGE_TOKENS, MOST_REPEATS = 16, 2
SPARE_SEED = 2**32  # no fit's, so that a large text is sampled at other places


def unseen_evaluator(job: SweepJob) -> Evaluator:
    """On --eval-data, or else on what the fits leave of --data, or else on the built-in texts."""
    settings, trained_on = job.scoring, job.training.data if job.training else None
    if trained_on and settings.data and _overlap(trained_on, settings.data):
        raise SurgeryError(f"Every point would train on {settings.data}. Give other text as --eval-data.")
    readers = [each.settings for each in job.candidates if each.settings.data]
    spare = bool(settings.data is None and readers and not trained_on)
    if spare:
        settings = settings.override(data=readers[0].data, text_field=readers[0].text_field)
    elif settings.data is None and trained_on:
        say("Scoring on the built-in texts, since training may read all of --data. See --eval-data.")
    fits = [FitText(job.source, each, Runtime.choose(each.device, each.dtype)) for each in readers]
    texts = {
        (str(r.data), r.text_field, r.tokens, r.seq_len, r.only_summarises, f.spec, f.default_spec): f
        for r, f in zip(readers, fits, strict=True)
    }
    return prepare_evaluator(Subject(job.source), settings, True, partial(_unseen, texts.values(), spare))


def _unseen(fits: Iterable[FitText], spare: bool, evaluator: Evaluator, count: int) -> dict[str, Tensor]:
    """The first sequences, or with `spare` the last, that share no passage with a fit's text."""
    length, encoder, corpora = evaluator.seq_len, evaluator.encoder, evaluator.corpora
    texts = [each.whole for each in fits]
    more = POOL_FACTOR * (sum(text.tokens for text in texts) // length)
    if spare:
        wanted = more + POOL_FACTOR * count
        trained = (replace(each, default_split="train") for each in corpora)
        samples = (each.sample(encoder, evaluator.omitted, SPARE_SEED, wanted, length) for each in trained)
        pools = {
            name: encoder.cut(each, length) for name, each in zip(kind_names(corpora), samples, strict=True)
        }
    else:
        pools = opening(evaluator, count)
        if not any(_seen(torch.cat(list(pools.values())), texts)):
            return pools
        pools = opening(evaluator, count + more)

    free, shares = {}, apportion(count, [corpus.weight for corpus in corpora] or [1.0] * len(pools))
    for (name, pool), share in zip(pools.items(), shares, strict=True):
        unseen = pool[~torch.tensor(_seen(pool, texts), dtype=torch.bool)]
        free[name] = unseen[max(0, len(unseen) - share) :] if spare else unseen[:share]
    left, found = (sum(map(len, each.values())) for each in (free, pools))
    if left < min(found, evaluator.settings.windows or 1):
        raise SurgeryError(
            f"After the fits, only {left} sequences are left in {name_of(corpora)}. "
            "Give other text as --eval-data, or lower --tokens."
        )
    return free


def _seen(sequences: Tensor, texts: list[CalibrationText]) -> list[bool]:
    """Which share a passage with `texts`. One that many of a text's sequences have is only boilerplate."""
    length = min([PASSAGE_TOKENS, sequences.shape[1] // 2, *(text.seq_len // 2 for text in texts)])

    def passages(sequence: Tensor) -> set[int]:
        return {hash(tuple(passage)) for passage in sequence.unfold(0, length, 1).tolist()}

    known: set[int] = set()
    for text in texts:
        drawn = text.sequences("fit") + text.sequences("held_out")
        counts = Counter(passage for sequence in drawn for passage in passages(sequence))
        known |= {passage for passage, count in counts.items() if count <= MOST_REPEATS}
    return [bool(known and known & passages(sequence)) for sequence in sequences]


def _overlap(trained: str | list[str], scored: str | list[str]) -> bool:
    """One holds the other, or both name the same Hub data set in the same way."""
    paths = (
        [Path(data).expanduser().resolve() for data, _ in weighted_sources(each)]
        for each in (trained, scored)
    )
    return any(a.is_relative_to(b) or b.is_relative_to(a) for a, b in product(*paths))
