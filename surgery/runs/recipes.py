"""Find and read recipes. No torch."""

from pathlib import Path

from surgery.common.json_yaml import read_yaml
from surgery.errors import SurgeryError
from surgery.provenance import migrations
from surgery.settings.recipe import Recipe


def shipped_recipes() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    # A wheel holds them inside the package; a checkout, beside it.
    folder = package / "recipes" if (package / "recipes").is_dir() else package.parent / "recipes"
    return dict(sorted((path.stem, path) for path in folder.glob("*.yaml")))


def load_recipe(name: str | Path) -> Recipe:
    shipped = shipped_recipes()
    path = Path(name).expanduser()
    if not path.is_file():
        if str(name) not in shipped:
            raise SurgeryError(
                f"There is no recipe {name}. Give a YAML file, or one of: {', '.join(shipped)}."
            )
        path = shipped[str(name)]
    content = read_yaml(path)
    if not isinstance(content, dict):
        raise SurgeryError(
            f"Recipe {name} must be a YAML mapping with a `stages` list. See `surgery recipes`."
        )
    if content.keys() & {"points", "grid"}:
        raise SurgeryError(f"{name} is a sweep's recipe. Run it with `surgery sweep --recipe`.")
    return Recipe.build(migrations.recipe(content), where=f"Recipe {name}")
