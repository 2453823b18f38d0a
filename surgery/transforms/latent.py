"""The shape of a conversion to latent attention, or why there can be none. No torch."""

from surgery.architecture.model import Architecture
from surgery.errors import SurgeryError
from surgery.modeling.latent_shape import LatentShape
from surgery.settings.base import ConvertSettings

WIDEST_DEFAULT_ROPE_DIM = 64  # DeepSeek's


def default_rope_dim(source: Architecture, latent_dim: int) -> int:
    """Halved until it is a quarter of the cache at most, since more starves the latent."""
    width = min(WIDEST_DEFAULT_ROPE_DIM, source.head_dim) * source.family.rotary
    while 3 * width > latent_dim and width % 4 == 0:
        width //= 2
    return width


def plan_latent(source: Architecture, settings: ConvertSettings) -> LatentShape:
    assert settings.latent_dim is not None
    if obstacle := _obstacle(source):
        raise SurgeryError(f"{source.name} {obstacle}, so it cannot have latent attention. Use --groups.")
    rope_dim = settings.rope_dim
    if rope_dim is None:
        rope_dim = default_rope_dim(source, settings.latent_dim)
    if rope_dim and not source.family.rotary:
        raise SurgeryError(f"{source.name} has no rotary positions. Leave out --rope-dim.")
    if source.family.rotary and (rope_dim % 2 or not rope_dim):
        raise SurgeryError(
            f"RoPE turns dimensions in pairs, so --rope-dim must be 2, 4, 6... and not {rope_dim}."
        )
    if settings.latent_dim + rope_dim >= source.cached:
        raise SurgeryError(
            f"{source.name} caches {source.cached} numbers a token in each layer, so a latent of "
            f"{settings.latent_dim} and a rotary key of {rope_dim} save nothing. Lower one of them."
        )
    if settings.latent_dim > source.hidden:
        raise SurgeryError(
            f"A latent of {source.hidden}, the hidden size of {source.name}, already loses nothing. "
            f"Use --latent-dim {source.hidden} or less."
        )
    if settings.latent_norm and settings.latent_dim < 2:
        raise SurgeryError("A norm would leave nothing of a latent of 1. Raise --latent-dim.")
    return LatentShape(
        query_heads=source.query_heads,
        head_dim=source.head_dim,
        latent_dim=settings.latent_dim,
        rope_dim=rope_dim,
        normed=bool(settings.latent_norm),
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
    return None
