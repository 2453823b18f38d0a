"""The default evaluation after `surgery convert MODEL FLAGS`, for each set of flags, beside rounded caches.

python benchmarks/quality.py openai-community/gpt2 "--groups 4" "--groups 4 --method fit" "--latent-dim 512"

Conversions and their results are kept in --folder and reused, so delete it after a change to a method.
"""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click
import records
from conversions import FOLDER, converted, folder_of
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


def rows(
    model: str, conversions: tuple[str, ...], context: int, folder: Path, quick: bool
) -> Iterator[dict[str, Any]]:
    # All before a model is loaded here, which would add to their peaks.
    runs = {flags: converted(model, flags, context, folder) for flags in conversions}
    settings = {"baseline": model, "context": context, "recall_lengths": [context], "quick": quick}
    suffix = ".quick.json" if quick else ".json"
    yield from reference_rows(evaluated(model, folder / f"source{suffix}", **settings))
    for flags, run in runs.items():
        result = evaluated(run.output, Path(run.output + suffix), rivals=False, **settings)
        yield model_row(f"`{flags}`", result) | {"Minutes": run.seconds / 60}


@click.command(help=__doc__, context_settings={"ignore_unknown_options": True})
@click.argument("model")
@click.argument("conversions", nargs=-1, required=True)
@click.option("--context", default=4096)
@click.option("--folder", default=FOLDER, type=click.Path(path_type=Path))
@click.option("--quick", is_flag=True, help="Use the quick evaluation.")
@click.option("--name", default="quality", help="Of the saved table.")
def main(
    model: str, conversions: tuple[str, ...], context: int, folder: Path, quick: bool, name: str
) -> None:
    records.save(rows(model, conversions, context, folder_of(folder, model, context), quick), model, name)


if __name__ == "__main__":
    main()
