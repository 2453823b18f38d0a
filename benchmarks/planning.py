"""What cost.py measures, for conversions to a budget, with the time of planning over that of all the rest.

python benchmarks/planning.py openai-community/gpt2 "--max-cache 40%" --context 1024
"""

from collections.abc import Iterator
from typing import Any

import cost
from conversions import Runs, conversion_benchmark


def rows(runs: Runs) -> Iterator[dict[str, Any]]:
    for row, run in zip(cost.rows(runs), runs.by_flags.values(), strict=True):
        planning = run.result["plan"]["seconds"]
        yield row | {"Planning, over the rest": planning / (run.result["seconds"] - planning)}


if __name__ == "__main__":
    conversion_benchmark(rows, __doc__)()
