"""Know a sweep's points by the content of all that decides their figures."""

from contextlib import suppress
from functools import cached_property
from pathlib import Path

from surgery.checkpoint.source import Source
from surgery.common.digests import files_digest, fingerprint
from surgery.data.encoding import digest
from surgery.errors import SurgeryError
from surgery.evaluation.evaluator import Evaluator
from surgery.provenance.inputs import NOT_INPUTS, Inputs, model_inputs, other_inputs
from surgery.runs.sweep.plan import Candidate, SweepPlan
from surgery.runs.sweep.state import SweepState
from surgery.runs.sweep.text import Texts
from surgery.settings.measuring import Limits
from surgery.training.plan import OPERATIONAL_KEYS


class PointKeys:
    def __init__(
        self, plan: SweepPlan, evaluator: Evaluator, texts: Texts, state: SweepState, rounds: bool
    ) -> None:
        self._plan, self._evaluator, self._texts, self._state, self._rounds = (
            plan,
            evaluator,
            texts,
            state,
            rounds,
        )
        self._inputs: dict[str, list[Inputs]] = {}
        tasks = [
            files_digest([Path(name)]) for name in evaluator.settings.tasks or [] if Path(name).is_file()
        ]
        self._scoring = (
            model_inputs(plan.source),
            evaluator.inputs_digest([*evaluator.texts, *evaluator.full_contexts, *evaluator.other_probes]),
            [probe.prompts for probe in evaluator.chats],
            evaluator.settings.identity({*Limits.model_fields, *NOT_INPUTS, "baseline"}),
            tasks,
            evaluator.runtime.label,
            rounds,
        )

    def inputs(self, candidate: Candidate) -> list[Inputs]:
        """Of the stages that make it."""
        if candidate.name not in self._inputs:
            source, settings = self._plan.source, candidate.settings
            converting = model_inputs(source) | other_inputs(source, settings, settings.recorded())
            self._inputs[candidate.name] = [converting, *self._training_inputs]
        return self._inputs[candidate.name]

    def of(self, candidate: Candidate | None) -> str:
        """With None, of the source itself."""
        if self._state.has_released_points:
            with suppress(SurgeryError):  # the first release may not read this data
                if (key := self._released(candidate)) in self._state.points:
                    return str(key)
        return fingerprint(self._scoring, candidate and self.inputs(candidate))

    @cached_property
    def _training_inputs(self) -> list[Inputs]:
        if (training := self._plan.training) is None:
            return []
        recorded = training.identity(OPERATIONAL_KEYS - {"max_time"})
        recorded["time limit"] = training.max_time  # each point is trained for as long
        return [other_inputs(self._plan.source, training, recorded, Source.locate(str(training.teacher)))]

    def _released(self, candidate: Candidate | None) -> str | None:
        """The first release's key. None where it names by a path what may have changed since."""
        plan, evaluator, training = self._plan, self._evaluator, self._plan.training
        if training and (training.data or training.teacher != plan.source.name):
            return None
        identity = (
            plan.source.digest,
            digest(self._texts.scored_by_first_release(evaluator)),
            evaluator.settings.identity({*Limits.model_fields, "context"}),
            f"Runtime(device={evaluator.runtime.device!r}, dtype={evaluator.runtime.dtype})",
            self._rounds,
        )
        if candidate is None:
            return fingerprint(identity)
        text = self._texts.to_fit_on(candidate.settings, 1) if candidate.settings.data else None
        recorded = {key: value for key, value in candidate.settings.recorded().items() if key != "context"}
        return fingerprint(
            identity, recorded, text and text.digest, training and training.identity({"context"})
        )
