"""The choice that loses least within a budget, taking the units' losses to add up. No torch."""

import itertools
import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from surgery.modeling.vllm_cache import heads_on
from surgery.planner.menu import Changes, Menu, Unit


class Loss(NamedTuple):
    """With the usual window."""

    on_text: float = 0
    on_questions: float = 0

    def at(self, widening: float, costs: "Costs") -> float:
        return float(
            self.on_text / widening**costs.decay + self.on_questions / widening**costs.question_decay
        )


@dataclass(frozen=True)
class Costs:
    losses: dict[Unit, float]  # of making each unit local, with the usual window
    decay: float = 0  # the loss on text falls as this power of the window
    on_questions: dict[Unit, float] = field(default_factory=dict)  # a part of each loss
    question_decay: float = 0

    def of(self, units: Iterable[Unit], before: tuple[float, float] = (0, 0)) -> Loss:
        """Noise can make a loss or its part negative, which is no gain."""
        on_text, on_questions = before
        for unit in units:
            loss = max(0, self.losses[unit])
            part = min(loss, max(0, self.on_questions.get(unit, 0)))
            on_text, on_questions = on_text + loss - part, on_questions + part
        return Loss(on_text, on_questions)


@dataclass(frozen=True)
class Choice:
    units: frozenset[Unit]  # those that are local
    window: int

    def changes(self, menu: Menu) -> Changes:
        return menu.changes(self.units, self.window)

    def loss(self, menu: Menu, costs: Costs) -> float:
        return costs.of(sorted(self.units)).at(self.window / menu.window, costs)


def cheapest_first(menu: Menu, costs: Costs, size: int = 1) -> list[list[Unit]]:
    """Bundles of `size` heads on each GPU, by their loss for each byte that they save."""
    bundles = [[unit] for unit in menu.units]
    if menu.by_head:
        shares, bundles = {heads_on(menu.model.stock_shape, rank, menu.gpus) for rank in range(menu.gpus)}, []
        for layer in menu.local:
            ranked = [sorted(((layer, head) for head in own), key=costs.losses.__getitem__) for own in shares]
            starts = range(0, len(ranked[0]), size)
            bundles += [[unit for own in ranked for unit in own[at : at + size]] for at in starts]
    return sorted(
        bundles, key=lambda each: sum(map(costs.losses.__getitem__, each)) / _tokens(menu, each[0][0])
    )


def _tokens(menu: Menu, layer: int) -> int:
    return min(menu.context, menu.model.sliding_windows[layer] or menu.context)


def best_within(menu: Menu, costs: Costs, budget: float) -> Choice | None:
    """An engine's padding is costly to count, so choices are tried from the best that they could be."""
    sizes, best, least = menu.windows, None, (True, math.inf)
    for bound, loss, units, most in sorted(_hopes(menu, costs, budget, sizes), key=lambda each: each[0]):
        if (False, bound) >= least:
            break
        if fitting := bisect_right(
            sizes, budget, hi=most, key=lambda size: menu.bytes(menu.changes(units, size))
        ):
            choice = Choice(frozenset(units), sizes[fitting - 1])
            is_slow = not menu.engine.is_quick(menu.shapes(choice.changes(menu)), menu.context, menu.gpus)
            if (found := (is_slow, loss.at(choice.window / menu.window, costs))) < least:
                best, least = choice, found
    return best


def _hopes(
    menu: Menu, costs: Costs, budget: float, windows: range
) -> Iterator[tuple[float, Loss, list[Unit], int]]:
    """For each count of bundles: its least loss, its usual one, its units, and the windows that may fit."""
    stock = menu.model.stock_shape
    heads = len(heads_on(stock, 0, menu.gpus)) if menu.by_head and menu.engine.pads_heads else 1
    each = 2 * menu.rounding * stock.cached_numbers / (stock.kv_heads if menu.by_head else 1)
    whole = menu.rounding * menu.model.cache_bytes(menu.context, "bfloat16")
    for size in (size for size in range(1, heads + 1) if heads % size == 0):
        units, loss, left = list[Unit](), Loss(), whole
        for bundle in cheapest_first(menu, costs, size):
            units, loss = units + bundle, costs.of(bundle, loss)
            left -= each * len(bundle) * _tokens(menu, bundle[0][0])
            if most := bisect_right(windows, (budget - left) / (each * len(units))):
                yield loss.at(windows[most - 1] / menu.window, costs), loss, units, most


def with_share(menu: Menu, costs: Costs, share: float) -> Choice:
    """With the usual window, and about that share of the units left as they are."""
    bundles = cheapest_first(menu, costs)
    return Choice(
        frozenset(itertools.chain(*bundles[: max(1, round((1 - share) * len(bundles)))])), menu.window
    )
