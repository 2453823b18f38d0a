"""Measure what each option costs in each layer. A budget decides only how far the local layers grow.

One option of each sort is run for its real KL. The others are priced from it, by the error of their output.
"""

import math
from collections.abc import Container, Iterator
from dataclasses import astuple, dataclass, fields, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from surgery.inference.runner import Visit
from surgery.planner.menu import Entries, Menu, Option, most_local
from surgery.planner.rounds import OPENING_SHARE, Loss, Rounds
from surgery.planner.trials import LayerFits, Trials

GROWTH = 0.3, 0.45, 0.55, 0.65, 0.75, 0.82, 1.0  # the shares of the layers at which the local set is run
RUINED = 0.6  # a loss past which it grows no further
MOST_TRIALS, LEAST_LOSS = 8, 1e-5
# The narrow option that is run is the nearest to this share of a layer's cache. A large one's loss is noise.
RUN_SHARE = 1 / 3
SAMPLE_STEP = 6  # an option that shares no work with it is fitted in one layer of so many


@dataclass(frozen=True)
class Cost:
    total: float = 0.0  # with recall and openings
    kl: float = 0.0

    @classmethod
    def of(cls, loss: Loss) -> "Cost":
        """Recall counts in full, since a model meets both of the verdict's limits at about the same KL."""
        return cls(loss.kl + loss.recall_kl + OPENING_SHARE * loss.opening_kl, loss.kl)

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.total + other.total, self.kl + other.kl)

    def __mul__(self, factor: float) -> "Cost":
        return Cost(self.total * factor, self.kl * factor)


@dataclass(frozen=True)
class Costs:
    order: list[int]  # in which layers become local. Each one's cost assumes that those before it are
    measured: int  # how many of them have been run
    local: dict[int, dict[str, Cost]]  # by layer, then entry
    narrow: dict[int, dict[str, Cost]]

    def of(self, entries: Entries) -> Cost:
        """A combined entry, which is a local one and then a narrow one, costs their sum."""
        total = Cost()
        for layer, entry in entries.items():
            total += next(
                (c for part, c in self.local.get(layer, {}).items() if entry.startswith(part)), Cost()
            )
            total += next(
                (c for part, c in self.narrow.get(layer, {}).items() if entry.endswith(part)), Cost()
            )
        return total

    def keeping(self, narrow: Container[str]) -> "Costs":
        """With only those narrow options."""
        kept = {n: {e: cost for e, cost in costs.items() if e in narrow} for n, costs in self.narrow.items()}
        return replace(self, narrow=kept)

    def with_narrow_times(self, factor: float) -> "Costs":
        scaled = {n: {e: cost * factor for e, cost in costs.items()} for n, costs in self.narrow.items()}
        return replace(self, narrow=scaled)


def measure_costs(trials: Trials) -> Iterator[Costs]:
    """Each has run more local layers than the last. The caller may stop when it has enough."""
    (narrow, errors), menu = _narrow_costs(trials), trials.menu
    for option in menu.narrow:
        if option.entry not in menu.unrestricted.options:
            _price_by_size(option, menu, narrow)

    def local(layer: int, cost: Cost) -> dict[str, Cost]:
        if menu.settings.engine:  # it serves one size of window
            return {menu.local[0].entry: cost}
        pairs = zip(menu.local, errors[layer], strict=True)
        return {option.entry: cost * _ratio(error, errors[layer][0]) for option, error in pairs}

    for added, measured in _grow(trials.rounds, menu):
        yield Costs(
            list(added), measured, {layer: local(layer, cost) for layer, cost in added.items()}, narrow
        )


def _price_by_size(option: Option, menu: Menu, narrow: dict[int, dict[str, Cost]]) -> None:
    """An option that only an engine has is priced from the measured one that is most like it."""
    size = option.shape.cached_numbers
    near = min(
        menu.unrestricted.narrow,
        key=lambda each: (each.transform is not option.transform, abs(each.shape.cached_numbers - size)),
    )
    for costs in (narrow[layer] for layer in menu.shrunk_by(option.entry)):
        costs[option.entry] = costs[near.entry] * (near.shape.cached_numbers / size)


def _ratio(error: float, reference: float) -> float:
    return (error + 1e-12) / (reference + 1e-12)


