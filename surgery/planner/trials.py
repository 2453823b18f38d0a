"""Cheap versions of a block's converted forms, which share one set of statistics."""

from dataclasses import replace
from typing import NoReturn

import torch
from torch import Tensor

from surgery.architecture.weights import AttentionWeights
from surgery.calibration.batches import CalibrationText
from surgery.calibration.block_loader import BlockLoader
from surgery.calibration.blocks import Block
from surgery.calibration.layer import Examples, Layer, Observations, Replacement
from surgery.calibration.refit import error_scale
from surgery.calibration.rounds import Rounds, Visit
from surgery.calibration.statistics import AttentionStatistics, Moments, Observer
from surgery.planner.menu import Menu, Option
from surgery.transforms.registry import PLANNED

# The share of a closed-form fit's error that is left once the layers are refitted and distilled.
REMAINING_ERROR = 0.7
COMPARED_QUERIES = 256


class Trials:
    def __init__(self, rounds: Rounds, menu: Menu) -> None:
        self.rounds, self.menu = rounds, menu
        self._loaders: dict[str, BlockLoader] = {}

    def fits(
        self, visit: Visit, hidden: list[Tensor], options: list[Option]
    ) -> dict[str, tuple[Replacement, float]]:
        """Of narrow options, by entry, with their errors.

        `hidden` is each batch's input to the source's block.
        """
        layer, found = self._layer(visit, hidden), dict[str, tuple[Replacement, float]]()
        for transform in dict.fromkeys(each.transform for each in options):
            own = [each for each in options if each.transform is transform]
            fits = transform.rough_fits(
                layer, [self.menu.model.placed(each.shape, visit.layer) for each in own]
            )
            found |= {each.entry: fit for each, fit in zip(own, fits, strict=True)}
        return found

    def block(self, visit: Visit, entry: str, new: Replacement) -> Block:
        model = self.menu.model
        if entry not in self._loaders:
            shapes = PLANNED.shapes(model, dict.fromkeys(self.menu.shrunk_by(entry), entry))
            self._loaders[entry] = self.rounds.loader.converted(model.with_shapes(shapes))
        loader, old = self._loaders[entry], model.attention_tensors(visit.layer)
        tensors = {name: tensor for name, tensor in visit.tensors.items() if name not in old}
        tensors |= Layer(model, visit.layer, visit.tensors, torch.Generator()).to_store(
            new, loader.architecture
        )
        return loader.block(visit.layer, tensors, visit.precise)

    def outputs(
        self,
        source: Block,
        fitted: Block | None,
        local: Option | None,
        hidden: list[Tensor],
        bits: int | None = None,
    ) -> list[Tensor]:
        """Each batch's, with a narrow option's `fitted` block, a `local` option, or both."""
        positions = [batch.positions for batch in self.rounds.batches]

        def run(block: Block) -> list[Tensor]:
            block = block.rounded(bits)
            if local is None:
                return [block.at(at)(states)[1] for at, states in zip(positions, hidden, strict=True)]
            heads = block.at(positions[0]).attention_call(hidden[0][0]).heads
            attend = local.transform.stand_in(local.shape)(heads)
            return [
                block.at(at).with_attention(states, attend)
                for at, states in zip(positions, hidden, strict=True)
            ]

        if fitted is None:
            return run(source)
        return [
            exact.lerp(rough, REMAINING_ERROR) for exact, rough in zip(run(source), run(fitted), strict=True)
        ]

    def local_errors(self, visit: Visit, hidden: list[Tensor]) -> list[float]:
        """Of the heads' outputs with each local option, at the end of the first context."""
        heads = visit.block.at(self.rounds.batches[0].positions).attention_call(hidden[0][0]).heads
        last = replace(heads, query=heads.query[:, :, -COMPARED_QUERIES:])
        exact, attends = (
            last.attended().float(),
            (o.transform.stand_in(o.shape)(heads) for o in self.menu.local),
        )
        return [(attend(last) - exact).square().mean().item() for attend in attends]

    def _layer(self, visit: Visit, hidden: list[Tensor]) -> Layer:
        block, batches, runtime = visit.block, self.rounds.batches, self.rounds.runtime
        generator = torch.Generator().manual_seed(visit.layer)

        def gather(weights: AttentionWeights) -> AttentionStatistics:
            inputs = list(map(block.attention_inputs, hidden))
            later = Moments.of(each[:, 1:].flatten(0, 1) for each in inputs)
            first, span = (
                Moments.of(each[:, 0] for each in inputs),
                max(batch.positions.span for batch in batches),
            )
            observer = Observer(weights, later, first, block.rotary_frequencies(), span)
            for batch, states in zip(batches, hidden, strict=True):
                if batch.role == "fit":
                    placed = block.at(batch.positions)
                    scale = error_scale(block.bypass(states), placed.attend(states)[1])
                    observer.add(placed.attention_call(states[0]), scale[0], batch.weights[0], generator)
            return observer.statistics()

        observed = Observations(
            gather, Examples(CalibrationText("", []), _no_example), runtime, lambda: iter(())
        )
        return Layer(self.menu.model, visit.layer, visit.tensors, generator, observed)


def _no_example(_: int) -> NoReturn:
    raise AssertionError("A rough fit reads only statistics.")
