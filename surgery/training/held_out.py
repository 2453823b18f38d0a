"""Measure the student on the sequences that were held out. The teacher reads them once."""

import torch

from surgery.common.runtime import Runtime
from surgery.data.sequences import Sequences
from surgery.errors import SurgeryError
from surgery.inference.loss import Goal, NextTokens, summed_loss
from surgery.inference.quality import perplexity
from surgery.results.training import HeldOut
from surgery.training.models import Student, Teacher


class HeldOutText:
    """Every process measures all of it, which keeps sharded ones in step."""

    @torch.no_grad()
    def __init__(
        self, sequences: Sequences, batch_size: int, teacher: Teacher | None, runtime: Runtime
    ) -> None:
        self.tokens = int(sequences.counted.sum())
        self._batches: list[tuple[Sequences, list[Goal]]] = []
        loss = 0.0
        for batch in sequences.to(runtime.device).split(batch_size):
            goals: list[Goal] = [NextTokens(batch.targets)]
            if teacher:
                logits = teacher.logits(batch)
                loss += summed_loss(logits.hidden, logits.head, goals[0], runtime.dtype).item()
                goals.append(logits)
            self._batches.append((batch, goals))
        self.teacher_perplexity = perplexity(loss / self.tokens) if teacher else None

    @torch.no_grad()
    def measure(self, student: Student) -> HeldOut:
        losses = torch.stack([student(batch, *goals) for batch, goals in self._batches]).sum(dim=0)
        if not losses.isfinite().all():
            raise SurgeryError(
                "The loss on held-out text is not finite. If training had begun, lower --lr. "
                "If not, try --dtype float32, and check the weights of the model and its teacher."
            )
        loss, *kl = (losses / self.tokens).tolist()
        return HeldOut(perplexity(loss), kl[0] if kl else None)