def _narrow_costs(trials: Trials) -> tuple[dict[int, dict[str, Cost]], dict[int, list[float]]]:
    """Also gives the errors of each layer's local options, which the same pass finds.

    A fit's whole loss counts: refits will remove part of it, but layers lose more together than their sum.
    """
    menu, rounds = trials.menu.unrestricted, trials.rounds
    layers = sorted(
        {*menu.local_layers, *(layer for each in menu.narrow for layer in menu.shrunk_by(each.entry))}
    )
    size = RUN_SHARE * menu.model.stock_shape.cached_numbers
    run = min(reversed(menu.narrow), key=lambda each: abs(each.shape.cached_numbers - size), default=None)
    sampled = layers[min(SAMPLE_STEP, len(layers)) // 2 :: SAMPLE_STEP]

    def ratios(fits: LayerFits, layer: int) -> list[float]:
        """Of each option's error to that of the one that is run. NaN where it is not measured."""
        assert run is not None
        reference = fits.error(run)
        alike = [
            each for each in menu.narrow if each.transform is run.transform and run.transform.sizes_share_work
        ]
        measured = menu.narrow if layer in sampled else [run, *alike]
        return [_ratio(fits.error(each), reference) if each in measured else math.nan for each in menu.narrow]

    def measure() -> list[Any]:
        found = []

        def altered(visit: Visit, hidden: list[Tensor]) -> list[Tensor]:
            fits = LayerFits(trials, visit, hidden)
            found.append([*(ratios(fits, visit.layer) if run else []), *trials.local_errors(visit, hidden)])
            block = fits.block(run) if run and visit.layer in menu.shrunk_by(run.entry) else visit.block
            attended = trials.attended(block, None, hidden)
            return trials.finished(visit.block, rounds.ends(hidden), rounds.ends(attended))

        losses = rounds.alone(f"Measuring {len(menu.options)} shapes in each layer", layers, altered)
        return [[*astuple(loss), *errors] for loss, errors in zip(losses, found, strict=True)]

    entries = [each.entry for each in (*menu.narrow, *menu.local)]
    rows = torch.tensor(rounds.remembered((entries, RUN_SHARE, SAMPLE_STEP), measure), dtype=torch.float64)
    losses, factors, local = rows.split([len(fields(Loss)), len(menu.narrow), len(menu.local)], dim=1)
    factors = factors.where(~factors.isnan(), factors.nanmean(dim=0))
    narrow = {
        layer: {
            each.entry: (Cost.of(Loss(*loss)) + Cost(LEAST_LOSS)) * factor
            for each, factor in zip(menu.narrow, row, strict=True)
            if layer in menu.shrunk_by(each.entry)
        }
        for layer, loss, row in zip(layers, losses.tolist(), factors.tolist(), strict=True)
    }
    return narrow, dict(zip(layers, local.tolist(), strict=True))


def _grow(rounds: Rounds, menu: Menu) -> Iterator[tuple[dict[int, Cost], int]]:
    """Make layers local, the cheapest first. After each step, gives their costs and how many have run.

    Each step's real loss is shared among the layers that it adds.
    """
    candidates = menu.local_layers
    if not (most := min(len(candidates), most_local(menu.model))):
        yield {}, 0
        return
    option = menu.local[0]
    run = partial(rounds.run, repr(option.shape), option.transform.stand_in(option.shape))
    loss, tried = run(set(), candidates)
    added: dict[int, Cost] = {}
    extra: dict[int, float] = {}

    def cheapest() -> list[int]:
        return sorted(extra.keys() - added.keys(), key=lambda layer: (extra[layer], layer))

    for size in sorted({min(most, math.ceil(share * len(candidates))) for share in GROWTH}):
        extra |= {layer: other.total - loss.total for layer, other in tried.items()}
        new, rest = cheapest()[: size - len(added)], cheapest()[size - len(added) :]
        before, (loss, tried) = loss, run({*added, *new}, rest[:MOST_TRIALS] if size < most else [])
        step = Cost(max(Cost.of(loss).total - Cost.of(before).total, LEAST_LOSS), max(loss.kl - before.kl, 0))
        least = max(loss.total - before.total, LEAST_LOSS) / (4 * len(new))
        weights = [max(extra[layer], least) for layer in new]  # a trial is noisy, and can even find a gain
        added |= {layer: step * (weight / sum(weights)) for layer, weight in zip(new, weights, strict=True)}
        # The rest are there for a budget that nothing else meets.
        yield added | {layer: Cost(RUINED, RUINED) for layer in cheapest()[: most - size]}, size
        if loss.total > RUINED:
            return
