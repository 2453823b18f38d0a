"""The model card, written from an output's record. No torch."""

import re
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
from surgery.engines.llama_cpp import PREFIX_LOSS, LlamaCpp
from surgery.engines.stock_forms import EXPORTED, GRANITE
from surgery.plans.wording import describe_conversion
from surgery.provenance import record as provenance
from surgery.provenance.evaluations import Judged, inherited
from surgery.provenance.job import Job
from surgery.reporting.commands import commands
from surgery.reporting.tables import side_by_side
from surgery.results.evaluation import DO_NOT_SHIP, Evaluation, Verdict
from surgery.settings.convert import ConvertSettings
from surgery.settings.measuring import DEFAULT_MAX_KL

PLOT = "training.png"
# Only the text between these lines is rewritten, so a user's own additions are kept.
OPENING, CLOSING = "<!-- surgery: evaluation -->", "<!-- surgery: end of evaluation -->"


def write_provenance(folder: Path, job: Job, verb: str, stage: dict[str, Any]) -> None:
    """surgery.json with one more stage, and the card."""
    inputs = {"inputs": job.inputs()} if job.inputs else {}
    evaluations = (
        inherited(job.source, None if stage["gguf"] else Checkpoint.locate(folder))
        if verb == "export"
        else []
    )
    record = provenance.write_record(folder, job.source, verb, stage | inputs, job.recipe, evaluations)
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
        _in_transformers(record),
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
        if all(held := [end.get("engine_cache_bytes") for end in ends]):
            share = f"{format_bytes(held[1])} ({held[1] / held[0]:.1%})"
            rows.insert(0, ["A sequence in its engine, in 16 bits", format_bytes(held[0]), share])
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
    parts = [*_state(record), *(parts or ["These weights are not evaluated."])]
    serve: dict[str, list[str]] = next(
        (each["serve"] for each in reversed(record["stages"]) if "serve" in each), {}
    )
    if serve and not _is_unproven(record):
        parts += ["To serve it:", *(markdown.block("sh", lines) for lines in serve.values())]
        parts += _limits(record["stages"], serve)
    return "\n\n".join([OPENING, *parts, CLOSING])


def _limits(stages: list[dict[str, Any]], serve: dict[str, list[str]]) -> Iterator[str]:
    """What another route would get wrong in silence, or a server loses."""
    form, converted = stages[-1].get("model_type"), [stage["cache"] for stage in stages if "cache" in stage]
    if LlamaCpp.name in serve:
        yield f"It was tested with {LlamaCpp.version}. An older build may not know its architecture."
        if converted and any(converted[-1]["after"].get("windows", [])):
            yield PREFIX_LOSS
    if form in EXPORTED and not stages[-1].get("gguf"):
        yield (
            "Make a GGUF file only with `surgery export --gguf`, from the model before this export. "
            "llama.cpp's own converter can drop parts of this form in silence."
        )
    if form == GRANITE:
        yield "Do not serve it with SGLang, which drops its biases in silence."


def _trained_kl(record: dict[str, Any]) -> float | None:
    """From its teacher, unless it has been converted since."""
    last: dict[str, Any] = next((each for each in reversed(record["stages"]) if each["verb"] != "export"), {})
    return last["training"]["after"]["kl"] if "training" in last else None


def _is_unproven(record: dict[str, Any]) -> bool:
    """Whether its heads were pooled, and no measurement since has shown that it recovered."""
    is_pooled = any(stage["settings"].get("method", "fit") != "fit" for stage in record["stages"])
    if decisions := {
        each["verdict"]["decision"] for each in record.get("evaluations", []) if each["verdict"]
    }:
        return is_pooled and DO_NOT_SHIP in decisions
    return is_pooled and ((kl := _trained_kl(record)) is None or kl > DEFAULT_MAX_KL)


def _state(record: dict[str, Any]) -> Iterator[str]:
    if _is_unproven(record):
        is_trained = any("training" in stage for stage in record["stages"])
        state = "and it is not yet shown to have recovered" if is_trained else "with no fitting or training"
        yield f"**Its heads were shared {state}, so expect nonsense from it.** It needs uptraining:"
        yield markdown.block("sh", ["surgery uptrain MODEL --data TEXT --tokens 100M -o trained"])
    if (kl := _trained_kl(record)) is not None:
        yield against_limit(kl)


def against_limit(kl: float) -> str:
    side = "over" if kl > DEFAULT_MAX_KL else "within"
    return f"Training ended at a KL of {kl:.3f} from its teacher, {side} the limit of {DEFAULT_MAX_KL:g}."


def verdict_markdown(verdict: Verdict, how: str = "") -> Iterator[str]:
    yield f"**Verdict: {markdown.text(verdict.decision)}.**{how}"
    yield "\n".join(f"- {markdown.text(reason)}" for reason in verdict.reasons)
    if verdict.next_step:
        yield f"Next: {markdown.text(verdict.next_step)}"


def _evaluation(saved: dict[str, Any]) -> Iterator[str]:
    theirs = saved["baseline_measured"] and {"name": saved["baseline"], **saved["baseline_measured"]}
    models = {"model": {"name": "", **saved["measured"]}, "baseline": theirs}
    result = TypeAdapter(Evaluation).validate_python(saved | models)
    how = " It is from a quick evaluation." if result.quick else ""
    how += " It is inherited from the model that this was exported from." if saved.get("inherited") else ""
    yield from verdict_markdown(result.verdict, how) if result.verdict else []
    beside = f", beside {code(result.baseline.name)}" if result.baseline else ""
    beside += f", with this model's cache in {result.cache_bits} bits" if result.cache_bits else ""
    text = f"{result.windows} sequences of up to {result.seq_len:,} tokens of {code(result.data)}"
    yield f"On {text}, in {result.dtype}{beside}:"
    for headers, rows in side_by_side(result):
        yield markdown.table(headers, [list(map(markdown.text, row)) for row in rows])


def _in_transformers(record: dict[str, Any]) -> str:
    if gguf := record["stages"][-1].get("gguf"):
        return f"llama.cpp loads {code(gguf)}."
    auto = record["loader"]
    trust = ", trust_remote_code=True" if any(name.endswith(".py") for name in record["files"]) else ""
    dtype = ', dtype="float32"' if record["stages"][-1].get("needs_float32") else ""
    lines = [
        "import torch",
        f"from transformers import {auto}, AutoTokenizer",
        "",
        "torch.backends.cuda.enable_cudnn_sdp(False)  # wrong with few K/V heads: pytorch#193893",
        "# MODEL is this repo's id, or its folder",
        f"tokenizer = AutoTokenizer.from_pretrained(MODEL{trust})",
        f"model = {auto}.from_pretrained(MODEL{trust}{dtype})",
    ]
    return markdown.block("python", lines)
