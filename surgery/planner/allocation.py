"""The plans with the least measured cost for their size, taking costs to add up."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from surgery.planner.costs import Cost, Costs
from surgery.planner.menu import Entries, Menu
from surgery.settings.layer_specs import UNCHANGED

SIZE_STEPS = 1000  # of the source's cache. Of plans within one step, only the best is kept
LOCAL_STEP = 1 / 15  # of the layers, between the counts of local layers that are worth running


@dataclass(frozen=True)
class Candidate:
    entries: Entries
    bytes: int
    cost: Cost
    local_count: int = 0


def uniform_candidates(menu: Menu, costs: Costs) -> list[Candidate]:
    """All that one method, or a window beside one method, can give. Stock forms hold no others."""
    local = tuple(each.entry for each in menu.local)
    return [
        Candidate(
            plan, menu.bytes(plan), costs.of(plan), sum(entry.startswith(local) for entry in plan.values())
        )
        for plan in menu.uniform_plans(costs.order)
        if menu.is_served(plan)
    ]


def mixed_candidates(menu: Menu, costs: Costs) -> list[Candidate]:
    """For each count of local layers, every plan that no smaller one beats: a knapsack over the layers."""
    step, ordered = menu.whole / SIZE_STEPS, costs.order
    others = [layer for layer in range(menu.model.layers) if layer not in ordered]

    def extended(plans: list[Candidate], layer: int, options: dict[str, Cost]) -> list[Candidate]:
        sized = [(entry, menu.layer_bytes(layer, entry), cost) for entry, cost in options.items()]
        pairs = [
            (p.bytes + size, p.cost.total + cost.total, p, entry)
            for p in plans
            for entry, size, cost in sized
        ]
        return [
            Candidate(plan.entries | {layer: entry}, size, plan.cost + options[entry])
            for size, _, plan, entry in _unbeaten(pairs, step)
        ]

    def global_options(layer: int) -> dict[str, Cost]:
        return {UNCHANGED: Cost()} | costs.narrow.get(layer, {})

    def local_options(layer: int) -> dict[str, Cost]:
        both = {menu.combined(entry) for entry in costs.narrow.get(layer, {})}
        return costs.local[layer] | {entry: costs.of({layer: entry}) for entry in sorted(both)}

    # `heads[n]` has the first n layers of the order, and `tails[n]` all the rest.
    heads = tails = [[Candidate({}, 0, Cost())]]
    for layer in ordered:
        heads = [*heads, extended(heads[-1], layer, local_options(layer))]
    for layer in (*others, *reversed(ordered)):
        tails = [extended(tails[0], layer, global_options(layer)), *tails]
    found = []
    for count, (firsts, lasts) in enumerate(zip(heads, tails, strict=False)):
        pairs = [(a.bytes + b.bytes, a.cost.total + b.cost.total, a, b) for a in firsts for b in lasts]
        for size, _, first, last in _unbeaten(pairs, step):
            entries = {
                n: entry for n, entry in sorted((first.entries | last.entries).items()) if entry != UNCHANGED
            }
            if entries:
                found.append(Candidate(entries, size, first.cost + last.cost, count))
    return found


def served_mixes(menu: Menu, costs: Costs) -> Iterator[Candidate]:
    """For an engine that lets layers differ.

    The knapsack does not see its padding, so every count of one narrow option is offered too.
    """
    if not menu.mixable:
        return
    for each in mixed_candidates(menu, costs.keeping(menu.mixable)):
        yield replace(each, bytes=menu.bytes(each.entries))
    for count, narrow in itertools.product(range(len(costs.order) + 1), menu.mixable):
        entries = menu.made_local(costs.order[:count])
        cost, others = costs.of(entries), set(menu.shrunk_by(narrow)) - entries.keys()
        for _, layer in sorted((costs.narrow[layer][narrow].total, layer) for layer in others):
            entries, cost = entries | {layer: narrow}, cost + costs.narrow[layer][narrow]
            yield Candidate(entries, menu.bytes(entries), cost, count)


def _unbeaten(rows: list[tuple[Any, ...]], step: float) -> list[tuple[Any, ...]]:
    """Each row starts with a size and a cost."""
    kept: list[tuple[Any, ...]] = []
    for row in sorted(rows, key=lambda row: row[:2]):
        if not kept or row[1] < kept[-1][1]:
            # The smallest of all always stays, so that the least budget can be met.
            if len(kept) > 1 and row[0] // step == kept[-1][0] // step:
                kept.pop()
            kept.append(row)
    return kept


def best_within(candidates: Iterable[Candidate], budget: float) -> Candidate | None:
    return min(
        (each for each in candidates if each.bytes <= budget), key=lambda each: each.cost.total, default=None
    )


def local_gap(layers: int) -> int:
    return max(1, round(LOCAL_STEP * layers))


def shortlist(candidates: list[Candidate], budget: float, layers: int) -> list[Candidate]:
    """The best, and the best with fewer and with more local layers, since costs add up only roughly."""
    if (best := best_within(candidates, budget)) is None:
        return []
    gap = local_gap(layers)
    fewer = (each for each in candidates if each.local_count <= best.local_count - gap)
    more = (each for each in candidates if each.local_count >= best.local_count + gap)
    return [each for each in (best, best_within(fewer, budget), best_within(more, budget)) if each]
