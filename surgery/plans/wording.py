"""A conversion in words: for a folder's name, a sweep's point, a table and the model card."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from typing import Any

from surgery.architecture.model import Architecture, Shape
from surgery.common import markdown
from surgery.common.units import format_bytes
from surgery.modeling.latent_shape import LatentShape
from surgery.modeling.linear_shape import LinearShape
from surgery.modeling.softmax_shape import SoftmaxShape
from surgery.modeling.window_shape import WindowShape
from surgery.settings.convert import SINK_WORDS, ConvertSettings

HOW_HEADS_ARE_SHARED = {
    "mean": "averaged in runs of consecutive heads",
    "first": "cut to the first of each run of heads",
    "random": "drawn at random",
    "fit": "fitted to the source",
}
LONGEST_LIST = 11  # of layers, in a label


def folder_name(settings: ConvertSettings, converted: Architecture) -> str:
    """What follows the source's name in the default output's."""
    parts = []
    if settings.layers or settings.has_budget:
        parts.append(
            "planned" if settings.layers else re.sub(r"[^\w.]+", "-", labels(settings)[0]).strip("-")
        )
    if settings.widens:
        parts.append("widened")
    if settings.window_layers:
        parts.append(f"window{len(converted.layers_of(WindowShape))}")
    if settings.sink not in (None, "first"):
        parts.append(str(settings.sink))
    if settings.linear_layers:
        parts.append(f"linear{len(converted.layers_of(LinearShape))}")
    if settings.latent_dim:
        parts.append(f"mla{settings.latent_dim}")
    if settings.groups:
        parts.append("mqa" if settings.groups == 1 else f"gqa{settings.groups}")
    if settings.method != settings.default_method:
        parts.append(str(settings.method))
    return "-".join(parts)


def labels(settings: ConvertSettings) -> list[str]:
    """Its methods and their sizes, in brief."""

    def brief(layers: str) -> str:
        return layers if len(layers) <= LONGEST_LIST else f"{layers[:8]}..."

    parts = ["given plan"] if settings.layers else []
    if settings.has_budget:
        parts.append(
            f"plan {_amount(settings.max_cache)}" if settings.max_cache else f"plan KL {settings.max_kl:g}"
        )
    if settings.window_layers:
        parts.append(f"window {brief(settings.window_layers)} x {settings.window}, {settings.sink}")
    if settings.linear_layers:
        parts.append(f"linear {brief(settings.linear_layers)}")
    if settings.latent_dim:
        parts.append(f"MLA {settings.latent_dim}" + (f"+{settings.rope_dim}" if settings.rope_dim else ""))
    if settings.groups:
        parts.append(f"{settings.method} {'MQA' if settings.groups == 1 else f'GQA-{settings.groups}'}")
    return parts


def describe_conversion(settings: ConvertSettings) -> Iterator[str]:
    """Sentences, in Markdown."""
    if settings.layers:
        yield f"Its layers were given the shapes {markdown.code(settings.layers)}."
    if size := settings.max_cache:
        cache = "the cache" if size < 1 else "cache a sequence"
        yield f"A search chose what sees only a window, for {_amount(size)} of {cache}."
    if settings.max_kl:
        yield f"A search chose what sees only a window, for a KL of at most {settings.max_kl:g}."
    if settings.widens:
        yield "Its linear layers were given more value heads."
    if settings.window_layers:
        window = f"a window of {settings.window:,} tokens and {SINK_WORDS[str(settings.sink)]}"
        yield f"Layers {markdown.code(settings.window_layers)} were given {window}."
    elif settings.sink:
        yield f"Its windowed layers were refitted to have {SINK_WORDS[settings.sink]}."
    if settings.linear_layers:
        yield f"Layers {markdown.code(settings.linear_layers)} were swapped to linear attention."
    if settings.latent_dim:
        sizes = f"a latent of {settings.latent_dim} and a rotary key of {settings.rope_dim}"
        yield f"Attention was converted to MLA, with {sizes}."
    if settings.groups:
        yield f"K/V heads were reduced to {settings.groups}, {HOW_HEADS_ARE_SHARED[str(settings.method)]}."


def describe_layers(model: Architecture) -> list[str]:
    """Sentences about the layers that are not ordinary attention."""
    sentences = []
    if native := model.layers - len(model.convertible_layers):
        sentences.append(
            f"{native} of its {model.layers} layers are linear in the source, and stay as they are."
        )
    latents = _alike(
        {layer: shape.with_window(None) for layer, shape in model.layers_of(LatentShape).items()}
    )
    for latent, layers in latents.items():
        where = f"latent layers {layers}" if len(latents) > 1 else "latent layers"
        sizes = f"a latent of {latent.latent_dim} and a rotary key of {latent.rope_dim}"
        sentences.append(f"In {where}, all heads share {sizes}.")
    if latents:
        sentences[-1] += " Under tensor parallelism, every GPU holds the whole of them."
    for linear, layers in _alike(model.layers_of(LinearShape)).items():
        keys = f"{linear.query_heads} query and {linear.key_heads} key heads of size {linear.key_dim}"
        values = f"{linear.value_heads} value heads of size {linear.value_dim}"
        sentences.append(f"Linear layers {layers}: {linear.mixer}, {keys}, {values}.")
    windowed = model.layers_of(WindowShape)
    for window, layers in _alike(
        {n: replace(s, global_heads=(), own_window=None) for n, s in windowed.items()}
    ).items():
        sentences.append(
            f"Windowed layers {layers}: the last {window.window:,} tokens, and {SINK_WORDS[window.sink]}."
        )
    if kept := sum(len(shape.global_heads) for shape in windowed.values()):
        sentences.append(
            f"Of their {sum(s.kv_heads for s in windowed.values())} K/V heads, {kept} stay global."
        )
    return sentences


def list_layers(model: Architecture) -> list[dict[str, Any]]:
    """Each layer's shape, for JSON."""
    return [json.loads(json.dumps({"kind": shape.kind} | asdict(shape))) for shape in model.shapes]


def other_kind(model: Architecture) -> str | None:
    """The label of its layers that are not ordinary attention, if it has any."""
    others = (shape for shape in model.shapes if type(shape) is not SoftmaxShape and shape.convertible)
    return next(("windowed" if isinstance(shape, WindowShape) else shape.label for shape in others), None)


def _alike(shapes: Mapping[int, Shape]) -> dict[Shape, str]:
    """Each distinct shape, with the layers that have it."""
    return {each: ", ".join(str(n) for n in shapes if shapes[n] == each) for each in shapes.values()}


def _amount(size: float) -> str:
    return f"{100 * size:.3g}%" if size < 1 else format_bytes(size)
