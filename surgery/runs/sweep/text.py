"""A sweep's texts: those to fit on, each made once, and one to score that no point has learnt from."""

from collections import Counter
from dataclasses import replace
from itertools import product
from pathlib import Path

import torch
from torch import Tensor

from surgery.checkpoint.unfinished import TEXT_FORMAT
from surgery.common.progress import say
from surgery.common.runtime import Runtime
from surgery.data.corpus import manual_tokens, name_of
from surgery.data.sampling import apportion
from surgery.errors import SurgeryError
from surgery.evaluation.evaluator import Evaluator
from surgery.evaluation.preparation import SEQUENCES_OF_DATA, prepare_evaluator
from surgery.evaluation.subject import Subject
from surgery.evaluation.texts import kind_names, opening
from surgery.runs.sweep.plan import SweepPlan
from surgery.settings.convert import ConvertSettings
from surgery.settings.fields import weighted_sources
from surgery.text.batches import CalibrationText
from surgery.text.fitting import POOL_FACTOR, choose_text, text_plan

PASSAGE_TOKENS, MOST_REPEATS = 16, 2
SPARE_SEED = 2**32  # no fit's, so that a large text is sampled at other places


class Texts:
    def __init__(self, plan: SweepPlan) -> None:
        self._plan = plan
        self._made: dict[tuple[object, ...], CalibrationText] = {}
        self._readers = [each.settings for each in plan.candidates if each.settings.data]

    def to_fit_on(self, settings: ConvertSettings, text_format: int = TEXT_FORMAT) -> CalibrationText | None:
        if not settings.calibrates:
            return None
        source, runtime = self._plan.source, Runtime.choose(settings.device, settings.dtype)
        key = (
            str(settings.data),
            settings.text_field,
            settings.tokens,
            settings.seq_len,
            settings.seed,
            text_format,
        )
        if (whole := (*key, text_plan(source, settings, runtime))) not in self._made:
            self._made[whole] = choose_text(source, settings, runtime, text_format)
        return self._made[whole]

    def evaluator(self) -> Evaluator:
        """On --eval-data, or else on what the fits leave of --data, or else on the built-in texts."""
        plan, settings = self._plan, self._plan.scoring
        trained_on = plan.training.data if plan.training else None
        if trained_on and settings.data and _overlap(trained_on, settings.data):
            raise SurgeryError(f"Every point would train on {settings.data}. Give other text as --eval-data.")
        if settings.data is None and self._readers and not trained_on:
            first = self._readers[0]
            spare = settings.override(data=first.data, text_field=first.text_field)
            return prepare_evaluator(
                Subject(plan.source),
                spare,
                True,
                lambda evaluator, wanted: self._unseen(evaluator, wanted, spare=True),
            )
        if settings.data is None and trained_on:
            say("Scoring on the built-in texts, since training may read all of --data. See --eval-data.")
        return prepare_evaluator(Subject(plan.source), settings, True, self._unseen)

    def scored_by_first_release(self, evaluator: Evaluator) -> Tensor:
        """With no data, that was the manual that ships in Python."""
        if evaluator.corpora:
            return torch.cat(evaluator.sequences)
        length, count = evaluator.seq_len, evaluator.settings.windows or SEQUENCES_OF_DATA
        return evaluator.encoder.cut(manual_tokens(evaluator.encoder, count * length), length)[:count]

    def _unseen(self, evaluator: Evaluator, count: int, spare: bool = False) -> dict[str, Tensor]:
        """The first sequences, or with `spare` the last, that share no passage with a fit's text."""
        texts = [text for settings in self._readers if (text := self.to_fit_on(settings))]
        length, encoder, corpora = evaluator.seq_len, evaluator.encoder, evaluator.corpora
        more = POOL_FACTOR * (sum(text.tokens for text in texts) // length)
        if spare:
            wanted = more + POOL_FACTOR * count
            samples = (
                replace(c, default_split="train").sample(
                    encoder, evaluator.omitted, SPARE_SEED, wanted, length
                )
                for c in corpora
            )
            pools = {
                name: encoder.cut(tokens, length)
                for name, tokens in zip(kind_names(corpora), samples, strict=True)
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
        if (left := sum(map(len, free.values()))) < min(
            sum(map(len, pools.values())), evaluator.settings.windows or 1
        ):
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
