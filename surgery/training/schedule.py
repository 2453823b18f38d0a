"""How far along its schedule a run is, by steps or by the clock, and when to save and measure."""

import math
import time
from dataclasses import dataclass

from surgery.training.plan import TrainingJob

SECONDS_BETWEEN_SAVES = 15 * 60
FEWEST_MEASUREMENTS, MOST_STEPS_BETWEEN_MEASUREMENTS = 4, 250


@dataclass(frozen=True)
class Decision:
    progress: float  # 1 ends the run
    save: bool
    measure: bool
    seconds_left: float


class Schedule:
    """With a deadline the schedule is compressed, so that the learning rate still falls to 0."""

    def __init__(self, job: TrainingJob, step: int, progress: float, deadline: float) -> None:
        self._job, self._first_step, self._first_progress, self._deadline = job, step, progress, deadline
        self._started = self._last_save = time.perf_counter()

    def after(self, step: int) -> Decision:
        settings, steps, now = self._job.settings, self._job.steps, time.perf_counter()
        elapsed, available = now - self._started, self._deadline - self._started
        seconds_a_step = elapsed / (step - self._first_step)
        if now + seconds_a_step > self._deadline or step == steps:
            return Decision(1.0, save=False, measure=True, seconds_left=0.0)
        by_time = self._first_progress + (1 - self._first_progress) * elapsed / available
        every = settings.save_every
        save = step % every == 0 if every else now - self._last_save >= SECONDS_BETWEEN_SAVES
        if save:
            self._last_save = now
        interval = settings.eval_every or min(
            MOST_STEPS_BETWEEN_MEASUREMENTS, math.ceil(steps / FEWEST_MEASUREMENTS)
        )
        left = min((steps - step) * seconds_a_step, self._deadline - now)
        return Decision(max(step / steps, by_time), save, step % interval == 0, left)
