"""The package keeps the structure that docs/development.md describes."""

import ast
import re
from functools import cache
from pathlib import Path

import surgery

PACKAGE = Path(surgery.__file__).parent
# Each imports only from the lines below its own. The tree in docs/development.md says what they do.
LAYERS = """
__main__
cli
__init__
api
runs
conversion training
planner
calibration evaluation exporting hub
transforms text reporting
methods
inference
provenance
data
checkpoint plans
engines
results settings
architecture
modeling common
errors
"""
DEPTH = {name: depth for depth, line in enumerate(LAYERS.split("\n")) for name in line.split()}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                package, *inside = (prefix + alias.name).split(".")
                if package == "surgery" and inside != ["__version__"]:
                    yield inside[0] if inside and inside[0] in DEPTH else "__init__"


def test_imports_point_one_way():
    parts = {path: path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in PACKAGE.rglob("*.py")}
    assert set(parts.values()) == DEPTH.keys()
    edges = {(part, other) for path, part in parts.items() for other in imported(path) if other != part}
    assert not {(part, other) for part, other in edges if DEPTH[other] <= DEPTH[part]}


def test_no_chain_of_imports_is_longer_than_fifteen_modules():
    def loaded_with(path):
        """Imports inside a function, or only for a type checker, load nothing."""
        for node in ast.parse(path.read_text("utf-8")).body:
            if isinstance(node, ast.ImportFrom) and (node.level or node.module.startswith("surgery.")):
                base = (path.parent if node.level else PACKAGE.parent).joinpath(*node.module.split("."))
                options = [
                    base.with_suffix(".py"),
                    base / "__init__.py",
                    *(base / f"{n.name}.py" for n in node.names),
                ]
                yield from filter(Path.is_file, options)

    @cache
    def levels(path):
        return 1 + max(map(levels, loaded_with(path)), default=0)

    assert 10 < max(map(levels, PACKAGE.rglob("*.py"))) <= 15


def test_few_modules_lie_at_the_top():
    assert len(list(PACKAGE.glob("*.py"))) <= 6


KNOW_THE_KINDS = (
    "modeling/",
    "engines/",
    "plans/",
    "transforms/",
    "exporting/targets/",
    "training/value_heads.py",
    "architecture/model.py",
    "planner/menu.py",
    "runs/sweep/defaults.py",
    "provenance/migrations.py",
)
KIND_WORDS = re.compile(
    r"(?i)(softmax|grouped|linear|latent)(shape|attention|_layers|_shapes?|_dim)?|mla|all_softmax|recurrent|kind"
)


def conditions(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.If | ast.IfExp | ast.While):
            yield node.test
        elif isinstance(node, ast.comprehension):
            yield from node.ifs
        elif isinstance(node, ast.BoolOp | ast.Compare | ast.Match) or (
            isinstance(node, ast.Call) and ast.unparse(node.func) in ("isinstance", "bool")
        ):
            yield node


def kind_branches(source):
    return {
        node.lineno
        for condition in conditions(ast.parse(source))
        for node in ast.walk(condition)
        if KIND_WORDS.fullmatch(str(getattr(node, "attr", getattr(node, "id", getattr(node, "value", "")))))
        and ast.unparse(node) not in ("F.linear", "kind", "grouped", "argument.kind", "grouped_shapes")
    }


def test_only_a_layers_own_files_branch_on_its_kind():
    samples = (
        "if model.latent: pass",
        "x = isinstance(s, LinearShape)",
        "y = entry['kind'] == 1",
        "z = s.kind or 0",
    )
    assert all(map(kind_branches, samples))
    files = {path.relative_to(PACKAGE).as_posix(): path.read_text("utf-8") for path in PACKAGE.rglob("*.py")}
    found = {name: kind_branches(text) for name, text in files.items() if not name.startswith(KNOW_THE_KINDS)}
    assert not {name: lines for name, lines in found.items() if lines}
