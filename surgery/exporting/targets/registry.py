"""Find the stock architecture that can hold a model."""

from surgery.architecture.model import Architecture
from surgery.exporting.targets.base import ExportTarget
from surgery.exporting.targets.bigcode import BigCode
from surgery.exporting.targets.deepseek import DeepSeek
from surgery.exporting.targets.phi import Phi
from surgery.exporting.targets.qwen import Qwen
from surgery.exporting.targets.windows import Granite, Mellum, Ministral, Qwen2Windows
from surgery.modeling.latent_shape import LatentShape
from surgery.results.export import Route
from surgery.transforms.window import window_shapes

TARGETS: dict[str, type[ExportTarget]] = {
    each.model_type: each for each in (Ministral, Qwen2Windows, Mellum, Granite, Qwen, DeepSeek, Phi, BigCode)
}


def open_targets(model: Architecture) -> list[str]:
    """Those that can hold a bundled model, the plainest first."""
    return [name for name, obstacle in _obstacles(model).items() if obstacle is None]


def find_route(model: Architecture) -> Route:
    """The first target with no obstacle, or else the first obstacle."""
    if not model.bundled:
        return Route(model.family.model_type, None)
    if clear := open_targets(model):
        return Route(clear[0], None)
    return Route(
        None, next(iter(_obstacles(model).values()), "No stock architecture has its kinds of layer.")
    )


def _obstacles(model: Architecture) -> dict[str, str | None]:
    if len({(type(s) is LatentShape, s.cached_numbers) for s in model.shapes if s.cached_numbers}) > 1:
        return {
            "": "Its layers cache different sizes, which no stock architecture holds. Convert with --for."
        }
    windowed = bool(window_shapes(model))
    return {
        name: next(t.obstacles(model), None)
        for name, t in TARGETS.items()
        if t.suits(model) and t.holds_windows >= windowed
    }
