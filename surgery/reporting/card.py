"""The model card, written from an output's record. No torch."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from pydantic import TypeAdapter

from surgery.checkpoint.files import CARD, RECORD, Checkpoint
from surgery.checkpoint.output import checksum
from surgery.common import markdown
from surgery.common.disk import replacing
from surgery.common.json_yaml import write_json
from surgery.common.markdown import code
from surgery.common.progress import say
from surgery.common.units import format_bytes
from surgery.plans.wording import describe_conversion
from surgery.provenance import record as provenance
from surgery.provenance.evaluations import Judged
from surgery.provenance.job import Job
from surgery.reporting.commands import commands
from surgery.reporting.tables import side_by_side
from surgery.results.evaluation import Evaluation, Verdict
from surgery.settings.convert import ConvertSettings

PLOT = "training.png"
# Only the text between these lines is rewritten, so a user's own additions are kept.
OPENING, CLOSING = "<!-- surgery: evaluation -->", "<!-- surgery: end of evaluation -->"


def write_provenance(folder: Path, job: Job, verb: str, stage: dict[str, Any]) -> None:
    """surgery.json with one more stage, and the card."""
    inputs = {"inputs": job.inputs()} if job.inputs else {}
    record = provenance.write_record(folder, job.source, verb, stage | inputs, job.recipe)
    (folder / CARD).write_text(render_card(record), encoding="utf-8")


def record_evaluation(judged: Judged, baseline: Checkpoint | None, result: Evaluation) -> None:
    """In the record and the card."""
    if baseline and (reason := judged.why_no_verdict(baseline, result)):
        say(f"The card of {judged.model.name} gets these figures without the verdict, since {reason}.")
        result = replace(result, verdict=None)
    record, path = judged.add(baseline, result), judged.model.folder / CARD
    if path.is_file():
        is_as_written = record.get("checksums", {}).get(CARD) == checksum(path)
        with replacing(path) as draft:
            draft.write_text(with_evaluations(path.read_text("utf-8"), record), encoding="utf-8")
        if is_as_written:
            record["checksums"][CARD] = checksum(path)
    with replacing(judged.model.folder / RECORD) as draft:
        write_json(draft, record)


def render_card(record: dict[str, Any]) -> str:
    record = provenance.published(record)
    stages = record["stages"]
    parts = [
        f"---\n{yaml.safe_dump(_metadata(record), sort_keys=False, allow_unicode=True)}---",
        f"# {code(stages[0]['source']['model'].removeprefix('./'))}, with a smaller KV cache",
        "Made with `surgery`. Its base model's licence applies.",
        "## Evaluation",
        _evaluations(record),
        "## Method",
        *_cache(stages),
        *(_plan(stage["plan"]) for stage in stages if "plan" in stage),
        "\n".join(f"{number}. {_stage(stage)}" for number, stage in enumerate(stages, start=1)),
        *([f"![Loss and gradients in training]({PLOT})"] if PLOT in record["files"] else []),
        "## Loading it",
        *_loading(record),
        "## Making it again",
        markdown.block("sh", list(commands(stages))),
    ]
    return "\n\n".join(parts) + "\n"


def with_evaluations(card: str, record: dict[str, Any]) -> str:
    section = f"^{OPENING}$.*?^{CLOSING}$"
    return re.sub(
        section, lambda _: _evaluations(provenance.published(record)), card, count=1, flags=re.M | re.S
    )


def _metadata(record: dict[str, Any]) -> dict[str, Any]:
    origin, gguf = record["stages"][0]["source"], record["stages"][-1].get("gguf")
    # Unless it is stated, the Hub would list a GGUF as a quantisation of the source.
    base = {"base_model": origin["model"], "base_model_relation": "finetune"} if origin["revision"] else {}
    library = {"library_name": "gguf" if gguf else "transformers"}
    return base | record.get("licence", {}) | library | {"tags": ["surgery", "kv-cache"]}


def _cache(stages: list[dict[str, Any]]) -> Iterator[str]:
    if conversions := [stage["cache"] for stage in stages if "cache" in stage]:
        ends = conversions[0]["before"], conversions[-1]["after"]
        rows = [
            ["Attention", *(end["attention"] for end in ends)],
            ["Cache a token", *(format_bytes(end["cache_bytes_per_token"]) for end in ends)],
        ]
        if (context := conversions[-1]["context"]) and context == conversions[0]["context"]:
            rows.append([f"Cache at {context:,} tokens", *(format_bytes(end["cache_bytes"]) for end in ends)])
        if ends[1]["state_bytes"]:
            rows.append(["Fixed state a sequence", *(format_bytes(end["state_bytes"]) for end in ends)])
        yield markdown.table([f"In {conversions[-1]['dtype']}", "Before", "After"], rows)
        yield from map(markdown.text, ends[1]["description"])


def _plan(plan: dict[str, Any]) -> str:
    rows = []
    for each in plan["layers"]:
        share = each["cache_share"]
        rows.append([str(each["layer"]), code(each["shape"]), f"{'█' * round(20 * share)} {share:.0%}"])
    tables = [markdown.table(["Layer", "Shape", "Its cache, of the source's"], rows)]
    if curve := [[f"{each['cache_share']:.1%}", f"{each['kl']:.3f}"] for each in plan.get("curve", [])]:
        tables.append(markdown.table(["Budget", "Estimated KL"], curve))
    return "\n\n".join(tables)


def _stage(stage: dict[str, Any]) -> str:
    settings = stage["settings"]
    if stage["verb"] == "export":
        gaps = [f" In {gap['dtype']}, that moved it by a KL of {gap['kl']:.1e}." for gap in stage["gaps"]]
        gguf = f" It was written as {code(stage['gguf'])}." if stage["gguf"] else ""
        return f"It was exported as stock {code(stage['model_type'])}.{''.join(gaps)}{gguf}"
    if training := stage.get("training"):
        aim = "match its teacher" if settings["objective"] == "distill" else "predict text"
        return f"It was trained to {aim}, on {training['tokens']:,} tokens of {code(training['data'])}."
    sentences = list(describe_conversion(ConvertSettings.model_construct(**settings)))
    if calibration := stage.get("calibration"):
        sentences.append(f"Calibration read {calibration['tokens']:,} tokens of {code(calibration['data'])}.")
    return " ".join(sentences)


def _evaluations(record: dict[str, Any]) -> str:
    parts = [part for each in reversed(record.get("evaluations", [])) for part in _evaluation(each)]
    parts = parts or ["These weights are not evaluated."]
    is_pooled = any(stage["settings"].get("method", "fit") != "fit" for stage in record["stages"])
    if is_pooled and not any("training" in stage for stage in record["stages"]):
        parts.insert(0, "**Its heads were shared with no fitting or training, so expect nonsense from it.**")
    return "\n\n".join([OPENING, *parts, CLOSING])


def verdict_markdown(verdict: Verdict) -> Iterator[str]:
    yield f"**Verdict: {markdown.text(verdict.decision)}.**"
    yield "\n".join(f"- {markdown.text(reason)}" for reason in verdict.reasons)


def _evaluation(saved: dict[str, Any]) -> Iterator[str]:
    theirs = saved["baseline_measured"] and {"name": saved["baseline"], **saved["baseline_measured"]}
    models = {"model": {"name": "", **saved["measured"]}, "baseline": theirs}
    result = TypeAdapter(Evaluation).validate_python(saved | models)
    yield from verdict_markdown(result.verdict) if result.verdict else []
    beside = f", beside {code(result.baseline.name)}" if result.baseline else ""
    beside += f", with this model's cache in {result.cache_bits} bits" if result.cache_bits else ""
    text = f"{result.windows} sequences of up to {result.seq_len:,} tokens of {code(result.data)}"
    yield f"On {text}, in {result.dtype}{beside}:"
    for headers, rows in side_by_side(result):
        yield markdown.table(headers, [list(map(markdown.text, row)) for row in rows])


def _loading(record: dict[str, Any]) -> Iterator[str]:
    stages = record["stages"]
    serve: dict[str, list[str]] = next((stage["serve"] for stage in reversed(stages) if "serve" in stage), {})
    if not (serve and stages[-1].get("gguf")):
        yield _in_transformers(record)
    yield from (markdown.block("sh", lines) for lines in serve.values())


def _in_transformers(record: dict[str, Any]) -> str:
    if gguf := record["stages"][-1].get("gguf"):
        return markdown.block("sh", [shlex.join(["llama-server", "-m", gguf])])
    auto = record["loader"]
    trust = ", trust_remote_code=True" if any(name.endswith(".py") for name in record["files"]) else ""
    dtype = ', dtype="float32"' if record["stages"][-1].get("needs_float32") else ""
    lines = [
        f"from transformers import {auto}, AutoTokenizer",
        "",
        "# MODEL is this repo's id, or its folder",
        f"tokenizer = AutoTokenizer.from_pretrained(MODEL{trust})",
        f"model = {auto}.from_pretrained(MODEL{trust}{dtype})",
    ]
    return markdown.block("python", lines)
