"""Turn the scores of a model and its baseline into an Evaluation's figures."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from surgery.architecture.cache_size import CacheSize
from surgery.architecture.cache_types import CACHE_TYPES, CacheType
from surgery.evaluation.chat import Replies
from surgery.evaluation.comparison import (
    greedy_agreement,
    kl_intervals,
    reading_kept,
    recall_kept,
    share_change,
    task_kept,
    worst_tokens,
)
from surgery.evaluation.recall import recall_of
from surgery.evaluation.spans import Group, Scored, Spans
from surgery.evaluation.tasks import Examples
from surgery.inference.quality import FinalStates, TokenScores, mean, perplexity
from surgery.results.evaluation import CHAT, LONG_REPLIES, Evaluation, Measurements, Recovery, Rival


@dataclass(frozen=True)
class ModelOutputs:
    """What scoring needs from a model, held on the CPU so that the model can be freed."""

    figures: dict[str, Any]  # of its Measurements
    size: CacheSize  # in the run's dtype
    served: CacheSize  # in 16 bits, as any engine sets it aside
    head_dim: int
    replies: list[Replies]
    examples: dict[str, Examples]  # by task
    sequences: list[Scored]  # with the baseline's replies
    states: FinalStates
    rounded: dict[CacheType, FinalStates]

    def bytes_at(self, context: int, cache: CacheType | None) -> int:
        return self.served.scaled(cache.share(self.head_dim) if cache else 1).at(context)


@dataclass(frozen=True)
class Baseline:
    outputs: ModelOutputs
    rivals: dict[CacheType, Spans]
    shared: list[Scored]  # the first of its sequences, which rivals read too


@dataclass(frozen=True)
class ScoredModel:
    outputs: ModelOutputs
    spans: Spans
    text_groups: set[Group]  # those of the sequences of --seq-len
    rivals: dict[CacheType, Spans]
    beside_rivals: Spans  # its own, of the look that had the rivals

    @classmethod
    def of(
        cls, outputs: ModelOutputs, spans: Spans, text_groups: set[Group], rivals: dict[CacheType, Spans]
    ) -> "ScoredModel":
        return cls(outputs, spans, text_groups, rivals, spans)

    def joined(self, later: "ScoredModel") -> "ScoredModel":
        """With a later look."""
        spans = {
            group: self.spans.get(group, []) + later.spans.get(group, [])
            for group in self.spans | later.spans
        }
        outputs = replace(self.outputs, replies=self.outputs.replies + later.outputs.replies)
        beside = self.beside_rivals if self.beside_rivals is not self.spans else later.spans
        return ScoredModel(outputs, spans, self.text_groups, self.rivals | later.rivals, beside)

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

    def rival(
        self,
        of: Literal["baseline", "model"],
        cache: CacheType,
        context: int,
        whole: int,
        model: "ScoredModel",
    ) -> Rival:
        spans, held = self.rivals[cache], self.outputs.bytes_at(context, cache)
        same = {group: model.beside_rivals[group][: len(found)] for group, found in spans.items()}
        kls, own = (
            {name: each.value for name, each in kl_intervals(found).items()} for found in (spans, same)
        )
        recall = [None, *recall_of(spans)][-1]
        return Rival(
            of, cache.bits, held, held / whole, max(kls.values()), kls, recall, cache.name, max(own.values())
        )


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
        cache_share=ours.outputs.bytes_at(result.context, CACHE_TYPES.get(result.cache_dtype or "")) / whole,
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
            *(theirs.rival("baseline", cache, result.context, whole, ours) for cache in theirs.rivals),
            *(ours.rival("model", cache, result.context, whole, ours) for cache in ours.rivals),
        ],
        reading=reading_kept(ours.spans, theirs.spans),
        task_recovery={
            task: _task(ours.outputs.examples[task], each)
            for task, each in theirs.outputs.examples.items()
            if each.scores
        },
        kl_p99=worst_tokens(ours.spans),
        greedy_agreement=greedy_agreement(ours.spans),
    )


def _task(ours: Examples, theirs: Examples) -> Recovery:
    """By the metric on which the baseline does best."""
    metric = max(theirs.scores, key=lambda name: sum(theirs.scores[name]))
    mine, others = (torch.tensor(each.scores[metric]) for each in (ours, theirs))
    return task_kept(metric, mine, others, ours.outputs == theirs.outputs)
