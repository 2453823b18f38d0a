"""Run whole plans, with rough layers, for their real KL and recall. One pass carries them all."""

import itertools
from dataclasses import astuple
from typing import Any

from torch import Tensor

from surgery.inference.blocks import Block
from surgery.inference.call import Heads
from surgery.planner.menu import Entries, Menu, Option
from surgery.planner.rounds import Loss
from surgery.planner.trials import LayerFits, Trials
from surgery.settings.layer_specs import UNCHANGED
from surgery.transforms.registry import PLANNED

Rounded = tuple[Entries, int | None]  # a plan, and the bits of its cache


def run_plans(trials: Trials, runs: list[Rounded]) -> list[Loss]:
    def measure() -> list[Any]:
        return list(map(astuple, _losses(trials, runs)))

    plans = [(sorted(entries.items()), bits) for entries, bits in runs]
    question = plans, trials.error_share, trials.menu.settings.cache_dtype
    return [Loss(*each) for each in trials.rounds.remembered(question, measure)]


def _losses(trials: Trials, runs: list[Rounded]) -> list[Loss]:
    rounds, menu, streams = trials.rounds, trials.menu, trials.rounds.activations
    source, batches = list(rounds.embedded), range(len(rounds.batches))
    for place, index in itertools.product(range(len(runs)), batches):
        streams[f"plan-{place}", index] = source[index]
    parts = [{layer: _parts(menu, entry) for layer, entry in entries.items()} for entries, _ in runs]
    fitted = (layer for each in parts for layer, (narrow, _) in each.items() if narrow)
    last_fit = menu.model.layers - 1 if menu.settings.cache_bits else max(fitted, default=0)
    for visit in rounds.visits(f"Running {len(runs)} plans", source):
        fits = LayerFits(trials, visit, source, menu.settings.cache_bits)
        for place, (entries, bits) in enumerate(runs):
            narrow, local = parts[place].get(visit.layer, (None, None))
            hidden = [streams[f"plan-{place}", index] for index in batches]
            block = fits.unchanged if entries else visit.block  # a rounded cache alone converts nothing
            outputs = _outputs(trials, block, fits.block(narrow) if narrow else None, local, hidden, bits)
            for index, result in enumerate(outputs):
                streams[f"plan-{place}", index] = rounds.loader.finite(result, visit.layer)
        if visit.layer < last_fit:
            source[:] = _outputs(trials, visit.block, None, None, source, None)
    return rounds.losses(
        [
            rounds.ends([streams.pop((f"plan-{place}", index)) for index in batches])
            for place in range(len(runs))
        ]
    )


def _outputs(
    trials: Trials,
    source: Block,
    fitted: Block | None,
    local: Option | None,
    hidden: list[Tensor],
    bits: int | None,
) -> list[Tensor]:
    """Each batch's, with a narrow option's `fitted` block, a `local` option, both or neither."""
    if not (fitted or local):
        pairs = zip(trials.rounds.batches, hidden, strict=True)
        return [
            source.rounded(bits).at(batch.positions).with_attention(states, Heads.attended)
            for batch, states in pairs
        ]
    attended = trials.attended((fitted or source).rounded(bits), local, hidden)
    if fitted and trials.error_share < 1 and not bits:  # a mean of two roundings would hide their noise
        exact = trials.attended(source, local, hidden)
        attended = [start.lerp(end, trials.error_share) for start, end in zip(exact, attended, strict=True)]
    return trials.finished(source, hidden, attended)


def _parts(menu: Menu, entry: str) -> tuple[Option | None, Option | None]:
    """Its narrow option and its local one."""
    options = *menu.narrow, *menu.unrestricted.narrow
    narrow = next((each for each in options if f" {entry}".endswith(f" {each.entry}")), None)
    if entry == UNCHANGED or (narrow and narrow.entry == entry):
        return narrow, None
    return narrow, Option(entry, *PLANNED.entry(menu.model, entry))
