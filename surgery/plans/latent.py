"""The shape of multi-head latent attention (MLA)."""

from surgery.architecture.model import Architecture
from surgery.errors import SEE_INSPECT, SurgeryError
from surgery.modeling.latent_shape import LatentShape

WIDEST_DEFAULT_ROPE_DIM = 64  # DeepSeek's


def default_rope_dim(source: Architecture, latent_dim: int, widest: int | None = None) -> int:
    """At most a quarter of the cache, since a wider key leaves too little for the latent."""
    if not source.family.rotary:
        return 0
    width = widest or min(WIDEST_DEFAULT_ROPE_DIM, source.head_dim)
    while 3 * width > latent_dim and width % 4 == 0:
        width //= 2
    return width


def latent_shape(source: Architecture, latent_dim: int, rope_dim: int | None, normed: bool) -> LatentShape:
    if obstacle := _obstacle(source):
        raise SurgeryError(f"{source.name} {obstacle}, so it cannot have latent attention. {SEE_INSPECT}")
    if rope_dim is None:
        rope_dim = default_rope_dim(source, latent_dim)
    if rope_dim and not source.family.rotary:
        raise SurgeryError(f"{source.name} has no rotary positions. Leave out --rope-dim.")
    if source.family.rotary and (rope_dim % 2 or not rope_dim):
        raise SurgeryError(
            f"RoPE rotates dimensions in pairs, so --rope-dim must be 2, 4, 6... and not {rope_dim}."
        )
    if latent_dim + rope_dim >= (cached := source.largest_shape.cached_numbers):
        raise SurgeryError(
            f"{source.name} caches {cached} numbers a token in each layer, so a latent of "
            f"{latent_dim} and a rotary key of {rope_dim} save nothing. Lower one of them."
        )
    if latent_dim > source.hidden:
        raise SurgeryError(
            f"A latent of {source.hidden}, the hidden size of {source.name}, already loses nothing. "
            f"Use --latent-dim {source.hidden} or less."
        )
    if normed and latent_dim < 2:
        raise SurgeryError("A norm would leave nothing of a latent of 1. Raise --latent-dim.")
    return LatentShape(
        query_heads=source.query_heads,
        head_dim=source.head_dim,
        latent_dim=latent_dim,
        rope_dim=rope_dim,
        normed=normed,
        bias="q" in source.biases,
        output_bias="o" in source.biases,
    )


def _obstacle(source: Architecture) -> str | None:
    if source.head_norms:
        return "normalises its keys, which a latent can give only through a linear map"
    if source.feature("clip_qkv"):
        return "clips its keys and values (clip_qkv), which a latent can give only through a linear map"
    if source.feature("attn_logit_softcapping"):
        return "caps its attention logits, which the latent layer does not do"
    return source.family.latent_obstacle
