"""Load the student and its teacher onto the device: fp32 for what trains, and one copy of what they share."""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.activations import NewGELUActivation

from surgery.architecture.model import Architecture
from surgery.checkpoint.configs import blocks_of
from surgery.checkpoint.loading import load_model
from surgery.checkpoint.reader import TensorReader
from surgery.checkpoint.source import Source
from surgery.common.runtime import Runtime
from surgery.data.sequences import Sequences
from surgery.inference.head import Head
from surgery.inference.loss import Goal, TeacherLogits, summed_loss
from surgery.inference.model_heads import head_of
from surgery.modeling.masks import mask_packed_sequences
from surgery.training.distributed import Distributed
from surgery.training.parts import choose_trained
from surgery.training.plan import TrainingJob


class _States(nn.Module):
    """A model without its head."""

    def __init__(self, model: PreTrainedModel, runtime: Runtime) -> None:
        super().__init__()
        self.model, self._runtime = model, runtime

    def forward(self, sequences: Sequences) -> Tensor:
        return _counted_states(self.model, sequences, self._runtime)


@dataclass(frozen=True)
class Teacher:
    base: nn.Module
    head: Head
    weights: dict[str, nn.Parameter]  # for the student to share; none when they are sharded

    @torch.no_grad()
    def logits(self, sequences: Sequences) -> TeacherLogits:
        return TeacherLogits(self.base(sequences), self.head)


class Student(nn.Module):
    """The loss is part of the forward pass, since FSDP holds the head whole only during that."""

    def __init__(self, model: PreTrainedModel, architecture: Architecture, runtime: Runtime) -> None:
        super().__init__()
        self.model, self._architecture, self._runtime = model, architecture, runtime

    def forward(self, sequences: Sequences, *goals: Goal) -> Tensor:
        """Each goal's loss, summed over the counted positions."""
        hidden = _counted_states(self.model, sequences, self._runtime)
        head = head_of(self.model, self._architecture)
        with torch.autocast(hidden.device.type, enabled=False):
            return torch.stack([summed_loss(hidden, head, goal, self._runtime.dtype) for goal in goals])

    def trained(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}

    def tied_names(self) -> dict[str, list[str]]:
        """All the names of each trained weight."""
        names = defaultdict(list)
        for name, weight in self.model.named_parameters(remove_duplicate=False):
            names[id(weight)].append(name)
        return {name: names[id(weight)] for name, weight in self.trained().items()}


def load_teacher(source: Source, distributed: Distributed) -> Teacher:
    model, runtime = _load_on_host(source), distributed.runtime
    base = _States(model, runtime)
    if distributed.sharded:
        head = head_of(model, source.architecture).to(runtime.device, runtime.dtype, copy=True)
        model.set_output_embeddings(nn.Identity())
        for module in (*blocks_of(model, source.architecture), base):
            distributed.shard(module)
        return Teacher(base, head, {})
    _place(model, runtime, {})
    return Teacher(base, head_of(model, source.architecture), dict(model.named_parameters()))


def load_student(job: TrainingJob, teacher: Teacher | None, distributed: Distributed) -> Student:
    model = _load_on_host(job.source)
    choose_trained(model, architecture := job.source.architecture, job.settings)
    student, blocks = Student(model, architecture, distributed.runtime), blocks_of(model, architecture)
    if job.settings.gradient_checkpointing:
        # transformers' own switch needs training mode, which would also turn dropout on.
        for block in blocks:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    if distributed.sharded:
        # FSDP wants one dtype in a block. One at a time, the host never holds the model in fp32.
        for module in (*blocks, student):
            for weight in module.parameters():
                if weight.dtype != torch.float32:
                    weight.data = weight.data.float()
            distributed.shard(module)
    else:
        _place(model, distributed.runtime, teacher.weights if teacher else {})
    return student


def _load_on_host(source: Source) -> PreTrainedModel:
    """In the stored dtype, so that the weights are mapped from disk and not copied."""
    stored = TensorReader(source).read(next(iter(source.architecture.all_attention_tensors))).dtype
    model = load_model(source, Runtime(torch.device("cpu"), stored))
    for name, module in list(model.named_modules()):
        # The same function in one kernel, which keeps one tensor for the backward pass and not five.
        if isinstance(module, NewGELUActivation):
            model.set_submodule(name, nn.GELU(approximate="tanh"))
    if (family := source.architecture.family).may_ignore_packing and not source.architecture.bundled:
        for block in blocks_of(model, source.architecture):
            mask_packed_sequences(block.get_submodule(family.attention))
    return model


def _place(model: PreTrainedModel, runtime: Runtime, shareable: dict[str, nn.Parameter]) -> None:
    for name, weight in model.named_parameters():
        dtype = torch.float32 if weight.requires_grad else runtime.dtype
        weight.data = weight.data.to(runtime.device, dtype, copy=True)
        twin = shareable.get(name.replace(".base_layer.", "."))
        if not weight.requires_grad and twin is not None and torch.equal(weight, twin):
            weight.data = twin.data
    model.to(runtime.device)  # its buffers


def _counted_states(model: PreTrainedModel, sequences: Sequences, runtime: Runtime) -> Tensor:
    with runtime.autocast():
        return sequences.states(model)[sequences.counted]
