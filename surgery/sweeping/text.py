"""A sweep's texts: those to fit on, each made once, and one to score that no point has learnt from."""

from pathlib import Path

import torch
from torch import Tensor

from surgery.calibration.batches import CalibrationText
from surgery.calibration.text import POOL_FACTOR, choose_text
from surgery.common.progress import say
from surgery.common.runtime import Runtime
from surgery.data.corpus import Corpus, cut_sequences
from surgery.data.lengths import text_shape
from surgery.errors import SurgeryError
from surgery.evaluation.evaluator import Evaluator
from surgery.evaluation.preparation import prepare_evaluator
from surgery.settings.convert import ConvertSettings
from surgery.sweeping.plan import SweepPlan


class Texts:
    def __init__(self, plan: SweepPlan) -> None:
        self._plan = plan
        self._made: dict[tuple[object, ...], CalibrationText] = {}
        self._readers = [each.settings for each in plan.candidates if each.settings.data]

    def to_fit_on(self, settings: ConvertSettings) -> CalibrationText | None:
        if not settings.calibrates:
            return None
        key = settings.data, settings.text_field, settings.tokens, settings.seq_len, settings.seed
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

    def _unseen(self, evaluator: Evaluator, wanted: int, spare: bool = False) -> Tensor:
        """The first sequences that share no token with one that was fitted on. `spare` ones are the last."""
        texts = [text for settings in self._readers if (text := self.to_fit_on(settings))]
        model = self._plan.source.architecture
        shapes = (text_shape(model, settings) for settings in self._readers)
        pool = max((POOL_FACTOR * count * length for count, length in shapes), default=0)
        corpus = Corpus(evaluator.corpus.data, evaluator.corpus.text_field) if spare else evaluator.corpus
        tokens = corpus.tokens(evaluator.tokenizer, pool + wanted + evaluator.seq_len)
        sequences = cut_sequences(tokens, evaluator.seq_len)
        free = sequences[~cut_sequences(_seen(tokens, texts), evaluator.seq_len).any(dim=1)]
        count = wanted // evaluator.seq_len
        if len(free) < min(len(sequences), evaluator.settings.windows or 1):
            raise SurgeryError(
                f"After the fits, only {len(free)} sequences are left in {corpus.name}. "
                "Give other text as --eval-data, or lower --tokens."
            )
        return (free[-count:] if spare else free[:count]).flatten() if len(sequences) else tokens


def _seen(tokens: Tensor, texts: list[CalibrationText]) -> Tensor:
    """Which of `tokens` lie in a sequence of `texts`, which may have been shifted to start with BOS."""
    seen = torch.zeros(len(tokens), dtype=torch.bool)
    for text in texts:
        drawn = [*text.sequences("fit").tolist(), *text.sequences("held_out").tolist()]
        known = {tuple(part) for sequence in drawn for part in (sequence[:-1], sequence[1:])}
        for place, sequence in enumerate(cut_sequences(tokens, text.seq_len).tolist()):
            if tuple(sequence[:-1]) in known:
                seen[place * text.seq_len : (place + 1) * text.seq_len] = True
    return seen


def _overlap(trained: str, scored: str) -> bool:
    """One holds the other, or both name the same Hub data set in the same way."""
    first, second = (Path(each).expanduser().resolve() for each in (trained, scored))
    return first.is_relative_to(second) or second.is_relative_to(first)
