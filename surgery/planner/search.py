"""The one search: which heads or layers become local, how large their window is, and their summaries.

Its first steps make ever more units local, whatever the goal, and are kept in the cache for other goals.
The rest choose for the goal, and tune the summaries.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from surgery.checkpoint.source import Source
from surgery.checkpoint.work_files import load_work, save_work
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
from surgery.planner.menu import Menu
from surgery.planner.scoring import Scorer, Scores
from surgery.planner.summaries import Summaries
from surgery.text.batches import CalibrationText
from surgery.text.spec import FEWEST_LONG_STEPS

STORED_FORMAT = 1  # raise it when the same inputs would give other measurements
DESCENT = 0.55, 0.38, 0.27, 0.19, 0.13  # the shares of the units that stay as they are, step by step
DECAYS = [(step + 0.5) / 20 for step in range(-20, 40)]
RECENCY = 0.8  # how much a step counts beside the next
WINDOW_DRIFT = 1.5  # how far the window may move once its summaries are being tuned


@dataclass(frozen=True)
class Step:
    choice: Choice
    scores: Scores


Goal = Callable[["Search", range], Choice]  # from what is known so far, with a window of one of those sizes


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
        self.scorer = Scorer(runner, menu, Summaries({}), norm, head.to(runtime.device, runtime.dtype))
        found = iter(stored("searches", self._identity, lambda: self._run_source(fitted)))
        self.wanted = [next(found) for _ in text.batches]  # the source's final states
        runner.precise.update(enumerate(next(found).tolist()))

        def read() -> Tensor:
            return next(found).to(runtime.device)

        sizes, summaries = {}, {}
        for layer, windows in fitted.items():
            sizes[layer] = read()
            summaries[layer] = {
                size: FittedSummary(*(read() for _ in FittedSummary._fields)) for size in windows
            }
        self.summaries = self.scorer.summaries = Summaries(summaries)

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
                found.append(
                    torch.stack(
                        [each.abs().mean(dim=(1, 2)) + 1e-8 for each in (samples[0].query, samples[0].wanted)]
                    )
                )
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
        scores = torch.stack([step.scores.units[:, layers, heads] for step in self.steps]).double()
        is_local = torch.tensor([[unit in step.choice.units for unit in menu.units] for step in self.steps])
        late = (scores[:, 2:] * (is_local & (scores[:, 2] != scores[:, 3]))[:, None]).sum(dim=2).tolist()

        def misfit(costs: Costs) -> float:
            """To what a window of twice the size was measured to lose."""
            factors = (
                costs.factor(menu, 2 * menu.window, each.positions.length) for each in self.text.batches
            )
            return abs(
                sum(usual * factor - wider for (usual, wider), factor in zip(late, factors, strict=False))
            )

        costs = min((Costs({}, decay) for decay in DECAYS), key=misfit)
        factors = torch.tensor([costs.factor(menu, step.choice.window) for step in self.steps])
        weights = RECENCY ** torch.arange(len(self.steps)).flip(0).double()
        losses = (scores[:, 1] + scores[:, 0] - scores[:, 1] * is_local) / 2
        return Costs(
            dict(zip(menu.units, (weights / factors @ losses / weights.sum()).tolist(), strict=True)),
            costs.decay,
        )

    def estimated_kl(self, choice: Choice, costs: Costs) -> float:
        """Its loss, scaled to the worse of the last two documents, which are of different kinds."""
        pairs = (
            (step.scores.losses[0].item(), step.choice.loss(self.menu, costs)) for step in self.steps[-2:]
        )
        return choice.loss(self.menu, costs) * max((kl / loss for kl, loss in pairs if loss), default=1)

    def run(self, goal: Goal, saved: Path, deadline: float = math.inf, ranks: bool = True) -> Choice:
        """Without `ranks`, the goal is a given choice. Tuned summaries are `saved` after each step."""
        menu, count, choice = self.menu, len(self.text.batches) - 1, Choice(frozenset(), self.menu.window)
        steps, settles_at = iter(track(range(count), "Searching")), count - FEWEST_LONG_STEPS
        for share, index in zip((*DESCENT, 0)[:settles_at] if ranks else (), steps, strict=False):
            causes = self._identity, repr(menu.local), menu.settings.cache, index, sorted(choice.units)
            score = partial(self._score, index, choice, True, len(menu.windows) > 1)
            scores = stored("searches", causes, score)
            self._note(Step(choice, Scores(*scores)))
            choice = with_share(menu, self.costs, share)
            if index and len(choice.units) >= len(goal(self, menu.windows).units):
                break

        choice = goal(self, menu.windows)
        sizes = [size for size in menu.windows if 1 / WINDOW_DRIFT <= size / choice.window <= WINDOW_DRIFT]
        windows = range(sizes[0], sizes[-1] + 1, menu.windows.step)
        key = fingerprint(
            self._identity, menu.settings.cache, menu.settings.tune, sorted(choice.units), choice.window
        )
        path = saved / f"search-{key}.safetensors"
        state = load_work(path) if path.is_file() else {}
        if menu.settings.tune:
            self.summaries.start_tuning({n: menu.window_in(n, choice.window) for n in menu.local}, state)
        for index in steps:
            if f"losses {index}" not in state:
                if time.perf_counter() > deadline:
                    say("--max-time has passed, so the search ends here.")
                    break
                state[f"losses {index}"], state[f"units {index}"] = self._score(index, choice, ranks, False)
                save_work(state := state | self.summaries.state, path)
            self._note(Step(choice, Scores(state[f"losses {index}"], state[f"units {index}"])))
            choice = goal(self, windows)
        return choice

    def _score(self, index: int, choice: Choice, ranks: bool, widens: bool) -> Scores:
        batch, wanted = self.text.batches[index], self.wanted[index].to(self._runner.runtime.device)
        return self.scorer.step(self.stream(index), batch, wanted, choice, index, ranks, widens)

    def _note(self, step: Step) -> None:
        self.steps.append(step)
        (kl, answer_kl, _), menu = step.scores.losses.tolist(), self.menu
        share = menu.bytes(step.choice.changes(menu)) / menu.whole
        say(f"Step {len(self.steps)}, at {share:.1%} of the cache: KL {kl:.3f}, on answers {answer_kl:.3f}.")
