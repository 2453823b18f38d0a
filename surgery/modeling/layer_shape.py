"""The interface of a layer's shape: its cache, its tensors and its module. No torch."""

from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar, Literal, Protocol, Self

from .family import Family, HeadNorms, Packing

Part = Literal["q", "k", "v", "o", "rest"]  # each has a learning rate and a clipping limit


class ModelSizes(Protocol):
    """What a shape needs to know about the model around it."""

    @property
    def family(self) -> Family: ...
    @property
    def hidden(self) -> int: ...
    @property
    def biases(self) -> str: ...
    @property
    def packing(self) -> Packing: ...
    @property
    def head_norms(self) -> HeadNorms | None: ...
    @property
    def stock_shape(self) -> "LayerShape": ...


@dataclass(frozen=True)
class Gain:
    """Factors that tuning may fold into a tensor. An "offset" is added instead, to a logarithm."""

    along: Literal["rows", "columns", "elements", "offset"]
    size: tuple[int, ...]
    stored_less: float = 0  # the tensor holds its values less this


@dataclass(frozen=True)
class TensorSpec:
    size: tuple[int, ...]
    part: Part | None  # None for a buffer, which is never trained
    gain: Gain | None = None
    logarithmic: bool = False


@dataclass(frozen=True)
class HeadGroup:
    """K/V heads that share one cache entry."""

    heads: tuple[int, ...]
    window: int | None


@dataclass(frozen=True)
class LayerShape(ABC):
    """Each kind of layer subclasses this, and is listed in shapes.py. config.json stores its fields."""

    kind: ClassVar[str]  # its name in config.json
    first_format: ClassVar[int]  # the lowest checkpoint format that holds it
    recurrent: ClassVar[bool] = False  # whether it keeps a state in place of keys and values
    own_masks: ClassVar[bool] = False  # whether it finds padding and packed sequences by itself
    convertible: ClassVar[bool] = True
    is_ordinary: ClassVar[bool] = False  # whether any attention kernel of transformers or vLLM runs it

    @property
    def label(self) -> str:
        """Its name in tables."""
        return self.kind

    @property
    def cached_heads(self) -> int:
        """The K/V heads in its cache, which tensor parallelism can divide."""
        return 0

    @property
    def cached_numbers(self) -> int:
        """What each token adds to its cache."""
        return 0

    @abstractmethod
    def tensors(self, model: ModelSizes) -> dict[str, TensorSpec]:
        """By their names in the attention module."""

    @abstractmethod
    def build(self, stock: Any, index: int, config: Any, family: Family) -> Any:
        """The module that replaces the `stock` attention of layer `index`."""

    @property
    def sliding_window(self) -> int | None:
        return getattr(self, "window", None)

    def with_window(self, window: int | None) -> Self:
        """A kind that can slide has a field `window`. Any other is returned as it is."""
        changes: dict[str, Any] = {"window": window} if hasattr(self, "window") else {}
        return replace(self, **changes)

    def without_rotary(self, hidden: int) -> Self:
        """For a layer that has no RoPE."""
        return self

    @property
    def cached_parts(self) -> list[tuple[int, int | None]]:
        """For each entry of its cache: the numbers that a token adds, and its window."""
        return [(self.cached_numbers, self.sliding_window)]

    def cache_bytes(self, tokens: int, itemsize: int) -> int:
        """Of one sequence, without the fixed state."""
        return itemsize * sum(
            min(tokens, window or tokens) * numbers for numbers, window in self.cached_parts
        )

    def products(self, tokens: int) -> int:
        """The multiplications of one token's queries by a cache of that many, or by the state."""
        return 0

    def state_bytes(self, itemsize: int) -> int:
        return 0

    def stated_heads(self, model: ModelSizes) -> int | None:
        """Its K/V heads, if it uses the family's module. The family's own keys state the largest count."""
        return None

    def format_in(self, model: ModelSizes) -> int:
        return self.first_format

    def output_module(self, model: ModelSizes) -> str:
        return "o_proj"

    def entry(self, model: ModelSizes) -> dict[str, Any]:
        """As config.json stores it. A window is stated by the family's own keys."""
        return {"kind": self.kind} | {key: value for key, value in asdict(self).items() if key != "window"}

    @classmethod
    def from_entry(cls, fields: dict[str, Any]) -> Self:
        return cls(**fields)
