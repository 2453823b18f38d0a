"""Multi-head latent attention (MLA). No torch."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from surgery.architecture.model import Architecture
from surgery.errors import SurgeryError
from surgery.modeling.latent_shape import LatentShape
from surgery.settings.base import flag_name
from surgery.settings.choices import Engine
from surgery.settings.convert import ConvertSettings
from surgery.transforms.base import SEE_INSPECT, Change, Room, Transform
from surgery.transforms.group import swept_groups

if TYPE_CHECKING:
    from surgery.methods.layer import Layer, Replacement, RoughFits

WIDEST_DEFAULT_ROPE_DIM = 64  # DeepSeek's
# The latent, the rotary key and a head: the one shape that all of vLLM's dense CUDA kernels for MLA take.
VLLM_LATENT = 512, 64, 128
PLANNED_SIXTEENTHS = 12, 10, 8, 7, 6, 5, 4, 3, 2, 1  # of a layer's cache
# With many K/V heads, a rotary key of one head's width is most of a large latent's error. So a planned key
# doubles at each of these sizes, in heads. Each doubling also enlarges Q.
WIDER_ROPE_AT = 8, 24
BLOCK = 32  # of a rounded cache, which a latent should fill


class Latent(Transform):
    size_keys = "latent_dim", "rope_dim"
    word, entry_form = "latent", "latent R[+r] [normed]"
    sizes_share_work = True

    def check(self, model: Architecture, settings: ConvertSettings) -> None:
        if latent_shape(model):
            raise SurgeryError(
                f"{model.name} already has latent attention. To change it, convert its source again."
            )
        if not self.asked(settings):
            if settings.rope_dim is not None or settings.latent_norm:
                raise SurgeryError(
                    "--rope-dim and --latent-norm describe latent attention. Give --latent-dim too."
                )
            return
        for key, value in settings.shape_settings().items():
            beside = ("window_layers", "window", "sink", "groups", "keep") * bool(settings.window_layers)
            if key not in (*self.size_keys, "latent_norm", "cache_dtype", *beside) and (key, value) != (
                "method",
                "fit",
            ):
                raise SurgeryError(
                    f"--latent-dim fits every layer anew, so it does not go with {flag_name(key)}."
                )

    def plan(self, model: Architecture, settings: ConvertSettings, room: Room) -> Change:
        if settings.engine:  # what its stock form needs, unless the user has said otherwise
            rope_dim = (
                VLLM_LATENT[1]
                if settings.engine == "vllm" and settings.latent_dim == VLLM_LATENT[0]
                else None
            )
            settings = settings.override(
                latent_norm=settings.latent_norm is not False, rope_dim=settings.rope_dim or rope_dim
            )
        shape = _shape(model, settings)
        shapes = {layer: model.placed(shape, layer) for layer in range(model.layers)}
        return Change(shapes, {"rope_dim": shape.rope_dim, "latent_norm": settings.latent_norm})

    def apply(self, layer: "Layer", shape: LatentShape, settings: ConvertSettings) -> "Replacement":
        from surgery.methods.latent import fit_latent
        from surgery.methods.layer import Replacement

        return Replacement(fit_latent(*layer.for_solving(), shape, layer.cache_bits))

    def describe(self, settings: ConvertSettings) -> str:
        sizes = f"a latent of {settings.latent_dim} and a rotary key of {settings.rope_dim}"
        return f"Attention was converted to MLA, with {sizes}."

    def folder_name(self, settings: ConvertSettings, converted: Architecture) -> str:
        return f"mla{settings.latent_dim}"

    def label(self, settings: ConvertSettings) -> str:
        return f"MLA {settings.latent_dim}" + (f"+{settings.rope_dim}" if settings.rope_dim else "")

    def describe_layers(self, model: Architecture) -> Iterator[str]:
        shapes = {n: s.with_window(None) for n, s in enumerate(model.shapes) if isinstance(s, LatentShape)}
        for shape in (distinct := dict.fromkeys(shapes.values())):
            layers = "".join(f" {n}," for n in shapes if shapes[n] == shape) if len(distinct) > 1 else ","
            yield (
                f"In latent layers{layers} all heads share a latent of {shape.latent_dim} and a rotary key "
                f"of {shape.rope_dim}."
                + " Under tensor parallelism, every GPU holds the whole of them."
                * (shape == [*distinct][-1])
            )

    def candidates(self, model: Architecture, engine: Engine | None) -> Iterator[dict[str, Any]]:
        if engine == "vllm":
            yield {"latent_dim": VLLM_LATENT[0], "rope_dim": VLLM_LATENT[1], "latent_norm": True}
            return
        # At the sizes of the grouped points, so that the two can be compared.
        sizes = [2 * groups * model.head_dim for groups in swept_groups(model)]
        for size in sizes or [model.largest_shape.cached_numbers // 2]:
            rope = default_rope_dim(model, size * 3 // 4)
            yield {"latent_dim": min(size - rope, model.hidden), "rope_dim": rope}

    def read(self, model: Architecture, sizes: str) -> LatentShape | None:
        if not (found := re.fullmatch(r"([1-9][0-9]*)(?: ?\+ ?([0-9]+))?( normed)?", sizes)):
            return None
        asked = {
            "latent_dim": int(found[1]),
            "rope_dim": found[2] and int(found[2]),
            "latent_norm": bool(found[3]),
        }
        return _shape(model, ConvertSettings.build(asked))

    def options(self, model: Architecture, settings: ConvertSettings) -> Iterator[str]:
        if settings.engine == "vllm":
            yield "latent {}+{} normed".format(*VLLM_LATENT)
            return
        whole = model.stock_shape.cached_numbers
        step = BLOCK if whole >= 8 * BLOCK else 2
        for size in (whole * count // 16 // step * step for count in PLANNED_SIXTEENTHS):
            doublings = 0 if settings.engine else sum(size >= at * model.head_dim for at in WIDER_ROPE_AT)
            rope = default_rope_dim(model, size * 3 // 4, model.head_dim << doublings)
            if size > rope:
                yield f"latent {min(size - rope, model.hidden)}+{rope}" + " normed" * bool(settings.engine)

    def rough_fits(self, layer: "Layer", first: LatentShape) -> "RoughFits":
        from surgery.methods.latent import RoughLatents

        return RoughLatents(*layer.for_solving(), first, layer.cache_bits)


def latent_shape(model: Architecture) -> LatentShape | None:
    """Without the window of any one layer."""
    return next((shape.with_window(None) for shape in model.shapes if isinstance(shape, LatentShape)), None)


def default_rope_dim(source: Architecture, latent_dim: int, widest: int | None = None) -> int:
    """At most a quarter of the cache, since a wider key leaves too little for the latent."""
    width = (widest or min(WIDEST_DEFAULT_ROPE_DIM, source.head_dim)) * source.family.rotary
    while 3 * width > latent_dim and width % 4 == 0:
        width //= 2
    return width


def _shape(source: Architecture, settings: ConvertSettings) -> LatentShape:
    assert settings.latent_dim is not None
    if obstacle := _obstacle(source):
        raise SurgeryError(f"{source.name} {obstacle}, so it cannot have latent attention. {SEE_INSPECT}")
    rope_dim = settings.rope_dim
    if rope_dim is None:
        rope_dim = default_rope_dim(source, settings.latent_dim)
    if rope_dim and not source.family.rotary:
        raise SurgeryError(f"{source.name} has no rotary positions. Leave out --rope-dim.")
    if source.family.rotary and (rope_dim % 2 or not rope_dim):
        raise SurgeryError(
            f"RoPE rotates dimensions in pairs, so --rope-dim must be 2, 4, 6... and not {rope_dim}."
        )
    if settings.latent_dim + rope_dim >= (cached := source.largest_shape.cached_numbers):
        raise SurgeryError(
            f"{source.name} caches {cached} numbers a token in each layer, so a latent of "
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
    return source.family.latent_obstacle
