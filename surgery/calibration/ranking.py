"""Rank the layers by what the model loses when each one is converted.

Fitting every layer to find out would double the run, so the transform gives a cheap stand-in for its layer.
Each variant of the model then runs to the logits beside the source, with one block in memory.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from surgery.calibration.activations import Activations
from surgery.calibration.batches import CalibrationText
from surgery.calibration.block_loader import BlockLoader
from surgery.calibration.blocks import Block
from surgery.calibration.call import AttentionCall
from surgery.checkpoint.reader import TensorReader
from surgery.common.progress import track
from surgery.common.runtime import Runtime
from surgery.inference.head import Head
from surgery.inference.loss import TeacherLogits, summed_loss
from surgery.results.calibration import LayerRank

SEQUENCES, LONGEST_SEQUENCE = 3, 512  # the last sequence is for recall

StandIn = Callable[[AttentionCall], Tensor]  # gives the heads' outputs, [tokens, heads x head_dim]


def ranking_cost(layers: int, tokens: int, seq_len: int) -> float:
    """In forward passes over the calibration text."""
    return (layers + 3) / 2 * SEQUENCES * min(seq_len, LONGEST_SEQUENCE) / tokens


def rank_layers(
    reader: TensorReader,
    text: CalibrationText,
    activations: Activations,
    runtime: Runtime,
    seed: int,
    stand_in: StandIn,
) -> list[LayerRank]:
    """The cheapest to swap comes first. Text and recall have equal weight in the ranking."""
    architecture, loader = reader.architecture, BlockLoader(reader.architecture, runtime)
    (hidden,) = loader.embed(reader, [_sequences(text, seed)])
    layers = range(architecture.layers)
    for layer in track(layers, "Ranking the layers"):
        tensors = reader.read_all(reader.names(layer))
        block = loader.block(layer, tensors, loader.needs_fp32(layer, tensors, hidden[:1]))
        for earlier in range(layer):
            activations["variant", earlier] = block(activations["variant", earlier])[1]
        activations["variant", layer] = _with_stand_in(block, hidden, stand_in)
        hidden = loader.finite(block(hidden)[1], layer)

    norm = loader.final_norm(reader)
    head = Head.read(reader).to(runtime.device, runtime.dtype)

    def kl(ours: Tensor, theirs: Tensor) -> float:
        ours, theirs = (norm(states).flatten(0, -2) for states in (ours, theirs))
        return max(
            0.0, summed_loss(ours, head, TeacherLogits(theirs, head), runtime.dtype).item() / len(ours)
        )

    half, losses = hidden.shape[1] // 2, []
    for layer in layers:
        ours = activations.pop(("variant", layer))
        losses.append((kl(ours[:-1, half:], hidden[:-1, half:]), kl(ours[-1, half:], hidden[-1, half:])))
    on_text, on_recall = (sum(column) + 1e-12 for column in zip(*losses, strict=True))
    ranks = [LayerRank(layer, *losses[layer]) for layer in layers]
    return sorted(ranks, key=lambda rank: rank.kl / on_text + rank.recall_kl / on_recall)


def _sequences(text: CalibrationText, seed: int) -> Tensor:
    """The last one's second half repeats its first, which is shuffled so that only recall predicts it."""
    fitted = text.sequences("fit")
    sequences = fitted[torch.arange(SEQUENCES) % len(fitted), :LONGEST_SEQUENCE]
    length, half = sequences.shape[1] - 1, sequences.shape[1] // 2
    order = torch.randperm(length, generator=torch.Generator().manual_seed(seed))[:half]
    sequences[-1, 1:] = sequences[-1, 1:][order].repeat(2)[:length]
    return sequences


def _with_stand_in(block: Block, hidden: Tensor, stand_in: StandIn) -> Tensor:
    heads = torch.stack([stand_in(block.attention_call(sequence)) for sequence in hidden])
    return block.finish(hidden, block.bypass(hidden) + block.attention_output(heads))[1]
