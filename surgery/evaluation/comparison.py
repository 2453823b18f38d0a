"""Compare a model's scores with its baseline's, with paired error bars."""

import math

import torch
from torch import Tensor

from surgery.evaluation.recall import Answers
from surgery.evaluation.spans import Spans
from surgery.inference.quality import TokenScores, mean
from surgery.results.evaluation import CHAT, LONG_REPLIES, Interval, RecallKept, Recovery

# Pocock's (1977) boundary for seven looks that each double the text, found by simulation. Wherever measuring
# stops, the chance that an end of an interval was ever on the wrong side of the truth is 5%.
MOST_LOOKS, NORMAL_QUANTILE = 7, 2.33
ONE_LOOK_QUANTILE = 1.96  # for replies and tasks, which are measured once
GREEDY_RUN = 32
# Neighbouring tokens err together, so they count in blocks.
BLOCK_TOKENS, FEWEST_BLOCKS = 64, 8
# A probe says nothing if the baseline gets less than this share of it right.
LEAST_BASELINE_RECALL = 1 / 8
LEAST_BASELINE_READING = 1 / 50  # as a mean probability


def _margin(residuals: Tensor) -> float:
    """Of their mean, by Student's t, in the expansion of Abramowitz and Stegun (26.7.5)."""
    if (freedom := len(residuals) - 1) < 1:
        return 0
    z = NORMAL_QUANTILE
    quantile = z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)
    return float(quantile * residuals.double().std().item() / len(residuals) ** 0.5)


def ratio(numerators: Tensor, denominators: Tensor) -> Interval:
    """Of the sums of pairs. Losses are skewed, so the interval is even in the logarithm."""
    if (value := max(0.0, mean(numerators) / mean(denominators))) == 0:
        return Interval(0.0, 0.0, 0.0)
    spread = math.exp(min(20, _margin(numerators - value * denominators) / mean(numerators)))
    return Interval(value, value / spread, value * spread)


def change(ours: Tensor, theirs: Tensor) -> Interval:
    value, margin = mean(ours - theirs), _margin(ours - theirs)
    return Interval(value, value - margin, value + margin)


def share_change(ours: Tensor, theirs: Tensor) -> Interval:
    """Of paired outcomes that are 1 or 0, with half a pair of each sort added (Agresti and Min, 2005).

    On a few replies the usual interval is too sure: it takes three that differ the same way as proof.
    """
    more, fewer = (float(each.sum()) + 0.5 for each in (ours > theirs, ours < theirs))
    count, gain = len(ours) + 2, more - fewer
    margin = ONE_LOOK_QUANTILE * (more + fewer - gain**2 / count) ** 0.5
    low, high = (max(-1.0, min(1.0, each / count)) for each in (gain - margin, gain + margin))
    return Interval(gain / len(ours), low, high)


def kl_intervals(spans: Spans) -> dict[str, Interval]:
    found = {}
    for group, parts in spans.items():
        if group.role == "text":
            kl = TokenScores.join(parts).kl
            blocks = kl.split(max(1, min(BLOCK_TOKENS, len(kl) // FEWEST_BLOCKS)))
            found[group.name] = ratio(
                torch.stack([b.sum() for b in blocks]), torch.tensor(list(map(len, blocks)))
            )
    return found


def recall_kept(spans: Spans, baseline: Spans, length: int) -> RecallKept:
    ours, theirs = Answers.of(spans, length), Answers.of(baseline, length)
    summary = theirs.summary(length)
    shares = {"facts": summary.passkey, **summary.by_task, "copying": summary.copy}
    failed = [name for name, share in shares.items() if share is not None and share < LEAST_BASELINE_RECALL]
    gain = change(ours.log_probability, theirs.log_probability) if ours.tasks else None
    if ours.tasks and "facts" not in failed:
        return RecallKept(
            length, "facts", ratio(ours.log_probability.exp(), theirs.log_probability.exp()), gain, failed
        )
    return RecallKept(
        length, "copying", None if "copying" in failed else ratio(ours.copied, theirs.copied), gain, failed
    )


def reading_kept(spans: Spans, baseline: Spans) -> Recovery | None:
    """By the answers' probabilities, so that a question counts as far as the baseline can answer it."""
    both = [
        [each for group, found in own.items() if group.role == "reading" for each in found]
        for own in (spans, baseline)
    ]
    if not both[0]:
        return None
    ours, theirs = (torch.stack([-each.loss.sum() for each in answers]).double() for answers in both)
    mine, others = (torch.stack([each.right.all() for each in answers]) for answers in both)
    share = ratio(ours.exp(), theirs.exp()) if mean(theirs.exp()) >= LEAST_BASELINE_READING else None
    return Recovery(
        "probability",
        len(ours),
        share,
        int((others > mine).sum()),
        int((mine > others).sum()),
        change(ours, theirs),
    )


def task_kept(metric: str, ours: Tensor, theirs: Tensor, are_identical: bool) -> Recovery:
    """From each example's score. Unless every output is the baseline's, a few that agree prove little."""
    share, whole = None, mean(theirs)
    if whole > 0:
        share = ratio(ours, theirs)
        if not are_identical and set(torch.cat([ours, theirs]).tolist()) <= {0, 1}:
            gain = share_change(ours, theirs)
            share = Interval(
                share.value,
                min(share.value, max(0, 1 + gain.low / whole)),
                max(share.value, 1 + gain.high / whole),
            )
    return Recovery(metric, len(ours), share, int((ours < theirs).sum()), int((ours > theirs).sum()))


def worst_tokens(spans: Spans) -> float:
    """KL's 99th percentile."""
    kl = torch.cat([each.kl for group, found in spans.items() if group.role == "text" for each in found])
    return max(0.0, kl.kthvalue(math.ceil(0.99 * len(kl))).values.item())


def greedy_agreement(spans: Spans) -> float | None:
    """On the baseline's own replies, a run that agrees is what greedy decoding would write from its start."""
    texts = {group.name: found for group, found in spans.items() if group.role == "text"}
    replies = [each for name in (CHAT, LONG_REPLIES) for each in texts.get(name, [])]
    parts = replies or [each for found in texts.values() for each in found]
    runs = [run.all() for each in parts for run in each.agrees.split(GREEDY_RUN) if len(run) == GREEDY_RUN]
    return mean(torch.stack(runs)) if runs else None
