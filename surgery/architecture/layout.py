"""The `surgery` key of a bundled checkpoint's config: the kind and shape of each layer. No torch."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from surgery.errors import SurgeryError
from surgery.modeling.families import FORMAT_VERSION
from surgery.modeling.latent_shape import LatentShape
from surgery.modeling.linear_shape import LinearShape

FIRST_FORMATS = {"stock": 1, "grouped": 1, "linear": 2, "latent": 3}


@dataclass(frozen=True)
class GroupedShape:
    query_heads: int
    kv_heads: int
    head_dim: int
    bias: bool


@dataclass(frozen=True)
class Layout:
    softmax: GroupedShape | LatentShape | None = None  # of every layer that is not linear. None is stock
    linear: Mapping[int, LinearShape] = field(default_factory=dict)

    @classmethod
    def read(cls, name: str, config: dict[str, Any], layers: int) -> "Layout":
        try:
            if (version := config["surgery"]["format_version"]) > FORMAT_VERSION:
                raise SurgeryError(
                    f"{name} has checkpoint format {version}, and this version reads up to {FORMAT_VERSION}. "
                    "Upgrade surgery."
                )
            shapes = dict(zip(range(layers), map(_shape, config["surgery"]["layers"]), strict=True))
            linear = {layer: shape for layer, shape in shapes.items() if isinstance(shape, LinearShape)}
            (softmax,) = {shapes[layer] for layer in shapes.keys() - linear.keys()} or {None}
        except (KeyError, TypeError, ValueError) as error:
            raise SurgeryError(
                f"{name}: the `surgery` key of config.json is damaged. Convert it again."
            ) from error
        return cls(softmax, linear)

    def described(self, layers: int) -> dict[str, Any]:
        shapes = [self.linear.get(layer, self.softmax) for layer in range(layers)]
        entries = [{"kind": _KINDS[type(shape)], **(asdict(shape) if shape else {})} for shape in shapes]
        return {"format_version": max(FIRST_FORMATS[entry["kind"]] for entry in entries), "layers": entries}


_KINDS: dict[type, str] = {
    type(None): "stock",
    GroupedShape: "grouped",
    LinearShape: "linear",
    LatentShape: "latent",
}


def _shape(entry: dict[str, Any]) -> Any:
    kind = {name: kind for kind, name in _KINDS.items()}[entry["kind"]]
    return kind(**{key: value for key, value in entry.items() if key != "kind"})
