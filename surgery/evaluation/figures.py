"""Turn the scores of a model and its baseline into an Evaluation's figures."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from surgery.architecture.cache_size import CacheSize
from surgery.evaluation.chat import Replies
from surgery.evaluation.comparison import kl_intervals, recall_kept, share_change
from surgery.evaluation.recall import recall_of
from surgery.evaluation.spans import Group, Scored, Spans
from surgery.inference.quality import FinalStates, TokenScores, mean, perplexity
from surgery.results.evaluation import CHAT, LONG_REPLIES, Evaluation, Measurements, Rival


@dataclass(frozen=True)
class ModelOutputs:
    """What scoring needs from a model, held on the CPU so that the model can be freed."""

    figures: dict[str, Any]  # of its Measurements
    size: CacheSize  # in the run's dtype
    served: CacheSize  # in 16 bits
    replies: list[Replies]
    sequences: list[Scored]  # with the baseline's replies
    states: FinalStates
    rounded: dict[int, FinalStates]  # by the cache's bits


@dataclass(frozen=True)
class Baseline:
    outputs: ModelOutputs
    rivals: dict[int, Spans]  # by the cache's bits


@dataclass(frozen=True)
class ScoredModel:
    outputs: ModelOutputs
    spans: Spans
    text_groups: set[Group]  # those of the sequences of --seq-len
    rivals: dict[int, Spans]

    @property
    def on_text(self) -> list[TokenScores]:
        return [each for group, found in self.spans.items() if group in self.text_groups for each in found]

    def measurements(self) -> Measurements:
        replies = {each.probe.name: each.summary() for each in self.outputs.replies}
        return Measurements(
            perplexity=perplexity(mean(TokenScores.join(self.on_text).loss)),
            recall=recall_of(self.spans) or None,
            chat=replies.get(CHAT),
            long_replies=replies.get(LONG_REPLIES),
            **self.outputs.figures,
        )

    def rival(self, of: Literal["baseline", "model"], bits: int, context: int, whole: int) -> Rival:
        kls = {name: each.value for name, each in kl_intervals(self.rivals[bits]).items()}
        held, recall = self.outputs.served.rounded(bits).at(context), recall_of(self.rivals[bits])
        return Rival(of, bits, held, held / whole, max(kls.values()), kls, recall[-1] if recall else None)


def beside(result: Evaluation, ours: ScoredModel, theirs: ScoredModel) -> Evaluation:
    """`result` with all that a baseline adds, but for the verdict."""
    assert result.context is not None
    on_text, intervals = TokenScores.join(ours.on_text), kl_intervals(ours.spans)
    whole = theirs.outputs.served.at(result.context)
    replies = zip(ours.outputs.replies, theirs.outputs.replies, strict=True)
    return replace(
        result,
        baseline=theirs.measurements(),
        kl=mean(on_text.kl),
        worst_window_kl=max(mean(each.kl) for each in ours.on_text),
        top1_agreement=mean(on_text.agrees),
        break_even_tokens=ours.outputs.size.break_even(theirs.outputs.size),
        cache_share=ours.outputs.served.at(result.context) / whole,
        kl_by_kind={name: each.value for name, each in intervals.items()},
        kl_intervals=intervals,
        recall_kept=[
            recall_kept(ours.spans, theirs.spans, each.length) for each in result.model.recall or []
        ],
        reply_changes={
            mine.probe.name: {
                key: share_change(found, other.outcomes[key]) for key, found in mine.outcomes.items()
            }
            for mine, other in replies
        },
        rivals=[
            *(theirs.rival("baseline", bits, result.context, whole) for bits in theirs.rivals),
            *(ours.rival("model", bits, result.context, whole) for bits in ours.rivals),
        ],
    )
