"""What a search reports: its plan, its held-out loss, its curve, and a rounded cache that loses less."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from surgery.architecture.cache_types import CacheType, usual_caches
from surgery.calibration.held_out import HeldOutScores
from surgery.engines.registry import ENGINES
from surgery.modeling.window_shape import WindowShape
from surgery.planner.allocation import Choice, best_within
from surgery.planner.menu import Menu
from surgery.planner.search import Search, Step
from surgery.plans.entries import read_plan, write_entry
from surgery.results.calibration import LayerRank, SearchPoint
from surgery.results.planning import CurvePoint, PlannedLayer, Planning
from surgery.settings.layer_specs import UNCHANGED

CLEARLY_LESS = 0.8  # since one document is noisy
CURVE_SHARES = 0.05, 0.075, 0.1, 0.125, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5, 0.6, 0.75


def held_out(search: Search, choice: Choice, cache: CacheType | None) -> HeldOutScores:
    scorer, last = search.scorer, len(search.text.batches) - 1
    ours = scorer.norm(scorer.forward(search.stream(last), choice, cache))
    return HeldOutScores.of(search.text.batches[last:], [ours], [search.wanted[last].to(ours)], scorer.head)


def search_points(search: Search) -> list[SearchPoint]:
    def point(step: Step) -> SearchPoint:
        changes, (kl, on_answers, recalled) = step.choice.changes(search.menu), step.scores.losses.tolist()
        return SearchPoint(
            sorted(changes), search.menu.bytes(changes) / search.menu.whole, kl, on_answers, recalled
        )

    return list(map(point, search.steps))


def ranking(search: Search, choice: Choice) -> list[LayerRank]:
    """The chosen layers come first, and each part from the cheapest."""
    losses = search.costs.losses
    order = sorted(losses, key=lambda unit: (unit not in choice.units, losses[unit]))
    return [LayerRank(unit[0], max(0, losses[unit])) for unit in order]


def describe_plan(menu: Menu, entries: Mapping[int, str], losses: Mapping[int, float]) -> Planning:
    changes, layers = read_plan(menu.model, entries), []
    for layer, (own, shape) in enumerate(zip(menu.model.shapes, menu.shapes(changes), strict=True)):
        before, after = (
            ENGINES[None].cache_bytes([each], menu.context, menu.rounding) for each in (own, shape)
        )
        layers.append(PlannedLayer(layer, entries.get(layer, UNCHANGED), after / before, losses.get(layer)))
    return Planning(layers, menu.bytes(changes), menu.bytes(changes) / menu.whole, [], 0)


def planning(search: Search, choice: Choice, scores: HeldOutScores) -> Planning:
    menu, costs = search.menu, search.costs
    entries = {
        n: write_entry(shape) for n, shape in choice.changes(menu).items() if isinstance(shape, WindowShape)
    }
    parts = {
        n: replace(choice, units=frozenset(unit for unit in choice.units if unit[0] == n)) for n in entries
    }
    plan = describe_plan(menu, entries, {n: search.estimated_kl(part, costs) for n, part in parts.items()})
    choices = filter(None, (best_within(menu, costs, share * menu.whole) for share in CURVE_SHARES))
    kls = {
        menu.bytes(each.changes(menu)) / menu.whole: search.estimated_kl(each, costs)
        for each in (*choices, choice)
    }
    notes = (
        [] if menu.settings.cache_dtype else list(_better_rounded(search, choice, plan.cache_bytes, scores))
    )
    return replace(plan, notes=notes, curve=[CurvePoint(*each) for each in sorted(kls.items())])


def _better_rounded(search: Search, choice: Choice, size: int, scores: HeldOutScores) -> Iterator[str]:
    """Each is run on the held-out document, in as many bytes as the plan, or as its budget."""
    room, losses = size if search.menu.settings.max_kl else search.menu.budget, {}
    for cache in usual_caches(search.menu.engine.name):
        menu = replace(search.menu, settings=search.menu.settings.override(cache_dtype=cache.name))
        other = (
            Choice(frozenset(), choice.window)
            if menu.bytes({}) <= room
            else best_within(menu, search.costs, room)
        )
        if other and (kl := held_out(search, other, cache).weighted_kl) < CLEARLY_LESS * scores.weighted_kl:
            alone = (
                f"With no conversion, the source's {cache.bits}-bit cache is {menu.rounding:.0%} of the size"
            )
            beside = f"With --cache-dtype {cache.name}, the same bytes hold more global heads"
            losses[kl] = beside if other.units else alone
    if losses:
        kls = f"a KL of {min(losses):.3f} on held-out text, where this plan has {scores.weighted_kl:.3f}"
        yield f"{losses[min(losses)]}, and would lose less: {kls}."
