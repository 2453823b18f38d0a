"""Run whole plans, with rough layers, for their real KL and recall. One pass carries them all."""

from dataclasses import astuple
from typing import Any

from torch import Tensor

from surgery.inference.blocks import Block
from surgery.inference.call import Heads
from surgery.inference.runner import Visit
from surgery.planner.menu import Entries, Menu, Option
from surgery.planner.rounds import Loss
from surgery.planner.trials import LayerFits, Trials
from surgery.plans.entries import read_entry
from surgery.settings.layer_specs import UNCHANGED

Rounded = tuple[Entries, int | None]  # a plan, and the bits of its cache


def run_plans(trials: Trials, runs: list[Rounded]) -> list[Loss]:
    def measure() -> list[Any]:
        return list(map(astuple, _losses(trials, runs)))

    plans = [(sorted(entries.items()), bits) for entries, bits in runs]
    question = plans, trials.error_share, trials.menu.settings.cache_dtype
    return [Loss(*each) for each in trials.rounds.remembered(question, measure)]


def _losses(trials: Trials, runs: list[Rounded]) -> list[Loss]:
    rounds, menu, source = trials.rounds, trials.menu, trials.rounds.stream("hidden")
    streams = [rounds.stream(f"plan-{place}") for place in range(len(runs))]
    parts = [{layer: _parts(menu, entry) for layer, entry in entries.items()} for entries, _ in runs]
    fitted = (layer for each in parts for layer, (narrow, _) in each.items() if narrow)
    last_fit = menu.model.layers - 1 if menu.settings.cache_bits else max(fitted, default=0)

    def step(visit: Visit) -> None:
        fits = LayerFits(trials, visit, list(source), menu.settings.cache_bits)
        for stream, by_layer, (entries, bits) in zip(streams, parts, runs, strict=True):
            narrow, local = by_layer.get(visit.layer, (None, None))
            block = fits.unchanged if entries else visit.block  # a rounded cache alone converts nothing
            outputs = _outputs(
                trials, block, fits.block(narrow) if narrow else None, local, list(stream), bits
            )
            stream.fill(map(visit.finite, outputs))
        if visit.layer < last_fit:
            visit.advance(source, visit.block.attending(Heads.attended))

    rounds.runner.run(source, step, f"Running {len(runs)} plans")
    return rounds.losses([rounds.ends(stream.drain()) for stream in streams])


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
    return narrow, Option(entry, read_entry(menu.model, entry))
