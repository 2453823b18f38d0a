"""Run changed models over whole contexts, with one block in memory, and score them against the source.

Beside a set of changed layers run trials, each of which changes one more. A trial starts from the set's
states at its layer, and runs only the last tokens, which read the set's own keys and values for the rest.
"""

from collections.abc import Callable
from dataclasses import astuple, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from surgery.calibration.held_out import whole_answers
from surgery.checkpoint.reader import TensorReader
from surgery.checkpoint.source import Source
from surgery.common.digests import fingerprint
from surgery.common.runtime import Runtime
from surgery.data.marked import KINDS, RECALL
from surgery.inference.call import Attend, Heads
from surgery.inference.model_heads import read_head
from surgery.inference.quality import FinalStates, TokenScores, mean, token_scores
from surgery.inference.runner import BlockRunner, Stream, Visit
from surgery.inference.stored import stored
from surgery.methods.layer import StandIn
from surgery.text.batches import Batch

SHORTEST_TRIAL, LONGEST_TRIAL = 512, 1024
TRIAL_CONTEXTS = 5.5  # a trial runs this many contexts' worth of tokens, divided by the layers
RECALL_SHARE, OPENING_SHARE = 0.3, 0.5  # how much their KL counts, beside that at the end of a context
STORED_FORMAT = 2  # raise it when the same inputs would give other measurements


@dataclass(frozen=True)
class Loss:
    kl: float
    recall_kl: float
    opening_kl: float
    recalled: float

    @property
    def total(self) -> float:
        return self.kl + RECALL_SHARE * self.recall_kl + OPENING_SHARE * self.opening_kl


# For each batch, the block's output with some change. It is given each batch's input.
Altered = Callable[[Visit, list[Tensor]], list[Tensor]]


def trial_tokens(length: int, layers: int) -> int:
    return min(length, LONGEST_TRIAL, max(SHORTEST_TRIAL, int(TRIAL_CONTEXTS * length / layers)))


