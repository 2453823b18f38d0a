"""The default evaluation after `surgery convert MODEL FLAGS`, for each set of flags, beside rounded caches.

python benchmarks/quality.py openai-community/gpt2 "--groups 4" "--groups 4 --method fit" "--latent-dim 512"

Without the --folder of an earlier run, --unchanged saves the hours that the other methods would take.
"""

import json
import math
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click
import records
from conversions import Runs, conversion_benchmark
from pydantic import TypeAdapter

import surgery
from surgery.common.json_yaml import write_json
from surgery.results.evaluation import Evaluation, Recall


def _row(name: str, share: float, kls: dict[str, float], recall: Recall | None) -> dict[str, Any]:
    row: dict[str, Any] = {"Conversion": name, "Cache, %": 100 * share}
    row |= {f"KL, {text}": kl for text, kl in kls.items()}
    if recall and recall.passkey is not None:
        row |= {
            f"Facts of {recall.facts}": round(recall.passkey * recall.facts),
            "Log-probability": recall.log_probability,
        }
    return row


def model_row(name: str, result: Evaluation) -> dict[str, Any]:
    row = _row(name, result.cache_share, result.kl_by_kind, result.model.recall[-1])
    return row | {"Verdict": result.verdict.decision}


def reference_rows(result: Evaluation) -> Iterator[dict[str, Any]]:
    yield _row("The source", 1.0, dict.fromkeys(result.kl_by_kind), result.baseline.recall[-1])
    for rival in result.rivals:
        if rival.of == "baseline":
            yield _row(f"Its cache in {rival.bits} bits", rival.cache_share, rival.kl_by_kind, rival.recall)


def evaluated(path: Path | str, kept: Path, **settings: Any) -> Evaluation:
    if not kept.exists():
        write_json(kept, asdict(surgery.eval(path, speed=False, **settings)))
    return TypeAdapter(Evaluation).validate_json(kept.read_bytes())


def recorded_rows(model: str, source: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """By name. The source's row must come out as recorded, or the runs are not alike."""
    recorded = json.loads(records.path_of("quality", model).read_bytes())["rows"]
    figures = (key for key, value in source.items() if isinstance(value, int | float))
    if not all(math.isclose(recorded[0].get(key, math.nan), source[key], rel_tol=1e-3) for key in figures):
        raise click.ClickException("The source does not score as recorded. Leave out --unchanged.")
    return {row["Conversion"]: row for row in recorded}


def rows(runs: Runs, unchanged: tuple[str, ...]) -> Iterator[dict[str, Any]]:
    yield from (
        references := list(reference_rows(evaluated(runs.model, runs.folder / "source.json", **runs.scoring)))
    )
    for flags, run in runs.by_flags.items():
        yield model_row(
            f"`{flags}`", evaluated(run.output, Path(f"{run.output}.json"), rivals=False, **runs.scoring)
        )
    yield from (recorded_rows(runs.model, references[0])[f"`{flags}`"] for flags in unchanged)


if __name__ == "__main__":
    kept = click.option(
        "--unchanged", multiple=True, metavar="FLAGS", help="A conversion that keeps its recorded row."
    )
    kept(conversion_benchmark(rows, __doc__))()
