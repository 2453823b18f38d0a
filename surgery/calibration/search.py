"""Choose the layers to convert as a set, by KL in the model that has them all converted.

Fitting layers to find out would multiply the run, so the transform gives a cheap stand-in for its layer. A
round runs one set over whole contexts, with one block in memory. Beside it run trials, each of which adds
or removes one layer. A trial starts from the set's states at that layer, and runs only the last tokens,
which read the set's own keys and values for the rest.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from surgery.calibration.activations import Activations
from surgery.calibration.batches import Batch
from surgery.calibration.block_loader import BlockLoader
from surgery.calibration.blocks import Block
from surgery.calibration.call import Attend, Heads
from surgery.calibration.held_out import whole_answers
from surgery.checkpoint.reader import TensorReader
from surgery.common.progress import track
from surgery.common.runtime import Runtime
from surgery.data.marked import KINDS, RECALL
from surgery.inference.head import Head
from surgery.inference.quality import FinalStates, TokenScores, mean, token_scores
from surgery.results.calibration import LayerRank, SearchPoint

# The set grows to these shares of its size, since layers that are cheap alone may not be together.
GROWTH = 0.45, 0.75, 1.0
MOST_ADDITIONS, MOST_REMOVALS, MOST_SWAPS = 10, 4, 2  # trials in a round, and rounds at the full size
# A trial runs this many contexts' worth of tokens, divided by the layers, within these limits.
TRIAL_CONTEXTS, SHORTEST_TRIAL, LONGEST_TRIAL = 5.5, 512, 1024
RECALL_SHARE, OPENING_SHARE = 0.3, 0.5  # how much their KL counts, beside that at the end of a context

StandIn = Callable[[Heads], Attend]  # from a layer's heads on one whole sequence


@dataclass(frozen=True)
class Choice:
    """What a conversion asks of the search."""

    stand_in: StandIn
    count: int
    savings: dict[int, float]  # for each layer that may be chosen: the share of the cache that it frees


@dataclass(frozen=True)
class _Loss:
    kl: float
    recall_kl: float
    opening_kl: float
    recalled: float

    @property
    def total(self) -> float:
        return self.kl + RECALL_SHARE * self.recall_kl + OPENING_SHARE * self.opening_kl


def search_layers(
    reader: TensorReader, batches: list[Batch], activations: Activations, runtime: Runtime, choice: Choice
) -> tuple[list[LayerRank], list[SearchPoint]]:
    """Every candidate, with the chosen ones first and each part from the cheapest, and the sets that ran."""
    rounds, savings = _Rounds(reader, batches, activations, runtime, choice.stand_in), choice.savings
    curve: dict[frozenset[int], _Loss] = {}
    costs: dict[int, float] = {}  # of converting a layer beside the latest set that tried it

    def run(layers: set[int], trials: list[int]) -> dict[int, _Loss]:
        loss, tried = rounds.run(layers, trials)
        curve[frozenset(layers)] = loss
        for layer, other in tried.items():
            costs[layer] = (
                (other.total - loss.total) * (-1 if layer in layers else 1) / max(savings[layer], 1e-3)
            )
        return tried

    def cheapest(layers: Iterable[int]) -> list[int]:
        return sorted(layers, key=lambda layer: (costs[layer], layer))

    alone, chosen = run(set(), list(savings)), set[int]()
    sizes = sorted({math.ceil(share * choice.count) for share in GROWTH})
    for place, size in enumerate(sizes + [choice.count] * MOST_SWAPS):
        added = cheapest(savings.keys() - chosen)[: size - len(chosen)]
        chosen |= set(added)
        if frozenset(chosen) in curve:
            break
        outside = cheapest(savings.keys() - chosen)[: min(MOST_ADDITIONS, 2 * (choice.count - size) + 3)]
        inside = [*added[::-1], *cheapest(chosen - set(added))[::-1]][:MOST_REMOVALS]
        if place == len(sizes) + MOST_SWAPS - 1:
            inside = outside = []
        run(chosen, inside + outside)
        if inside and outside and costs[worst := cheapest(inside)[-1]] > costs[best := cheapest(outside)[0]]:
            chosen ^= {worst, best}

    by_size = {len(each): each for each in sorted(curve, key=lambda each: -curve[each].total)}
    order = cheapest(by_size[choice.count]) + cheapest(savings.keys() - by_size[choice.count])
    points = [
        SearchPoint(
            sorted(each),
            1 - sum(savings[n] for n in each),
            curve[each].kl,
            curve[each].recall_kl,
            curve[each].recalled,
        )
        for _, each in sorted(by_size.items())
    ]
    return [LayerRank(layer, alone[layer].kl, alone[layer].recall_kl) for layer in order], points


def trial_tokens(length: int, layers: int) -> int:
    return min(length, LONGEST_TRIAL, max(SHORTEST_TRIAL, int(TRIAL_CONTEXTS * length / layers)))


class _Rounds:
    def __init__(
        self,
        reader: TensorReader,
        batches: list[Batch],
        activations: Activations,
        runtime: Runtime,
        stand_in: StandIn,
    ) -> None:
        self._reader, self._batches, self._activations, self._stand_in = (
            reader,
            batches,
            activations,
            stand_in,
        )
        self._loader = loader = BlockLoader(reader.architecture, runtime)
        self._tails = [trial_tokens(batch.tokens.shape[1], reader.architecture.layers) for batch in batches]
        wholes = [(batch.tokens, batch.positions) for batch in batches]
        ends = [
            (tokens[:, -tail:], at.last(tail)) for (tokens, at), tail in zip(wholes, self._tails, strict=True)
        ]
        self._embedded = list(loader.embed(reader, wholes + ends))[: len(batches)]
        self._norm, self._head = (
            loader.final_norm(reader),
            Head.read(reader).to(runtime.device, runtime.dtype),
        )
        self._stand_ins: dict[int, Attend] = {}
        self._precise: dict[int, bool] = {}
        self._source: list[Tensor] = []

    def run(self, layers: set[int], trials: list[int]) -> tuple[_Loss, dict[int, _Loss]]:
        """The first round must have no layers, and try every candidate."""
        reader, loader, hidden = self._reader, self._loader, list(self._embedded)
        description = f"Running {len(layers)} converted layers, and {len(trials)} changes to them"
        for layer in track(
            range(reader.architecture.layers), description, lambda n: 4 + sum(t <= n for t in trials)
        ):
            tensors, first = reader.read_all(reader.names(layer)), self._batches[0].positions
            if layer not in self._precise:
                self._precise[layer] = loader.needs_fp32(layer, tensors, hidden[0], first)
            block = loader.block(layer, tensors, self._precise[layer])
            if layer in trials and layer not in self._stand_ins:
                self._stand_ins[layer] = self._stand_in(block.at(first).attention_call(hidden[0][0]).heads)
            for index, states in enumerate(hidden):
                hidden[index] = loader.finite(
                    self._advance(block, layer, index, states, layers, trials), layer
                )

        ends = [[states[:, -tail:] for states, tail in zip(hidden, self._tails, strict=True)]]
        ends += [
            [self._activations.pop((f"trial-{t}", index)) for index in range(len(hidden))] for t in trials
        ]
        self._source = self._source or ends[0]
        loss, *tried = self._losses(ends)
        return loss, dict(zip(trials, tried, strict=True))

    def _advance(
        self, block: Block, layer: int, index: int, hidden: Tensor, layers: set[int], trials: list[int]
    ) -> Tensor:
        """Moves one batch, and each trial of it, through the block."""
        positions, tail, seen = self._batches[index].positions, self._tails[index], list[Heads]()

        def attend(converted: bool, heads: Heads) -> Tensor:
            if not seen:
                seen.append(heads)
            elif (whole := seen[0]).key.shape[2] > tail:
                key, value = (
                    torch.cat([a[:, :, :-tail], b], dim=2)
                    for a, b in ((whole.key, heads.key), (whole.value, heads.value))
                )
                heads = replace(whole, query=heads.query, key=key, value=value)
            return self._stand_ins[layer](heads) if converted else heads.attended()

        result = block.at(positions).with_attention(hidden, partial(attend, layer in layers))
        for trial in (trial for trial in trials if trial <= layer):
            key, toggled = (f"trial-{trial}", index), partial(attend, (layer in layers) != (trial == layer))
            states = hidden[:, -tail:] if trial == layer else self._activations[key]
            self._activations[key] = block.at(positions.last(tail)).with_attention(states, toggled)
        return result

    def _losses(self, ends: list[list[Tensor]]) -> list[_Loss]:
        """Openings have no marks, and questions are not scored."""
        opening, marks, targets = len(KINDS), [], []
        for batch, tail in zip(self._batches, self._tails, strict=True):
            marked = torch.full_like(batch.tokens, opening) if batch.kinds is None else batch.kinds
            marks.append(marked[:, 1 - tail :].flatten())
            targets.append(batch.tokens[:, 1 - tail :].flatten())
        every = torch.cat(marks)
        scored, is_answer = every >= 0, every == KINDS.index(RECALL)

        def final(states: list[Tensor]) -> FinalStates:
            rows = torch.cat([each[:, :-1].flatten(0, 1) for each in states])
            return FinalStates(self._reader.name, [self._norm(rows[scored.to(rows.device)])], self._head)

        def loss(scores: TokenScores) -> _Loss:
            groups = ~is_answer & (every != opening), is_answer, every == opening
            kl, recall, start = (
                max(0.0, mean(scores.kl[g[scored]])) if g[scored].any() else 0.0 for g in groups
            )
            right = torch.zeros_like(scored).masked_scatter(scored, scores.right)
            return _Loss(kl, recall, start, mean(whole_answers(right, is_answer)) if is_answer.any() else 0.0)

        return list(
            map(loss, token_scores(torch.cat(targets)[scored], list(map(final, [self._source, *ends])))[1:])
        )
