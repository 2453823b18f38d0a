"""One step of the search: run the model as it is chosen so far, and score every unit by two gradients.

With d the change that making a unit local brings to attention's output, the loss's gradient g gives the slope
g.d. A sample f of the Fisher matrix gives the curvature (f.d)^2. docs/methods/search.md has the rest.
"""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from surgery.architecture.cache_types import CacheType
from surgery.calibration.held_out import whole_answers
from surgery.data.marked import KINDS, RECALL
from surgery.inference.blocks import Block
from surgery.inference.call import Attend, Heads
from surgery.inference.head import Head
from surgery.inference.quality import LOGITS_PER_CHUNK
from surgery.inference.runner import BlockRunner, Stream, Visit
from surgery.methods.layer import StandIn
from surgery.modeling.summary import FittedSummary
from surgery.modeling.window_kernel import Reach
from surgery.planner.allocation import Choice
from surgery.planner.menu import Menu
from surgery.text.batches import Batch
from surgery.transforms.registry import TRANSFORMS

ANSWER_WEIGHT = 0.3  # of the KL on answers, beside that on the text
RUN = 8  # neighbouring tokens whose effects are summed before they are squared


class Scores(NamedTuple):
    losses: Tensor  # KL on the text and on the answers, and the share of the answers that come back whole
    # [3, 3, layers, units]: the slope, the curvature, and that with twice the window; each early in the text,
    # late in it, and on the questions after it
    units: Tensor


