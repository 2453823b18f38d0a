"""Make and score each point of a sweep, and report on them all."""

import shutil
import time
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from surgery.checkpoint.output import Output
from surgery.checkpoint.source import Source
from surgery.checkpoint.unfinished import TEXT_FORMAT, fingerprint
from surgery.common.progress import say
from surgery.conversion.planning import plan_conversion
from surgery.conversion.stage import convert_checkpoint
from surgery.data.encoding import digest
from surgery.errors import SurgeryError, first_line
from surgery.evaluation.figures import Baseline
from surgery.evaluation.subject import Subject
from surgery.pipeline import plan_uptraining
from surgery.provenance import record as provenance
from surgery.reporting.files import PAGE, write_report
from surgery.results.evaluation import Evaluation
from surgery.results.sweep import Sweep
from surgery.settings.measuring import Limits
from surgery.settings.recipe import Recipe
from surgery.sweeping.plan import Candidate, SweepPlan
from surgery.sweeping.state import Finished, SweepState
from surgery.sweeping.summary import Outcome, summarise
from surgery.sweeping.text import Texts
from surgery.training.stage import uptrain_checkpoint


def run_sweep(plan: SweepPlan, afresh: bool, resume: bool) -> Sweep:
    started = time.perf_counter()
    with plan.output.writing() as folder:
        state = SweepState(plan.output, afresh)
        runner = _Runner(plan, state, afresh, resume)
        control = runner.control()
        outcomes: list[Outcome] = []
        for number, candidate in enumerate(plan.candidates, start=1):
            say(f"Point {number} of {len(plan.candidates)}: {candidate.name}")
            outcomes.append((candidate, runner.outcome(candidate)))
        if not any(isinstance(outcome, Finished) for _, outcome in outcomes):
            raise SurgeryError(f"Every point failed. The first: {outcomes[0][1]}")
        sweep, report = summarise(plan, control, outcomes)
        sweep = replace(sweep, report=str(plan.output.path / PAGE), seconds=time.perf_counter() - started)
        state.save(folder)
        write_report(folder, report, sweep, "sweep")
    return sweep


class _Runner:
    def __init__(self, plan: SweepPlan, state: SweepState, afresh: bool, resume: bool) -> None:
        self._afresh = afresh
        self._plan, self._state, self._resume, self._texts = plan, state, resume, Texts(plan)
        self._evaluator = evaluator = self._texts.evaluator()
        rounds = plan.settings.fp8 and not plan.source.architecture.family.encoder_decoder
        untimed = {"fp8_cache": True, "contexts": None, "batch_sizes": None, "largest_batch": False}
        self._rounded = [replace(evaluator, settings=evaluator.settings.model_copy(update=untimed))] * rounds
        scored = digest(torch.cat(evaluator.sequences))
        # Saved keys hash this exact text.
        runtime = f"Runtime(device={evaluator.runtime.device!r}, dtype={evaluator.runtime.dtype})"
        settings = evaluator.settings.identity(exclude=Limits.model_fields)
        self._identity = plan.source.digest, scored, settings, runtime, rounds
        # The first release scored nothing at the context, so its keys do not name it.
        scored = digest(self._texts.scored_by_first_release(evaluator))
        settings = {key: value for key, value in settings.items() if key != "context"}
        self._released_identity = plan.source.digest, scored, settings, runtime, rounds

    def _point_key(self, candidate: Candidate) -> str:
        settings, training = candidate.settings, self._plan.training

        def causes(text_format: int, unnamed: set[str]) -> tuple[Any, ...]:
            text = self._texts.to_fit_on(settings, text_format) if settings.data else None
            recorded = {key: value for key, value in settings.recorded().items() if key not in unnamed}
            return recorded, text and text.digest, training and training.identity(unnamed)

        if self._state.has_released_points:
            with suppress(SurgeryError):  # the first release may not read this data
                if (
                    key := fingerprint(self._released_identity, *causes(1, {"context"}))
                ) in self._state.points:
                    return key
        return fingerprint(self._identity, *causes(TEXT_FORMAT, set()))

    def control(self) -> list[Evaluation]:
        """The source with an FP8 cache, if that is wanted."""
        released = fingerprint(self._released_identity)
        if (
            key := released if released in self._state.points else fingerprint(self._identity)
        ) not in self._state.points:
            evaluations = [
                evaluator.run(Subject(self._plan.source), self._baseline) for evaluator in self._rounded
            ]
            self._state.add(key, Finished(evaluations, [], [], None))
        return self._state.points[key].evaluations

    def outcome(self, candidate: Candidate) -> Finished | str:
        """The point's figures, or why it failed. A failure is not saved, so the next run tries again."""
        try:
            key, kept = self._point_key(candidate), self._plan.kept(candidate)
            if key in self._state.points and (kept is None or kept.exists()):
                say("It had finished.")
                return self._state.points[key]
            keeping = kept and Output.choose(kept, self._plan.source.folder, self._afresh)
            scratch = self._plan.output.unfinished / key
            model, finished = self._measure(candidate, scratch)
            self._state.add(key, finished)
            if keeping:
                with keeping.writing() as folder:
                    for path in model.iterdir():
                        shutil.move(path, folder)
        except Exception as error:  # whatever stops one point, the others are still worth having
            known = isinstance(error, SurgeryError)
            reason = str(error if known else SurgeryError(f"{type(error).__name__}: {first_line(error)}"))
            say(f"Warning: {candidate.name} failed. {reason}")
            return reason
        shutil.rmtree(scratch, ignore_errors=True)
        return self._state.points[key]

    @cached_property
    def _baseline(self) -> Baseline | None:
        return self._evaluator.run_baseline()

    def _measure(self, candidate: Candidate, scratch: Path) -> tuple[Path, Finished]:
        plan, started = self._plan, time.perf_counter()
        start, final = scratch / "start", scratch / ("trained" if plan.training else "start")
        if not (self._resume and start.exists()):
            stages = [{"convert": candidate.settings}]
            recipe = Recipe.build({"model": plan.source.name, "output": start, "stages": stages})
            converting = plan_conversion(recipe, overwrite=True, resume=self._resume)
            convert_checkpoint(converting, self._texts.to_fit_on(candidate.settings))
        if plan.training and not (self._resume and final.exists()):
            recipe = Recipe.build({"model": start, "output": final, "stages": [{"uptrain": plan.training}]})
            uptrain_checkpoint(plan_uptraining(recipe, True, self._resume), time.perf_counter())
        seconds, model = time.perf_counter() - started, Source.locate(final)
        evaluations = [
            evaluator.run(Subject(model), self._baseline) for evaluator in (self._evaluator, *self._rounded)
        ]
        chosen = provenance.layer_ranking(model)[: len(candidate.shapes.chosen_layers or [])]
        errors = provenance.layer_errors(model) if candidate.settings.calibrates else []
        return final, Finished(evaluations, chosen, errors, seconds)
