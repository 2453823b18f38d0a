"""Decide from an evaluation's figures whether to ship, and say why. No torch.

A limit that the user gave fails as soon as the figure misses it. A default one fails only when the whole
error bar does. In between, the verdict is borderline.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from surgery.results.evaluation import (
    BORDERLINE,
    CHAT,
    DO_NOT_SHIP,
    LONG_CONTEXT,
    SHIP,
    Decision,
    Evaluation,
    Interval,
    Verdict,
)
from surgery.settings.measuring import DEFAULT_MAX_KL, DEFAULT_MIN_RECALL, Limits

Finding = tuple[Decision, str]
GRAVITY = DO_NOT_SHIP, BORDERLINE, SHIP
REPLY_TOLERANCE = 0.15  # of the replies: how many more may loop, or fewer end


def judged(result: Evaluation, limits: Limits) -> Evaluation:
    """With its verdict, if it had a baseline."""
    if result.kl is None:
        return result
    worst_kl = max(each.value for each in result.kl_intervals.values())
    result = replace(result, max_kl=limits.max_kl, min_recall=limits.min_recall, worst_kl=worst_kl)
    findings = [*_recall(result), *_kl(result), *_replies(result), *_rivals(result)]
    if not result.recall_kept and not result.model.cache_bytes_per_source_token:
        findings.append((SHIP, "The probes of facts and copying were not run."))
    findings.sort(key=lambda finding: GRAVITY.index(finding[0]))
    return replace(result, verdict=Verdict(findings[0][0], [reason for _, reason in findings]))


def _within(figure: Interval, most: float, given: bool) -> Decision:
    if (figure.value if given else figure.low) > most:
        return DO_NOT_SHIP
    return BORDERLINE if figure.high > most else SHIP


def _kl(result: Evaluation) -> Iterator[Finding]:
    limit = DEFAULT_MAX_KL if result.max_kl is None else result.max_kl
    by_decision = defaultdict(list)
    for name, kl in sorted(result.kl_intervals.items(), key=lambda pair: -pair[1].value):
        long = f"at the end of a long context of {result.context or 0:,} tokens"
        where = {LONG_CONTEXT: long, CHAT: "on chat replies"}.get(name, f"on {name}")
        by_decision[_within(kl, limit, result.max_kl is not None)].append(f"{max(kl.value, 0):.3f} {where}")
    if figures := by_decision[DO_NOT_SHIP]:
        yield DO_NOT_SHIP, f"KL is over the limit of {limit:g}: {', '.join(figures)}."
    if figures := by_decision[BORDERLINE]:
        yield BORDERLINE, f"KL is within its error bars of the limit of {limit:g}: {', '.join(figures)}."
    if not by_decision[DO_NOT_SHIP] + by_decision[BORDERLINE]:
        worst = by_decision[SHIP][0]
        yield SHIP, f"KL is under the limit of {limit:g} on every kind of text, and at most {worst}."


def _recall(result: Evaluation) -> Iterator[Finding]:
    given = result.min_recall is not None
    limit = DEFAULT_MIN_RECALL if result.min_recall is None else result.min_recall
    for kept in result.recall_kept:
        length = f"{kept.length:,} tokens"
        where = f"over the long context of {length}" if kept.length == result.context else f"at {length}"
        if (share := kept.share) is None:
            reason = f"The probes {where} say nothing, since the baseline fails them too."
            yield BORDERLINE if given else SHIP, reason
            continue
        decision = _within(Interval(-share.value, -share.high, -share.low), -limit, given)
        side = {DO_NOT_SHIP: "under", BORDERLINE: "within its error bars of", SHIP: "over"}[decision]
        recall = "recall by copying" if kept.probe == "copying" else "recall"
        figure = f"{share.value:.0%} of the baseline's"
        yield decision, f"The model's {recall} {where} is {figure}, {side} the limit of {limit:.0%}."


def _replies(result: Evaluation) -> Iterator[Finding]:
    theirs = (
        list(filter(None, (result.baseline.chat, result.baseline.long_replies))) if result.baseline else []
    )
    if theirs and not any(each.ended for each in theirs):
        yield (
            BORDERLINE,
            "None of the baseline's replies ended in time, so the model's endings are unchecked.",
        )
    for name, changes in result.reply_changes.items():
        looped, ended = changes["looped"], changes["ended"]
        faults = (looped.value, looped.low, "loop"), (-ended.value, -ended.high, "fail to end")
        for more, least, fault in faults:
            if more > REPLY_TOLERANCE:
                replies = "chat replies" if name == CHAT else name
                noise = "" if least > 0 else ", which is within the error bars"
                decision = DO_NOT_SHIP if least > 0 else BORDERLINE
                yield decision, f"Beyond the baseline's, {more:.0%} of its {replies} {fault}{noise}."


def _rivals(result: Evaluation) -> Iterator[Finding]:
    kl = result.worst_kl or 0
    better = [
        rival
        for rival in result.rivals
        if rival.of == "baseline" and rival.cache_share <= (result.cache_share or 0) and rival.worst_kl < kl
    ]
    if rival := min(better, key=lambda each: each.worst_kl, default=None):
        reason = (
            f"With no conversion, the baseline's {rival.bits}-bit cache is no larger and loses less: worst "
            f"KL {rival.worst_kl:.3f} at {rival.cache_share:.0%} of the cache, against {kl:.3f} at "
            f"{result.cache_share:.0%}."
        )
        yield SHIP, reason
