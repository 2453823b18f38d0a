"""Find the stock architecture that can hold a model, and whether an engine would load it."""

from surgery.architecture.model import Architecture
from surgery.errors import SurgeryError
from surgery.exporting.targets.base import ExportTarget
from surgery.exporting.targets.bigcode import BigCode
from surgery.exporting.targets.deepseek import DeepSeek
from surgery.exporting.targets.phi import Phi
from surgery.exporting.targets.qwen import Qwen
from surgery.exporting.targets.windows import Granite, Mellum, Ministral, Qwen2Windows
from surgery.results.export import Route
from surgery.settings.choices import Engine
from surgery.transforms.window import window_shapes

TARGETS: dict[str, type[ExportTarget]] = {
    each.model_type: each for each in (Ministral, Qwen2Windows, Mellum, Granite, Qwen, DeepSeek, Phi, BigCode)
}


def find_route(model: Architecture) -> Route:
    """The first target with no obstacle, or else the first obstacle."""
    if not model.bundled:
        return Route(model.family.model_type, None)
    suited = {
        name: t
        for name, t in TARGETS.items()
        if t.suits(model) and t.holds_windows >= bool(window_shapes(model))
    }
    obstacles = {name: next(target.obstacles(model), None) for name, target in suited.items()}
    if clear := [name for name, obstacle in obstacles.items() if obstacle is None]:
        return Route(clear[0], None)
    return Route(None, next(iter(obstacles.values()), "No stock architecture has its kinds of layer."))


def require_engine(model: Architecture, engine: Engine, layers_known: bool = True) -> None:
    """`layers_known` is False while the layers have yet to be chosen by measurement."""
    route = find_route(model)
    target = TARGETS.get(str(route.model_type))
    obstacle = next(target.engine_obstacles(model, engine, layers_known), None) if target else route.obstacle
    if obstacle:
        raise SurgeryError(f"{engine} would not load this conversion of {model.name}. {obstacle}")
