"""Quality against the minutes that a conversion took, by the quick evaluation.

python benchmarks/minutes.py MODEL "--latent-dim 512 --max-time 2m" "--latent-dim 512 --max-time 6m"
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from conversions import Runs, conversion_benchmark
from quality import evaluated


def rows(runs: Runs) -> Iterator[dict[str, Any]]:
    for flags, run in runs.by_flags.items():
        result = evaluated(
            run.output, Path(f"{run.output}.quick.json"), quick=True, rivals=False, **runs.scoring
        )
        yield {
            "Conversion": f"`{flags}`",
            "Minutes": run.seconds / 60,
            "Tokens": run.result["calibration"]["tokens"],
            "KL, worst kind": max(result.kl_by_kind.values()),
            "Log-probability of facts": result.model.recall[-1].log_probability,
            "The source's": result.baseline.recall[-1].log_probability,
        }


if __name__ == "__main__":
    conversion_benchmark(rows, __doc__)()
