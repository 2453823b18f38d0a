"""What a hybrid's linear layers must beat: a map of the current token, and a sliding window with a sink.

python benchmarks/linear_controls.py HYBRID SOURCE --data wiki.valid.raw --score wiki.test.raw

Each control takes the place of the same layers in the source. The window holds as many bytes as the state.
"""

from contextlib import ExitStack
from functools import partial
from typing import Any

import click
import records
import torch
from torch import Tensor, nn

from surgery.architecture.model import DTYPE_BYTES, Architecture
from surgery.calibration.refit import error_scale
from surgery.calibration.regression import Correction, Regression
from surgery.checkpoint.loading import blocks_of, load_model
from surgery.checkpoint.source import Source
from surgery.data.corpus import Corpus
from surgery.data.rows import Omissions
from surgery.evaluation.evaluator import Evaluator
from surgery.evaluation.preparation import prepare_evaluator
from surgery.inference.head import Head
from surgery.inference.quality import FinalStates, score
from surgery.settings.measuring import EvalSettings
from surgery.transforms.linear import linear_shapes

DAMPING = 0.03


class TokenMap(nn.Module):
    """On its first call it fits itself, to bring its block's hidden states to `goal`."""

    def __init__(self, goal: Tensor, block_inputs: list[Tensor]) -> None:
        super().__init__()
        self._goal, self._block_inputs = goal, block_inputs
        self._map: Correction | None = None

    def forward(self, hidden_states: Tensor, **_: Any) -> tuple[Tensor, None]:
        if self._map is None:
            hidden, goal, width = self._block_inputs[0], self._goal, hidden_states.shape[-1]
            regression = Regression(width, width, hidden.device, torch.float32)
            regression.add(
                *(t.flatten(0, 1) for t in (hidden_states, goal - hidden, error_scale(hidden, goal)))
            )
            (self._map,) = regression.solve([DAMPING], with_bias=True)
        return self._map(hidden_states), None


def install_token_maps(model: Any, blocks: list[nn.Module], attention: str, sequences: Tensor) -> None:
    block_inputs, goals = [], []

    def note_input(_: nn.Module, args: tuple[Tensor, ...]) -> None:
        block_inputs[:] = args[:1]

    with ExitStack() as hooks:
        for block in blocks:
            hooks.enter_context(block.register_forward_pre_hook(note_input))
            module = block.get_submodule(attention)
            module.register_forward_hook(lambda _, __, output: goals.append(block_inputs[0] + output[0]))
        model.base_model(sequences, use_cache=False)
        for block, goal in zip(blocks, goals, strict=True):
            setattr(block, attention, TokenMap(goal, block_inputs))
        model.base_model(sequences, use_cache=False)


def window_tokens(hybrid: Architecture, source: Architecture, layer: int) -> int:
    width = DTYPE_BYTES[source.dtype]
    return hybrid.shapes[layer].state_bytes(width) // source.shapes[layer].cache_bytes(1, width)


def mask_to_window(held: int, _: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    hidden = args[0] if args else kwargs["hidden_states"]
    positions = torch.arange(hidden.shape[1], device=hidden.device)
    distance = positions[:, None] - positions
    visible = (distance >= 0) & ((distance < held - 1) | (positions == 0))
    return args, kwargs | {"attention_mask": visible[None, None]}


def report(name: str, model: Any, head: Head, evaluator: Evaluator) -> dict[str, Any]:
    hidden = [model.base_model(w[None].to(model.device), use_cache=False)[0][0] for w in evaluator.sequences]
    quality = score(evaluator.sequences, FinalStates(name, hidden, head))
    recall = evaluator.probes[-1].score(model)
    return {"Those layers hold": name, "Perplexity": quality.perplexity, "Copy, %": 100 * recall.copy}


@click.command(help=__doc__)
@click.argument("hybrid")
@click.argument("source")
@click.option("--data", required=True)
@click.option("--score", "scored", required=True, help="Text to score, which must not be --data.")
@click.option("--tokens", default=16_384, help="To fit the maps on, in one batch.")
@torch.no_grad()
def main(hybrid: str, source: str, data: str, scored: str, tokens: int) -> None:
    swapped, original = Source.locate(hybrid).architecture, Source.locate(source)
    evaluator, family = (
        prepare_evaluator(original, EvalSettings(data=scored, dtype="float32")),
        swapped.family,
    )
    model = load_model(original, evaluator.runtime)
    head = Head.of(model, original.architecture)
    blocks = {layer: blocks_of(model, swapped)[layer] for layer in linear_shapes(swapped)}
    held = {layer: window_tokens(swapped, original.architecture, layer) for layer in blocks}
    with ExitStack() as hooks:
        for layer, block in blocks.items():
            attention, narrow = block.get_submodule(family.attention), partial(mask_to_window, held[layer])
            hooks.enter_context(attention.register_forward_pre_hook(narrow, with_kwargs=True))
        windowed = report(f"A window of {sorted(set(held.values()))} tokens", model, head, evaluator)
    sequences = evaluator.encoder.cut(
        evaluator.encoder.joined(Corpus(data).items(Omissions()), Omissions(), tokens), evaluator.seq_len
    )
    install_token_maps(model, list(blocks.values()), family.attention, sequences.to(model.device))
    mapped = report("A map of the current token", model, head, evaluator)
    converted = load_model(Source.locate(hybrid), evaluator.runtime)
    linear = report("Linear attention", converted, Head.of(converted, swapped), evaluator)
    records.save([linear, windowed, mapped], source)


if __name__ == "__main__":
    main()
