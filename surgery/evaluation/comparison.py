"""Compare a model's scores with its baseline's, with paired error bars."""

import torch
from torch import Tensor

from surgery.evaluation.recall import Answers
from surgery.evaluation.spans import Spans
from surgery.inference.quality import TokenScores
from surgery.results.evaluation import Interval, RecallKept

RESAMPLES, NORMAL_QUANTILE = 2000, 1.96
# Neighbouring tokens err together, so they are resampled in blocks.
BLOCK_TOKENS, FEWEST_BLOCKS = 64, 8
# A probe says nothing if the baseline gets less than this share of it right.
LEAST_BASELINE_RECALL = 1 / 8


def ratio(numerators: Tensor, denominators: Tensor) -> Interval:
    """Of their sums. Each pair is drawn or left together."""
    drawn = torch.randint(
        len(numerators), (RESAMPLES, len(numerators)), generator=torch.Generator().manual_seed(0)
    )
    above, below = numerators.double(), denominators.double()
    ratios = above[drawn].sum(dim=1) / below[drawn].sum(dim=1)
    low, high = ratios[ratios.isfinite()].quantile(ratios.new_tensor([0.025, 0.975])).tolist()
    return Interval(*(each + 0.0 for each in ((above.sum() / below.sum()).item(), low, high)))


def change(ours: Tensor, theirs: Tensor) -> Interval:
    return ratio(ours - theirs, torch.ones(len(ours)))


def share_change(ours: Tensor, theirs: Tensor) -> Interval:
    """Of paired outcomes that are 1 or 0, with half a pair of each sort added (Agresti and Min, 2005).

    On a few replies a bootstrap is too sure: it takes three that differ the same way as proof.
    """
    more, fewer = (float(each.sum()) + 0.5 for each in (ours > theirs, ours < theirs))
    count, gain = len(ours) + 2, more - fewer
    margin = NORMAL_QUANTILE * (more + fewer - gain**2 / count) ** 0.5
    low, high = (max(-1.0, min(1.0, each / count)) for each in (gain - margin, gain + margin))
    return Interval(gain / len(ours), low, high)


def kl_intervals(spans: Spans) -> dict[str, Interval]:
    found = {}
    for group, parts in spans.items():
        if group.role == "text":
            kl = TokenScores.join(parts).kl
            # No more than RESAMPLES blocks, so that a large text needs little memory.
            blocks = kl.split(max(1, min(BLOCK_TOKENS, len(kl) // FEWEST_BLOCKS), len(kl) // RESAMPLES))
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
        return RecallKept(length, "facts", ratio(ours.whole, theirs.whole), gain, failed)
    return RecallKept(
        length, "copying", None if "copying" in failed else ratio(ours.copied, theirs.copied), gain, failed
    )
