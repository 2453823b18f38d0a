"""Task scores, through lm-evaluation-harness."""

import difflib
from collections import defaultdict
from dataclasses import dataclass
from importlib.util import find_spec
from numbers import Real
from pathlib import Path
from typing import Any

from surgery.errors import SurgeryError, first_line


@dataclass(frozen=True)
class Examples:
    scores: dict[str, list[float]]  # by metric. Only those that are a number for each example, and rise
    outputs: list[Any]

    @classmethod
    def of(cls, samples: list[dict[str, Any]], metrics: set[str]) -> "Examples":
        scores = defaultdict(list)
        for sample in samples:
            for metric in sorted(metrics & sample.keys()):
                if isinstance(sample[metric], Real):
                    scores[f"{metric},{sample['filter']}".removesuffix(",none")].append(float(sample[metric]))
        return cls(dict(scores), [sample["resps"] for sample in samples])


@dataclass(frozen=True)
class Tasks:
    names: list[str]  # the harness's, or paths of its YAML files
    limit: int | None
    manager: Any

    @classmethod
    def load(cls, names: list[str], limit: int | None) -> "Tasks":
        """Their data is fetched now, so that a fault comes before any model is loaded."""
        if find_spec("lm_eval") is None:
            raise SurgeryError(
                "--tasks needs lm-evaluation-harness. In surgery's clone: pip install '.[tasks]'"
            )
        from lm_eval.tasks import TaskManager

        named = [name for name in names if not Path(name).is_file()]
        manager = TaskManager(include_defaults=bool(named))
        for name in named:
            if name not in manager.all_tasks:
                close = difflib.get_close_matches(name, manager.all_tasks, n=1)
                hint = f"Did you mean {close[0]}?" if close else "See `lm-eval ls tasks`."
                raise SurgeryError(f"There is no task or file {name}. {hint}")
        try:
            loaded = manager.load(names)["tasks"]
        except Exception as error:  # a task is a program, and raises what it likes
            raise SurgeryError(f"--tasks {','.join(names)} did not load: {first_line(error)}") from error
        if unsafe := [name for name, task in loaded.items() if getattr(task, "UNSAFE_CODE", False)]:
            raise SurgeryError(
                f"The task {unsafe[0]} runs code that the model writes, which eval never does. "
                "Run it with lm-eval itself, in a sandbox."
            )
        return cls(names, limit, manager)

    def score(
        self, model: Any, tokenizer: Any, batch_size: int
    ) -> tuple[dict[str, dict[str, float]], dict[str, Examples]]:
        """Each task's scores, and those of its examples."""
        from lm_eval import simple_evaluate
        from lm_eval.models.huggingface import HFLM

        backend = "seq2seq" if model.config.is_encoder_decoder else "causal"
        found = simple_evaluate(
            HFLM(model, backend=backend, tokenizer=tokenizer, batch_size=batch_size),
            tasks=list(self.names),
            task_manager=self.manager,
            limit=self.limit,
            bootstrap_iters=0,
            apply_chat_template=bool(tokenizer.chat_template),
        )
        # A score's key is "metric,filter". A group stands for its members.
        members = {task for group in found.get("groups", {}) for task in found["group_subtasks"][group]}
        totals = {
            task: {
                key.removesuffix(",none"): float(value)
                for key, value in scores.items()
                if "," in key and "_stderr" not in key
            }
            for task, scores in found["results"].items()
            if task not in members
        }

        def samples(task: str) -> list[dict[str, Any]]:
            within = found["group_subtasks"].get(task) or []
            return [each for member in within for each in samples(member)] or found["samples"].get(task, [])

        higher = {
            name
            for each in found["higher_is_better"].values()
            for name, is_better in each.items()
            if is_better
        }
        return totals, {task: Examples.of(samples(task), higher) for task in totals}
