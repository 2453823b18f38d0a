"""The table that the battery runs over: each family in each layout, built once for all tests."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

import pytest
from filelock import FileLock

import surgery
from surgery.checkpoint.source import Source
from tests import tiny

FIT = {"tokens": 512, "seq_len": 32, "dtype": "float32", "device": "cpu"}
WINDOW = FIT | {"window": 3}
NO_LINEAR = {name: None for name, row in tiny.ROWS.items() if row.linear_module}  # their layer 0 is already
PLAIN = {"mixer": "plain", "query_heads": 8}


@dataclass(frozen=True)
class Layout:
    convert: Callable[[str], dict] | None = None  # the settings of `convert`, given the family
    random_linear: dict | None = None  # or else linear layers with random weights, as `tiny.hybrid` takes
    quick: Sequence[str] = (
        "llama",
        "opt",
    )  # the families that `make test` runs; `make test-all` runs the rest
    config: dict = field(default_factory=dict)  # by family: changes that it needs, or None if it is refused
    atol: float = 1e-4
    is_variant: bool = False  # of layouts that every family runs, so a third of the families run it


def latent(family):
    normed = tiny.ALL_DECODERS.index(family) % 2 == 1
    return FIT | {"latent_dim": 12, "rope_dim": 4 * tiny.ROWS[family].rotary, "latent_norm": normed}


LAYOUTS = {
    "gqa": Layout(lambda _: {"groups": 2}, quick=tiny.VARIED, atol=2e-5),
    "mqa": Layout(lambda _: {"groups": 1}, atol=2e-5, is_variant=True),
    "fit": Layout(
        lambda _: FIT | {"groups": 2, "method": "fit"},
        quick=(*tiny.VARIED, "olmo2", "granite", "qwen3_next", "gemma3", "qwen3_5"),
    ),
    "latent": Layout(
        latent, quick=(*tiny.UNLIKE, "cohere", "glm4", "smollm3", "llava"), config=tiny.FOR_LATENT
    ),
    "linear and gqa": Layout(
        lambda _: FIT | {"linear_layers": "0", "groups": 2},
        quick=(*tiny.UNLIKE, "stablelm", "granite"),
        config=NO_LINEAR,
    ),
    "linear": Layout(lambda _: FIT | {"linear_layers": "1"}, config=NO_LINEAR, is_variant=True),
    "window": Layout(
        lambda family: WINDOW | {"window_layers": str(int(family in NO_LINEAR))},
        quick=(*tiny.UNLIKE, "stablelm", "gpt_oss", "gemma3", "qwen3_5"),
    ),
    "window logit and gqa": Layout(
        lambda _: WINDOW | {"window_layers": "100%", "sink": "logit", "groups": 2},
        quick=tiny.UNLIKE,
        config=NO_LINEAR | {"gpt_oss": None},
    ),
    "window constant": Layout(
        lambda _: WINDOW | {"window_layers": "1", "sink": "constant"},
        quick=("llama",),
        config={name: None for name, row in tiny.ROWS.items() if row.interleaved_rotary},
        is_variant=True,
    ),
    "windows by head": Layout(
        lambda family: (
            FIT | {"layers": "1: window 3 global 1,3" + "; 0: window 4 global 0" * (family not in NO_LINEAR)}
        ),
        quick=(*tiny.UNLIKE, "cohere", "olmo2", "gpt_oss", "gemma3", "qwen3_5"),
    ),
    "window none and linear": Layout(
        lambda _: WINDOW | {"window_layers": "1", "sink": "none", "linear_layers": "0"},
        config=NO_LINEAR,
        is_variant=True,
    ),
    "window and latent": Layout(
        lambda family: latent(family) | WINDOW | {"window_layers": "50%"},
        config=tiny.FOR_LATENT,
        is_variant=True,
    ),
    "planned": Layout(
        lambda _: FIT | {"layers": "0: heads 1; 1: window 3 heads 2"},
        quick=tiny.UNLIKE,
        config=NO_LINEAR,
        is_variant=True,
    ),
    "uneven": Layout(lambda _: FIT | {"layers": "1: heads 2"}, config=NO_LINEAR, is_variant=True),
    "random first": Layout(random_linear={0: {}}, quick=tiny.UNLIKE, config=NO_LINEAR, is_variant=True),
    "random last": Layout(random_linear={1: PLAIN}, config=NO_LINEAR, is_variant=True),
    "random all": Layout(random_linear={0: PLAIN, 1: {}}, config=NO_LINEAR, is_variant=True),
}


@dataclass(frozen=True)
class Case:
    """Read-only: other tests share its folders."""

    family: str
    layout: Layout
    source: Path
    folder: Path
    settings: dict  # of `convert`
    result: dict  # what it returned

    @property
    def close(self):
        return {"atol": self.layout.atol, "rtol": 1e-4}

    @property
    def architecture(self):
        return Source.locate(self.folder).architecture


def rows(wanted=lambda layout, settings: True):
    """(family, layout's name, whether `make test` runs it)."""
    return [
        (family, name, family in layout.quick)
        for place, family in enumerate(tiny.ALL_DECODERS)
        for turn, (name, layout) in enumerate(LAYOUTS.items())
        if family in layout.quick or not layout.is_variant or (place + turn) % 3 == 0
        if layout.config.get(family, {}) is not None
        and wanted(layout, layout.convert and layout.convert(family))
    ]


def over(wanted=lambda layout, settings: True):
    """Runs a test on each case that is `wanted`."""
    cases = [
        pytest.param((family, name), id=f"{family}-{name}", marks=[] if quick else [pytest.mark.exhaustive])
        for family, name, quick in rows(wanted)
    ]
    return pytest.mark.parametrize("case", cases, indirect=True)


def build(root, family, name):
    layout, home = LAYOUTS[name], root / f"{family}-{name.replace(' ', '-')}"
    source, folder, saved = home / "model-source", home / "model", home / "result.json"
    settings = layout.convert(family) if layout.convert else {}
    settings |= {"data": home / "text.txt"} if "tokens" in settings else {}
    with FileLock(f"{home}.lock"):  # workers share `root`
        if not saved.exists():
            home.mkdir(exist_ok=True)
            (home / "text.txt").write_text(tiny.prose(), encoding="utf-8")
            if layout.convert:
                tiny.save(tiny.build(family, **layout.config.get(family, {})), source)
                result = asdict(surgery.convert(source, **settings, output=folder))
            else:
                tiny.hybrid(family, layout.random_linear, folder)
                result = {}
            saved.write_text(json.dumps(result))
    return Case(family, layout, source, folder, settings, json.loads(saved.read_text()))
