"""Find the layers that can best do without softmax, by what the model loses when each one does.

Fitting every layer to find out would double the run. So a layer is *blurred* instead: it keeps its attention
to the last few tokens and to the first, and spreads the rest evenly, which a decaying state can also do.
Each blurred variant then runs to the logits beside the source, still with one block in memory.
"""

import torch
from torch import Tensor

from surgery.calibration.activations import Activations
from surgery.calibration.batches import CalibrationText
from surgery.calibration.block_loader import BlockLoader
from surgery.calibration.blocks import Block
from surgery.calibration.call import AttentionCall, attention_from
from surgery.checkpoint.reader import TensorReader
from surgery.common.progress import track
from surgery.common.runtime import Runtime
from surgery.inference.head import Head
from surgery.inference.loss import TeacherLogits, summed_loss
from surgery.results.calibration import LayerRank

SEQUENCES, LONGEST_SEQUENCE = 3, 512  # the last sequence is for recall
NEAR = 8


def ranking_cost(layers: int, tokens: int, seq_len: int) -> float:
    """In forward passes over the calibration text."""
    return (layers + 3) / 2 * SEQUENCES * min(seq_len, LONGEST_SEQUENCE) / tokens


def rank_layers(
    reader: TensorReader, text: CalibrationText, activations: Activations, runtime: Runtime, seed: int
) -> list[LayerRank]:
    """The cheapest to swap comes first. Text and recall count alike, each as a share of all layers' loss."""
    architecture, loader = reader.architecture, BlockLoader(reader.architecture, runtime)
    (hidden,) = loader.embed(reader, [_sequences(text, seed)])
    layers = range(architecture.layers)
    for layer in track(layers, "Ranking the layers"):
        tensors = reader.read_all(reader.names(layer))
        block = loader.block(layer, tensors, loader.needs_fp32(layer, tensors, hidden[:1]))
        for earlier in range(layer):
            activations["blurred", earlier] = block(activations["blurred", earlier])[1]
        activations["blurred", layer] = _blurred_block(block, hidden)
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
        ours = activations.pop(("blurred", layer))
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


def _blurred_block(block: Block, hidden: Tensor) -> Tensor:
    heads = torch.stack([_blurred_heads(block.attention_call(sequence)) for sequence in hidden])
    return block.finish(hidden, block.bypass(hidden) + block.attention_output(heads))[1]


def _blurred_heads(call: AttentionCall) -> Tensor:
    """[tokens, heads x head_dim]."""
    heads, length, _ = call.query.shape
    key, value = (t.float().repeat_interleave(heads // len(t), dim=0) for t in (call.key, call.value))
    positions = torch.arange(length, device=key.device)
    distance = positions[:, None] - positions
    visible = distance >= 0 if call.visible is None else call.visible
    attention = attention_from(call.query.float() * call.scaling @ key.mT, visible, call.cap)
    far = visible & (distance >= NEAR) & (positions > 0)
    even = (attention * far).sum(dim=-1, keepdim=True) / far.sum(dim=-1, keepdim=True).clamp(min=1)
    return (torch.where(far, even, attention) @ value).transpose(0, 1).flatten(1)
