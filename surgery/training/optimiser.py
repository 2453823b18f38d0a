"""Adam with a step size for each tensor, and clipping for each part. docs/methods/uptraining.md says why."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from surgery.checkpoint.reader import TensorReader
from surgery.modeling.layer_shape import Part
from surgery.training.distributed import Distributed, own_part, placed_like
from surgery.training.parts import LORA_DOWN, LORA_UP, adapted_weight, as_stored, part_of, spec_of
from surgery.training.plan import TrainingJob
from surgery.training.value_heads import value_ratio

BETAS = 0.6, 0.95  # the usual momentum of 0.9 overshoots in a short run
MOMENTS = "exp_avg", "exp_avg_sq"
DEFAULT_CLIP = 1.0
WARM_UP_SHARE, LONGEST_WARM_UP = 0.05, 200


def rate_share(step: int, steps: int, progress: float) -> float:
    """A share of the peak rate: up in a line, then down in a line to 0 as `progress` reaches 1."""
    warmed = max((step + 1) / min(LONGEST_WARM_UP, WARM_UP_SHARE * steps), progress / WARM_UP_SHARE)
    return min(1.0, warmed) * (1 - progress)


class Optimiser:
    def __init__(
        self,
        trained: dict[str, nn.Parameter],
        job: TrainingJob,
        rates: dict[Part, float],
        distributed: Distributed,
    ) -> None:
        self.trained, self._distributed, settings = trained, distributed, job.settings
        self._parts: dict[Part, list[nn.Parameter]] = defaultdict(list)
        reader, groups = TensorReader(job.source), []
        for name, weight in trained.items():
            part = part_of(name, reader.architecture)
            self._parts[part].append(weight)
            peak = settings.lr.get(part, settings.lr.get("default"))
            if peak is None:
                peak = rates[part] * _step_unit(name, weight, reader)
            if settings.scale_value_lr and part == "v":
                peak *= math.sqrt(value_ratio(name, reader.architecture))
            groups.append({"params": [weight], "peak": peak})
        self._limits = {
            part: settings.clip.get(part, settings.clip.get("default", DEFAULT_CLIP)) for part in self._parts
        }
        self._adam = torch.optim.Adam(groups, betas=BETAS, fused=not distributed.sharded)

    def gradient_norms(self) -> dict[Part, float]:
        squares = torch.stack([sum_of_squares(_gradients(weights)) for weights in self._parts.values()])
        squares = self._distributed.summed(squares) if self._distributed.sharded else squares
        return dict(zip(self._parts, squares.sqrt().tolist(), strict=True))

    def step(self, norms: dict[Part, float], share_of_peak: float) -> None:
        for part, limit in self._limits.items():
            if 0 < limit < norms[part]:
                for gradient in _gradients(self._parts[part]):
                    gradient.mul_(limit / norms[part])
        for group in self._adam.param_groups:
            group["lr"] = share_of_peak * group["peak"]
        self._adam.step()
        self._adam.zero_grad()

    def state(self) -> Iterator[tuple[str, Tensor]]:
        for name, weight in self.trained.items():
            yield f"weight/{name}", weight
            yield from ((f"{moment}/{name}", self._adam.state[weight][moment]) for moment in MOMENTS)

    @torch.no_grad()
    def restore(self, read: Callable[[str], Tensor], steps: int) -> None:
        state = {}
        for index, (name, weight) in enumerate(self.trained.items()):
            weight.copy_(placed_like(read(f"weight/{name}"), weight))
            state[index] = {moment: placed_like(read(f"{moment}/{name}"), weight) for moment in MOMENTS}
            state[index]["step"] = torch.tensor(float(steps))
        self._adam.load_state_dict(self._adam.state_dict() | {"state": state})


def sum_of_squares(tensors: list[Tensor]) -> Tensor:
    return torch.stack([torch.linalg.vector_norm(tensor) for tensor in tensors]).square().sum()


def _gradients(weights: list[nn.Parameter]) -> list[Tensor]:
    return [own_part(weight.grad) for weight in weights if weight.grad is not None]


def _step_unit(name: str, weight: Tensor, reader: TensorReader) -> float:
    """The RMS of the checkpoint's weight. A bias goes by its weight's, since its own may be 0."""
    if name.endswith(LORA_DOWN):
        return weight.shape[1] ** -0.5
    if (spec := spec_of(name, reader.architecture)) and spec.logarithmic:
        return 1.0  # the size of a logarithm says nothing about how far it should move
    # Of stacked experts, the first stands for all.
    stored = reader.read(as_stored(adapted_weight(name), torch.empty(1, 2), reader)[0][0]).float()
    if stored.ndim == 1 and "norm" in name:
        stored = stored + (reader.architecture.family.norm_gain_offset or 0.0)
    rms = stored.square().mean().sqrt().item()
    # An adapter's step passes through `rank` features where the weight's own would pass through all.
    return rms * math.sqrt(reader.architecture.hidden / weight.shape[1]) if name.endswith(LORA_UP) else rms
