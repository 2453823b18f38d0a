"""Add value heads to a linear layer without changing what it computes."""

import math

import torch
from torch import Tensor

from surgery.modeling.linear_shape import LinearShape

# A new head that nothing reads yet starts unlike its parent, so that training has a use for it.
MEMORY_FACTOR = 4
NOISE = 0.5


def widen(
    tensors: dict[str, Tensor], old: LinearShape, new: LinearShape, generator: torch.Generator
) -> dict[str, Tensor]:
    """Each head is followed by its copies. O reads the first, and has zeros for the rest."""

    def repeated(name: str, old_heads: int, new_heads: int) -> Tensor:
        heads = tensors[name].unflatten(0, (old_heads, -1))
        return heads.repeat_interleave(new_heads // old_heads, dim=0)

    read = torch.arange(new.output_heads) % (new.output_heads // old.output_heads) == 0

    def unread(heads: int) -> Tensor:
        return ~read.view(heads, -1).any(dim=1)

    output = tensors["o_proj.weight"].unflatten(1, (old.output_heads, -1))
    output = output.repeat_interleave(len(read) // old.output_heads, dim=1) * read[:, None]
    values = repeated("v_proj.weight", old.value_heads, new.value_heads)
    size = values.float().square().mean(dim=(1, 2), keepdim=True).sqrt()
    noise = NOISE * size * torch.randn(values.shape, generator=generator)
    values = values + (noise * unread(new.value_heads)[:, None, None]).to(values.dtype)
    changed = {"v_proj.weight": values}
    if old.gated:
        changed["v_taps"] = repeated("v_taps", old.value_heads, new.value_heads)
        changed["z_proj.weight"] = repeated("z_proj.weight", old.output_heads, new.output_heads)
        for name in ("a_proj.weight", "b_proj.weight", "A_log", "dt_bias"):
            changed[name] = repeated(name, old.states, new.states)
        # Successive copies remember longer, shorter, longer still...
        copy = torch.arange(new.states) % (new.states // old.states)
        slower = (copy + 1) // 2 * (-1) ** (copy + 1) * unread(new.states)
        changed["A_log"] -= (math.log(MEMORY_FACTOR) * slower[:, None]).to(changed["A_log"].dtype)
    return (
        tensors
        | {name: t.flatten(0, 1) for name, t in changed.items()}
        | {"o_proj.weight": output.flatten(1)}
    )
