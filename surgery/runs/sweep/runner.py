"""Make and score each point of a sweep, and report on them all."""

import shutil
import time
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from surgery.checkpoint.output import Output
from surgery.checkpoint.source import CONFIG, RECORD, Source
from surgery.common.digests import fingerprint
from surgery.common.progress import say
from surgery.conversion.planning import plan_conversion
from surgery.conversion.stage import convert_checkpoint
from surgery.errors import SurgeryError, first_line
from surgery.evaluation.figures import Baseline
from surgery.evaluation.subject import Subject
from surgery.provenance import record as provenance
from surgery.provenance.inputs import Inputs, chain_differences, model_inputs, recorded_inputs
from surgery.reporting.files import PAGE, write_report
from surgery.results.evaluation import Evaluation
from surgery.results.sweep import Sweep
from surgery.runs.planning import plan_uptraining
from surgery.runs.sweep.keys import PointKeys
from surgery.runs.sweep.plan import Candidate, SweepPlan
from surgery.runs.sweep.state import Finished, SweepState
from surgery.runs.sweep.summary import Outcome, summarise
from surgery.runs.sweep.text import Texts
from surgery.settings.recipe import Recipe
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
        self._plan, self._state, self._afresh, self._resume = plan, state, afresh, resume
        self._texts = Texts(plan)
        self._evaluator = evaluator = self._texts.evaluator()
        rounds = plan.settings.fp8 and not plan.source.architecture.family.encoder_decoder
        untimed = {"fp8_cache": True, "contexts": None, "batch_sizes": None, "largest_batch": False}
        self._rounded = [replace(evaluator, settings=evaluator.settings.model_copy(update=untimed))] * rounds
        self._keys = PointKeys(plan, evaluator, self._texts, state, rounds)

    def control(self) -> list[Evaluation]:
        """The source with an FP8 cache, if that is wanted."""
        if (key := self._keys.of(None)) not in self._state.points:
            evaluations = [each.run(Subject(self._plan.source), self._baseline) for each in self._rounded]
            self._state.add(key, Finished(evaluations, [], [], None))
        return self._state.points[key].evaluations

    def outcome(self, candidate: Candidate) -> Finished | str:
        """The point's figures, or why it failed. A failure is not saved, so the next run tries again."""
        try:
            key, kept, inputs = (
                self._keys.of(candidate),
                self._plan.kept(candidate),
                self._keys.inputs(candidate),
            )
            is_kept = kept is not None and self._holds(kept, inputs, key)
            if key in self._state.points and (kept is None or is_kept):
                say("It had finished.")
                return self._state.points[key]
            scratch, started = self._plan.output.unfinished / fingerprint(inputs), time.perf_counter()
            keeping = (
                Output.choose(kept, self._plan.source.folder, self._afresh) if kept and not is_kept else None
            )
            model = kept if kept and is_kept else self._make(candidate, scratch)
            self._state.add(
                key, self._score(candidate, model, None if is_kept else time.perf_counter() - started)
            )
            if keeping:
                with keeping.writing() as folder:  # the config first, so that what a kill leaves is no model
                    for path in sorted(model.iterdir(), key=lambda path: path.name != CONFIG):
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

    def _holds(self, kept: Path, inputs: list[Inputs], key: str) -> bool:
        """Whether that folder has this point's model. Another is never replaced unasked."""
        if self._afresh or not (kept / RECORD).is_file():
            return False
        if (saved := recorded_inputs(kept, len(inputs))) is None:
            return key in self._state.points and self._state.points[key].evaluations[0].context is None
        if changes := chain_differences(saved, inputs):
            raise SurgeryError(
                f"{kept} already exists, and differs in {changes}. Give --keep-models another folder."
            )
        return True

    def _make(self, candidate: Candidate, scratch: Path) -> Path:
        plan, start, trained = self._plan, scratch / "start", scratch / "trained"

        def is_missing(folder: Path) -> bool:
            if self._resume and (folder / CONFIG).is_file():
                return False
            shutil.rmtree(folder, ignore_errors=True)
            return True

        if is_missing(start):
            recipe = Recipe.build(
                {"model": plan.source.name, "output": start, "stages": [{"convert": candidate.settings}]}
            )
            converting = replace(
                plan_conversion(recipe, True, self._resume), inputs=lambda: self._keys.inputs(candidate)[0]
            )
            convert_checkpoint(converting, self._texts.to_fit_on(candidate.settings))
        if plan.training and is_missing(trained):
            recipe = Recipe.build({"model": start, "output": trained, "stages": [{"uptrain": plan.training}]})
            training = plan_uptraining(recipe, True, self._resume)
            inputs = model_inputs(training.model) | self._keys.inputs(candidate)[1]
            uptrain_checkpoint(replace(training, inputs=lambda: inputs), time.perf_counter())
        return trained if plan.training else start

    def _score(self, candidate: Candidate, folder: Path, seconds: float | None) -> Finished:
        model = Source.locate(folder)
        evaluations = [each.run(Subject(model), self._baseline) for each in (self._evaluator, *self._rounded)]
        chosen = provenance.layer_ranking(model)[: len(candidate.shapes.chosen_layers or [])]
        errors = provenance.layer_errors(model) if candidate.settings.calibrates else []
        return Finished(evaluations, chosen, errors, seconds, provenance.planned_layers(model))
