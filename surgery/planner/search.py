"""The one search: which heads or layers become local, how large their window is, and their summaries.

Its first steps make ever more units local, whatever the goal, and the rest choose for the goal. Each is kept
in the cache, for other goals and for a run that is interrupted.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from surgery.checkpoint.source import Source
from surgery.common.digests import fingerprint
from surgery.common.progress import say, track
from surgery.inference.call import Heads
from surgery.inference.model_heads import read_head
from surgery.inference.runner import BlockRunner, Stream, Visit
from surgery.inference.stored import stored
from surgery.methods.fitted_summary import Samples, fit_summaries
from surgery.modeling.summary import FittedSummary
from surgery.modeling.window_shape import FITTED
from surgery.planner.allocation import Choice, Costs, with_share
from surgery.planner.menu import Menu, Unit
from surgery.planner.scoring import Scorer, Scores
from surgery.text.batches import CalibrationText
from surgery.text.spec import FEWEST_LONG_STEPS

STORED_FORMAT = 5  # raise it when the same inputs would give other measurements
DESCENT = 0.55, 0.38, 0.27, 0.19, 0.13  # the shares of the units that stay as they are, step by step
MOST_GAIN = 4  # from doubling the window. More than that means a text too short to tell
RECENCY = 0.8  # how much a step counts beside the next


@dataclass(frozen=True)
class Step:
    choice: Choice
    scores: Scores
    tokens: int  # of its document


Goal = Callable[["Search"], Choice]  # from what is known so far


class Search:
    def __init__(self, source: Source, runner: BlockRunner, menu: Menu, text: CalibrationText) -> None:
        self.menu, self.text, self._runner, runtime = menu, text, runner, runner.runtime
        self.steps: list[Step] = []
        fitted = {
            n: menu.fitted_windows(n)
            for n, shape in menu.local.items()
            if getattr(shape, "sink", "") == FITTED
        }
        self._identity = fingerprint(STORED_FORMAT, source.digest, text.digest, runtime.label, fitted)
        self._embedded = runner.embed("embedded", text.batches)
        norm, head = runner.loader.final_norm(runner.reader.read), read_head(runner.reader)
        self.scorer = Scorer(runner, menu, norm, head.to(runtime.device, runtime.dtype))
        found = iter(stored("searches", self._identity, lambda: self._run_source(fitted)))
        self.wanted = [next(found) for _ in text.batches]  # the source's final states
        runner.precise.update(enumerate(next(found).tolist()))

        def read() -> Tensor:
            return next(found).to(runtime.device)

        for layer, windows in fitted.items():
            self.scorer.summaries[layer] = {
                size: FittedSummary(*(read() for _ in FittedSummary._fields)) for size in windows
            }

    def _run_source(self, fitted: dict[int, list[int]]) -> list[Tensor]:
        stream, found = self._embedded.beside("source").fill(self._embedded), list[Tensor]()

        def step(visit: Visit) -> None:
            samples: list[Samples] = []

            def attend(heads: Heads) -> Tensor:
                if visit.layer in fitted and len(samples) < len(stream) - 1:  # the last is held out
                    with torch.autocast(heads.key.device.type, enabled=False):
                        samples.append(Samples.of(heads, fitted[visit.layer]))
                return heads.attended()

            visit.advance(stream, self.scorer.block(visit).attending(attend))
            if samples:
                found.extend(
                    part for summary in fit_summaries(samples, fitted[visit.layer]) for part in summary
                )

        self._runner.run(stream, step, f"Running the source on {self.text.tokens:,} tokens")
        states = [self.scorer.norm(stream.pop(n)).to(self._runner.runtime.dtype) for n in range(len(stream))]
        precise = torch.tensor([self._runner.precise[layer] for layer in range(self.menu.model.layers)])
        return [each.cpu().contiguous() for each in (*states, precise, *found)]

    def stream(self, index: int) -> Stream:
        """One document, at the first block."""
        return Stream("searched", [self._embedded.positions[index]], self._embedded.activations).fill(
            [self._embedded[index]]
        )

    @property
    def costs(self) -> Costs:
        """A unit's own loss, and half of what it adds to the others', which is the noisier part."""
        menu = self.menu
        if not self.steps:
            return Costs(dict.fromkeys(menu.units, 0.0))
        layers, heads = torch.tensor(menu.units).T
        scores = torch.stack([step.scores.units[..., layers, heads] for step in self.steps]).double()
        slopes, curvatures, wider = scores.unbind(dim=1)  # each [steps, 3, units]
        is_local = torch.tensor([[unit in step.choice.units for unit in menu.units] for step in self.steps])
        was_widened = is_local[:, None] & (curvatures != wider).any(dim=1, keepdim=True)
        usual, gains = ((each * was_widened).sum(dim=2) for each in (curvatures, curvatures - wider))
        # A wider window finds the answers that lie near, and the longer a document is, the fewer do.
        filled = torch.tensor([min(1, step.tokens / menu.context) for step in self.steps])
        decay, question_decay = _decay(usual[:, 1], gains[:, 1]), _decay(usual[:, 2], gains[:, 2] * filled)

        widenings = torch.tensor([[step.choice.window / menu.window] for step in self.steps])
        weights = RECENCY ** torch.arange(len(self.steps)).flip(0).double()
        early, late, asked = ((slopes + curvatures * ~is_local[:, None]) / 2).unbind(dim=1)
        on_text, on_questions = (early + late) * widenings**decay, asked * widenings**question_decay

        def averaged(losses: Tensor) -> dict[Unit, float]:
            return dict(zip(menu.units, (weights @ losses / weights.sum()).tolist(), strict=True))

        return Costs(averaged(on_text + on_questions), decay, averaged(on_questions), question_decay)

    def estimated_kl(self, choice: Choice, costs: Costs) -> float:
        """Its loss, scaled to the worse of the last two documents, which are of different kinds."""
        pairs = (
            (step.scores.losses[0].item(), step.choice.loss(self.menu, costs)) for step in self.steps[-2:]
        )
        return choice.loss(self.menu, costs) * max((kl / loss for kl, loss in pairs if loss), default=1)

    def run(self, goal: Goal, deadline: float = math.inf) -> Choice:
        menu, count, choice = self.menu, len(self.text.batches) - 1, Choice(frozenset(), self.menu.window)
        steps = iter(track(range(count), "Searching"))
        for share, index in zip((*DESCENT, 0)[: count - FEWEST_LONG_STEPS], steps, strict=False):
            self._step(index, choice, len(menu.windows) > 1)
            choice = with_share(menu, self.costs, share)
            if index and len(choice.units) >= len(goal(self).units):
                break
        for index in steps:
            if time.perf_counter() > deadline:
                say("--max-time has passed, so the search ends here.")
                break
            self._step(index, goal(self), False)
        return goal(self)

    def _step(self, index: int, choice: Choice, widens: bool) -> None:
        def score() -> Scores:
            batch, wanted = self.text.batches[index], self.wanted[index].to(self._runner.runtime.device)
            return self.scorer.step(self.stream(index), batch, wanted, choice, index, widens)

        menu = self.menu
        causes = self._identity, repr(menu.local), menu.settings.cache, index, sorted(choice.units)
        scores = Scores(*stored("searches", causes if widens else (causes, choice.window), score))
        self.steps.append(Step(choice, scores, self.text.batches[index].tokens.numel()))
        kl, answer_kl, _ = scores.losses.tolist()
        share = menu.bytes(choice.changes(menu)) / menu.whole
        say(f"Step {len(self.steps)}, at {share:.1%} of the cache: KL {kl:.3f}, on answers {answer_kl:.3f}.")


def _decay(losses: Tensor, gains: Tensor) -> float:
    """The power of the window by which the steps' losses fall, if doubling it gains so much."""
    left = (losses - gains).sum().item()
    return math.log2(min(max(losses.sum().item() / left, 1), MOST_GAIN)) if left else 0
