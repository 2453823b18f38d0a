"""Choose the layers to convert as a set, by KL in the model that has them all converted.

Fitting layers to find out would multiply the run, so the transform gives a cheap stand-in for its layer.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

from surgery.engines.registry import ENGINES
from surgery.methods.layer import StandIn
from surgery.planner.rounds import Loss, Rounds
from surgery.plans.request import Request
from surgery.results.calibration import LayerRank, SearchPoint
from surgery.transforms.registry import TRANSFORMS

# The set grows to these shares of its size, since layers that are cheap alone may not be together.
GROWTH = 0.45, 0.75, 1.0
MOST_ADDITIONS, MOST_REMOVALS, MOST_SWAPS = 10, 4, 2  # trials in a round, and rounds at the full size


@dataclass(frozen=True)
class Choice:
    """What a conversion asks of the search."""

    name: str  # of the stand-in, under which its measurements are stored
    stand_in: StandIn
    count: int
    savings: dict[int, float]  # for each layer that may be chosen: the share of the cache that it frees

    @classmethod
    def of(cls, request: Request) -> "Choice":
        held = partial(ENGINES[None].cache_bytes, context=request.context)
        shape, own = next(iter(request.candidates.values())), request.source.shapes
        savings = {layer: (held([own[layer]]) - held([shape])) / held(own) for layer in request.candidates}
        return cls(repr(shape), TRANSFORMS[type(shape)].stand_in(shape), len(request.chosen_layers), savings)


def search_layers(rounds: Rounds, choice: Choice) -> tuple[list[LayerRank], list[SearchPoint]]:
    """Every candidate, with the chosen ones first and each part from the cheapest, and the sets that ran."""
    savings = choice.savings
    curve: dict[frozenset[int], Loss] = {}
    costs: dict[int, float] = {}  # of converting a layer beside the latest set that tried it

    def run(layers: set[int], trials: list[int]) -> dict[int, Loss]:
        loss, tried = rounds.run(choice.name, choice.stand_in, layers, trials)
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
