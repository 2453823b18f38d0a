"""A sweep's texts: those to fit on, each made once, and one to score that no point has learnt from."""

from collections import Counter
from dataclasses import replace
from itertools import product
from pathlib import Path

import torch
from torch import Tensor

from surgery.calibration.batches import CalibrationText
from surgery.calibration.text import POOL_FACTOR, choose_text
from surgery.common.progress import say
from surgery.common.runtime import Runtime
from surgery.data.corpus import name_of
from surgery.data.sequences import interleaved_order
from surgery.errors import SurgeryError
from surgery.evaluation.evaluator import Evaluator
from surgery.evaluation.preparation import opening, prepare_evaluator
from surgery.settings.convert import ConvertSettings
from surgery.settings.fields import weighted_sources
from surgery.sweeping.plan import SweepPlan

PASSAGE_TOKENS, MOST_REPEATS = 16, 2
SPARE_SEED = 2**32  # no fit's, so that a large text is sampled at other places


class Texts:
    def __init__(self, plan: SweepPlan) -> None:
        self._plan = plan
        self._made: dict[tuple[object, ...], CalibrationText] = {}
        self._readers = [each.settings for each in plan.candidates if each.settings.data]

    def to_fit_on(self, settings: ConvertSettings) -> CalibrationText | None:
        if not settings.calibrates:
            return None
        key = str(settings.data), settings.text_field, settings.tokens, settings.seq_len, settings.seed
        if key not in self._made:
            runtime = Runtime.choose(settings.device, settings.dtype)
            self._made[key] = choose_text(self._plan.source, settings, runtime)
        return self._made[key]

    def evaluator(self) -> Evaluator:
        """On --eval-data, or else on what the fits leave of --data, or else on the Python manual."""
        plan, settings = self._plan, self._plan.scoring
        trained_on = plan.training.data if plan.training else None
        if trained_on and settings.data and _overlap(trained_on, settings.data):
            raise SurgeryError(f"Every point would train on {settings.data}. Give other text as --eval-data.")
        if settings.data is None and self._readers and not trained_on:
            first = self._readers[0]
            spare = settings.override(data=first.data, text_field=first.text_field)
            return prepare_evaluator(
                plan.source,
                spare,
                True,
                lambda evaluator, wanted: self._unseen(evaluator, wanted, spare=True),
            )
        if settings.data is None and trained_on:
            say("Scoring on the Python manual, since training may read all of --data. See --eval-data.")
        return prepare_evaluator(plan.source, settings, True, self._unseen)

    def _unseen(self, evaluator: Evaluator, count: int, spare: bool = False) -> Tensor:
        """The first sequences, or with `spare` the last, that share no passage with a fit's text."""
        texts = [text for settings in self._readers if (text := self.to_fit_on(settings))]
        length, encoder = evaluator.seq_len, evaluator.encoder
        more = sum(text.tokens for text in texts) // length
        if spare:
            corpora = [replace(corpus, default_split="train") for corpus in evaluator.corpora]
            samples = (
                c.sample(encoder, evaluator.omitted, SPARE_SEED, POOL_FACTOR * (more + count), length)
                for c in corpora
            )
            found = [encoder.cut(tokens, length) for tokens in samples]
            sequences = torch.cat(found)[interleaved_order(map(len, found))]
        else:
            sequences = opening(evaluator, count)
            if any(_seen(sequences, texts)):
                sequences = opening(evaluator, count + POOL_FACTOR * more)
        free = sequences[~torch.tensor(_seen(sequences, texts), dtype=torch.bool)]
        if len(free) < min(len(sequences), evaluator.settings.windows or 1):
            raise SurgeryError(
                f"After the fits, only {len(free)} sequences are left in {name_of(evaluator.corpora)}. "
                "Give other text as --eval-data, or lower --tokens."
            )
        return free[-count:] if spare else free[:count]


def _seen(sequences: Tensor, texts: list[CalibrationText]) -> list[bool]:
    """Which share a passage with `texts`. One that many of a text's sequences have is only boilerplate."""
    length = min([PASSAGE_TOKENS, sequences.shape[1] // 2, *(text.seq_len // 2 for text in texts)])

    def passages(sequence: Tensor) -> set[int]:
        return {hash(tuple(passage)) for passage in sequence.unfold(0, length, 1).tolist()}

    known: set[int] = set()
    for text in texts:
        drawn = torch.cat([text.sequences("fit"), text.sequences("held_out")])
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
