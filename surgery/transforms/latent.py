"""Multi-head latent attention (MLA)."""

from typing import TYPE_CHECKING

from surgery.modeling.latent_shape import LatentShape
from surgery.transforms.base import Transform

if TYPE_CHECKING:
    from surgery.methods.layer import Layer, Replacement


class Latent(Transform):
    def apply(self, layer: "Layer", shape: LatentShape, method: str | None) -> "Replacement":
        from surgery.methods.latent import fit_latent
        from surgery.methods.layer import Replacement

        return Replacement(fit_latent(*layer.for_solving, shape, layer.cache.bits if layer.cache else None))
