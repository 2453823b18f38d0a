"""A sweep's dry run: what making each point would cost."""

import time
from dataclasses import replace

from surgery.conversion.estimation import estimate
from surgery.conversion.planning import plan_conversion
from surgery.results.sweep import Sweep
from surgery.runs.sweep.plan import SweepPlan
from surgery.runs.sweep.summary import unmeasured
from surgery.settings.recipe import Recipe
from surgery.training.plan import plan_training
from surgery.training.stage import estimate_uptraining


def estimate_sweep(plan: SweepPlan) -> Sweep:
    started, points = time.perf_counter(), []
    for candidate in plan.candidates:
        stages, output = [{"convert": candidate.settings}], plan.output.unfinished / "model"
        recipe = Recipe.build({"model": plan.source.name, "output": output, "stages": stages})
        converting = plan_conversion(recipe, overwrite=True)
        cost = estimate(converting)
        if plan.training:
            model = replace(plan.source, architecture=candidate.shapes.converted)
            training = plan_training(model, plan.source, plan.training, converting.output, {}, resume=False)
            more = estimate_uptraining(training, started).estimate
            assert more is not None
            larger = max(cost, more, key=lambda each: each.memory_bytes + (each.device_memory_bytes or 0))
            cost = replace(larger, seconds=cost.seconds + more.seconds)
        blank = unmeasured(plan, candidate.name, plan.command(candidate), candidate.shapes.converted, False)
        points.append(replace(blank, estimate=cost))
    seconds = time.perf_counter() - started
    return Sweep(
        plan.source.name, str(plan.output.path), plan.context, None, points, None, None, None, seconds
    )
