"""What `run` and `recipes` return."""

from dataclasses import dataclass, field

from surgery.results.conversion import Conversion
from surgery.results.evaluation import Evaluation
from surgery.results.export import Push
from surgery.results.training import Uptraining


@dataclass(frozen=True)
class Run:
    """A stage that a resumed run found finished is left out."""

    conversion: Conversion | None
    uptrainings: list[Uptraining]
    evaluations: list[Evaluation]
    widenings: list[Conversion] = field(default_factory=list)  # the converts after the first stage
    push: Push | None = None


@dataclass(frozen=True)
class ShippedRecipe:
    name: str
    description: str
    path: str


@dataclass(frozen=True)
class RecipeList:
    recipes: list[ShippedRecipe]
