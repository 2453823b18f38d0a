"""Run whole plans, with rough layers, for their real KL and recall. One pass carries them all."""

import itertools
from dataclasses import astuple
from typing import Any

from surgery.calibration.rounds import Loss
from surgery.planner.menu import Entries, Menu, Option
from surgery.planner.trials import REMAINING_ERROR, Trials
from surgery.settings.layer_specs import UNCHANGED
from surgery.transforms.registry import PLANNED

Rounded = tuple[Entries, int | None]  # a plan, and the bits of its cache


def run_plans(trials: Trials, runs: list[Rounded]) -> list[Loss]:
    def measure() -> list[Any]:
        return list(map(astuple, _losses(trials, runs)))

    question = [(sorted(entries.items()), bits) for entries, bits in runs], REMAINING_ERROR
    return [Loss(*each) for each in trials.rounds.remembered(question, measure)]


def _losses(trials: Trials, runs: list[Rounded]) -> list[Loss]:
    rounds, menu, streams = trials.rounds, trials.menu, trials.rounds.activations
    source, batches = list(rounds.embedded), range(len(rounds.batches))
    for place, index in itertools.product(range(len(runs)), batches):
        streams[f"plan-{place}", index] = source[index]
    for visit in rounds.visits(f"Running {len(runs)} plans", source):
        parts = [_parts(menu, entries.get(visit.layer, UNCHANGED)) for entries, _ in runs]
        needed = [each for each in menu.narrow if any(each is narrow for narrow, _ in parts)]
        fits = trials.fits(visit, source, needed)
        blocks = {entry: trials.block(visit, entry, new) for entry, (new, _) in fits.items()}
        for place, ((narrow, local), (_, bits)) in enumerate(zip(parts, runs, strict=True)):
            hidden = [streams[f"plan-{place}", index] for index in batches]
            fitted = blocks[narrow.entry] if narrow else None
            for index, result in enumerate(trials.outputs(visit.block, fitted, local, hidden, bits)):
                streams[f"plan-{place}", index] = rounds.loader.finite(result, visit.layer)
        source[:] = trials.outputs(visit.block, None, None, source)
    return rounds.losses(
        [
            rounds.ends([streams.pop((f"plan-{place}", index)) for index in batches])
            for place in range(len(runs))
        ]
    )


def _parts(menu: Menu, entry: str) -> tuple[Option | None, Option | None]:
    """Its narrow option and its local one."""
    narrow = next((each for each in menu.narrow if f" {entry}".endswith(f" {each.entry}")), None)
    if entry == UNCHANGED or (narrow and narrow.entry == entry):
        return narrow, None
    return narrow, Option(entry, *PLANNED.entry(menu.model, entry))
