"""The time and peak memory of fitting on 64 tokens of a 2 GB file, beside the same from a 2 MB file.

python benchmarks/sampling.py HuggingFaceTB/SmolLM2-135M-Instruct
"""

import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median
from typing import Any

import click
import records
from processes import measure

SMALL, LARGE = 2 * 10**6, 2 * 10**9
# Only the choice of text, so that a fit does not hide it.
CHOOSE = """
import sys, time
from surgery.checkpoint.files import Source
from surgery.common.runtime import Runtime
from surgery.settings.convert import ConvertSettings
source, started = Source.locate(sys.argv[1]), time.perf_counter()
FitText(source, ConvertSettings.build({"data": sys.argv[2], "tokens": 64}), Runtime.choose()).whole
print(time.perf_counter() - started)
"""


def rows(model: str, folder: Path, repeats: int) -> Iterator[dict[str, Any]]:
    text = "".join(topics.values())
    forms = {
        "lines.txt": text,
        "one-line.txt": " ".join(text.split()),
        "rows.jsonl": "".join(json.dumps({"text": part}) + "\n" for part in text.split("\n\n")),
    }
    for name, content in forms.items():
        path, costs = folder / name, []
        for size in (SMALL, LARGE):
            with path.open("w", encoding="utf-8") as file:
                while file.tell() < size:
                    file.write(content)
            runs = [measure(sys.executable, "-c", CHOOSE, model, path) for _ in range(repeats)]
            choosing, whole = median(float(run.stdout) for run in runs), median(run.seconds for run in runs)
            costs.append((whole, choosing, max(run.peak_gib for run in runs)))
        path.unlink()
        seconds, choosing, memory = (large / small for small, large in zip(*costs, strict=True))
        yield {
            "File": f"`{name}`",
            "2 MB, s": costs[0][0],
            "2 GB, times as long": seconds,
            "Without imports": choosing,
            "Times the memory": memory,
        }


@click.command(help=__doc__)
@click.argument("model")
@click.option("--repeats", default=3)
def main(model: str, repeats: int) -> None:
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        records.save(rows(model, Path(scratch), repeats), model)


if __name__ == "__main__":
    main()