@dataclass
class Scorer:
    runner: BlockRunner
    menu: Menu
    norm: nn.Module
    head: Head
    summaries: dict[int, dict[int, FittedSummary]] = field(default_factory=dict)  # by layer and window
    _resident: dict[int, Block] = field(default_factory=dict)  # while the device has room
    _stand_ins: dict[int, Attend] = field(default_factory=dict)  # fitted on a step's own document

    def summary(self, layer: int, window: int, readers: list[int] | None = None) -> FittedSummary:
        """The one that was fitted for the nearest window."""
        fitted = self.summaries[layer]
        summary = fitted[min(fitted, key=lambda size: abs(math.log(size / window)))]
        return summary if readers is None else FittedSummary(*(each[readers] for each in summary))

    def block(self, visit: Visit) -> Block:
        if visit.layer not in self._resident:
            if not self.runner.activations.reserve(sum(tensor.nbytes for tensor in visit.tensors.values())):
                return visit.block
            self._resident[visit.layer] = visit.block
        return self._resident[visit.layer]

    def forward(
        self, stream: Stream, choice: Choice, cache: CacheType | None, keeps_inputs: bool = False
    ) -> Tensor:
        """The last block's output, for a stream of one document."""
        self._stand_ins.clear()

        def chosen(visit: Visit) -> Block:
            return (
                self.block(visit)
                .rounded(cache)
                .attending(partial(self._attended, visit.layer, choice, False))
            )

        return self.runner.forward(stream, chosen, keeps_inputs=keeps_inputs).pop(0)

    def step(
        self, stream: Stream, batch: Batch, wanted: Tensor, choice: Choice, seed: int, widens: bool
    ) -> Scores:
        menu, cache = self.menu, self.menu.settings.cache
        hidden = self.forward(stream, choice, cache, keeps_inputs=True)
        with torch.enable_grad():
            states = self.norm(hidden.requires_grad_())[0]
        losses, by_states = _loss_gradients(self.head, states.detach(), wanted[0], batch, menu.window, seed)
        gradients = [torch.autograd.grad(states, hidden, each, retain_graph=True)[0] for each in by_states]
        units = torch.zeros(3, 3, menu.model.layers, menu.model.stock_shape.kv_heads if menu.by_head else 1)
        asked = _first_question(batch) // RUN

        def back(visit: Visit) -> None:
            layer, seen = visit.layer, list[tuple[Heads, Tensor]]()

            def attend(heads: Heads) -> Tensor:
                seen.append((heads, self._attended(layer, choice, False, heads)))
                return seen[0][1]

            inputs = self.runner.kept_input(stream, layer).requires_grad_()
            with torch.enable_grad():
                result = self.block(visit).rounded(cache).attending(attend).at(batch.positions).output(inputs)
            leaves = [inputs, *(output for _, output in seen)]
            slope, sample = (
                torch.autograd.grad(result, leaves, each, retain_graph=True, allow_unused=True)
                for each in gradients
            )
            gradients[:], by_output = (slope[0], sample[0]), [*slope[1:], *sample[1:]]
            if layer in menu.local:
                with self.runner.runtime.autocast():
                    units[:, :, layer] = _summed(
                        self._effects(layer, choice, *seen[0], by_output, widens), asked
                    )

        layers = range(menu.model.layers - 1, min(menu.local) - 1, -1)
        self.runner.run(stream, back, layers=layers)
        return Scores(losses, units)

    def _effects(
        self, layer: int, choice: Choice, heads: Heads, output: Tensor, by_output: list[Tensor], widens: bool
    ) -> Tensor:
        """[3, units, runs]: g.d, f.d, and f.d with twice the window."""
        count = self.menu.model.stock_shape.kv_heads if self.menu.by_head else 1
        is_local = torch.tensor(
            [(layer, head) in choice.units for head in range(count)], device=output.device
        )
        is_local = is_local.repeat_interleave(output.shape[2] // count)[:, None]
        other = self._attended(layer, choice, True, heads)
        whole, local = other.where(is_local, output).float(), output.where(is_local, other).float()

        def along(gradient: Tensor, change: Tensor) -> Tensor:  # [units, runs]
            by_token = (gradient * change)[0].view(change.shape[1], count, -1).sum(dim=2).T
            return F.pad(by_token, (0, -by_token.shape[1] % RUN)).unflatten(1, (-1, RUN)).sum(dim=2)

        slope, sample = (along(each, local - whole) for each in by_output)
        wider = sample
        if widens:
            reach = Reach(2 * choice.window, summary=self.summary(layer, 2 * choice.window))
            wider = along(by_output[1], heads.attended(reach) - whole)
        return torch.stack([slope, sample, wider]).cpu()

    def _attended(self, layer: int, choice: Choice, flipped: bool, heads: Heads) -> Tensor:
        """With the chosen units local, or if `flipped` the others."""
        menu, shape = self.menu, self.menu.model.shapes[layer]
        count = heads.key.shape[1]
        is_local = [((layer, h if menu.by_head else 0) in choice.units) != flipped for h in range(count)]
        if not any(is_local):
            return heads.attended()
        if layer not in self.summaries:
            if layer not in self._stand_ins:
                stand_in: StandIn = TRANSFORMS[type(menu.local[layer])].stand_in(menu.local[layer])
                with torch.no_grad(), torch.autocast(heads.key.device.type, enabled=False):
                    self._stand_ins[layer] = stand_in(heads)
            return self._stand_ins[layer](heads)
        window = menu.window_in(layer, choice.window)
        window, outputs, order = min(window, shape.sliding_window or window), [], []
        for local in (True, False):
            if own := [head for head in range(count) if is_local[head] == local]:
                order += (readers := menu.model.stock_shape.readers(own))
                reach = Reach(window, summary=self.summary(layer, window, readers)) if local else None
                outputs.append(heads.only(own, readers).attended(reach).to(heads.value.dtype))
        return torch.cat(outputs, dim=2)[:, :, torch.tensor(order).argsort().tolist()]


def _first_question(batch: Batch) -> int:
    """Its position, or the document's length. Questions are marked as no kind."""
    assert batch.kinds is not None
    is_asked = (batch.kinds[0] < 0) | (batch.kinds[0] == KINDS.index(RECALL))
    return int((is_asked.cumsum(dim=0) == 0).sum())


def _summed(effects: Tensor, asked: int) -> Tensor:
    """One layer's `Scores.units`. The questions start at the run `asked`."""
    parts = torch.cat([effects[:1], effects[1:].square()]).tensor_split([asked // 2, asked], dim=2)
    return torch.stack([part.sum(dim=2) for part in parts], dim=1)


def _loss_gradients(
    head: Head, ours: Tensor, theirs: Tensor, batch: Batch, window: int, seed: int
) -> tuple[Tensor, list[Tensor]]:
    """The losses of `Scores`, and g and f by the final states. Later tokens count more."""
    assert batch.kinds is not None
    targets, is_answer = batch.tokens[0].roll(-1), batch.kinds[0].roll(-1) == KINDS.index(RECALL)
    ramp = (
        torch.linspace(0.5, 1.5, len(targets))
        * ~is_answer
        * (torch.arange(len(targets)) >= min(window, len(targets) // 4))
    )
    on_text, on_answers = ramp / ramp.sum(), is_answer / is_answer.sum().clamp(min=1)
    weights = (on_text + ANSWER_WEIGHT * on_answers).to(ours.device)[:, None]
    size, generator = max(1, LOGITS_PER_CHUNK // 8 // len(head.weight)), torch.Generator().manual_seed(seed)
    size = max(size, 128)
    # Random signs on the roots of the probabilities sample the Fisher matrix with less noise than labels do.
    signs = (torch.randint(2, (size, len(head.weight)), generator=generator) * 2.0 - 1).to(ours.device)
    parts = []
    for own, wanted, weight in zip(ours.split(size), theirs.split(size), weights.split(size), strict=True):
        logits, log_source = head.logits(own), head.log_probabilities(wanted)
        log_own = logits.log_softmax(dim=1, dtype=torch.float32)
        roots, source = (log_own / 2).exp_(), log_source.exp()
        probabilities, noise = roots.square(), roots.mul_(signs[: len(own)])
        noise.addcmul_(probabilities, noise.sum(dim=1, keepdim=True), value=-1)
        by_logits = probabilities.sub_(source), noise
        slope, sample = (head.through(each, logits).to(head.weight) @ head.weight for each in by_logits)
        flips = torch.randint(2, (len(own), 1), generator=generator).to(weight) * 2 - 1
        kl = log_source.sub_(log_own).mul_(source).sum(dim=1)
        parts.append((kl, logits.argmax(dim=1), slope * weight, sample * weight.sqrt() * flips))
    kl, likeliest, *gradients = map(torch.cat, zip(*parts, strict=True))
    right = whole_answers(likeliest.cpu() == targets, is_answer).float()
    return torch.stack(
        [kl.cpu() @ on_text, kl.cpu() @ on_answers, right.sum() / max(1, len(right))]
    ), gradients
