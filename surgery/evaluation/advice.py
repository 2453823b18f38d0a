"""What to do after a verdict, in one line. No torch."""

import math
import shlex
from dataclasses import replace
from typing import Any

from surgery.architecture.cache_types import FP8, cache_for
from surgery.checkpoint.files import Checkpoint
from surgery.evaluation.verdict import Check, better_rival, checks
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
        return "Serve it."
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


def _to_settle(result: Evaluation, open_checks: list[Check]) -> str:
    if not open_checks:
        return "Read its replies beside the baseline's, or add --tasks."
    check = max(open_checks, key=lambda each: each.to_settle)
    if check.to_settle > MOST_TO_SETTLE:
        return (
            f"It is at the limit on {check.name}, so more text would not settle it. Keep more of the cache."
        )
    way = (
        "Run `surgery eval` without --quick"
        if result.quick
        else "Give more --data, --max-time or --task-limit"
    )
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
