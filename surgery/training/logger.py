"""Show a run as it goes: on stderr, in a JSON Lines log, in a tracker, and at the end in a plot."""

import json
import math
import shutil
import time
from pathlib import Path
from typing import Any

from surgery.common.progress import say
from surgery.common.units import format_duration
from surgery.reporting.card import PLOT
from surgery.results.training import HeldOut
from surgery.training.distributed import Distributed
from surgery.training.plan import TrainingJob

LOG = "training.jsonl"
SECONDS_BETWEEN_LINES = 10


class Logger:
    """Only the first process writes."""

    def __init__(self, job: TrainingJob, distributed: Distributed, fresh: bool) -> None:
        self._job, self._distributed, self._log = job, distributed, job.output.unfinished / LOG
        self._last_line = float("-inf")
        if distributed.is_main and fresh:
            self._log.parent.mkdir(exist_ok=True)
            self._log.write_bytes(b"")
        if job.settings.tracker:
            described = {key: str(value) for key, value in job.recorded().items()}
            distributed.accelerator.init_trackers("surgery", described)

    def stepped(self, step: int, seconds_left: float, **figures: float) -> None:
        self._record(step, figures)
        if time.perf_counter() - self._last_line >= SECONDS_BETWEEN_LINES:
            self._last_line = time.perf_counter()
            norms = " ".join(
                f"{key.removeprefix('grad_norm_')} {norm:.2g}"
                for key, norm in figures.items()
                if key.startswith("grad_norm_")
            )
            say(
                f"Step {step:,}/{self._job.steps:,}: loss {figures['loss']:.3f}, gradients {norms}, "
                f"{figures['tokens_per_second']:,.0f} tokens/s, {format_duration(seconds_left)} left"
            )

    def measured(self, step: int, result: HeldOut) -> None:
        self._record(
            step, {f"held_out_{key}": value for key, value in vars(result).items() if value is not None}
        )
        kl = "" if result.kl is None else f"KL {result.kl:.3f}, "
        say(f"Held out, after {step:,} steps: {kl}perplexity {result.perplexity:,.2f}")

    def _record(self, step: int, figures: dict[str, float]) -> None:
        if self._distributed.is_main:
            tokens = step * self._job.batch_size * self._job.seq_len
            with self._log.open("a", encoding="utf-8") as log:
                log.write(json.dumps({"step": step, "tokens": tokens, **figures}) + "\n")
            self._distributed.accelerator.log(figures, step=step)


def publish_log(job: TrainingJob, folder: Path) -> None:
    log = shutil.copyfile(job.output.unfinished / LOG, folder / LOG)
    _plot([json.loads(line) for line in log.read_bytes().splitlines()], folder / PLOT, job.distils)


def _plot(rows: list[dict[str, Any]], path: Path, distils: bool) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4), layout="constrained")
    losses, gradients = figure.subplots(1, 2)
    for key in dict.fromkeys(key for row in rows for key in row):
        tokens, values = zip(*((row["tokens"], row[key]) for row in rows if key in row), strict=True)
        if key == "loss":
            losses.plot(tokens, values, linewidth=0.8, label="training loss")
        elif key == "held_out_kl":
            losses.plot(tokens, values, "o-", label="held-out KL", zorder=3)
        elif key == "held_out_perplexity" and not distils:
            losses.plot(tokens, list(map(math.log, values)), "s-", label="held-out loss", zorder=3)
        elif key.startswith("grad_norm_"):
            gradients.plot(tokens, values, linewidth=0.8, label=key.removeprefix("grad_norm_"))
    for axes, label in ((losses, "Nats a token"), (gradients, "Gradient norm, before clipping")):
        axes.set(xlabel="Tokens", ylabel=label)
        axes.set_ylim(bottom=0)
        axes.legend()
    figure.savefig(path, dpi=110)
