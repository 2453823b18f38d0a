"""What to do after a verdict, in one line."""

import math
import shlex
from dataclasses import replace
from typing import Any

from surgery.architecture.cache_types import FP8, cache_for
from surgery.checkpoint.files import Checkpoint
from surgery.evaluation.comparison import MOST_LOOKS
from surgery.evaluation.verdict import Check, better_rival, checks, task_check
from surgery.provenance import record as provenance
from surgery.results.evaluation import BORDERLINE, SHIP, Evaluation

MOST_TO_SETTLE = 100  # times as much text
MARGIN = 1.25  # by which a suggested budget is expected to pass
HALF = 0.5  # of the cache, which 8 bits give with almost no loss


def with_next_step(result: Evaluation, model: Checkpoint) -> Evaluation:
    if result.verdict is None:
        return result
    return replace(result, verdict=replace(result.verdict, next_step=_next_step(result, model)))


def _next_step(result: Evaluation, model: Checkpoint) -> str:
    assert result.verdict is not None
    stages, eight = provenance.earlier_stages(model), cache_for(FP8.name, result.engine) or FP8
    rounded = f"Serve the source with its cache in {eight.name}, which takes about half the memory."
    if rival := better_rival(result):
        return f"Serve the source with its cache in {rival.cache_dtype}, in place of this model."
    if result.verdict.decision == SHIP:
        return _left_unchecked(result, model) or "Serve it."
    if result.verdict.decision == BORDERLINE:
        return _to_settle(result, [check for check in checks(result) if check.is_open])
    if share := _passing_share(result, stages):
        if share >= HALF and not result.cache_bits:
            return f"{rounded} A conversion would need about --max-cache {share:.0%} to pass."
        return f"Convert the source again with --max-cache {share:.0%}, which would probably pass."
    if stages and (result.cache_share or 1) < HALF and not any("plan" in stage for stage in stages):
        command = shlex.join(["surgery", "uptrain", "MODEL", "--data", "TEXT"])
        return f"Train it further with `{command}`, or convert the source with --max-cache, which loses less."
    return rounded


def _left_unchecked(result: Evaluation, model: Checkpoint) -> str | None:
    if (made_for := provenance.recorded_context(model) or 0) > (result.context or math.inf):
        return f"It was made for {made_for:,} tokens. Evaluate it at that --context before you serve it."
    if not result.recall_kept and not result.model.cache_bytes_per_source_token:
        return "Evaluate it without --no-recall before you serve it."
    return None


def _to_settle(result: Evaluation, open_checks: list[Check]) -> str:
    if not open_checks:
        return "Read its replies beside the baseline's, or add --tasks."
    check, tasks = (
        max(open_checks, key=lambda each: each.to_settle),
        set(map(task_check, result.task_recovery)),
    )
    if check.to_settle > MOST_TO_SETTLE or (result.looks == MOST_LOOKS and check.name not in tasks):
        return f"It is too near the limit on {check.name} for more text to settle it. Keep more of the cache."
    if check.name in tasks:
        way = "Raise --task-limit"
    elif result.quick:
        way = "Run `surgery eval` without --quick"
    else:
        way = "Give more --data, or lift --max-time or --windows"
    return f"About {math.ceil(check.to_settle)} times as much text would settle {check.name}. {way}."


def _passing_share(result: Evaluation, stages: list[dict[str, Any]]) -> float | None:
    """From the search's curve, taking every loss to fall as its estimated KL does."""
    plan: dict[str, Any] = next((stage["plan"] for stage in reversed(stages) if "plan" in stage), {})
    if not (curve := plan.get("curve")):
        return None
    overs = (
        (1 - each.figure.value) / max(1e-9, 1 - each.limit)
        if each.is_floor
        else each.figure.value / max(1e-9, each.limit)
        for each in checks(result)
    )
    own = min(curve, key=lambda point: abs(point["cache_share"] - plan["cache_share"]))
    wanted = own["kl"] / (MARGIN * max(1, *overs))
    share = min((point["cache_share"] for point in curve if point["kl"] <= wanted), default=None)
    return share and math.ceil(100 * share) / 100
