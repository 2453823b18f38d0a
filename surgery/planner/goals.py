"""What a search is for: a budget, a limit on KL, or a count of layers."""

import math
from bisect import bisect_left
from functools import cache

from surgery.planner.allocation import Choice, best_within, cheapest_first
from surgery.planner.search import Goal, Search

BUDGET_STEPS = 100  # of the source's cache, among which --max-kl chooses


def within_budget(search: Search) -> Choice:
    menu = search.menu
    choice = best_within(menu, search.costs, min(menu.budget, menu.whole - 1))
    assert choice is not None  # the menu has refused a budget that windows alone would exceed
    return choice


def within_kl(search: Search) -> Choice:
    """The smallest that is estimated to stay within it, or else the largest."""
    menu, costs = search.menu, search.costs

    @cache
    def choice(step: int) -> Choice | None:
        return best_within(menu, costs, menu.whole * step / BUDGET_STEPS)

    def is_within(step: int) -> bool:
        found = choice(step)
        return found is not None and search.estimated_kl(found, costs) <= (menu.settings.max_kl or math.inf)

    step = bisect_left(range(BUDGET_STEPS - 1), True, key=is_within)
    return choice(step) or Choice(frozenset(menu.units), menu.windows[0])


def layers_numbering(count: int) -> Goal:
    return lambda search: Choice(
        frozenset(unit for (unit,) in cheapest_first(search.menu, search.costs)[:count]), search.menu.window
    )
