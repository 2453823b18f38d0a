"""Measure what each option costs in each layer. Nothing here depends on the budget.

One option of each sort is run for its real KL. The others are priced from it, by the error of their output.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from surgery.calibration.rounds import Loss, Rounds, Visit
from surgery.planner.menu import Entries, Menu, most_local
from surgery.planner.trials import REMAINING_ERROR, Trials
from surgery.settings.layer_specs import UNCHANGED

GROWTH = 0.3, 0.45, 0.55, 0.65, 0.75, 0.82, 1.0  # the shares of the layers at which the local set is run
RUINED = 0.6  # a loss past which it grows no further
MOST_TRIALS, LEAST_LOSS = 8, 1e-5


@dataclass(frozen=True)
class Cost:
    total: float = 0.0  # with recall and openings
    kl: float = 0.0

    @classmethod
    def of(cls, loss: Loss) -> "Cost":
        return cls(loss.total, loss.kl)

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.total + other.total, self.kl + other.kl)

    def __mul__(self, factor: float) -> "Cost":
        return Cost(self.total * factor, self.kl * factor)


@dataclass(frozen=True)
class Costs:
    order: list[int]  # in which layers become local. Each one's cost assumes that those before it are
    local: dict[int, dict[str, Cost]]  # by layer, then entry
    narrow: dict[int, dict[str, Cost]]

    def of(self, entries: Entries) -> Cost:
        """A combined entry costs the sum of its parts."""
        parts = (
            cost
            for layer, entry in entries.items()
            for costs in (self.local, self.narrow)
            for part, cost in costs.get(layer, {}).items()
            if f" {part} " in f" {entry} "
        )
        return sum(parts, Cost())


def measure_costs(trials: Trials) -> Costs:
    narrow, errors = _narrow_costs(trials)
    added, menu = _grow(trials.rounds, trials.menu), trials.menu
    local = {
        layer: {
            option.entry: cost * ((error + 1e-12) / (errors[layer][0] + 1e-12))
            for option, error in zip(menu.local, errors[layer], strict=True)
        }
        for layer, cost in added.items()
    }
    return Costs(list(added), local, narrow)


def _narrow_costs(trials: Trials) -> tuple[dict[int, dict[str, Cost]], dict[int, list[float]]]:
    """Also gives the errors of each layer's local options, which the same pass finds."""
    menu, count = trials.menu, len(trials.menu.narrow)
    layers = sorted(
        {*menu.local_layers, *(layer for each in menu.narrow for layer in menu.shrunk_by(each.entry))}
    )
    half = menu.model.stock_shape.cached_numbers / 2
    run = min(
        range(count), key=lambda place: abs(menu.narrow[place].shape.cached_numbers - half), default=None
    )

    def measure() -> list[Any]:
        errors = []

        def altered(visit: Visit, hidden: list[Tensor]) -> list[Tensor]:
            fits = trials.fits(visit, hidden, menu.narrow)
            errors.append(
                [*(fits[each.entry][1] for each in menu.narrow), *trials.local_errors(visit, hidden)]
            )
            entry = UNCHANGED if run is None else menu.narrow[run].entry
            fitted = (
                trials.block(visit, entry, fits[entry][0]) if visit.layer in menu.shrunk_by(entry) else None
            )
            return trials.outputs(visit.block, fitted, None, hidden)

        losses = trials.rounds.alone(f"Measuring {len(menu.options)} shapes in each layer", layers, altered)
        return [[loss.total, loss.kl, *found] for loss, found in zip(losses, errors, strict=True)]

    entries = [each.entry for each in (*menu.narrow, *menu.local)]
    rows = dict(zip(layers, trials.rounds.remembered((entries, REMAINING_ERROR), measure), strict=True))
    narrow = {
        layer: {
            each.entry: Cost(total + LEAST_LOSS, kl) * ((error + 1e-12) / (errors[run or 0] + 1e-12))
            for each, error in zip(menu.narrow, errors, strict=False)
            if layer in menu.shrunk_by(each.entry)
        }
        for layer, (total, kl, *errors) in rows.items()
    }
    return narrow, {layer: row[2 + count :] for layer, row in rows.items()}


def _grow(rounds: Rounds, menu: Menu) -> dict[int, Cost]:
    """Make layers local, the cheapest first.

    Each step's real loss is shared among the layers that it adds.
    """
    if not (candidates := menu.local_layers):
        return {}
    option, most = menu.local[0], min(len(candidates), most_local(menu.model))
    run = partial(rounds.run, repr(option.shape), option.transform.stand_in(option.shape))
    loss, tried = run(set(), candidates)
    added: dict[int, Cost] = {}
    extra: dict[int, float] = {}

    def cheapest() -> list[int]:
        return sorted(extra.keys() - added.keys(), key=lambda layer: (extra[layer], layer))

    for size in sorted({min(most, math.ceil(share * len(candidates))) for share in GROWTH} - {0}):
        extra |= {layer: other.total - loss.total for layer, other in tried.items()}
        new, rest = cheapest()[: size - len(added)], cheapest()[size - len(added) :]
        before, (loss, tried) = loss, run({*added, *new}, rest[: MOST_TRIALS * (size < most)])
        step = Cost(max(loss.total - before.total, LEAST_LOSS), max(loss.kl - before.kl, 0))
        # A trial is noisy, and can even find a gain.
        weights = [max(extra[layer], step.total / (4 * len(new))) for layer in new]
        added |= {layer: step * (weight / sum(weights)) for layer, weight in zip(new, weights, strict=True)}
        if loss.total > RUINED:
            break
    # The rest are there for a budget that nothing else meets.
    return added | {layer: Cost(RUINED, RUINED) for layer in cheapest()[: most - len(added)]}
