import ast
from pathlib import Path

import surgery

PACKAGE = Path(surgery.__file__).parent
# Each imports only from the lines below its own. The table in docs/development.md says what they do.
LAYERS = """
__main__
cli
__init__
api
sweeping
pipeline
training
conversion
evaluation exporting hub
reporting
provenance
transforms
methods
calibration
inference
data
checkpoint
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
