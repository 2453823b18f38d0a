"""Cheap versions of a block's converted forms, which share one set of statistics."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import NoReturn

import torch
from torch import Tensor

from surgery.architecture.weights import AttentionWeights
from surgery.inference.block_loader import BlockLoader
from surgery.inference.blocks import Block
from surgery.inference.call import AttentionCall
from surgery.inference.runner import Visit
from surgery.methods.balancing import balanced
from surgery.methods.layer import Examples, Layer, Observations, Replacement, RoughFits
from surgery.methods.regression import error_scale
from surgery.methods.statistics import AttentionStatistics, observe
from surgery.modeling.layer_shape import LayerShape
from surgery.planner.menu import Menu, Option
from surgery.planner.rounds import Rounds
from surgery.plans.entries import read_plan
from surgery.settings.layer_specs import UNCHANGED
from surgery.transforms.base import Transform

# The share of a closed-form fit's error that is left once the layers are refitted and distilled. But a rough
# fit is scored on its own text, which flatters it: all of its error counts at this few tokens a dimension.
REMAINING_ERROR, FEW_TOKENS_PER_DIMENSION = 0.7, 4
COMPARED_QUERIES = 256


class Trials:
    def __init__(self, rounds: Rounds, menu: Menu) -> None:
        self.rounds, self.menu = rounds, menu
        self._loaders: dict[str, BlockLoader] = {}
        tokens = sum(batch.tokens.numel() for batch in rounds.batches if batch.role == "fit")
        flattered = (FEW_TOKENS_PER_DIMENSION * menu.model.hidden / tokens) ** 0.5
        self.error_share = min(1, max(REMAINING_ERROR, flattered))

    def attended(self, block: Block, local: Option | None, hidden: list[Tensor]) -> list[Tensor]:
        """Each batch's states after attention, with any `local` option's stand-in."""
        positions = [batch.positions for batch in self.rounds.batches]
        if local:
            heads = block.at(positions[0]).attention_call(hidden[0][0]).heads
            block = block.attending(local.transform.stand_in(local.shape)(heads))
        return [block.at(at).attend(states)[1] for at, states in zip(positions, hidden, strict=True)]

    def finished(self, block: Block, hidden: list[Tensor], attended: list[Tensor]) -> list[Tensor]:
        """Each batch's output. Both lists may have only its last tokens."""
        return [
            block.at(batch.positions.last(states.shape[1])).finish(states, after)[1]
            for batch, states, after in zip(self.rounds.batches, hidden, attended, strict=True)
        ]

    def block(self, visit: Visit, entry: str, new: Replacement) -> Block:
        model = self.menu.model
        if entry not in self._loaders:
            shapes = read_plan(model, dict.fromkeys(self.menu.shrunk_by(entry), entry))
            self._loaders[entry] = self.rounds.runner.loader.converted(model.with_shapes(shapes))
        loader, layer = self._loaders[entry], Layer(model, visit.layer, visit.tensors, torch.Generator())
        return loader.block(
            visit.layer, visit.tensors_with(layer.to_store(new, loader.architecture)), visit.precise
        )

    def local_errors(self, visit: Visit, hidden: list[Tensor]) -> list[float]:
        """Of the heads' outputs with each local option, at the end of the first context."""
        heads = visit.block.at(self.rounds.batches[0].positions).attention_call(hidden[0][0]).heads
        last = replace(heads, query=heads.query[:, :, -COMPARED_QUERIES:])
        exact = last.attended().float()
        attends = (each.transform.stand_in(each.shape)(heads) for each in self.menu.unrestricted.local)
        return [(attend(last) - exact).square().mean().item() for attend in attends]

    def layer(self, visit: Visit, hidden: list[Tensor], cache_bits: int | None) -> Layer:
        """`hidden` is each batch's input to the source's block."""
        block, batches, runtime = visit.block, self.rounds.batches, self.rounds.runtime
        generator = torch.Generator().manual_seed(visit.layer)

        fitted = [
            (batch, states) for batch, states in zip(batches, hidden, strict=True) if batch.role == "fit"
        ]

        def calls() -> Iterator[AttentionCall]:
            return (block.at(batch.positions).attention_call(states[0]) for batch, states in fitted)

        def gather(weights: AttentionWeights) -> AttentionStatistics:
            inputs = list(map(block.attention_inputs, hidden))
            # The input's size stands for the output's, which would take a run of attention.
            weighted = (
                (call, error_scale(states, states)[0], batch.weights[0])
                for (batch, states), call in zip(fitted, calls(), strict=True)
            )
            span = max(batch.positions.span for batch in batches)
            return observe(weights, inputs, inputs, weighted, block.rotary_frequencies(), span, generator)

        observed = Observations(gather, Examples([], _no_example), runtime, calls)
        return Layer(self.menu.model, visit.layer, visit.tensors, generator, observed, cache_bits)


class LayerFits:
    """The narrow options of one layer, each fitted when it is asked for."""

    def __init__(
        self, trials: Trials, visit: Visit, hidden: list[Tensor], cache_bits: int | None = None
    ) -> None:
        self._trials, self._visit = trials, visit
        self._layer = trials.layer(visit, list(hidden), cache_bits)
        self._methods: dict[tuple[Transform, bool], RoughFits] = {}
        self._blocks: dict[str, Block] = {}

    def error(self, option: Option) -> float:
        return self._method(option).error(self._shape(option))

    def block(self, option: Option) -> Block:
        if option.entry not in self._blocks:
            new = Replacement(self._method(option).fit(self._shape(option)))
            self._blocks[option.entry] = self._block(option.entry, new)
        return self._blocks[option.entry]

    @cached_property
    def unchanged(self) -> Block:
        """As a conversion would leave it, which for a rounded cache is balanced."""
        if self._layer.cache_bits and self._layer.index in self._layer.model.convertible_layers:
            return self._block(UNCHANGED, Replacement(self._layer.weights))
        return self._visit.block

    def _block(self, entry: str, new: Replacement) -> Block:
        new = balanced(new, self._layer) if self._layer.cache_bits else new
        return self._trials.block(self._visit, entry, new)

    def _method(self, option: Option) -> RoughFits:
        # An engine's own options may differ from the others in more than their size.
        key = option.transform, option.entry in self._trials.menu.unrestricted.options
        if key not in self._methods:
            self._methods[key] = option.transform.rough_fits(self._layer, self._shape(option))
        return self._methods[key]

    def _shape(self, option: Option) -> LayerShape:
        return self._layer.model.placed(option.shape, self._layer.index)


def _no_example(_: int) -> NoReturn:
    raise AssertionError("A rough fit reads only statistics.")
