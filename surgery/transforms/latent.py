"""Multi-head latent attention (MLA)."""

from typing import TYPE_CHECKING

from surgery.modeling.latent_shape import LatentShape
from surgery.transforms.base import Transform

if TYPE_CHECKING:
    from surgery.methods.layer import Layer, Replacement, RoughFits


class Latent(Transform):
    sizes_share_work = True

    def apply(self, layer: "Layer", shape: LatentShape, method: str | None) -> "Replacement":
        from surgery.methods.latent import fit_latent
        from surgery.methods.layer import Replacement

        return Replacement(fit_latent(*layer.for_solving, shape, layer.cache_bits))

    def rough_fits(self, layer: "Layer", first: LatentShape) -> "RoughFits":
        from surgery.methods.latent import RoughLatents

        return RoughLatents(*layer.for_solving, first, layer.cache_bits)
