"""Run changed models over whole contexts, with one block in memory, and score them against the source.

Beside a set of changed layers run trials, each of which changes one more. A trial starts from the set's
states at its layer, and runs only the last tokens, which read the set's own keys and values for the rest.
"""

from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from surgery.calibration.held_out import whole_answers
from surgery.checkpoint.reader import TensorReader
from surgery.checkpoint.source import Source
from surgery.common.digests import fingerprint
from surgery.common.progress import track
from surgery.common.runtime import Runtime
from surgery.data.marked import KINDS, RECALL
from surgery.inference.activations import Activations
from surgery.inference.block_loader import BlockLoader
from surgery.inference.blocks import Block
from surgery.inference.call import Attend, Heads
from surgery.inference.head import Head
from surgery.inference.quality import FinalStates, TokenScores, mean, token_scores
from surgery.inference.stored import stored
from surgery.text.batches import Batch

SHORTEST_TRIAL, LONGEST_TRIAL = 512, 1024
TRIAL_CONTEXTS = 5.5  # a trial runs this many contexts' worth of tokens, divided by the layers
RECALL_SHARE, OPENING_SHARE = 0.3, 0.5  # how much their KL counts, beside that at the end of a context
STORED_FORMAT = 2  # raise it when the same inputs would give other measurements

StandIn = Callable[[Heads], Attend]  # from a layer's heads on one whole sequence


@dataclass(frozen=True)
class Loss:
    kl: float
    recall_kl: float
    opening_kl: float
    recalled: float

    @property
    def total(self) -> float:
        return self.kl + RECALL_SHARE * self.recall_kl + OPENING_SHARE * self.opening_kl


@dataclass(frozen=True)
class Visit:
    """A block of the source, as a pass reaches it."""

    layer: int
    tensors: dict[str, Tensor]
    block: Block
    precise: bool  # whether its attention runs in fp32


# For each batch, the block's output with some change. It is given each batch's input.
Altered = Callable[[Visit, list[Tensor]], list[Tensor]]


def trial_tokens(length: int, layers: int) -> int:
    return min(length, LONGEST_TRIAL, max(SHORTEST_TRIAL, int(TRIAL_CONTEXTS * length / layers)))


class Rounds:
    """Results are stored by content, so a resumed run, or one with another budget, does not repeat them."""

    def __init__(
        self, source: Source, batches: list[Batch], activations: Activations, runtime: Runtime
    ) -> None:
        self.reader, self.batches, self.activations = TensorReader(source), batches, activations
        self.runtime, self.loader = runtime, BlockLoader(source.architecture, runtime)
        texts = [(batch.tokens.tolist(), batch.gaps) for batch in batches]
        self._identity = fingerprint(STORED_FORMAT, source.digest, texts)
        self._tails = [trial_tokens(batch.tokens.shape[1], source.architecture.layers) for batch in batches]
        wholes = [(batch.tokens, batch.positions) for batch in batches]
        ends = [
            (tokens[:, -tail:], at.last(tail)) for (tokens, at), tail in zip(wholes, self._tails, strict=True)
        ]
        self.embedded = list(self.loader.embed(self.reader, wholes + ends))[: len(batches)]
        self._norm = self.loader.final_norm(self.reader)
        self._head = Head.read(self.reader).to(runtime.device, runtime.dtype)
        self._precise: dict[int, bool] = {}
        self._source: list[Tensor] = []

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
            description = f"Running {len(layers)} converted layers, and {len(trials)} changes to them"
            return list(map(astuple, self._pass(description, layers, trials, stand_in, None)))

        loss, *tried = (Loss(*each) for each in self.remembered((name, sorted(layers), trials), measure))
        return loss, dict(zip(trials, tried, strict=True))

    def alone(self, description: str, trials: list[int], altered: Altered) -> list[Loss]:
        """The loss with each of those layers altered in turn. It is not stored."""
        return self._pass(description, set(), trials, None, altered)[1:]

    def visits(
        self, description: str, hidden: list[Tensor], work: Callable[[int], float] = lambda _: 1
    ) -> Iterator[Visit]:
        """The caller keeps `hidden`, each batch's input to the next block, up to date."""
        for layer in track(range(self.reader.architecture.layers), description, work):
            tensors = self.reader.read_all(self.reader.names(layer), self.runtime.device)
            if layer not in self._precise:
                first = self.batches[0].positions
                self._precise[layer] = self.loader.needs_fp32(layer, tensors, hidden[0], first)
            yield Visit(
                layer, tensors, self.loader.block(layer, tensors, self._precise[layer]), self._precise[layer]
            )

    def _pass(
        self,
        description: str,
        layers: set[int],
        trials: list[int],
        stand_in: StandIn | None,
        altered: Altered | None,
    ) -> list[Loss]:
        hidden, own_work = list(self.embedded), 30 if altered else 4  # in runs of a trial
        for visit in self.visits(description, hidden, lambda n: own_work + sum(t <= n for t in trials)):
            layer = visit.layer
            attend: Attend = Heads.attended
            if stand_in and (layer in layers or layer in trials):
                attend = stand_in(
                    visit.block.at(self.batches[0].positions).attention_call(hidden[0][0]).heads
                )
            if altered and layer in trials:
                for index, result in enumerate(self.ends(altered(visit, hidden))):
                    self.activations[f"trial-{layer}", index] = result.clone()
            running = [trial for trial in trials if trial < layer + (altered is None)]
            for index, states in enumerate(hidden):
                result = self._advance(visit, index, states, attend, layer in layers, running)
                hidden[index] = self.loader.finite(result, layer)
        if not layers:
            self._source = self._source or self._source_ends(lambda: self.ends(hidden))
        tried = [
            [self.activations.pop((f"trial-{t}", index)) for index in range(len(hidden))] for t in trials
        ]
        return self.losses([self.ends(hidden), *tried])

    def _advance(
        self, visit: Visit, index: int, hidden: Tensor, stand_in: Attend, converted: bool, trials: list[int]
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
        for trial in trials:
            key, toggled = (f"trial-{trial}", index), partial(attend, converted != (trial == visit.layer))
            states = hidden[:, -tail:] if trial == visit.layer else self.activations[key]
            self.activations[key] = visit.block.at(positions.last(tail)).with_attention(states, toggled)
        return result

    def ends(self, hidden: list[Tensor]) -> list[Tensor]:
        """The part of each batch that is scored."""
        return [states[:, -tail:] for states, tail in zip(hidden, self._tails, strict=True)]

    def _source_ends(self, make: Callable[[], list[Tensor]]) -> list[Tensor]:
        causes = self._identity, self.runtime.label
        return [
            each.to(self.runtime.device)
            for each in stored("searches", causes, lambda: [t.cpu() for t in make()])
        ]

    def _run_source(self) -> list[Tensor]:
        hidden = list(self.embedded)
        for visit in self.visits("Running the source", hidden):
            for index, batch in enumerate(self.batches):
                hidden[index] = visit.block.at(batch.positions).with_attention(hidden[index], Heads.attended)
        return self.ends(hidden)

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