class Rounds:
    """Results are stored by content, so a resumed run, or one with another budget, does not repeat them."""

    def __init__(self, source: Source, batches: list[Batch], scratch: Path, runtime: Runtime) -> None:
        self.reader, self.batches, self.runtime = TensorReader(source), batches, runtime
        self.runner = BlockRunner.of(self.reader, scratch, runtime)
        texts = [(batch.tokens.tolist(), batch.gaps) for batch in batches]
        self._identity = fingerprint(STORED_FORMAT, source.digest, texts, runtime.label)
        self._tails = [trial_tokens(batch.tokens.shape[1], source.architecture.layers) for batch in batches]
        ends = [
            Batch(batch.tokens[:, -tail:], batch.role, gaps=batch.positions.last(tail).gaps)
            for batch, tail in zip(batches, self._tails, strict=True)
        ]
        self.runner.embed("ends", ends).clear()  # so that blocks can run at a trial's positions
        self._embedded = self.runner.embed("embedded", batches)
        self._norm = self.runner.loader.final_norm(self.reader.read)
        self._head = read_head(self.reader).to(runtime.device, runtime.dtype)
        self._source: list[Tensor] = []

    def stream(self, name: str) -> Stream:
        """A new one, at the first block."""
        return self._embedded.beside(name).fill(self._embedded)

    def remembered(self, question: Any, measure: Callable[[], list[Any]]) -> list[Any]:
        """`measure` gives numbers, or lists of them."""

        def make() -> list[Tensor]:
            return [torch.tensor(each, dtype=torch.float64) for each in measure()]

        return [each.tolist() for each in stored("searches", (self._identity, question), make)]

    def run(
        self, name: str, stand_in: StandIn, layers: set[int], trials: list[int]
    ) -> tuple[Loss, dict[int, Loss]]:
        """The loss with the stand-in of that name in `layers`, and with each of `trials` added or removed."""

        def measure() -> list[Any]:
            description = f"Scoring the model with {len(layers)} layers converted, and {len(trials)} variants"
            return list(map(astuple, self._pass(description, layers, trials, stand_in, None)))

        loss, *tried = (Loss(*each) for each in self.remembered((name, sorted(layers), trials), measure))
        return loss, dict(zip(trials, tried, strict=True))

    def alone(self, description: str, trials: list[int], altered: Altered) -> list[Loss]:
        """The loss with each of those layers altered in turn. It is not stored."""
        return self._pass(description, set(), trials, None, altered)[1:]

    def _pass(
        self,
        description: str,
        layers: set[int],
        trials: list[int],
        stand_in: StandIn | None,
        altered: Altered | None,
    ) -> list[Loss]:
        hidden, own_work = self.stream("hidden"), 30 if altered else 4  # in runs of a trial
        tried = {trial: hidden.beside(f"trial-{trial}") for trial in trials}

        def step(visit: Visit) -> None:
            layer = visit.layer
            attend: Attend = Heads.attended
            if stand_in and (layer in layers or layer in trials):
                attend = stand_in(visit.block.at(hidden.positions[0]).attention_call(hidden[0][0]).heads)
            if altered and layer in trials:
                tried[layer].fill(each.clone() for each in self.ends(altered(visit, list(hidden))))
            running = {n: each for n, each in tried.items() if n < layer or (n == layer and not altered)}
            for index, states in enumerate(hidden):
                hidden[index] = visit.finite(
                    self._advance(visit, index, states, attend, layer in layers, running)
                )

        self.runner.run(hidden, step, description, work=lambda n: own_work + sum(t <= n for t in trials))
        ends = [self.ends(each.drain()) for each in (hidden, *tried.values())]
        if not layers:
            self._source = self._source or self._source_ends(lambda: ends[0])
        return self.losses(ends)

    def _advance(
        self,
        visit: Visit,
        index: int,
        hidden: Tensor,
        stand_in: Attend,
        converted: bool,
        trials: dict[int, Stream],
    ) -> Tensor:
        """Moves one batch, and each trial of it, through the block."""
        positions, tail, seen = self.batches[index].positions, self._tails[index], list[Heads]()

        def attend(converted: bool, heads: Heads) -> Tensor:
            if not seen:
                seen.append(heads)
            elif (whole := seen[0]).key.shape[2] > tail:
                pairs = (whole.key, heads.key), (whole.value, heads.value)
                key, value = (torch.cat([old[:, :, :-tail], new], dim=2) for old, new in pairs)
                heads = replace(whole, query=heads.query, key=key, value=value)
            return stand_in(heads) if converted else heads.attended()

        result = visit.block.at(positions).with_attention(hidden, partial(attend, converted))
        for trial, stream in trials.items():
            toggled = partial(attend, converted != (trial == visit.layer))
            states = hidden[:, -tail:] if trial == visit.layer else stream[index]
            stream[index] = visit.block.at(positions.last(tail)).with_attention(states, toggled)
        return result

    def ends(self, hidden: list[Tensor]) -> list[Tensor]:
        """The part of each batch that is scored."""
        return [states[:, -tail:] for states, tail in zip(hidden, self._tails, strict=True)]

    def _source_ends(self, make: Callable[[], list[Tensor]]) -> list[Tensor]:
        return [
            each.to(self.runtime.device)
            for each in stored("searches", self._identity, lambda: [t.cpu() for t in make()])
        ]

    def _run_source(self) -> list[Tensor]:
        stream = self.stream("source")
        self.runner.forward(stream, lambda visit: visit.block.attending(Heads.attended), "Running the source")
        return self.ends(stream.drain())

    def losses(self, ends: list[list[Tensor]]) -> list[Loss]:
        """Of each model's `ends`, after the last block.

        Openings have no marks, and questions are not scored.
        """
        self._source = self._source or self._source_ends(self._run_source)
        opening, marks, targets = len(KINDS), [], []
        for batch, tail in zip(self.batches, self._tails, strict=True):
            marked = torch.full_like(batch.tokens, opening) if batch.kinds is None else batch.kinds
            marks.append(marked[:, 1 - tail :].flatten())
            targets.append(batch.tokens[:, 1 - tail :].flatten())
        every = torch.cat(marks)
        scored, is_answer = every >= 0, every == KINDS.index(RECALL)

        def final(states: list[Tensor]) -> FinalStates:
            rows = torch.cat([each[:, :-1].flatten(0, 1) for each in states])
            return FinalStates(self.reader.name, [self._norm(rows[scored.to(rows.device)])], self._head)

        def loss(scores: TokenScores) -> Loss:
            groups = ~is_answer & (every != opening), is_answer, every == opening
            kl, recall, start = (
                max(0.0, mean(scores.kl[g[scored]])) if g[scored].any() else 0.0 for g in groups
            )
            right = torch.zeros_like(scored).masked_scatter(scored, scores.right)
            return Loss(kl, recall, start, mean(whole_answers(right, is_answer)) if is_answer.any() else 0.0)

        models = list(map(final, [self._source, *ends]))
        return list(map(loss, token_scores(torch.cat(targets)[scored], models)[1:]))
